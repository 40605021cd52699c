import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import hybridsde as hs
from tests.cases import exact_ou, lorenz
from tests.finding_cases import (
    DECAY,
    FAULTY,
    RELAXATION,
    SOUND,
    advised_options,
    relaxing,
    trial,
    with_outliers,
)

pytestmark = pytest.mark.filterwarnings("ignore::hybridsde.errors.FitWarning")
FOLLOWED = ["A periodic force", "A step in the mean", "Noises that correlate by 0.8", "Sixty jumps"]


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_gives_its_finding_and_advice_that_mends_it(name):
    findings, fired, is_mended = trial(name, seed=0, follow=name in FOLLOWED)
    assert fired, findings
    assert is_mended or name not in FOLLOWED


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_fit_has_no_finding(name):
    assert trial(name, seed=0)[0] == []


def first_rows(series, rows):
    inputs = {name: [each[:rows] for each in runs] for name, runs in series.inputs.items()}
    return hs.Series([x[:rows] for x in series.values], t=[t[:rows] for t in series.t], inputs=inputs)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("Measurement error, under `trapezoid`", {"likelihood": "trapezoid"}, {"likelihood": "filter"}),
        ("A slow state left out", {"likelihood": "trapezoid"}, {"memory": 1, "likelihood": "auto"}),
        ("A slow state left out", {"observe": {"x": "x"}}, {"order": 2}),
        ("An oscillator's position alone", DECAY, None),
        ("Noise 0.9 √x", {"horizon": 5}, None),
        ("Noise 0.9 √x", DECAY, {"model": "sparse"}),
        ("Noises that correlate by 0.8", {"likelihood": "trapezoid"}, {"noise": "full"}),
        ("Sixty jumps", {"likelihood": "trapezoid"}, {"jumps": True, "likelihood": "auto"}),
        ("Sixty jumps", {"exposure": 0.3}, None),
        ("An input that acts 12 rows late", {}, {"delay": {"u": None}}),
        ("Three relaxation times of data", {"forbid": {"x": ["1"]}}, None),
        ("Three relaxation times of data", {}, {"keep": {"x": ["1", "x"]}}),
    ],
)
def test_no_advice_is_refused_beside_other_options(name, options, expected):
    series, options = first_rows(FAULTY[name].data(0), 800), options if options is DECAY else {"degree": 1} | options
    findings = hs.fit(series, **options).diagnose()
    advised = [changes for finding in findings for changes in advised_options(finding.message)]
    assert findings
    assert expected is None or expected in advised
    for changes in advised:
        assert changes.items() <= hs.fit(series, **options | changes).result.options.settings().items()


def test_advice_keeps_what_the_options_already_say():
    rng = np.random.default_rng(0)
    values = np.column_stack([with_outliers(rng).values[0][:600, 0], np.exp(relaxing(rng, 600, 0.1, noise=0.2))])
    values[300, 0] += 6
    findings = hs.fit(hs.Series(values, dt=0.1), degree=1, error={"y": "lognormal"}).diagnose()
    assert advised_options(findings[0].message) == [{"error": {"y": "lognormal", "x": "contaminated"}}]
    (finding,) = hs.fit(FAULTY["A creeping mean"].data(0), terms=["abs(x)"]).diagnose()[:1]
    assert advised_options(finding.message) == [{"terms": ["abs(x)", "t"]}]


def test_a_seasonal_growth_rate_is_named(real_data):
    series = hs.Series(pd.read_csv(real_data / "enso.csv").iloc[:, 1:].to_numpy(), dt=1 / 12, names=["T", "h"])
    physics = hs.Physics({"T": "R*T + F1*h", "h": "-F2*T - eps*h"}, dict.fromkeys(["R", "F1", "F2", "eps"]))
    finding, *_ = hs.fit(series, model="physics", physics=physics, noise="full", exposure=1).diagnose()
    assert "T*sin(6.28" in finding.message


@pytest.mark.parametrize(
    ("system", "term"),
    [
        ({"x": "-(1 + 0.9*sin(2.3*t))*(x - 300)"}, r"\(x - (300|299.9|300.1)\)\*sin\(2\.(29|30)"),
        ({"x": "300 - x + 1.5*sin(0.7*t)*(y - 300)", "y": "300 - y"}, r"\(y - [\d.]+\)\*sin\(0\.(69|70)"),
    ],
)
def test_a_periodic_coefficient_is_named_far_from_the_origin_and_with_a_mean_of_zero(system, term):
    series = replace(RELAXATION, system=system, start=[300] * len(system), n=12_000, substeps=2).sample()
    finding, *_ = hs.fit(series, degree=1).diagnose()
    assert re.search(term, finding.message)


def test_a_fit_that_beats_white_noise_is_not_called_unrelated():
    rng, t = np.random.default_rng(0), np.arange(9.0)
    spoiled, times = relaxing(rng, 600, 0.2), np.sort(rng.uniform(0, 600, 300))
    spoiled[300] += 300
    forced = {"model": "physics", "physics": hs.Physics({"x": "a*cos(t)"}, {"a": None})}
    for series, options in [
        (hs.Series(3 * t + 0.1 * rng.normal(size=9), t=t), {}),
        (hs.Series(spoiled, dt=0.2), {"error": "student", "degree": 1}),
        (hs.Series(np.sin(times) + 0.1 * rng.normal(size=300), t=times), forced),
    ]:
        assert not [each for each in hs.fit(series, **options).diagnose() if "unrelated" in each.message]


def test_a_jump_is_placed_in_its_run():
    runs = [exact_ou(n=500, seed=seed).values[0] for seed in range(3)]
    runs[1][200:] += 5 * np.exp(-0.05 * np.arange(300))[:, None]
    (finding,) = hs.fit(hs.Series(runs, dt=0.05), likelihood="trapezoid").diagnose()
    assert "t = 10 in run 2" in finding.message


def test_bands_that_do_not_cover_are_found():
    louder = hs.Series(exact_ou(seed=1).values[0] * 1.6, dt=0.05)
    assert "poor_coverage" in [finding.code for finding in hs.fit(exact_ou()).diagnose(louder)]


def test_the_ice_core_switches_more_often_than_its_fit(real_data):
    table = pd.read_csv(real_data / "ngrip.csv", comment="#").query("27_000 <= Age_BP <= 59_500")[::-1]
    fit = hs.fit(
        hs.Series(-np.log(table.Ca.to_numpy()), t=-table.Age_BP.to_numpy() / 1000), library="polynomial", adapt=[]
    )
    assert any("values 34 times" in finding.message for finding in fit.diagnose())


def test_a_serious_finding_is_a_warning_with_a_next_step_and_is_saved(tmp_path):
    series = exact_ou()
    series.values[0][1234] = 9
    with pytest.warns(hs.FitWarning, match=r"at t = 61\.7.*replace them by NaN\. \[heavy_tails\]"):
        fit = hs.fit(series, likelihood="trapezoid")
    fit.save(tmp_path)
    assert hs.load(tmp_path).diagnose() == fit.diagnose() == fit.diagnose(series)


def test_an_outlier_is_found_between_the_sampled_blocks_of_long_data():
    series = exact_ou(n=200_000)
    series.values[0][100_123] += 4
    (finding,) = hs.fit(series, likelihood="trapezoid").diagnose()
    assert "5006.15" in finding.message


def test_a_small_effect_is_no_finding_however_certain():
    """The noise varies by a fifth, which 50,000 steps put beyond any doubt."""
    rng = np.random.default_rng(0)
    steps = rng.normal(size=50_000) * np.repeat([1, 1.2], 25_000)
    assert hs.fit(hs.Series(steps.cumsum(), dt=1)).diagnose() == []


def test_new_data_can_be_checked(lorenz_fit):
    assert lorenz_fit.diagnose(lorenz(n=2000, seed=1)) == []
    faster = hs.Series(lorenz(n=2000, seed=1).values, dt=0.008)
    assert "missing_drift" in [finding.code for finding in lorenz_fit.diagnose(faster)]


def test_a_term_that_is_a_sum_of_others_is_named():
    (finding,) = hs.fit(exact_ou(), terms=["1 - x"]).diagnose()
    assert finding.code == "confounded_terms"
    assert "'x' from '1', '1 - x'" in finding.message


def test_a_state_beside_its_exact_complement_is_a_conserved_sum():
    x = exact_ou().values[0]
    with pytest.warns(hs.FitWarning) as caught:
        fit = hs.fit(hs.Series(np.hstack([x, 1 - x]), dt=0.05))
    assert any("x + y = 1 is conserved" in str(each.message) for each in caught)
    assert fit.drift([0.5, 0.5])[0] == pytest.approx([-0.5, 0.5], abs=0.15)


def test_the_fish_school_has_correlated_residuals(real_data):
    fit = hs.fit(hs.read(real_data / "fish_school.csv", dt=0.12), likelihood="euler", library="polynomial", adapt=[])
    assert {"correlated_residuals", "state_dependent_noise"} <= {finding.code for finding in fit.diagnose()}


@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_wrong_noise_level_is_found(factor):
    series = exact_ou()
    assert "noise_level" in [each.code for each in hs.fit(series, noise=hs.Physics({"x": factor})).diagnose()]
    louder = hs.Series(series.values[0] * factor, t=series.t)
    assert "noise_level" in [each.code for each in hs.fit(series).diagnose(louder)]
