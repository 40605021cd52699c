import numpy as np
import pytest
from scipy.optimize import minimize

import hybridsde as hs
from hybridsde.inference.selection.penalised import Block
from tests.cases import assert_recovers, blurred, coefficients, exact_ou, sampled

TRUTH = {("x", "y"): 1, ("y", "x"): -1, ("y", "y"): 2, ("y", "x**2*y"): -2}


@pytest.fixture(scope="module")
def series():
    return sampled("van_der_pol", parameters={"mu": 2}, noise=0.3, start=[2, 0], n=1500, dt=0.02)


@pytest.mark.parametrize(("l1", "l2"), [(0.5, 0), (5, 0), (5, 0.5), (50, 0.1)])
def test_the_dual_gives_the_terms_of_the_penalised_minimum(l1, l2):
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(40, 6)) + rng.normal(size=(40, 1))
    columns /= np.linalg.norm(columns, axis=0)
    target = columns @ [12, -6, 3, 0, 0, 0] + rng.normal(size=40)
    weights = 1 / np.abs(np.linalg.lstsq(columns, target)[0])

    def objective(parts):
        values = parts[:6] - parts[6:]
        return np.sum((columns @ values - target) ** 2) + 2 * l1 * np.tile(weights, 2) @ parts + l2 * values @ values

    parts = minimize(objective, np.ones(12), bounds=[(0, None)] * 12, tol=1e-14).x
    assert (
        Block.of(columns, columns[:, :0], target)._nonzero(l1, l2).tolist() == (parts[:6] + parts[6:] > 1e-5).tolist()
    )


@pytest.mark.parametrize(("select", "sd"), [("lasso", 0), ("elastic_net", 0), ("lasso", 0.05)])
def test_a_penalty_finds_the_terms_in_any_units(series, select, sd):
    scaled = hs.Series(blurred(series, sd).values[0] * 1e3, dt=0.02)
    fit = hs.fit(scaled, select=select, likelihood="filter" if sd else "trapezoid")
    assert_recovers(fit, TRUTH | {("y", "x**2*y"): -2e-6})


def test_ridge_is_the_normal_posterior_at_its_tuned_strength():
    series = exact_ou(n=1000)
    fit = hs.fit(series, select="ridge", likelihood="euler")
    x, rates = series.values[0][:-1, 0], np.diff(series.values[0][:, 0]) / 0.05
    design = np.vander(x, 4, increasing=True) * np.sqrt(0.05) / fit.parameters.value["G[x]"]
    gram = design.T @ design
    precision = gram + fit.result.info.path[-1]["l2"] * np.diag(gram.diagonal())
    expected = np.linalg.solve(precision, design.T @ rates * np.sqrt(0.05) / fit.parameters.value["G[x]"])
    assert fit.terms.coefficient.to_numpy() == pytest.approx(expected, abs=5e-3)
    assert fit.terms.stderr.to_numpy() == pytest.approx(np.sqrt(np.linalg.inv(precision).diagonal()), rel=0.02)


def test_ridge_shrinks_under_the_filter():
    series = blurred(exact_ou(n=600), 0.1)
    whole, shrunk = (hs.fit(series, select=select, likelihood="filter") for select in ("none", "ridge"))
    assert coefficients(whole).keys() == coefficients(shrunk).keys()
    assert (shrunk.terms.stderr < whole.terms.stderr).all()
