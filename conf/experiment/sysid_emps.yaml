# @package _global_
# A positioning stage, for scripts/sysid.py: its published balance of forces, and a further friction f, which also takes
# over Fv and the offset. The horizon is one cycle of the motion.
model: physics
order: 2
horizon: 6000
physics:
  equations:
    y_dot: (35.15065*u - Fv*y_dot - Fc*sign(y_dot) - offset - f(y_dot))/M
  parameters: {M: null, Fv: null, Fc: null, offset: null}
  functions: {f: null}
