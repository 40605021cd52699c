import numpy as np
import pytest

from hybridsde.analysis.writing import as_text
from hybridsde.model.chain import StateChain
from hybridsde.model.drift import Drift
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.variables import Variables


def test_the_link_to_a_learned_state_is_printed():
    model = StateSpaceModel.of(Drift(StateChain([1.5], Variables.of(["x"], [], 1, ["h1"])), []))
    assert model.drift_at(np.array([[0.0], [2], [0]]))[0] == pytest.approx(3)
    assert as_text(model)[0] == "dx = (1.5*h1) dt"
