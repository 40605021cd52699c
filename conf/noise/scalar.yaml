# @package _global_
# A constant G, with one level for all states.
noise: scalar
