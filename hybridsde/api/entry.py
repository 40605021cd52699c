"""`hs.fit`, `hs.load` and `hs.compare`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from hybridsde.api import comparison, storage
from hybridsde.api.fit import Fit
from hybridsde.api.options import Options
from hybridsde.api.resolution import resolve_options
from hybridsde.api.running import run
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, DataError, require_known


def fit(series: Series, **options: Any) -> Fit:
    """Learn dh = [γ ∘ r(h, u, t) + C Θ(h, u, t) + f_θ(h, u)] dt + G dW from `series`.

    Keyword Args:
        model: `sparse` selects terms, `neural` trains a Bayesian network, and `hybrid` does one and then the
            other, each on top of any physics. `physics` fits the physics alone. `latent` trains a drift on a small
            state behind many channels.
        physics: an `hs.Physics`.
        library: `polynomial`; `wide`, for laws such as sin(x) or x/(K + x); or `auto`, which takes the wide one where
            it clearly wins. Giving `degree`, `terms` or `select` makes the default `polynomial`.
        degree, terms: the candidates: monomials up to this degree, and a list of more terms.
        keep, forbid: `{state: [terms]}` forced in or out.
        likelihood: `auto`, `euler`, `trapezoid`, `filter` or `particle`.
        select: `search`, `threshold`, `lasso`, `ridge`, `elastic_net` or `none`.
        threshold: the cut of `select="threshold"`; tuned unless given.
        noise: the form of G: `diagonal`, `scalar` or `full` if it is constant; `state` to select a polynomial
            for each variance; `none` for an ODE; or an `hs.Physics` or a torch module that gives G's diagonal.
            A law may name its sources of noise, as in `sqrt(k*A)*dW_decay`, and several states may share one.
        measurement_sd: one number, or one for each measured state as a list or by name; estimated unless given.
        order, hidden: 2 if only positions are measured; the names of states that only the physics knows, or
            how many states to learn without physics, or `auto`.
        observe: `{column: expression}` for what the columns measure. States that none shows are hidden.
        error: `normal`, `proportional`, `combined`, `lognormal`, `student`, `contaminated`, `poisson` or
            `negative_binomial`; or one a column.
        limits, resolution: `{column: (low, high)}`, at or past which a reading says only that; `{column: step}` if
            readings are rounded.
        exposure: the share of a step over which the sensor averages, or `fit`.
        initial: `{state: number, expression or (mean, sd)}`, at the time under the key `t` or else at the first row.
        events: `{state: input}` for doses, or a list of `{"when": condition, "set": {state: expression}}`.
        vary: the names of the parameters that differ among the runs. Those in an inner list have correlated effects.
        nonnegative: the states that cannot pass below zero, beside those whose noise vanishes there.
        adapt: which of `error`, `noise`, `limits` and `resolution` the data may overrule; by default those not given.
        horizon: the rows ahead for which the fit should be good. 1 is the likelihood.
        delay: `{input: time}` for inputs that act late; a time of None is estimated.
        input_curve: how inputs move between rows: `held`, `linear` or `spline`. `auto` lets the fit choose.
        jumps, memory: whether to look for jumps; 1 if the noise is an Ornstein–Uhlenbeck process, and not white.
        objective, rollout: `pac_bayes` or `empirical_bayes`; `marginal` or `sampled`.
        penalty: a function of the `sde` module that returns a scalar, added to the loss in training and validation.
        solver: `builtin`, `torchsde`, or a mapping with torchsde's `method` and `adjoint`.
        network: a mapping of `width`, `depth` and `time`, or a torch module of your own.
        trainer: a mapping of the arguments of Lightning's Trainer.
        training: a mapping of `lr`, `batch_size`, `window`, `draws`, `particles`, `delta`, `patience`, `held_out`,
            `optimizer` and `scheduler`.
        latent: a mapping of `size`, `frames`, `drift`, `horizon`, `pace`, `encoder` and `decoder`.
        seed: for every random draw.
        out, overwrite: a folder for the results, and whether they may replace another run's.

    A module, an optimiser, a scheduler, a callback or a logger may also be a mapping with Hydra's `_target_`.

    Raises:
        DataError, ConfigError, FitError: for bad data, a bad option, and a fit that failed.
    """
    if not isinstance(series, Series):
        raise DataError(
            f"fit needs a Series, not {type(series).__name__}. Use hs.Series(values, dt=...) or hs.read(path)."
        )
    return fit_with(series, resolve_options(options))


def fit_with(series: Series, options: Options, source: dict[str, Any] | None = None) -> Fit:
    """Fit as `fit` does, with options that are already checked.

    `source` holds the `data.*` keys that made the series.
    """
    if not options.is_trained:
        return Fit(run(series, options, source))
    from hybridsde.api.sde_module import SDEModule  # Lightning is slow to import

    return Fit(run(series, options, source, SDEModule))


def load(folder: str | os.PathLike[str], physics: Any = None, **modules: Any) -> Fit:
    """Open a model from `Fit.save` or from a run folder. Nothing that its files name is imported or run.

    Code is never saved. So pass again any torch module that the model was fitted with, or a `Fit` with a network that
    was its physics. A trained module may be a fresh one of its class: a copy of it gets the saved weights. The
    keywords of the `modules` are `network`, `noise`, `encoder` and `decoder`.
    """
    require_known("module", modules, ["network", "noise", "encoder", "decoder"])
    return Fit(storage.load(Path(folder).expanduser(), {"physics": physics, **modules}))


def compare(fits: Mapping[str, Fit], series: Series | None = None) -> pd.DataFrame:
    """Rank fits of the same data by BIC, the best first, on the rows that all of them score.

    Args:
        fits: `{name: fit}`.
        series: their data. Only loaded fits need it, and only if they scored different rows.

    Returns:
        A row for each name: `model`, `likelihood`, `parameters`, `rows`, `log_likelihood`, `bic`, `delta_bic`,
        `weight` (the share of exp(−BIC/2)), and the codes of the fit's `findings`.
    """
    if not isinstance(fits, Mapping) or not fits or not all(isinstance(each, Fit) for each in fits.values()):
        raise ConfigError("compare needs fits by name, as in hs.compare({'linear': a, 'cubic': b}).")
    return comparison.compare({name: each.result for name, each in fits.items()}, series)
