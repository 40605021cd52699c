"""Parameters that differ among the runs: random effects."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from hybridsde.arrays import Array
from hybridsde.model.parameters import Parameter
from hybridsde.model.part import Part, Saved, Surroundings


class RunVariation(Part, saved_as="run_variation"):
    """Each run has an independent normal *effect* on each of the `varying` parameters, with the sd `sd[name]`.

    The effect is on the logarithm of a parameter that cannot be negative. The model's own values are the medians.
    """

    def __init__(self, varying: Sequence[Parameter] = ()) -> None:
        self.varying = list(varying)
        self.parameters = [
            Parameter(
                f"sd[{each.name}]",
                each.spread,
                each.sd if each.spread else np.inf,
                low=0,
                role="effect_sd",
                generated=True,
            )
            for each in varying
        ]
        self.is_logarithmic = np.array([each.low >= 0 for each in varying], dtype=bool)

    def moved(self, medians: Array, effects: Array) -> Array:
        """Apply a run's `effects` to the `medians` (..., varying)."""
        values = np.where(self.is_logarithmic, medians * np.exp(effects * self.is_logarithmic), medians + effects)
        return np.clip(values, [each.low for each in self.varying], [each.high for each in self.varying])

    def slopes(self, values: Array) -> Array:
        """Return the derivative of a run's `values` by its effects."""
        return np.where(self.is_logarithmic, values, 1)

    def saved(self) -> Saved:
        return {"varying": [parameter.saved() for parameter in self.varying]}

    @classmethod
    def restored(cls, saved: Saved, surroundings: Surroundings) -> Self:
        return cls([Parameter(**arguments) for arguments in saved["varying"]])


NO_VARIATION = RunVariation()
