"""Two tanks, of which only the lower is measured, and a free run on a second record.

python docs/examples/cascaded_tanks.py cascaded_tanks.csv

The file is the cascaded tanks benchmark of Schoukens et al., with the columns uEst, yEst, uVal and yVal.
"""

import sys

import numpy as np

import hybridsde as hs


def record(name: str) -> hs.Series:
    table = hs.read(sys.argv[1], dt=4, states=[f"u{name}", f"y{name}"]).values[0]
    return hs.Series(table[:, 1], dt=4, names=["lower"], inputs={"pump": table[:, 0]})


# Torricelli's law, with offsets for the pump and the sensor. Both tanks overflow at 10, which fixes the scale of
# the hidden level. They then empty within a sample, and a share of the upper one's spill lands in the lower.
outflow, spill = "sqrt(max(upper, 0))", "max(upper - 10, 0)/2"
physics = hs.Physics(
    {
        "upper": f"k_pump*(pump - idle) - k_upper*{outflow} - {spill}",
        "lower": f"k_in*{outflow} + share*{spill} - k_lower*sqrt(max(lower - empty, 0)) - max(lower - 10, 0)/2",
    },
    parameters={
        **dict.fromkeys(["k_pump", "k_upper", "k_in", "k_lower"]),
        **{"share": (0.5, 0.3), "idle": (0, 1), "empty": (0, 2)},
    },
)
# The sensor is far better than 0.5. But a filter that trusts it corrects the model at every step, and then the fit
# serves short forecasts. Trusting it less fits the free run; 0.5 was best for that on the estimation record.
fit = hs.fit(record("Est"), model="physics", physics=physics, hidden=["upper"], measurement_sd=0.5)
print(fit)

# The first 5 levels give the state to start from. After that the model sees only the pump.
check = record("Val")
t, level, pump = check.t[0], check.values[0][:, 0], check.inputs["pump"][0]
start = hs.Series(level[:5], t=t[:5], names=["lower"], inputs={"pump": pump[:5]})
free_run = fit.forecast(start, t[5:], inputs={"pump": pump[5:]}).mean[:, 0]
rmse = np.sqrt(np.mean((free_run - level[5:]) ** 2))
print(f"Free-run RMSE on the validation record: {rmse:.3f}")
