# @package _global_
model: latent
