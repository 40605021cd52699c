# @package _global_
noise: diagonal
