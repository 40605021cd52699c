import numpy as np
import pytest
import torch

import hybridsde as hs
from hybridsde.data.run import runs_of
from hybridsde.model.phase import HARMONICS, fourier_basis
from hybridsde.training.latent.start import start_from
from hybridsde.training.options import LatentOptions
from tests import wide

PACES = np.exp(np.linspace(-0.15, 0.15, 12))[np.random.default_rng(0).permutation(12)]
SHAPE = {"size": 2, "pace": True, "frames": 3}
QUICK = {"model": "latent", "degree": 1, "latent": SHAPE | {"horizon": 6}, "trainer": {"max_steps": 3}}


def start_for(series, source=None, **shape):
    runs = runs_of(series, series.names, [])
    return start_from(runs, tuple(series.names), LatentOptions.of(SHAPE | shape), source, 0)


def reading_error(codec, series, paces):
    """The scatter of ln p about a line through the readings of runs that the reader has not seen."""
    windows = start_for(series).windows
    rows = torch.cat([windows.trainable, windows.held_out])
    readings = codec.pace.reading(*codec.pace_cues(windows.states[rows])).numpy(force=True)
    truth = np.log(paces).repeat(len(series.t[0]))[rows]
    return np.std(truth - np.polyval(np.polyfit(readings, truth, 1), readings))


def test_the_fourier_basis_has_its_own_derivatives():
    phases = torch.linspace(-4, 4, 9, dtype=torch.float64)
    differences = (fourier_basis(phases + 1e-6)[0] - fourier_basis(phases - 1e-6)[0]) / 2e-6
    assert differences.shape == (9, 2 * HARMONICS + 1)
    np.testing.assert_allclose(fourier_basis(phases)[1], differences, atol=1e-6)


def test_runs_that_repeat_one_cycle_are_placed_by_a_phase_that_turns_evenly():
    codec = start_for(wide.rhythm(PACES)).codec
    windows = start_for(wide.rhythm([1.0] * 3, seed=1), pace=False).windows
    phases = codec.pace.phase(codec.pace_cues(windows.states[2:120])[1]).numpy(force=True)
    assert np.abs(np.diff(np.unwrap(phases))) == pytest.approx(wide.FREQUENCY * wide.DT, rel=0.25)
    assert reading_error(codec, wide.rhythm(PACES, seed=1), PACES) < 0.02


def test_runs_that_differ_in_amplitude_are_placed_by_their_states():
    def swings(seed):
        sizes = np.random.default_rng(seed).permutation(np.linspace(0.6, 1.4, 12))
        return hs.Series(np.array(wide.rhythm(PACES, seed=seed).values) * sizes[:, None, None], dt=wide.DT)

    codec = start_for(swings(0)).codec
    assert codec.pace.phase is None
    assert reading_error(codec, swings(1), PACES) < np.log(PACES).std() / 2


def test_a_transferred_encoder_does_not_change_the_measured_paces():
    source = start_for(wide.rhythm([1.0] * 4, seed=2), pace=False).codec
    source.projection[:, 0] += 2 * source.projection[:, 1]  # its cycle is now a thin ellipse, along which angles lurch
    np.testing.assert_array_equal(start_for(wide.rhythm(PACES), source).paces, start_for(wide.rhythm(PACES)).paces)


def test_a_reader_of_the_phase_is_saved(tmp_path):
    fit, history = hs.fit(wide.rhythm(PACES), **QUICK), wide.rhythm([1.1], n=3, seed=1)
    fit.save(tmp_path)
    loaded = hs.load(tmp_path)
    assert loaded.sde.codec.pace.phase is not None
    np.testing.assert_array_equal(*(each.forecast(history, [1, 2], 5).paths for each in (fit, loaded)))
