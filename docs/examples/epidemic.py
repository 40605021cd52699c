"""Influenza in a boarding school of 763 boys, from the daily count of those in bed.

python docs/examples/epidemic.py boarding_school_flu.csv

The counts are from the British Medical Journal (1978), by way of github.com/reconverse/outbreaks. The model and its
priors are those of Grinsztajn et al. (2021).
"""

import sys

import hybridsde as hs

series = hs.read(sys.argv[1], time="day", states=["in_bed"])
physics = hs.Physics(
    {"S": "-infections", "I": "infections - gamma*I"},
    parameters={"beta": (2, 1), "gamma": (0.4, 0.5)},
    bounds={"beta": (0, None), "gamma": (0, None)},
    definitions={"infections": "beta*S*I/763"},
)
fit = hs.fit(
    series,
    model="physics",
    physics=physics,
    observe={"in_bed": "I"},
    error="negative_binomial",
    initial={"t": 0, "S": 762, "I": 1},
    noise="none",
)
print(fit)
print(fit.derive("beta/gamma"))  # the basic reproduction number
forecast = fit.forecast(series, t=[15, 16, 17])
print("In bed on the next three days, at most:", forecast.quantile(0.95)[:, 0])
