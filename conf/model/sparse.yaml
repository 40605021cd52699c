# @package _global_
# dh = [γ∘r + CΘ] dt + G dW
# A few terms Θ are selected by likelihood, beside any known physics r. Nothing is trained, and torch is not imported.
defaults:
  - override /options: [common, terms]
model: sparse
