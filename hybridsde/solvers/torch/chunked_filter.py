"""The torch filter along a whole series, with the interface of the compiled one.

A step in torch costs nearly as much for one state as for a thousand. So the rows are cut into chunks that run side
by side, at first each from a rough guess, and then again from where the chunk before it ended, until no start
changes. A filter forgets its start, so that takes a few passes. If it never forgets, it takes a pass for each chunk.
Either way the result is that of reading the rows in order.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel
from hybridsde.model.observation import Innovations
from hybridsde.solvers.compiled.filter import Moments
from hybridsde.solvers.compiled.jumps import JumpInputs
from hybridsde.solvers.filter_inputs import FilterInputs
from hybridsde.solvers.torch.filter import Rows, State, Step, filter_steps
from hybridsde.solvers.torch.filter_model import FilterModel
from hybridsde.solvers.torch.jumps import components, jump_counts

_SIDE_BY_SIDE = 600  # chunks times lanes
_SHORTEST_CHUNK = 32
_BLOCK = 500_000  # rows times lanes that are held at once
_TOLERANCE = 1e-6  # of a state's sd


class TorchFilter:
    """As `solvers.compiled.filter.Filter`, for any model. It reads ahead of the rows that are asked for.

    Attributes:
        mean, covariance: of the state after the last row that was read, (d, lanes) and (d, d, lanes).
    """

    def __init__(
        self,
        model: StateSpaceModel,
        values: Array,
        inputs: FilterInputs,
        extents: Array | None = None,
        recording: bool = False,
    ) -> None:
        self.model, self.values, self.inputs, self.recording = model, values, inputs, recording
        self.of_observation = model.values_of(model.observation, values)
        self.parts = replace(FilterModel.of(model, values), zero_variances=inputs.zero_variances)
        self._jumps = JumpInputs.of(model, values, inputs) if model.jumps.states else None
        self.extents = np.tile(model.extent, (len(values), 1, 1)) if extents is None else extents
        self.moments = Moments.empty(len(inputs.measured) * recording, self.parts.size)
        process = self.parts.process.expand(len(values), -1, -1, -1)
        self._state = State(torch.zeros_like(process[..., 0]), torch.zeros_like(process), process)
        self._found, self._read = np.empty((0, 3, inputs.measured.shape[1], len(values))), 0

    @property
    def mean(self) -> Array:
        """The mean (d, lanes) after the last row."""
        return self._state.mean[:, 0].T.numpy()

    @property
    def covariance(self) -> Array:
        """The covariance (d, d, lanes) after the last row."""
        return self._state.covariance[:, 0].movedim(0, -1).numpy()

    def innovations(self, first: int, last: int) -> Innovations:
        """Read the rows from `first` up to `last`, which must follow those read before."""
        if last > self._read:
            stop = min(max(last, self._read + _BLOCK // len(self.values)), len(self.inputs.measured))
            self._found = np.concatenate([self._found, self._block(self._read, stop)])
            self._read = stop
        self._found = self._found[len(self._found) - (self._read - first) :]
        return Innovations(*np.moveaxis(self._found[: last - first], 1, 0))

    def advance(self, first: int, last: int) -> tuple[Array, Array]:
        """Filter these rows, and return the errors and variances of `Observation.as_normal`.

        Each is an array (scored measurements, lanes).
        """
        found, scored = self.innovations(first, last), self.inputs.scored[first:last]
        rows, observation = slice(first, last), self.model.observation
        errors, variances = self.inputs.as_normal(observation, found, self.of_observation, rows)
        if self._jumps:  # the error to which a normal gives the mixture's density
            counts = jump_counts(self._jumps, np.arange(first, last)[None, None], scored.shape[1])[:, 0].movedim(0, 2)
            ratios = components(counts, torch.tensor(found[0]), torch.tensor(found[1]))[0].logsumexp(-1).numpy()
            errors = np.where(counts[..., 0, 0] < 1, np.sqrt((errors**2 - 2 * variances * ratios).clip(0)), errors)
        return errors[scored], variances[scored]

    @torch.inference_mode()
    def _block(self, first: int, last: int) -> Array:
        """Return the innovations (rows, 3, columns, lanes) of these rows.

        Also moves the state on, and fills `moments`.
        """
        count = max(min(_SIDE_BY_SIDE // len(self.values), (last - first) // _SHORTEST_CHUNK), 1)
        length = -(-(last - first) // count)
        # The last chunk ends at the last row, and so may overlap the one before it.
        begins = np.minimum(np.arange(first, last, length), last - length)
        places = begins[:, None] + np.arange(length)
        rows, handovers = self._rows(places), np.diff(begins, append=last) - 1
        starts = State(*(part.repeat(1, len(begins), *[1] * (part.ndim - 2)) for part in self._state))
        guessed = rows.substeps.clone()
        guessed[:, 1:, 0] = 0
        found = _pass(self.parts, starts, rows._replace(substeps=guessed), self.recording)
        index, is_first = torch.arange(len(begins)), True
        while True:
            ends = State(*(found[name][:, index, handovers] for name in State._fields))
            again, is_first = _hand_over(starts, ends, is_first), False
            if not len(again):
                break
            own = State(*(part[:, again] for part in starts)), Rows(*(part[:, again] for part in rows))  # type: ignore[index]
            for name, part in _pass(self.parts, *own, self.recording).items():
                found[name][:, again] = part
        return self._finish(found, ends, places, first, last)

    def _finish(self, found: dict[str, Tensor], ends: State, places: Array, first: int, last: int) -> Array:
        lost = (~_is_finite(ends)).cumsum(1) > 0  # what follows a diverged chunk has no start
        for part in found.values():
            part[:, 1:][lost[:, :-1]] = np.nan
        self._state = State(*(found[name][:, -1:, -1] for name in State._fields))
        once = np.unique(places, return_index=True)[1]
        flat = {name: part.flatten(1, 2)[:, once].numpy() for name, part in found.items()}
        for name in Moments._fields if self.recording else ():
            getattr(self.moments, name)[first:last] = flat[name][0]
        return np.moveaxis(flat["innovations"], 0, -1)

    def _rows(self, places: Array) -> Rows:
        inputs, before = self.inputs, np.maximum(places - 1, 0)
        shared = [inputs.measured[places], inputs.forcing[before], inputs.change[before], inputs.forcing[places]]
        priors = np.moveaxis(inputs.priors(self.model, places.ravel(), self.values, self.extents), -1, 0)
        arrays = [*(each[None] for each in shared), inputs.substeps[places][None]]
        arrays.append(priors.reshape(len(priors), *places.shape, 2, -1))
        optional = (inputs.spline_coefficients, inputs.fires, inputs.shutter, inputs.edges)
        for each, rows in zip(optional, (before, before, places, places), strict=True):
            arrays.append(each[rows][None] if len(each) else np.empty((1, *places.shape, 0)))
        arrays.append(
            jump_counts(self._jumps, places[None], shared[0].shape[-1]) if self._jumps else arrays[0][..., :0]
        )
        return Rows(*map(torch.as_tensor, arrays))


def _pass(parts: FilterModel, starts: State, rows: Rows, recording: bool) -> dict[str, Tensor]:
    """Filter the chunks side by side.

    Each result is (lanes, chunks, rows, ...), under its name in `State` or `Moments`.
    """

    def named(step: Step) -> dict[str, Tensor]:
        mean, covariance, process = step.filtered
        found = {"mean": mean, "covariance": covariance, "process": process.expand_as(covariance)}
        if step.transition is not None:
            found |= {"predicted_mean": step.predicted.mean, "predicted": step.predicted.covariance}
            found["transition"] = step.transition
        return found | {"innovations": step.innovations}

    steps = list(map(named, filter_steps(parts, starts, rows, recording)))
    return {name: torch.stack([step[name] for step in steps], dim=2) for name in steps[0]}


def _hand_over(starts: State, ends: State, were_guessed: bool) -> Tensor:
    """Start each chunk from the end of the one before. Returns the chunks whose start has changed in any lane."""
    new, old = State(*(part[:, :-1] for part in ends)), State(*(part[:, 1:] for part in starts))
    sd = (new.covariance.diagonal(dim1=-2, dim2=-1).clamp(0) + (1e-9 * new.mean) ** 2).sqrt()
    moved = ((new.mean - old.mean).abs() > _TOLERANCE * sd).any(-1)
    moved |= ((new.covariance - old.covariance).abs() > _TOLERANCE * sd[..., None] * sd[..., None, :]).any((-2, -1))
    moved |= ((new.process - old.process).abs() > _TOLERANCE * new.process.abs()).any((-2, -1))
    # A chunk may have diverged only because its own start was wrong, so its end is not passed on.
    finite = _is_finite(new)
    changed = ((moved | were_guessed) & finite).any(0)
    for start, end in zip(old, new, strict=True):  # in all lanes alike, since their differences are derivatives
        start[changed & finite] = end[changed & finite]
    return changed.nonzero()[:, 0] + 1


def _is_finite(state: State) -> Tensor:
    return (state.mean.sum(-1) + state.covariance.sum((-2, -1))).isfinite()
