# @package _global_
# The latent state behind many channels.
latent:
  size: null           # the number of latent states; from the data unless given
  frames: null         # the rows of the short histories that training forecasts from; 3 unless given
  drift: hybrid        # hybrid, or neural for no sparse terms
  horizon: null        # the rows in a training window; from the data unless given
  pace: null           # whether each run has a speed of its own; unless given, if there are several and no inputs
  encoder: null        # your own torch module, named by latent.encoder._target_
  decoder: null        # your own torch module, named by latent.decoder._target_
