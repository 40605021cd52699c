"""The score by which fits are compared: a deviance plus itemised prior costs. Lower is better."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self


class Key(NamedTuple):
    """What a deviance is of. Scores compare only under one key.

    Attributes:
        density: `transition` for the closed forms, `filter`, or `forecast` for the error of forecasts.
        rows: how many rows it scores.
    """

    density: str
    rows: int


@dataclass(frozen=True)
class Score:
    """−2 ln of a likelihood times prior odds.

    Attributes:
        deviance: −2 ln L.
        costs: −2 ln of the prior odds, by what they are paid for. `search.costs` sets the prices.
    """

    key: Key
    deviance: float
    costs: Mapping[str, float] = field(default_factory=dict)

    @property
    def total(self) -> float:
        """The deviance plus the costs."""
        return self.deviance + float(sum(self.costs.values()))

    @property
    def cost_of_terms(self) -> float:
        """What it pays for the drift's terms, and for having any beyond the polynomials."""
        return self.costs.get("terms", 0) + self.costs.get("law", 0)

    def with_costs(self, **costs: float) -> Self:
        """Return this score with further costs, or with others of the same names."""
        return replace(self, costs={**self.costs, **costs})

    def __sub__(self, other: "Score") -> float:
        if self.key != other.key:
            raise ValueError(f"A score of {self.key} cannot be compared with one of {other.key}.")
        return self.total - other.total
