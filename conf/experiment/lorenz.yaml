# @package _global_
# The training half of the Lorenz experiment of Haußmann et al. (2021). scripts/lorenz.py scores the other half.
defaults:
  - override /data: lorenz
data:
  n: 1000
