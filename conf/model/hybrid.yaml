# @package _global_
model: hybrid
