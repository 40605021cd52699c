# @package _global_
# dh = [γ∘r + CΘ + f_θ] dt + G dW,  y = decoder(h) + error
# A small state h behind many channels y. Lightning trains the encoder, the drift and the decoder together.
defaults:
  - override /options: [common, terms, training, latent]
model: latent
