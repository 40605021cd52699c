# @package _global_
model: physics
