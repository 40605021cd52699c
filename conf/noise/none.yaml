# @package _global_
# No process noise: the model is an ODE.
noise: none
