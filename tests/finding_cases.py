"""Fits that are built to raise one finding, and sound ones. `scripts/trust.py` repeats them over many seeds."""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.integrate import quad, solve_ivp
from scipy.signal import lfilter

import hybridsde as hs
from hybridsde.datasets.system import System
from tests.cases import LORENZ, measurement

RELAXATION = System({"x": "-x"}, n=5000, dt=0.05, substeps=8)
VAN_DER_POL = System("van_der_pol", {"mu": 2}, start=[2, 0], noise=0.5, n=5000, substeps=8)
SQUARE_ROOT = System({"x": "1 - x"}, noise="0.9*sqrt(x)", start=1, n=5000, dt=0.05, substeps=8)
DOUBLE_WELL = System({"x": "x - x**3"}, noise=0.7, n=10_000, dt=0.05, substeps=8)
DECAY = {"model": "physics", "physics": hs.Physics({"x": "-k*x"}, {"k": None}, bounds={"k": (0, None)})}
NEURAL = {"model": "neural", "trainer": {"max_steps": 50}}
GENE = hs.Physics(
    {"x": "supply - loss*x", "y": "top*x**steep/(half**steep + x**steep) - decay*y"},
    dict.fromkeys(["supply", "loss", "top", "steep", "half", "decay"]),
)


def of(system, measure=lambda series, _: series, /, **changes):
    """A source of data: the system's sample for a seed, as `measure` reads it."""
    return lambda seed: measure(replace(system, seed=seed, **changes).sample(), np.random.default_rng([seed, 1]))


def drawn(make):
    """A source of data from a function of a random generator."""
    return lambda seed: make(np.random.default_rng(seed))


def relaxing(rng, n=5000, dt=0.05, rate=1.0, noise=1.0):
    """Exact samples of dx = −rate x dt + noise dW, in equilibrium."""
    kicks = rng.normal(size=n) * noise / np.sqrt(2 * rate)
    kicks[1:] *= np.sqrt(1 - np.exp(-2 * rate * dt))
    return lfilter([1], [1, -np.exp(-rate * dt)], kicks)


def jumping(rng, n=5000, dt=0.05, rate=0.4, mean=0.5, sd=1.2):
    """`relaxing`, plus jumps at any time within a step, which then relax as the state does."""
    counts = rng.poisson(rate * dt / 10, 10 * n)
    sizes = counts * mean + np.sqrt(counts) * sd * rng.normal(size=10 * n)
    return relaxing(rng, n, dt) + lfilter([np.exp(-dt / 20)], [1, -np.exp(-dt / 10)], sizes)[::10]


def remembering(seed, time, drift="-x", noise=1.0, n=5000):
    """Samples 0.05 apart of a state that is driven by Ornstein–Uhlenbeck noise with this memory time."""
    system = System({"x": f"{drift} + force", "force": f"-force/{time}"}, noise=[0, noise / time], n=n, dt=0.05)
    return replace(system, substeps=8, burn_in=10 * time, seed=seed).sample().values[0][:, 0]


def true_passage_time(drift_integral, noise, start, target):
    """Pontryagin's double integral, for a constant G."""

    def inner(y):
        return quad(lambda z: np.exp(2 * (drift_integral(z) - drift_integral(y)) / noise**2), -6, y)[0]

    return 2 / noise**2 * quad(inner, start, target)[0]


def lagging(signal, dt, rate):
    """The response of dx = rate (signal − x) dt to a signal that is held between rows."""
    return lfilter([0, 1 - np.exp(-rate * dt)], [1, -np.exp(-rate * dt)], signal)


def first_state(series, _):
    return hs.Series(series.values[0][:, 0], t=series.t[0])


def with_jumps(rng, count=60, sizes=None):
    """Jumps of about nine standard deviations of a step, which then relax as the state does."""
    kicks = np.zeros(5000)
    kicks[rng.choice(5000, count)] = 2 * rng.normal(size=count) if sizes is None else sizes
    return hs.Series(relaxing(rng) + lfilter([1], [1, -np.exp(-0.05)], kicks), dt=0.05)


def with_outliers(rng):
    x = relaxing(rng, 2000, 0.1) + 0.1 * rng.normal(size=2000)
    x[rng.choice(2000, 10)] += 4 * rng.choice([-1, 1], 10)
    return hs.Series(x, dt=0.1)


def with_complement(series, rng):
    """x beside 1 − x, as a second instrument reads it."""
    x = series.values[0][:, 0]
    return hs.Series(np.column_stack([x, 1 - x + 0.01 * rng.normal(size=len(x))]), t=series.t[0])


def until_it_escapes(series, _):
    """Of many runs in a shallow well, those that happened to stay in it."""
    return hs.Series([x for x in series.values if np.abs(x).max() < 1.1][:10], dt=0.05)


def filmed(rng, exposure=0.5, n=15_000):
    return hs.Series(relaxing(rng, 20 * n, 0.3 / 20).reshape(n, 20)[:, -int(20 * exposure) :].mean(axis=1), dt=0.3)


def through_slow_sensor(rng):
    """A sensor with a time constant of 0.25, read with an error of a fifth of the signal's spread."""
    read = lagging(relaxing(rng, 100_000, 0.005), 0.005, 4)[::10]
    return hs.Series(read + 0.12 * rng.normal(size=len(read)), dt=0.05)


def with_correlated_noise(rng, correlation=0.8):
    a, b = relaxing(rng), relaxing(rng)
    return hs.Series(np.column_stack([a, correlation * a + np.sqrt(1 - correlation**2) * b]), dt=0.05)


def unlike_runs(rng, rates=(1,) * 8, noises=(1,) * 8):
    return hs.Series([relaxing(rng, 1000, 0.05, *each) for each in zip(rates, noises, strict=True)], dt=0.05)


def heated(rng, late=12):
    power = np.repeat(rng.uniform(0, 5, 60), 50)
    response = lagging(np.append(np.full(late, power[0]), power[: len(power) - late]), 0.05, 1)
    return hs.Series(response + relaxing(rng, 3000, noise=0.3), dt=0.05, inputs={"u": power})


def wrapped(series, _):
    return hs.Series(series.values[0] % (2 * np.pi), t=series.t[0])


def gene(rng):
    half, t = rng.uniform(1.5, 2.5), np.linspace(0, 50, 500)

    def rates(_, h):
        return [0.8 - 0.5 * h[0], 2 * h[0] ** 2 / (half**2 + h[0] ** 2) - 0.1 * h[1]]

    return hs.Series(solve_ivp(rates, (0, 50), [1, 0], "DOP853", t, rtol=1e-10, atol=1e-12).y.T, t=t)


def at_random_times(series, rng):
    rows = np.sort(rng.choice(len(series.t[0]), len(series.t[0]) // 3, replace=False))
    return hs.Series(series.values[0][rows], t=series.t[0][rows])


def has_rate(rate=1.0, noise=None, share=0.3):
    """A test that the first state's drift falls along itself at `rate`, and that G is `noise`."""

    def test(fit):
        points = np.zeros((2, len(fit.to_sympy().states)))
        points[:, 0] = [-0.5, 0.5]
        inputs = dict.fromkeys(fit.result.variables.inputs, 0)
        slope = -np.diff(fit.drift(points, t=0, inputs=inputs)[:, 0])[0]
        size = fit.diffusion(points, t=0, inputs=inputs)[0, 0, 0]
        return abs(slope / rate - 1) < share and (noise is None or abs(size / noise - 1) < 0.1)

    return test


def has_parameter(name, value):
    """A test that a parameter is within three standard errors of `value`."""
    return lambda fit: abs(fit.parameters.value[name] - value) < 3 * fit.parameters.stderr[name]


@dataclass(frozen=True)
class Case:
    """Attributes:
    code: the finding that the case is built for; without one, the fit is well specified.
    advice: words that the finding must contain.
    is_right: a test of the fit that follows the advice, if that can be followed without the user's knowledge.
    mend: what the advice does to the data, if it is no option.
    """

    data: Callable[[int], hs.Series]
    code: str | None = None
    advice: str = ""
    is_right: Callable[[hs.Fit], bool] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    mend: Callable[[hs.Series], hs.Series] | None = None


FAULTY = {
    "Measurement error, under `trapezoid`": Case(
        of(RELAXATION, measurement(0.15)),
        "correlated_residuals",
        "likelihood=filter",
        has_rate(1, 1),
        {"likelihood": "trapezoid"},
    ),
    "A slow state left out": Case(
        of(System({"x": "y - 3*x", "y": "-y"}, noise=[0, 2], n=5000, dt=0.05, substeps=8), first_state),
        "correlated_residuals",
        "memory=1",
    ),
    "An oscillator's position alone": Case(
        of(System({"x": "v", "v": "-4*x - 0.5*v"}, noise=[0, 1], n=2000, dt=0.1, substeps=8), first_state),
        "correlated_residuals",
        "order=2",
        lambda fit: set(fit.terms.term) == {"x", "x_dot"},
    ),
    "A camera's exposure of half a frame": Case(
        drawn(filmed), "correlated_residuals", "exposure=fit", has_rate(1, 1, 0.1)
    ),
    "A slow sensor with readout noise": Case(
        drawn(through_slow_sensor), "correlated_residuals", "memory=1", has_rate(1)
    ),
    "Van der Pol, `degree=2`": Case(
        of(VAN_DER_POL), "missing_drift", "degree=3", lambda fit: len(fit.terms) == 4, {"degree": 2}
    ),
    "A ripple in the force": Case(
        of(System({"x": "-x + sin(5*x)"}, n=20_000, dt=0.02, substeps=8)),
        "missing_drift",
        "sin(5*x)",
        lambda fit: set(fit.terms.term) == {"x", "sin(5*x)"},
        {"degree": 3},
    ),
    "An input that acts 12 rows late": Case(drawn(heated), "missing_drift", "delay={'u': None}", has_rate(1, 0.3)),
    "A creeping mean": Case(
        of(RELAXATION, system={"x": "0.05*t - x"}), "time_dependence", "terms=['t']", has_rate(1, 1)
    ),
    "A periodic force": Case(
        of(RELAXATION, system={"x": "0.8*sin(1.3*t + 1) - x"}),
        "time_dependence",
        "period of 4.8",
        has_rate(1, 1),
        {"library": "polynomial"},
    ),
    "A step in the mean": Case(
        of(RELAXATION, system={"x": "sign(t - 90) - x"}),
        "time_dependence",
        "sign(t - ",
        has_rate(1, 1),
        {"library": "polynomial"},
    ),
    "A rate that follows a period": Case(
        of(RELAXATION, system={"x": "-(1 + 0.9*sin(2.3*t))*x"}, n=10_000),
        "time_dependence",
        "in the coefficient of 'x'",
        lambda fit: any(term.startswith("x*sin(2.") for term in fit.terms.term),
        {"library": "polynomial"},
    ),
    "Mains hum in the sensor": Case(
        drawn(lambda rng: hs.Series(relaxing(rng) + 0.1 * np.sin(2.2 * np.arange(5000)), dt=0.05)),
        "time_dependence",
        "period of 0.1428",
        has_rate(1, 1),
        {"library": "polynomial"},
    ),
    "Noise 0.9 √x": Case(
        of(SQUARE_ROOT),
        "state_dependent_noise",
        "noise=state",
        lambda fit: np.allclose(fit.diffusion([0.5, 2])[:, 0, 0], 0.9 * np.sqrt([0.5, 2]), rtol=0.1),
        {"noise": "diagonal"},
    ),
    "Noises that correlate by 0.8": Case(
        drawn(with_correlated_noise), "correlated_noise", "noise=full", has_parameter("G[y,x]", 0.8)
    ),
    "Runs whose noise differs fourfold": Case(
        drawn(lambda rng: unlike_runs(rng, noises=np.geomspace(0.5, 2, 8))),
        "runs_differ",
        "vary=['G[x]']",
        has_parameter("k", 1),
        DECAY,
    ),
    "Runs whose rate differs sixfold": Case(
        drawn(lambda rng: unlike_runs(rng, rates=np.geomspace(1, 6, 8))),
        "runs_differ",
        "vary=['k']",
        has_parameter("k", 6**0.5),
        DECAY,
    ),
    "Sixty jumps": Case(drawn(with_jumps), "heavy_tails", "jumps=True", has_rate(1, 1)),
    "Many small upward jumps": Case(
        drawn(lambda rng: with_jumps(rng, 300, rng.normal(0.6, 0.1, 300))),
        "poor_self_consistency",
        "jumps=True",
        has_rate(1, 1),
    ),
    "Outliers": Case(
        drawn(with_outliers), "heavy_tails", "error=contaminated", has_rate(1, 1), {"degree": 1, "error": "normal"}
    ),
    "An angle that wraps": Case(
        of(RELAXATION, wrapped, system={"x": "1"}, noise=0.5),
        "heavy_tails",
        "unwrap",
        lambda fit: abs(fit.drift([3.0])[0, 0] - 1) < 0.15,
        {"degree": 1},
        mend=lambda series: hs.Series(np.unwrap(series.values[0], axis=0), t=series.t[0]),
    ),
    "Three relaxation times of data": Case(drawn(lambda rng: hs.Series(relaxing(rng, 60), dt=0.05)), "too_short"),
    "Rows six relaxation times apart": Case(
        drawn(lambda rng: hs.Series(relaxing(rng, 1000, 6), dt=6)), "too_short", "as often"
    ),
    "x beside a measured 1 − x": Case(
        of(RELAXATION, with_complement), "confounded_terms", options={"likelihood": "euler"}
    ),
    "A shallow well that the data never left": Case(
        of(System({"x": "-x + x**3 - 0.05*x**5"}, noise=0.5, n=400, dt=0.05, runs=60, substeps=8), until_it_escapes),
        "unstable",
        options={"model": "physics", "physics": hs.Physics({"x": "k*(x**3 - x)"}, {"k": None})},
    ),
    "A double well, `degree=1`": Case(
        of(System({"x": "4*x - 4*x**3"}, noise=1, n=20_000, dt=0.05, substeps=4)),
        "poor_self_consistency",
        options={"degree": 1},
    ),
    "Half a turn of Van der Pol, `neural`": Case(of(VAN_DER_POL, n=70, dt=0.05), "uncertain_drift", options=NEURAL),
}
SOUND = {
    "Ornstein–Uhlenbeck": Case(of(RELAXATION)),
    "Ornstein–Uhlenbeck, 200 rows": Case(of(RELAXATION, n=200, dt=0.2)),
    "Ornstein–Uhlenbeck, 100 short runs": Case(of(RELAXATION, n=30, runs=100, start=2)),
    "Ornstein–Uhlenbeck, 6 long runs": Case(of(RELAXATION, n=1000, runs=6)),
    "Ornstein–Uhlenbeck, a row a relaxation time": Case(of(RELAXATION, n=2000, dt=1)),
    "Ornstein–Uhlenbeck, at random times": Case(of(RELAXATION, at_random_times)),
    "Ornstein–Uhlenbeck, sd 0.3": Case(of(RELAXATION, measurement(0.3), n=3000)),
    "Double well": Case(of(DOUBLE_WELL)),
    "Double well with rare switches": Case(of(DOUBLE_WELL, noise=0.35)),
    "Random walk": Case(of(System({"x": "0"}, substeps=1))),
    "Logistic growth, 5 runs": Case(of(System({"x": "x - x**2"}, noise=0.02, start=0.1, n=200, dt=0.05, runs=5))),
    "An input that acts at once": Case(drawn(lambda rng: heated(rng, late=0))),
    "A gene under a Hill law, without noise": Case(drawn(gene), options={"model": "physics", "physics": GENE}),
    "Correlated noise, `noise=full`": Case(drawn(with_correlated_noise), options={"noise": "full"}),
    "Van der Pol": Case(of(VAN_DER_POL)),
    "Van der Pol, `neural`": Case(of(VAN_DER_POL, n=2000, dt=0.05), options=NEURAL),
    "Lorenz": Case(of(LORENZ, substeps=8)),
    "Lorenz, G = 0.001": Case(of(LORENZ, noise=0.001, substeps=8)),
    "Noise 0.9 √x, `noise=state`": Case(of(SQUARE_ROOT), options={"noise": "state"}),
    "Van der Pol, sd 0.1, 20% NaN": Case(of(VAN_DER_POL, measurement(0.1, cells=0.8))),
    "Van der Pol, x alone, `order=2`": Case(
        of(VAN_DER_POL, measurement(0.02, states=1), noise=[0, 0.5], dt=0.05, n=2000), options={"order": 2}
    ),
}
CASES = FAULTY | SOUND


def advised_options(message):
    """Each set of options that a finding's message says to try, read as a user would type it."""
    found, (_, _, advice) = [], message.partition("Try ")
    for joint, name, text in re.findall(r"(^|, or | with )(\w+)=(\[.*?\](?=[,. ])|\{.*?\}|\w+)", advice):
        found += [{}] * (joint != " with ")
        found[-1][name] = text if re.fullmatch("[a-z_]+", text) else ast.literal_eval(text)
    return found


def trial(name, seed, follow=True):
    """The findings; whether the case's own is among them; and whether following it mends the fit, or None."""
    case, series = CASES[name], CASES[name].data(seed)
    findings = hs.fit(series, **case.options).diagnose()
    own = [each for each in findings if each.code == case.code and case.advice in each.message]
    if not (own and follow and case.is_right):
        return findings, bool(own), None
    advice = {} if case.mend else advised_options(own[0].message)[0]
    mended = hs.fit(case.mend(series) if case.mend else series, **case.options | advice)
    return findings, True, bool(case.is_right(mended)) and case.code not in [each.code for each in mended.diagnose()]
