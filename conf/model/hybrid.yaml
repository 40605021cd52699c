# @package _global_
# dh = [γ∘r + CΘ + f_θ] dt + G dW
# Selected terms Θ beside any known physics r, and a Bayesian network f_θ for what they leave. Lightning trains it.
defaults:
  - override /options: [common, terms, training]
model: hybrid
