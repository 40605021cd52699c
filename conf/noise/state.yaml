# @package _global_
noise: state
