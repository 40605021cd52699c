# @package _global_
noise: full
