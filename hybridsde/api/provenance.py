"""The way back from a `Fit` to its data and its options, for what needs them again."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hybridsde.api.options import Options
from hybridsde.data.run import Run, runs_of
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, DataError
from hybridsde.model.equations import Term
from hybridsde.symbolic.notation import to_text

if TYPE_CHECKING:
    from hybridsde.api.result import Fit

_CARRIED = ("degree", "terms", "keep", "forbid", "noise", "measurement_sd", "seed")


def signature(runs: list[Run]) -> list[float]:
    """Tells data apart, but survives a trip through a text file."""
    stride = sum(map(len, runs)) // 100_000 + 1
    sizes = sum(np.nansum(np.abs(np.hstack([run.values[::stride], run.inputs[::stride]])), axis=0) for run in runs)
    return [float(sum(run.t[-1] - run.t[0] for run in runs)), *np.ravel(sizes).tolist()]


def series_of(fit: "Fit", series: Series | None, purpose: str) -> Series:
    if (series := fit._series if series is None else series) is None:
        raise DataError(f"A saved model does not hold its data, which {purpose} needs. Pass it as series=.")
    return series


def refuse_latent(fit: "Fit", purpose: str) -> None:
    if fit._model.codec:
        raise ConfigError(
            f"model=latent has no measured states, which {purpose} needs. To study the latent ones as if they were, "
            "fit a Series of fit.smooth(series).mean."
        )


def is_own(fit: "Fit", runs: list[Run]) -> bool:
    expected = fit._info.signature
    return not expected or np.allclose(signature(runs), expected, rtol=1e-4, atol=0)


def own_series(fit: "Fit", series: Series | None, purpose: str) -> tuple[Series, list[Run]]:
    """The data that `fit` was fitted to."""
    series = series_of(fit, series, purpose)
    runs = runs_of(series, fit._variables.measured, fit._variables.inputs)
    if not is_own(fit, runs):
        raise DataError(
            f"This is not the data that the model was fitted to, which {purpose} needs. Give that, or fit again."
        )
    return series, runs


def options_of(fit: "Fit", **changes: Any) -> Options:
    """Those of a sparse fit with the physics, the likelihood and the candidates of `fit`."""
    variables, settings = fit._variables, fit._info.settings or {"noise": fit._equations.noise.kind}
    fixed = {
        "physics": fit._equations.drift.known.physics,
        "likelihood": fit._info.likelihood,
        "order": variables.order,
        "hidden": variables.hidden,
    }
    return Options.of({key: settings[key] for key in _CARRIED if key in settings} | fixed | changes)


def same_options(fit: "Fit") -> Options:
    """Those that `fit` was asked for, less any objects, such as Lightning callbacks, that settings only name."""
    settings = dict(fit._info.settings or {"model": fit._info.model, "likelihood": "auto"})
    if "trainer" in settings:
        settings["trainer"] = {key: value for key, value in settings["trainer"].items() if "'<" not in repr(value)}
    return options_of(fit, **{key: value for key, value in settings.items() if key != "physics"})


def exactly(fit: "Fit", terms: list[Term]) -> dict[str, Any]:
    """The options that allow these terms and no others."""
    states = fit._variables.states
    keep = {state: [to_text(term.expression) for term in terms if term.state == i] for i, state in enumerate(states)}
    return {
        "degree": 0,
        "terms": (),
        "keep": keep,
        "forbid": {state: ["1"] for state in states if "1" not in keep[state]},
    }
