import gc
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import hybridsde as hs
from hybridsde.data.run import Run
from hybridsde.datasets.system import System
from hybridsde.solvers.compiled.filter import Filter
from hybridsde.solvers.filter_inputs import filter_inputs
from tests.cases import lorenz

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the suite runs in several processes
gc.set_threshold(100_000, 50, 100)  # Numba, SymPy and torch keep millions of objects, which each full collection walks


def compile_the_filter(stiff):
    model = replace(System({"x": "-x"}).model, stiff=stiff)
    run = Run(np.arange(3.0), np.zeros((3, 1)), np.zeros((3, 0)))
    Filter(model, model.repeated(1), filter_inputs(model, [run])).innovations(0, 3)


def pytest_sessionstart():
    """Two workers share compiled code on disk, but would both begin by compiling the same. So divide that work."""
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) == "gw0":
        compile_the_filter(stiff=False)
    elif worker == "gw1":
        lorenz(n=10)
        compile_the_filter(stiff=True)


@pytest.fixture(scope="session")
def lorenz_series():
    return lorenz(n=5000)


@pytest.fixture(scope="session")
def lorenz_fit(lorenz_series):
    return hs.fit(lorenz_series)


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("HYBRIDSDE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"the real measurements are not in {folder}; set HYBRIDSDE_DATA")
    return folder


@pytest.fixture(autouse=True, scope="module")
def without_pictures(request):
    """A run folder's pictures, in its report and for TensorBoard, take seconds. Only the tests of those need them."""
    with pytest.MonkeyPatch.context() as patch:
        if not getattr(request.module, "DRAWS_REPORTS", False):
            patch.setattr("hybridsde.api.report._with_data", lambda *_: [])
            patch.setattr("hybridsde.api.report._without_data", lambda *_: [])
        if "pytorch_lightning" in sys.modules and not getattr(request.module, "DRAWS_FORECASTS", False):
            patch.setattr("torch.utils.tensorboard.SummaryWriter.add_figure", lambda *_, **__: None)
        yield


@pytest.fixture
def unsimulated(monkeypatch):
    """Leave out the findings that come from simulations, which are slow in torch, for tests that ignore findings."""
    monkeypatch.setattr("hybridsde.analysis.diagnostics.checks._of_simulations", lambda *_: [])
