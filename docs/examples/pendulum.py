"""A pendulum's equation from its angle alone.

python docs/examples/pendulum.py pendulum.mat

The file is the single pendulum of Kaheman et al., from github.com/dynamicslab/MultiArm-Pendulum.
"""

import sys

from scipy.io import loadmat

import hybridsde as hs

angles = [run[0] for run in loadmat(sys.argv[1])["Y_id"].ravel()]  # hanging is π
series = hs.Series(angles, dt=0.001, names=["theta"])
fit = hs.fit(series, order=2, degree=0, terms=["sin(theta)", "cos(theta)", "theta_dot", "sign(theta_dot)"])
print(fit)
print(fit.terms)
