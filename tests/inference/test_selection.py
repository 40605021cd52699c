import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hybridsde as hs
from hybridsde.inference.subsets import Candidates, search
from tests.cases import FINDINGS, LORENZ_TERMS, assert_recovers, coefficients, exact_ou, lorenz, sampled


@pytest.mark.parametrize("seed", range(10))
def test_search_finds_the_best_of_all_subsets(seed):
    rng = np.random.default_rng(seed)
    columns = rng.normal(size=(30, 8)) + 2 * rng.normal(size=(30, 1))
    target = columns @ (rng.normal(size=8) * (rng.random(8) < 0.5)) + rng.normal(size=30)
    penalties = rng.uniform(3, 8, 8)

    def criterion(mask):
        chosen = columns[:, list(mask)]
        return np.sum((target - chosen @ np.linalg.lstsq(chosen, target)[0]) ** 2) + penalties @ mask

    scores = search(Candidates(columns, penalties, np.arange(8) // 3, columns[:, :0]), target, lambda x: x)
    assert tuple(j in min(scores, key=scores.get) for j in range(8)) == min(
        itertools.product([False, True], repeat=8), key=criterion
    )


@settings(max_examples=8)
@given(st.lists(st.integers(-9, 9), min_size=4, max_size=4))
def test_units_do_not_matter(lorenz_series, lorenz_fit, exponents):
    *units, clock = 10.0 ** np.array(exponents)
    x = lorenz_series.values[0]
    fit = hs.fit(hs.Series(x * units, dt=0.01 * clock))
    assert list(coefficients(fit)) == list(coefficients(lorenz_fit))
    np.testing.assert_allclose(fit.drift(x[:20] * units) * clock / units, lorenz_fit.drift(x[:20]), atol=1e-6)


def test_random_walks_have_no_terms():
    fit = hs.fit(hs.Series(np.random.default_rng(0).normal(size=(10_000, 3)).cumsum(axis=0), dt=0.01))
    assert fit.terms.empty
    assert str(fit).startswith("dx = (0) dt + ")


def test_a_state_far_from_zero():
    well = sampled({"x": "x - x**3"}, noise=0.7, n=40_000)
    x = np.linspace(-1.3, 1.3, 9)
    fit = hs.fit(hs.Series(well.values[0] + 300, dt=0.01))
    np.testing.assert_allclose(fit.drift(x + 300)[:, 0], x - x**3, atol=0.3)


def test_threshold_is_tuned():
    fit = hs.fit(lorenz(noise=0.03, scheme="euler", substeps=1), select="threshold")
    assert_recovers(fit, LORENZ_TERMS)
    assert 0 < fit.result.info.threshold < 1


@pytest.mark.filterwarnings(FINDINGS)
def test_a_given_threshold_cuts_in_the_users_units():
    series = sampled({"x": "-5*x + 0.3"}, noise=0.1)
    assert set(coefficients(hs.fit(series, degree=1, select="threshold", threshold=1))) == {("x", "x")}
    assert len(hs.fit(series, degree=1, select="threshold", threshold=0.1).terms) == 2


@pytest.mark.parametrize("select", ["search", "threshold", "none"])
@pytest.mark.filterwarnings(FINDINGS)
def test_keep_and_forbid(select):
    series = sampled({"x": "-x", "y": "-y"})
    found = coefficients(hs.fit(series, select=select, keep={"x": ["y*x", "sin(y)"]}, forbid={"y": ["y"]}))
    assert {("x", "x*y"), ("x", "sin(y)")} <= set(found)
    assert not {("y", "y"), ("y", "sin(y)")} & set(found)


def test_own_terms_with_time():
    series = sampled({"x": "-2*sin(x) + cos(2*t)"}, noise=1.5, n=20_000)
    fit = hs.fit(series, degree=1, terms=["sin(x)", "cos(x)", "cos(2*t)", "sin(2*t)"])
    assert_recovers(fit, {("x", "sin(x)"): -2, ("x", "cos(2*t)"): 1})


def test_dependent_terms_are_left_out():
    fit = hs.fit(exact_ou(), degree=1, terms=["2*x + 1", "sin(x)**2", "cos(x)**2"], select="none")
    assert fit.terms.term.tolist() == ["1", "x", "sin(x)**2"]


@pytest.mark.filterwarnings(FINDINGS)
def test_degree_is_lowered_aloud():
    with pytest.warns(hs.FitWarning, match="Lowered degree from 3 to 2"):
        hs.fit(lorenz(n=50), likelihood="trapezoid")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"terms": ["sin(q)"]}, "terms.*Unknown name 'q'"),
        ({"terms": ["log(x)"]}, r"'log\(x\)' is undefined"),
        ({"keep": {"q": ["x"]}}, "keep.*Unknown state 'q'"),
        ({"keep": {"x": ["x", "y", "x + y"]}}, "cannot be told"),
        ({"keep": {"x": ["x"]}, "forbid": {"x": ["x"]}}, "both keep and forbid"),
        ({"forbid": {"x": ["sin(x)"]}}, "not a candidate"),
        ({"degree": 40}, "Lower degree"),
        ({"degree": 1.5}, "whole number"),
        ({"degre": 2}, "Did you mean 'degree'"),
        ({"select": "best"}, "Unknown select 'best'"),
        ({"threshold": 0.1}, "select=threshold"),
        ({"model": "physics"}, "needs physics"),
    ],
)
def test_bad_options_are_named(lorenz_series, options, message):
    with pytest.raises(hs.ConfigError, match=message):
        hs.fit(lorenz_series, **options)
