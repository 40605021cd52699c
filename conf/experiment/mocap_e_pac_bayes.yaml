# @package _global_
# E-PAC-Bayes of Haußmann et al. (2021): their objective on sampled paths, with the rest as in our configuration.
defaults:
  - mocap
rollout: sampled
objective: pac_bayes
