"""Every pair of options goes together, unless the manual's table says why it cannot."""

import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from scipy.signal import lfilter

import hybridsde as hs
from hybridsde.api.plan import problem_again, require_possible
from hybridsde.api.resolution import resolve_options
from hybridsde.api.specification import variables_of
from hybridsde.data.run import runs_of
from tests.cases import assert_parameters

pytestmark = pytest.mark.filterwarnings("ignore::hybridsde.errors.FitWarning")

RATE = hs.Physics({"x": "-k*x"}, {"k": None})
OPTIONS = {
    "model=hybrid": {"model": "hybrid"},
    "library=wide": {"library": "wide"},
    "likelihood=euler": {"likelihood": "euler"},
    "likelihood=filter": {"likelihood": "filter"},
    "likelihood=particle": {"likelihood": "particle"},
    "select": {"select": "lasso"},
    "noise=full": {"noise": "full"},
    "noise=state": {"noise": "state"},
    "noise=none": {"noise": "none"},
    "measurement_sd": {"measurement_sd": 0.1},
    "order=2": {"order": 2},
    "hidden=N": {"hidden": 1},
    "horizon": {"horizon": 10},
    "delay": {"delay": {"u": 0.2}},
    "input_curve=spline": {"input_curve": "spline"},
    "jumps": {"jumps": True},
    "memory": {"memory": 1},
    "observe": {"observe": {"x": "x"}},
    "error": {"error": "student"},
    "limits": {"limits": {"x": (-1, None)}},
    "resolution": {"resolution": {"x": 0.1}},
    "events": {"events": [{"when": "u > 58", "set": {"x": 0}}]},
    "exposure": {"exposure": 0.5},
    "initial": {"initial": {"x": 0}},
    "vary": {"vary": ["measurement_sd[x]"]},
}


def refusals_in_the_manual():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text(encoding="utf-8")
    table = page.split("## Options that do not go together")[1].split("\n## ")[0]
    rows = [
        [re.findall("`([^`]*)`", cell) for cell in line.split("|")[1:3]] for line in table.splitlines() if "|" in line
    ]
    return {frozenset((one, other)) for first, second in rows for one in first for other in second}


def is_refused(given):
    series = hs.Series(
        list(np.random.default_rng(0).normal(size=(2, 60, 1))), dt=0.1, inputs={"u": [np.arange(60.0)] * 2}
    )
    try:
        options = resolve_options(given)
        variables = variables_of(series.names, ["u"], options)
        variables = variables.with_memory(0.02) if options.memory else variables
        require_possible(problem_again(variables, runs_of(series, series.names, ["u"]), options), options)
    except hs.ConfigError:
        return True
    return False


def test_the_manual_lists_precisely_the_pairs_that_are_refused():
    pairs = [(a, b) for a, b in combinations(OPTIONS, 2) if not OPTIONS[a].keys() & OPTIONS[b].keys()]
    refused = {frozenset((a, b)) for a, b in pairs if is_refused(OPTIONS[a] | OPTIONS[b])}
    assert refused == {pair for pair in refusals_in_the_manual() if pair <= OPTIONS.keys()}


def saturating(delay=0, rate=1.0, rows=900, seed=0, keep=0.0):
    """dx = (u − rate·x − 2 tanh 3x) dt + noise. The input acts `delay` rows late, and the noise `keep`s that share."""
    rng = np.random.default_rng(seed)
    u, x = np.repeat(rng.normal(0, 2, rows // 30), 30), np.zeros(rows)
    noise = lfilter([1 - keep], [1, -keep], rng.normal(0, 0.1 * 0.005**0.5, 10 * rows)).reshape(rows, 10)
    for k in range(rows - 1):
        h = x[k]
        for push in noise[k]:
            half = h + 0.0025 * (u[max(k - delay, 0)] - rate * h - 2 * np.tanh(3 * h))
            h += 0.005 * (u[max(k - delay, 0)] - rate * half - 2 * np.tanh(3 * half)) + push
        x[k + 1] = h
    return x, u


@pytest.mark.parametrize(
    ("data", "options", "truth"),
    [
        ({"delay": 4}, {"delay": {"u": None}}, {"delay[u]": 0.2}),
        ({}, {"horizon": 10, "library": "wide"}, {}),
        ({"keep": 0.95}, {"memory": 1, "terms": ["tanh(g*x)"]}, {"memory_time[x]": 0.0975}),
    ],
)
def test_a_law_is_found_beside_another_option(data, options, truth):
    x, u = saturating(**data)
    fit = hs.fit(hs.Series(x, dt=0.05, inputs={"u": u}), **options)
    assert fit.result.model.drift.constants
    at = np.quantile(x, np.linspace(0.02, 0.98, 9))
    states = np.pad(at[:, None], [(0, 0), (0, options.get("memory", 0))])
    np.testing.assert_allclose(fit.drift(states, inputs={"u": 0})[:, 0], -at - 2 * np.tanh(3 * at), atol=0.2)
    assert_parameters(fit, truth)


def test_a_law_is_found_in_runs_that_differ():
    rates = np.array([0.5, 1, 2, 3])
    x, u = zip(*(saturating(rate=rate, rows=150, seed=seed) for seed, rate in enumerate(rates)), strict=True)
    series = hs.Series(list(x), dt=0.05, inputs={"u": list(u)})
    fit = hs.fit(series, physics=RATE, vary=["k"], degree=1, terms=["tanh(g*x)"])
    assert abs(abs(fit.parameters.value["g"]) - 3) < 4 * fit.parameters.stderr["g"]
    assert np.all(
        np.abs(fit.run_parameters.k - rates) < 4 * np.hypot(fit.run_parameters["stderr[k]"], fit.parameters.stderr["k"])
    )


@pytest.mark.parametrize("seed", [1, 2])
def test_terms_do_not_take_the_place_of_the_runs_differences(seed):
    rng, t = np.random.default_rng(seed), np.linspace(0, 10, 20)
    rates = rng.lognormal(-1, 0.5, 8)
    series = hs.Series([10 * np.exp(-k * t) + 0.01 * rng.normal(size=20) for k in rates], t=[t] * 8)
    fit = hs.fit(series, physics=RATE, noise="none", vary=["k"])
    assert fit.terms.empty
    np.testing.assert_allclose(fit.run_parameters.k, rates, rtol=0.02)
