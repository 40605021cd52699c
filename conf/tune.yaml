# The keys of `hybridsde tune`, which also takes those of fit.yaml.
tune:
  trials: 20           # in all, over every worker
  horizon: 5           # the samples in a forecast
  storage: null        # a database URL; by default SQLite in out

# What is searched if no option is given several values.
spaces:
  terms:
    - degree=1,2,3,4
    - noise=diagonal,state
  trained:
    - network.width=16,32,64,128
    - network.depth=1,2
    - objective=pac_bayes,empirical_bayes
    - training.lr=tag(log,interval(0.01,0.2))
