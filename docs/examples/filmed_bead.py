"""The relaxation rate of a bead in an optical trap, from a film whose exposure is unknown.

python docs/examples/filmed_bead.py trapped_bead.txt

The file is from github.com/softmatterlab/OpticalTweezersTutorial (Gieseler et al.), with position and time as columns.
"""

import sys

import hybridsde as hs

series = hs.read(sys.argv[1], time=1, states=[0], names=["x"])
fit = hs.fit(series, degree=1, exposure="fit")
print(fit)
print(fit.parameters)
