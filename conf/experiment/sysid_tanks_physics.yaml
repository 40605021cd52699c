# @package _global_
# Two cascaded tanks, for scripts/sysid.py. The lower drains by Torricelli's law; for the upper, a linear law fits the
# training record far better. The pump u and the sensor y have offsets. Both tanks overflow at 10 and then empty within
# a sample, and a share of the upper one's spill lands in the lower.
model: physics
hidden: [upper]
horizon: 1000
physics:
  equations:
    upper: k_pump*(u - idle) - k_upper*upper - max(upper - 10, 0)/2
    y: k_in*upper + share*max(upper - 10, 0)/2 - k_lower*sqrt(max(y - empty, 0)) - max(y - 10, 0)/2
  parameters: {k_pump: null, k_upper: null, k_in: null, k_lower: null, share: [0.5, 0.3], idle: [0, 1], empty: [0, 2]}
