# Any optimiser and scheduler can be named so. Training gives them the parameters and `lr`, and the optimiser.
optimizer:
  _target_: torch.optim.AdamW
  weight_decay: 0.01
scheduler:
  _target_: torch.optim.lr_scheduler.ExponentialLR
  gamma: 0.997
