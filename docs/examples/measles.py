"""Measles in Consett in 1948: an outbreak from one case, of which one case in twenty was reported.

python docs/examples/measles.py consett_measles.csv

The counts and the model are from the course on simulation-based inference by King and Ionides, by way of
github.com/pypomp/tutorials.
"""

import sys

import numpy as np

import hybridsde as hs

year = hs.read(sys.argv[1], time="week")
series = hs.Series(year.values[0][:42], t=year.t[0][:42], names=year.names)  # the outbreak was over by then
physics = hs.Physics(
    {"S": "-infections", "I": "infections - recoveries"},
    parameters={"beta": None, "rho": None, "eta": None},
    bounds={"beta": (1, 50), "rho": (0, 1), "eta": (0, 1)},
    definitions={"infections": "beta*S*I/38000", "recoveries": "2*I"},
)
law = hs.Physics(
    {"S": "-sqrt(infections)*dW_infection", "I": "sqrt(infections)*dW_infection - sqrt(recoveries)*dW_recovery"}
)
fit = hs.fit(
    series,
    model="physics",
    physics=physics,
    noise=law,
    observe={"cases": "rho*recoveries"},
    exposure=1,
    error="negative_binomial",
    initial={"t": 0, "S": "eta*38000", "I": 1},
)
print(fit)
paths = fit.simulate([38000 * fit.parameters.value["eta"], 1], np.arange(43), paths=2000)
print(f"Of outbreaks from one case, {np.mean(paths[:, 10, 1] == 0):.0%} are over by week 10.")
print(f"{np.mean(~(paths >= 0).all(axis=(1, 2))):.0%} are ever negative or lost.")
