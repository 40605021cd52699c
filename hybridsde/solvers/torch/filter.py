"""The continuous-discrete extended Kalman filter in torch: differentiable, and for parts without a formula.

It takes the same steps as `solvers.compiled.filter`, whose `prediction` and `update` give the mathematics. Tensors
lead with lanes, which differ in their parameters, and n stretches of rows, which run side by side.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybridsde.arrays import Array
from hybridsde.model.model import StateSpaceModel
from hybridsde.solvers.schedule import Schedule
from hybridsde.solvers.schemes import SCHEMES
from hybridsde.solvers.torch.exponential import exponential_step
from hybridsde.solvers.torch.filter_model import FilterModel
from hybridsde.solvers.torch.jumps import components

_INSTANT = 1e-6  # of an exposure: a first row has no past, so its averages are those of a moment
_NARROW, _FAR = 1e-3, 30  # as in `solvers.compiled.update`


class State(NamedTuple):
    """The mean (lanes, n, d) and covariance (lanes, n, d, d), and the G Gᵀ (lanes, n, d, d) of the last substep."""

    mean: Tensor
    covariance: Tensor
    process: Tensor


class Rows(NamedTuple):
    """Stretches of data. Each tensor leads with (lanes or 1, n, rows).

    Attributes:
        measured: the columns, NaN where missing.
        before, change: the inputs and time at the row before, and their change from there.
        forcing: the inputs and time at the row.
        substeps: those that lead to the row. At 0 the state restarts from `prior`, or stands still without one.
        prior: the means and then the variances, (..., 2, d).
        spline_coefficients: of smooth inputs since the row before, (..., 2, inputs + 1); else none or empty.
        fires: marks the events that follow the row before, (..., events); or none.
        shutter, edges: as in `FilterInputs`; or none or empty, if no row was added and no measurement is an interval.
        jumps: as `jump_counts` gives them; or none or empty.
    """

    measured: Tensor
    before: Tensor
    change: Tensor
    forcing: Tensor
    substeps: Tensor
    prior: Tensor | None = None
    spline_coefficients: Tensor | None = None
    fires: Tensor | None = None
    shutter: Tensor | None = None
    edges: Tensor | None = None
    jumps: Tensor | None = None


class Step(NamedTuple):
    """What the filter finds at one row.

    Attributes:
        innovations: (lanes, n, 3, columns), as the fields of `Innovations`; 0, 1, 0 for a missing value.
        transition: the linearised map from the row before, if it is recorded; zero at a restart.
    """

    predicted: State
    filtered: State
    innovations: Tensor
    transition: Tensor | None


def filter_steps(model: FilterModel, state: State, rows: Rows, recording: bool = False) -> Iterator[Step]:
    """Read the rows one by one, from the `state` at the row before the first."""
    d, counts = model.states, rows.substeps.amax((0, 1)).tolist()
    restarts = (rows.substeps == 0).any(1).any(0).tolist()
    for k, most in enumerate(counts):
        before, change, substeps = rows.before[:, :, k], rows.change[:, :, k], rows.substeps[:, :, k, None]
        moves, flow = substeps > 0, _identity(state) if recording else None
        dt = change[..., -1:] * moves
        spline, fires, shutter, edges, jumps = (
            each[:, :, k] if each is not None and each.numel() else None
            for each in (rows.spline_coefficients, rows.fires, rows.shutter, rows.edges, rows.jumps)
        )
        for event in [] if fires is None else fires.any(1).any(0).nonzero()[:, 0].tolist():
            state, flow = _event(model, state, flow, event, before, fires[..., event, None] & moves)  # type: ignore[index]
        lasts = dt > 0
        begun = before.where(moves, rows.forcing[:, :, k])
        forcing_at = partial(_forcing_at, begun, change, spline, lasts / dt.where(lasts, 1))
        until, span = (0 * dt, dt) if shutter is None else shutter.split(1, -1)
        window = span if model.fills_intervals else torch.minimum(model.exposure, span)
        opened = torch.minimum(window - until, dt).clamp(0)
        state, flow = _predict(model, state, flow, forcing_at, 0 * dt, dt - opened, substeps, most)
        if rows.prior is not None and restarts[k]:
            state, flow = _restart(state, flow, rows.prior[:, :, k], moves)
        if model.size > d:  # the shutter opens: integrate the signals, and divide by the time
            opened, stands = opened.where(moves, _INSTANT * model.exposure), moves & ~lasts
            state, flow = _rescale(state, flow, d, (stands | (window - until > dt * (1 + 1e-9))).to(dt))
            state, flow = _predict(model, state, flow, forcing_at, dt - opened, opened, substeps.clamp(1), max(most, 1))
            steps = torch.nn.functional.pad(dt.new_tensor(model.count_steps), (d, 0))
            times = steps.where(steps > 0, window).where(moves, opened)
            state, flow = _rescale(state, flow, d, 1 / times.where(~stands & (until == 0), 1))
        predicted, state, found = _update(model, state, rows.measured[:, :, k], edges, jumps, rows.forcing[:, :, k])
        yield Step(predicted, state, found, flow)


@torch.inference_mode()
def predict_lanes(model: StateSpaceModel, values: Array, inputs: Schedule, row: int, arrays: Sequence[Array]) -> None:
    """Move on to a `row` as the compiled filter does, in its mean, covariance, `process` and `least`.

    The rows of `values` share the lanes evenly.
    """
    *views, least = (torch.from_numpy(each).movedim(-1, 0).unflatten(0, (len(values), -1)) for each in arrays)
    parts, d = FilterModel.of(model, values), len(model.variables.states)
    before, own, unread = slice(row - 1, row), slice(row, row + 1), np.full((1, len(model.measured)), np.nan)
    tables = [unread, inputs.forcing[before], inputs.change[before], inputs.forcing[own], inputs.substeps[own]]
    tables += [np.empty((1, 0)), inputs.spline_coefficients[before], inputs.fires[before], inputs.shutter[own]]
    rows = Rows(*(torch.tensor(each[None, None]) for each in tables))
    (step,) = filter_steps(replace(parts, least=least[:, :1, :d, :d]), State(*views), rows)
    for view, found in zip(views, step.predicted, strict=True):
        view.copy_(found)


def _forcing_at(before: Tensor, change: Tensor, spline: Tensor | None, per_time: Tensor, elapsed: Tensor) -> Tensor:
    """Interpolate the inputs and time, at the time `elapsed` since the row before."""
    share = elapsed * per_time
    if spline is not None:
        change = change + (1 - share) * (spline[..., 0, :] + share * spline[..., 1, :])
    return before + share * change


def _identity(state: State) -> Tensor:
    return torch.ones_like(state.mean).diag_embed()


def _points(mean: Tensor, forcing: Tensor) -> Tensor:
    return torch.cat([mean, forcing.expand(*mean.shape[:2], -1)], dim=-1)


def _predict(
    model: FilterModel,
    state: State,
    transition: Tensor | None,
    forcing_at: Callable[[Tensor], Tensor],
    begin: Tensor,
    length: Tensor,
    substeps: Tensor,
    most: int,
) -> tuple[State, Tensor | None]:
    """Move on by `length` in `substeps` steps, from `begin` after the row before."""
    mean, covariance, process = state
    step, identity = length / substeps.clamp(1), _identity(state)
    stages = SCHEMES["euler" if model.takes_euler_steps else "rk4"].tolist()
    for substep in range(most):
        h = step * (substep < substeps) if substep else step  # a stretch that needs fewer substeps waits
        if model.stiff:
            points = _points(mean, forcing_at(begin + (substep * step + h / 2).where(substep < substeps, 0)))
            rates, jacobian, _, process = model.linearised(points, covariance)
            move, flow, added = exponential_step(rates, jacobian, process, h)
            mean, covariance = mean + move, flow @ covariance @ flow.mT + added
            transition = None if transition is None else flow @ transition
            continue
        wide_h, begun, slope = h[..., None], mean, mean
        midway = covariance if model.takes_euler_steps else covariance + wide_h / 2 * process
        for stage, (along, weight) in enumerate(stages):
            trial = torch.addcmul(begun, h, slope, value=along) if along else begun
            points = _points(trial, forcing_at(begin + (substep * step + along * h).where(substep < substeps, 0)))
            if stage == len(stages) // 2:
                slope, jacobian, curvature, noise = model.linearised(points, midway)
                mean = torch.addcmul(mean, h, curvature)
            else:
                slope = model.rates(points, midway)
            mean = torch.addcmul(mean, h, slope, value=weight)
        process = noise if model.has_constant_noise else noise.where(wide_h > 0, process)
        if model.takes_euler_steps:
            flow = identity + wide_h * jacobian
            covariance = flow @ covariance @ flow.mT + wide_h * process
        else:
            half, sixth = wide_h / 2 * jacobian, wide_h / 6 * process
            root = identity + half + half @ half / 2
            covariance = root @ (root @ (covariance + sixth) @ root.mT + 4 * sixth) @ root.mT + sixth
            flow = root if transition is None else root @ root
        covariance = (covariance + covariance.mT) / 2
        transition = None if transition is None else flow @ transition
    return State(mean, covariance, process), transition


def _event(
    model: FilterModel, state: State, transition: Tensor | None, event: int, forcing: Tensor, fires: Tensor
) -> tuple[State, Tensor | None]:
    """Map the state by an `event` wherever that `fires`, linearised at the mean."""
    mean, slopes = model.after_event(event, _points(state.mean, forcing))
    flow = slopes.where(fires[..., None], _identity(state))
    mapped = State(mean.where(fires, state.mean), flow @ state.covariance @ flow.mT, state.process)
    return mapped, None if transition is None else flow @ transition


def _restart(state: State, transition: Tensor | None, prior: Tensor, moves: Tensor) -> tuple[State, Tensor | None]:
    mean, variances = torch.nn.functional.pad(prior, (0, state.mean.shape[-1] - prior.shape[-1])).unbind(-2)
    covariance = state.covariance.where(moves[..., None], variances.diag_embed())
    restarted = State(state.mean.where(moves, mean), covariance, state.process)
    return restarted, None if transition is None else transition.where(moves[..., None], 0)


def _rescale(state: State, transition: Tensor | None, first: int, factor: Tensor) -> tuple[State, Tensor | None]:
    """Multiply the states from `first` on by `factor`."""
    factors = factor.where(torch.arange(state.mean.shape[-1], device=factor.device) >= first, 1)
    covariance = state.covariance * factors[..., None] * factors[..., None, :]
    scaled = State(state.mean * factors, covariance, state.process)
    return scaled, None if transition is None else transition * factors[..., None]


def _update(
    model: FilterModel, state: State, measured: Tensor, edges: Tensor | None, jumps: Tensor | None, forcing: Tensor
) -> tuple[State, State, Tensor]:
    """Take in one row, a scalar measurement at a time. The signals are linearised at the predicted mean.

    Returns the prediction with any jump that is then expected, the filtered state, and the innovations.
    """
    (mean, covariance, process), predicted, found = state, state, []
    signals, slopes = model.sensed(_points(mean, forcing)) if min(model.direct) < 0 else (mean, covariance)
    seen, values = ~measured.isnan(), measured.nan_to_num()
    for i, shown in enumerate(model.direct):
        if shown >= 0:
            signal, cross, v = mean[..., shown], covariance[..., shown], covariance[..., shown, shown]
        else:
            slope = slopes[..., i, :]
            signal = signals[..., i] + (slope * (mean - state.mean)).sum(-1)
            cross = (covariance * slope[..., None, :]).sum(-1)
            v = (cross * slope).sum(-1).clamp(0)
        here, noise = seen[..., i], model.error_variance(i, values[..., i], signal, v)
        error, variance = (values[..., i] - signal).where(here, 0), (v + noise).where(here, 1)
        reach = None if edges is None else edges[..., i, :] - measured[..., i, None]
        score, precision, kept = _condition(model.mixture(i), reach, error, v.where(here, 1), noise.where(here, 1))
        is_own, widening = torch.arange(mean.shape[-1], device=mean.device) == shown, None
        if jumps is not None and (can_jump := here & (jumps[..., i, 0, 0] < 1)).any():
            logs, scores, precisions = components(jumps[..., i, :, :], error, variance)
            shares, along = logs.softmax(-1), is_own * can_jump[..., None]
            score = (shares * scores).sum(-1).where(can_jump, score)
            precision = ((shares * (precisions - scores**2)).sum(-1) + score**2).where(can_jump, precision)
            kept, mean = (noise * precision).where(can_jump, kept), mean + along * (error - variance * score)[..., None]
            widening = (along * (noise * (1 - variance * precision))[..., None]).diag_embed()
            shift, added = (along * (shares * jumps[..., i, j, :]).sum(-1, keepdim=True) for j in (1, 2))
            predicted = State(predicted.mean + shift, predicted.covariance + added.diag_embed(), process)
        mean = torch.addcmul(mean, cross, score[..., None])
        changed = covariance - (cross * precision[..., None])[..., None] * cross[..., None, :]
        if shown >= 0:  # as a product, this row does not cancel to rounding error when the measurement is nearly exact
            row = cross * kept[..., None]
            changed = row[..., None].where(is_own, row[..., None, :].where(is_own[:, None], changed))
        covariance = (changed if widening is None else changed + widening).where(here[..., None, None], covariance)
        found.append(torch.stack([error, variance, v.where(here, 0)], dim=-1))
    return predicted, State(mean, covariance, process), torch.stack(found, dim=-1)


def _condition(
    mixture: Tensor | None, reach: Tensor | None, error: Tensor, v: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a measurement's score, its precision, and 1 − v · precision.

    It lies within `reach` (..., 2) of its value, unless that is NaN. Under a `mixture` of errors (2, components, lanes,
    1) each component counts by how well it explains that.
    """
    if mixture is None and reach is None:
        precision = 1 / (v + noise)
        return error * precision, precision, noise * precision
    weights, factors = error.new_ones(2, 1, 1, 1) if mixture is None else mixture
    root = (v + noise * factors).rsqrt()
    log_z, shift, left = root.log() - (error * root) ** 2 / 2, error * root, torch.zeros_like(root)
    if reach is not None:
        is_exact, ends = reach[..., 0].isnan(), reach.nan_to_num(0, 1e30, -1e30)
        within = truncated_normal((error + ends[..., 0]) * root, (error + ends[..., 1]) * root)
        log_z, shift, left = (
            own.where(is_exact, other) for own, other in zip((log_z, shift, left), within, strict=True)
        )
    shares = (weights.log() + log_z).softmax(0)
    score = (shares * shift * root).sum(0)
    scatter = (shares * (shift * root) ** 2).sum(0) - score**2
    precision, kept = ((shares * each * root**2).sum(0) for each in (1 - left, noise * factors + v * left))
    return score, precision - scatter, kept + v * scatter


def truncated_normal(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return ln of a standard normal's probability between two finite edges, and its mean and variance there."""
    sign = torch.where(lower + upper >= 0, 1, -1)
    near, far = torch.minimum(sign * lower, sign * upper), torch.maximum(sign * lower, sign * upper)
    width = torch.minimum(far, near.clamp(0) + _FAR) - near
    is_narrow, middle, far = width < _NARROW, near + width / 2, near + width.clamp(_NARROW)
    beyond_near, beyond_far = torch.special.log_ndtr(-near), torch.special.log_ndtr(-far)
    log_z = beyond_near + (-(beyond_far - beyond_near).expm1()).log()
    at_near, at_far = ((-(edge**2 + math.log(2 * math.pi)) / 2 - log_z).exp() for edge in (near, far))
    mean, variance = at_near - at_far, 1 + near * at_near - far * at_far - (at_near - at_far) ** 2
    return (
        (width.clamp(1e-30).log() - (middle**2 + math.log(2 * math.pi)) / 2).where(is_narrow, log_z),
        sign * (middle * (1 - width**2 / 12)).where(is_narrow, mean),
        (width**2 / 12).where(is_narrow, variance.clamp(0, 1)),
    )
