# @package _global_
# Two cascaded tanks, for scripts/sysid.py: Torricelli's law, with offsets for the pump u and the sensor y. Both tanks
# overflow at 10 and then empty within a sample, and a share of the upper one's spill lands in the lower.
model: physics
hidden: [upper]
horizon: 1000
physics:
  equations:
    upper: k_pump*(u - idle) - k_upper*sqrt(max(upper, 0)) - max(upper - 10, 0)/2
    y: k_in*sqrt(max(upper, 0)) + share*max(upper - 10, 0)/2 - k_lower*sqrt(max(y - empty, 0)) - max(y - 10, 0)/2
  parameters: {k_pump: null, k_upper: null, k_in: null, k_lower: null, share: [0.5, 0.3], idle: [0, 1], empty: [0, 2]}
