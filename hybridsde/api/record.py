"""What is kept of how a model was fitted."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Record:
    """Attributes:
    reason: why this likelihood was used.
    count: the number of steps that it scored.
    doubts: the warnings of the fit.
    sampling_step, start_time, start: of the data, as defaults for `hybridsde simulate`.
    """

    model: str
    likelihood: str
    reason: str
    count: int
    log_likelihood: float
    criterion: float
    threshold: float | None
    doubts: list[str]
    sampling_step: float
    start_time: float
    start: list[float]
