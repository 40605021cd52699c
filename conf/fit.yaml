# The options of a fit and their defaults are in hybridsde/api/options.py.
defaults:
  - _self_
  - data: null
  - model: null
  - physics: null
  - noise: null
  - solver: null
  - trainer: null
  - experiment: null
