# @package _global_
# dh = [γ∘r + f_θ] dt + G dW
# A Bayesian network f_θ learns what any known physics r leaves. Lightning trains it. The terms serve only a first
# likelihood fit, which sets the solver's step and the states to start from.
defaults:
  - override /options: [common, terms, training]
model: neural
