# @package _global_
# The paper's model. Its rows differ in objective and physics.gamma, and scripts/lorenz.py perturbs the parameters.
defaults:
  - lorenz
  - override /model: neural
  - override /physics: lorenz
rollout: sampled
physics:
  parameters: {sigma: 10, rho: 28, beta: 2.6666666666666665}
  gamma: [0, 0, 0]
