import numpy as np
import pandas as pd
import pytest

import hybridsde as hs
from tests.cases import exact_ou, lorenz
from tests.finding_cases import FAULTY, SOUND, trial

pytestmark = pytest.mark.filterwarnings("ignore::hybridsde.errors.FitWarning")


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_gives_its_finding_and_advice(name):
    findings, fired, _ = trial(name, seed=0, follow=False)
    assert fired, findings


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_fit_has_no_finding(name):
    assert trial(name, seed=0)[0] == []


@pytest.mark.parametrize(
    "name", ["A periodic force", "A step in the mean", "Noises that correlate by 0.8", "Sixty jumps"]
)
def test_following_the_advice_mends_the_fit(name):
    assert trial(name, seed=1)[2]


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
    fit = hs.fit(hs.Series(-np.log(table.Ca.to_numpy()), t=-table.Age_BP.to_numpy() / 1000), library="polynomial")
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
    fit = hs.fit(hs.read(real_data / "fish_school.csv", dt=0.12), likelihood="euler", library="polynomial")
    assert {"correlated_residuals", "state_dependent_noise"} <= {finding.code for finding in fit.diagnose()}


@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_wrong_noise_level_is_found(factor):
    series = exact_ou()
    assert "noise_level" in [each.code for each in hs.fit(series, noise=hs.Physics({"x": factor})).diagnose()]
    louder = hs.Series(series.values[0] * factor, t=series.t)
    assert "noise_level" in [each.code for each in hs.fit(series).diagnose(louder)]
