# @package _global_
# An electronic Duffing oscillator, for scripts/sysid.py.
order: 2
horizon: 500
