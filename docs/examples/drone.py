"""Half a second of a quadrotor's flight, from its known kinematics and a network for the rest.

python docs/examples/drone.py drone.npz

The flights are those of Busetto et al. (2026), from github.com/idsia-robotics/nanodrone-sysid-benchmark. The file has
an array for each flight, with a row every 0.01 s: position, quaternion, velocity, body rates, and four motor speeds.
"""

import sys

import numpy as np

import hybridsde as hs

STATES = ["x", "y", "z", "qx", "qy", "qz", "qw", "vx", "vy", "vz", "wx", "wy", "wz"]
MOTORS = ["m1", "m2", "m3", "m4"]


def series_of(flights: list[np.ndarray]) -> hs.Series:
    inputs = {name: [flight[:, 13 + j] for flight in flights] for j, name in enumerate(MOTORS)}
    return hs.Series([flight[:, :13] for flight in flights], dt=0.01, names=STATES, inputs=inputs)


arrays = np.load(sys.argv[1])
series = series_of([arrays[f"{kind}{number}"] for kind in ("square", "random", "chirp") for number in (1, 2, 3)])
kinematics = {
    "x": "vx",
    "y": "vy",
    "z": "vz",
    "qx": "(qw*wx + qy*wz - qz*wy)/2",
    "qy": "(qw*wy + qz*wx - qx*wz)/2",
    "qz": "(qw*wz + qx*wy - qy*wx)/2",
    "qw": "-(qx*wx + qy*wy + qz*wz)/2",
    "vx": "2*(qx*qz + qw*qy)*thrust",
    "vy": "2*(qy*qz - qw*qx)*thrust",
    "vz": "(1 - 2*(qx**2 + qy**2))*thrust - 9.81",
}
physics = hs.Physics(kinematics, definitions={"thrust": "3.72e-8*(m1**2 + m2**2 + m3**2 + m4**2)/0.045"})
fit = hs.fit(series, model="hybrid", physics=physics, horizon=50)
print(fit)

# Six forecasts in a row of a flight of another shape. Each sees the true state at its start, and then only the motors.
flight, firsts, forecasts = arrays["melon1"], range(1000, 1300, 50), []
for first in firsts:
    history, motors = series_of([flight[first - 1 : first + 1]]), flight[first + 1 : first + 51, 13:]
    inputs = dict(zip(MOTORS, motors.T, strict=True))
    forecasts.append(fit.forecast(history, 0.01 * np.arange(2, 52), inputs=inputs))
misses = [each.mean[-1, :3] - flight[first + 50, :3] for first, each in zip(firsts, forecasts, strict=True)]
print("Errors of the position after half a second, in m:", np.linalg.norm(misses, axis=1).round(3))
