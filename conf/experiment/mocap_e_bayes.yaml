# @package _global_
defaults:
  - mocap_e_pac_bayes
objective: empirical_bayes
