# @package _global_
defaults:
  - mocap
latent: {pace: false}
