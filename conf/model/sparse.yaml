# @package _global_
model: sparse
