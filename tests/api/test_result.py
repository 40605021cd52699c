import re

import numpy as np
import pandas as pd
import pytest
import sympy
import torch
import torchsde

import hybridsde as hs
from tests.cases import exact_ou, sampled


@pytest.fixture(scope="module")
def driven():
    """A fit with every ingredient: an input, time, physics, a sparse term and full noise."""
    series = sampled({"x": "y + 0.5*sin(t)", "y": "-4*sin(x) - y + 2*cos(3*t)"}, noise=0.3)
    t = series.t[0]
    physics = hs.Physics({"x": "y + a*sin(t)", "y": "-g*sin(x)"}, {"a": 0.5, "g": None}, bounds={"g": (0, None)})
    return hs.fit(hs.Series(series.values[0], t=t, inputs={"u": np.cos(3 * t)}), physics=physics, noise="full")


def printed_drift(fit):
    return sympy.Matrix([sympy.sympify(text) for text in re.findall(r"= \((.*)\) dt", str(fit))])


def test_printed_exported_torch_and_reloaded_models_agree(driven, tmp_path):
    x, point = np.array([[0.4, -0.7]]), {"x": 0.4, "y": -0.7, "u": 0.3, "t": 2.0}
    drift = driven.drift(x, t=2, inputs={"u": 0.3})
    np.testing.assert_allclose(np.array(driven.to_sympy().drift.subs(point), float).T, drift, rtol=1e-12)
    np.testing.assert_allclose(
        np.array(printed_drift(driven).subs(point | driven.parameters.value.to_dict()), float).T, drift, atol=2e-3
    )
    np.testing.assert_array_equal(np.array(driven.to_sympy().diffusion, float), driven.diffusion(x)[0])
    with torch.no_grad():
        sde = driven.sde.driven([0, 5], {"u": 0.3})
        np.testing.assert_allclose(sde.f(2.0, torch.tensor(x)), drift, rtol=1e-12)
        np.testing.assert_array_equal(sde.g(2.0, torch.tensor(x)), driven.diffusion(x))
    driven.save(tmp_path)
    loaded, t = hs.load(tmp_path), np.linspace(0, 1, 11)
    assert (str(loaded), loaded.to_latex()) == (str(driven), driven.to_latex())
    assert loaded.terms.equals(driven.terms) and loaded.parameters.equals(driven.parameters)
    np.testing.assert_allclose(*(fit.simulate(x, t, 3, inputs={"u": t}) for fit in (loaded, driven)), rtol=1e-12)


def test_simulation_agrees_with_torchsde(driven):
    t, count = np.linspace(1, 2, 5), 2000
    ours = driven.simulate([1, 0], t, count, inputs={"u": 3 * t})[:, -1]
    start = torch.tensor([[1.0, 0]] * count, dtype=torch.float64)
    noise = torchsde.BrownianInterval(
        1.0, 2.0, (count, 2), torch.float64, entropy=0, levy_area_approximation="space-time"
    )
    with torch.no_grad():
        theirs = torchsde.sdeint(driven.sde.driven(t, {"u": 3 * t}), start, [1.0, 2.0], noise, dt=1 / 64)[-1].numpy()
    assert np.all(np.abs(ours.mean(0) - theirs.mean(0)) < 4 * ours.std(0) * np.sqrt(2 / count))
    np.testing.assert_allclose(ours.std(0), theirs.std(0), rtol=4 / np.sqrt(count))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_torchsde_takes_the_module_as_it_is(lorenz_fit, dtype):
    path = torchsde.sdeint(lorenz_fit.sde, torch.ones(2, 3, dtype=dtype), [0.0, 0.05], dt=0.01)
    (gradient,) = torch.autograd.grad(path.sum(), lorenz_fit.sde.shift)
    assert gradient.abs().min() > 0


def test_the_print_has_the_digits_that_cancelling_terms_need():
    fit = hs.fit(hs.Series(sampled({"x": "x - x**3"}, noise=0.7, n=40_000).values[0] + 300, dt=0.01))
    assert float(printed_drift(fit)[0].subs("x", 300.5)) == pytest.approx(fit.drift(300.5).item(), abs=0.01)


def test_latex(lorenz_fit):
    assert re.search(r"\\mathrm\{d\}z &= \\left\(- 2\.6\d+ z \+ [\d.]+ x y\\right\)", lorenz_fit.to_latex())


def test_output_times_do_not_limit_the_accuracy():
    fit = hs.fit(exact_ou())
    ends = fit.simulate(0, [0, 20], paths=4000)[:, -1]
    expected = fit.parameters.value["G[x]"] ** 2 / (-2 * fit.terms.coefficient[0])
    assert ends.var() == pytest.approx(expected, rel=4 * np.sqrt(2 / 4000))


def test_seeds(lorenz_fit):
    first, again, other = (lorenz_fit.simulate([1, 1, 28], [0, 0.1], 130, seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([first[:, 1, 0], other[:, 1, 0]])) == 260


def test_diverged_paths_are_counted():
    series = sampled({"x": "x**2 - x"}, noise=0.2)
    fit = hs.fit(series, model="physics", physics=hs.Physics({"x": "x**2 - x"}))
    with pytest.warns(hs.FitWarning, match="1 of 2 paths diverged"):
        paths = fit.simulate([[0], [5]], np.linspace(0, 2, 21))
    assert np.isnan(paths[:, -1, 0]).tolist() == [False, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.drift([0, 0], inputs={"u": 0}), "Pass t="),
        (lambda fit: fit.drift([0, 0], t=0), "inputs are 'u'"),
        (lambda fit: fit.drift([0, 0, 0]), "states are 'x', 'y'"),
        (lambda fit: fit.simulate([0, np.nan], [0, 1]), "NaN"),
        (lambda fit: fit.simulate([0, 0], [1, 0]), "rise"),
        (lambda fit: fit.simulate([0, 0], [0, 1], inputs={"u": [1, 2, 3]}), "2 of them"),
        (lambda fit: fit.simulate([0, 0], np.arange(1000), 10**7), "fewer paths"),
        (lambda fit: fit.sde.f(0.0, torch.zeros(1, 2)), "driven"),
    ],
)
def test_mistakes_are_named(driven, call, message):
    with pytest.raises((hs.DataError, hs.ConfigError), match=message):
        call(driven)


def test_named_states_are_matched_by_name(lorenz_fit):
    frame = pd.DataFrame({"z": [20.0], "x": [1.0], "y": [2.0]})
    for x in (frame, frame.iloc[0], {"y": 2, "z": 20, "x": 1}):
        np.testing.assert_array_equal(lorenz_fit.drift(x), lorenz_fit.drift([1, 2, 20]))
