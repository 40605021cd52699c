"""What slows a pendulum down: a network learns it beside the frictionless physics, and `distill` names it.

python docs/examples/pendulum_friction.py pendulum.mat

The file is the single pendulum of Kaheman et al., from github.com/dynamicslab/MultiArm-Pendulum.
"""

import sys

import hybridsde as hs

series = hs.read(sys.argv[1], variable="Y_id", dt=0.001, states=[0], names=["theta"])  # its rate column was filtered
physics = hs.Physics({"theta_dot": "k*sin(theta)"}, {"k": None})  # hanging is π
hybrid = hs.fit(series, model="hybrid", physics=physics, order=2, degree=1)
print(hybrid)
print(hybrid.distill())
