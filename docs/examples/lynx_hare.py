"""Lotka–Volterra from 21 yearly counts of lynx and hare pelts.

python docs/examples/lynx_hare.py lynx_hare.csv

The file is from github.com/stan-dev/example-models, with the columns Year, Lynx and Hare.
"""

import sys

import numpy as np

import hybridsde as hs

# A population's noise grows with its size, and in its logarithm is about constant.
counts = hs.read(sys.argv[1], time="Year", states=["Hare", "Lynx"])
series = hs.Series(np.log(counts.values[0]), t=counts.t, names=["log_hare", "log_lynx"])
physics = hs.Physics(
    {"log_hare": "alpha - beta*exp(log_lynx)", "log_lynx": "delta*exp(log_hare) - gamma"},
    parameters=dict.fromkeys(["alpha", "beta", "gamma", "delta"]),
)
fit = hs.fit(series, model="physics", physics=physics)
print(fit)
