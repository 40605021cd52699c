"""Every `Fit` can be pickled, as a process pool does with it, also after it has been used."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback

import hybridsde as hs
from tests.cases import exact_ou

SAVED = sorted((Path(__file__).parents[1] / "fixtures").glob("format_*/*/model.json"))


def assert_survives(fit):
    variables = fit.result.variables
    x, inputs = np.full((2, len(variables.states)), 0.3), dict.fromkeys(variables.inputs, 0.1)

    def answers(each):
        return each.drift(x, 0, inputs), each.diffusion(x, 0, inputs), each.simulate(x[0], [0, 0.1], 3, inputs=inputs)

    expected, _ = answers(fit), fit.sde  # which fill every cache
    copy = pickle.loads(pickle.dumps(fit))
    assert str(copy) == str(fit)
    for found, wanted in zip(answers(copy), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
    return copy


@pytest.mark.filterwarnings("ignore:torchsde has no jumps")
@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parents[1].name}-{path.parent.name}")
def test_a_loaded_fit(path):
    assert_survives(hs.load(path.parent))


@pytest.mark.filterwarnings("ignore::hybridsde.FitWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"terms": ["sin(x)", "abs(x)"], "keep": {"x": ["abs(x)"]}, "noise": "state"},
        {"model": "physics", "physics": hs.Physics({"x": "-k*tanh(x)"}, {"k": None}), "likelihood": "filter"},
        {"physics": torch.nn.Tanh()},
        {
            "model": "hybrid",
            "training": {"scheduler": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1), "lr": 0.01},
            "trainer": {"max_steps": 2, "callbacks": [LambdaCallback(on_train_end=lambda *_: None)]},
        },
    ],
    ids=["terms and a law", "filter", "a module", "lambdas in training"],
)
def test_a_new_fit_keeps_its_data_and_options(options):
    series = exact_ou(n=600)
    fit = hs.fit(series, **options)
    copy = assert_survives(fit)
    assert copy.diagnose(series) == fit.diagnose(series)
    assert copy.result.series is not None
    assert copy.result.options.training.lr == options.get("training", {}).get("lr")
