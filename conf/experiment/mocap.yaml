# @package _global_
# Our best configuration for the walking benchmark, chosen on the validation walks. scripts/mocap.py scores it.
defaults:
  - override /data: mocap
  - override /model: latent
latent: {size: 4, drift: neural, horizon: 140, pace: true}
