# @package _global_
# Two cascaded tanks without physics, for scripts/sysid.py.
hidden: 1
horizon: 1000
