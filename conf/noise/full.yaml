# @package _global_
# A constant G, whose noise may be correlated between the states.
noise: full
