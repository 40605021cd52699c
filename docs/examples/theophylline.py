"""Absorption and clearance of theophylline, and how they differ among twelve subjects.

python docs/examples/theophylline.py theophylline.csv

The file is R's `Theoph` (Upton; Pinheiro and Bates), with the columns subject, t_h, dose_mg_per_kg and conc_mg_per_l.
"""

import sys

import hybridsde as hs

series = hs.read(sys.argv[1], time="t_h", group="subject", states=["conc_mg_per_l"], inputs=["dose_mg_per_kg"])
rates = ["ka", "ke", "Cl"]
physics = hs.Physics(
    {"gut": "-ka*gut", "blood": "ka*ke*gut/Cl - ke*blood"},
    parameters=dict.fromkeys(rates),
    bounds=dict.fromkeys(rates, (0, None)),
)
fit = hs.fit(
    series,
    model="physics",
    physics=physics,
    observe={"conc_mg_per_l": "blood"},
    initial={"t": 0, "gut": "dose_mg_per_kg", "blood": 0},
    noise="none",
    vary=["ka", "Cl"],
)
print(fit)
print(fit.run_parameters)
