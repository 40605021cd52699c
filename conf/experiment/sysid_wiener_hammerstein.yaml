# @package _global_
# A filter, a saturation and a filter, for scripts/sysid.py.
hidden: 5
horizon: 500
