"""Clearance and volume of phenobarbital in 59 newborns, from repeated doses and a few samples each.

python docs/examples/dose_study.py phenobarbital.dta

The file is the NONMEM table of Grasela and Donn (1985), as in pharmpy. AMT is the dose, WGT the weight, APGR the Apgar
score and DV the concentration.
"""

import sys

import hybridsde as hs

series = hs.read(sys.argv[1])
physics = hs.Physics(
    {"A": "-CL*WGT*A/volume"},
    parameters={"CL": None, "V": None, "theta": None},
    bounds={"CL": (0, None), "V": (0, None)},
    definitions={"volume": "V*WGT*(1 + theta*(APGR < 5))"},
)
fit = hs.fit(
    series,
    model="physics",
    physics=physics,
    events={"A": "AMT"},
    observe={"DV": "A/volume"},
    error="proportional",
    initial={"A": 0},
    noise="none",
    vary=["CL", "V"],
)
print(fit)
