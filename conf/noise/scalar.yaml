# @package _global_
noise: scalar
