# @package _global_
# A positioning stage with dry friction, for scripts/sysid.py.
order: 2
terms: [sign(y_dot)]
horizon: 6000
