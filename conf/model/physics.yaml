# @package _global_
# dh = γ∘r dt + G dW
# The parameters of the known physics r are fitted by likelihood, and no term is added. It needs physics=.
defaults:
  - override /options: [common]
model: physics
