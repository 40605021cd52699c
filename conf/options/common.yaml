# @package _global_
# The options of every model. These files are the one home of the defaults, for Python and the command line alike,
# and `hybridsde fit --help` prints the comment beside each key.
model: sparse          # the parts of the drift: sparse, physics, neural, hybrid, latent
physics: null          # known physics: a YAML file, a built-in name, or physics.run=FOLDER
likelihood: auto       # how steps are scored: auto, euler, trapezoid, filter, particle
noise: diagonal        # the form of G: diagonal, scalar, full, state, none, a law written like physics, or a _target_
measurement_sd: null   # one number, or one for each measured state; estimated unless given
order: 1               # 2 if only positions are measured; the velocity of x is x_dot
hidden: []             # the states of the physics that are not measured; or how many to learn, or auto
horizon: null          # the rows ahead for which the fit should be good; 1 is the likelihood
delay: {}              # after how long each input acts, such as delay.u=2.5; null estimates it
input_curve: auto      # how inputs move between rows: auto, held, linear, spline
jumps: false           # look for jumps of normal size at Poisson times
memory: 0              # 1 if the noise has memory: an Ornstein-Uhlenbeck process in place of white noise
observe: {}            # what a column measures, as in observe.conc=A/V; states that none shows are hidden
error: normal          # or proportional, combined, lognormal, student, contaminated, poisson, negative_binomial
limits: {}             # a reading at or past these says only that, as in limits.conc=[0.5,null]
resolution: {}         # the step to which a column's readings are rounded, as in resolution.T=0.5
exposure: 0.0          # the share of a step over which the sensor averages, or fit; 1 for counts over each interval
initial: {}            # where each run starts, as in initial.A=dose or initial.x=[0,0.1]; initial.t says when
events: []             # doses, as in events.gut=AMT; or a list of {when: condition, set: {state: expression}}
vary: []               # the parameters that differ among the runs; those in an inner list have correlated effects
nonnegative: []        # the states that cannot pass below zero, beside those whose noise vanishes there
adapt: [error, noise, limits, resolution]  # which of these the data may overrule; by default those that you have not given

seed: 0                # for every random draw
out: null              # the run folder; a command defaults to runs/<name>-<hash>
overwrite: false       # replace another run's results in the run folder
