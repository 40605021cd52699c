# @package _global_
# Training by Lightning. A model that is not trained refuses these options.
objective: pac_bayes   # what training maximises: pac_bayes, empirical_bayes
rollout: marginal      # how training treats the noise: marginal, sampled
penalty: null          # a function of the sde module that is added to the loss, named by penalty._target_
solver: builtin        # or torchsde, with solver.method and solver.adjoint
network:
  width: 64            # the units in each hidden layer of the residual; 0 for no residual
  depth: 1             # its hidden layers
  time: false          # whether it also reads t
training:              # those without a default are chosen for the model and the data
  lr: null             # the highest learning rate; 0.05, or the optimizer's own, unless given
  batch_size: null     # the windows in a step, for each draw and each process
  window: null         # the steps in a window, once it has grown
  draws: null          # the draws of the weights and physics parameters in a step
  particles: null      # the particles of a window; or of each filter, for a model that is not trained
  delta: 0.05          # the δ of the PAC-Bayes penalty
  patience: null       # the validations without a better model after which training stops
  held_out: 0.15       # the share of the rows that is held out for validation
  optimizer: adam      # adam, adamw, rmsprop, sgd, or a mapping with _target_
  scheduler: cosine    # cosine, constant, or a mapping with _target_
trainer:               # any arguments of Lightning's Trainer
  max_steps: 1000      # the steps of the optimiser, unless trainer.max_epochs is given
  accelerator: cpu     # cpu, gpu or auto
  devices: 1           # the number of processes that train together
  gradient_clip_val: 1.0  # the largest norm of a gradient
