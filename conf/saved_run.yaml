# Commands on a saved model take their defaults from the model and from its methods.
defaults:
  - _self_
  - solver: null
