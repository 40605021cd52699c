# @package _global_
# A constant G, with one level for each state.
noise: diagonal
