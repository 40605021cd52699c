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


# The upper tank drains in proportion to its level, and the lower by Torricelli's law. The pump and the sensor have
# offsets. Both tanks overflow at 10, which fixes the scale of the hidden level. They then empty within a sample, and a
# share of the upper one's spill lands in the lower.
spill = "max(upper - 10, 0)/2"
physics = hs.Physics(
    {
        "upper": f"k_pump*(pump - idle) - k_upper*upper - {spill}",
        "lower": f"k_in*upper + share*{spill} - k_lower*sqrt(max(lower - empty, 0)) - max(lower - 10, 0)/2",
    },
    parameters={
        **dict.fromkeys(["k_pump", "k_upper", "k_in", "k_lower"]),
        **{"share": (0.5, 0.3), "idle": (0, 1), "empty": (0, 2)},
    },
)
# The model is to run free for a whole record, so it is fitted for that.
fit = hs.fit(record("Est"), model="physics", physics=physics, hidden=["upper"], horizon=1000)
print(fit)

# The first 50 levels give the state to start from. After that the model sees only the pump.
check = record("Val")
t, level, pump = check.t[0], check.values[0][:, 0], check.inputs["pump"][0]
start = hs.Series(level[:50], t=t[:50], names=["lower"], inputs={"pump": pump[:50]})
forecast = fit.forecast(start, t[50:], inputs={"pump": pump[50:]})
rmse = np.sqrt(np.mean((forecast.mean[:, 0] - level[50:]) ** 2))
print(f"Free-run RMSE on the validation record: {rmse:.3f}")
