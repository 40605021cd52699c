# The config of `hybridsde fit`; `hybridsde fit model=hybrid --cfg job` prints it whole.
# Every option and its default is in options/. A mode in model/ says what it fits, and which of those it reads.
defaults:
  - options: [common, terms]
  - _self_
  - data: null
  - model: null
  - physics: null
  - noise: null
  - solver: null
  - network: null
  - training: null
  - trainer: null
  - experiment: null
