"""The one check of a latent model: whether its state is large enough for the channels."""

import numpy as np

from hybridsde.analysis.finding import Finding
from hybridsde.data.run import Run
from hybridsde.errors import DataError
from hybridsde.model.observation import Observation

_LEFT_OUT = 0.1  # of the channels' variance


def findings(decoder: Observation, runs: list[Run]) -> list[Finding]:
    """Check whether the latent state is too small.

    Measurement error is new in each row, so what decoding leaves and yet persists is motion that the state lacks.
    """
    codec = decoder.encoder
    spread, usable = codec.spread[: len(codec.channels)].numpy(), [run for run in runs if len(run) > codec.frames]
    errors = [(run.values - decoder.mean(decoder.read(run)[0], np.empty(0))) / spread for run in usable]
    # Rows further apart than the encoder reads share none of its error.
    products = np.concatenate([np.empty(0), *((e[codec.frames :] * e[: -codec.frames]).ravel() for e in errors)])
    if np.isnan(products).all():
        raise DataError(f"A diagnosis needs more than the {codec.frames} rows that the encoder reads. Give more.")
    message = (
        f"{np.nanmean(products):.0%} of a typical channel's variance is motion that the latent state leaves out, "
        "and that forecasts treat as measurement error. Try a larger latent.size."
    )
    return [Finding("latent_size", message, serious=False)] if np.nanmean(products) > _LEFT_OUT else []
