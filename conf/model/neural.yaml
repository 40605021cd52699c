# @package _global_
model: neural
