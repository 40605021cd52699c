"""Plots of a model beside its data. Each draws one state on the axes that it is given."""

from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from hybridsde.analysis.diagnostics.context import DiagnosticContext
from hybridsde.analysis.diagnostics.replicas import autocorrelations
from hybridsde.analysis.diagnostics.statistics import quantile_bins
from hybridsde.analysis.plots import plot_band
from hybridsde.analysis.scores import Trial
from hybridsde.arrays import Array

_DATA: dict[str, Any] = {"color": "k", "label": "data"}
_MODEL: dict[str, Any] = {"color": "C0", "label": "model"}
_TRACE_ROWS = 3000
_LAGS = 20


def simulation(axes: Axes, context: DiagnosticContext, state: int) -> None:
    """The data's longest stretch, and one simulation from its start."""
    _label(axes, "t", _name(context, state))
    for run, paths in zip(context.replicas.runs[:1], context.replicas.paths, strict=False):
        t, values = run.t[:_TRACE_ROWS], run.values[:_TRACE_ROWS, state]
        seen = np.isfinite(values)
        axes.plot(t[seen], values[seen], "." if seen.sum() < 60 else "-", linewidth=0.7, **_DATA)
        axes.plot(t, _near(paths[0, :_TRACE_ROWS, state], values), linewidth=0.7, alpha=0.8, **_MODEL)


def density(axes: Axes, context: DiagnosticContext, state: int) -> None:
    _label(axes, _name(context, state), "density")
    if context.replicas.runs:
        values = np.hstack(context.replicas.measured(state))
        if not (seen := np.isfinite(values[0])).any():
            return
        values = _near(values[:, seen], values[0, seen])
        low, high = np.nanquantile(values, [0.001, 0.999])
        edges = np.linspace(low, max(high, np.nextafter(low, np.inf)), int(np.clip(np.sqrt(seen.sum()) / 2, 6, 40)))
        heights = np.array([np.histogram(row, edges)[0] for row in values]) / seen.sum() / np.diff(edges)
        _among_replicas(axes, (edges[1:] + edges[:-1]) / 2, heights)


def autocorrelation(axes: Axes, context: DiagnosticContext, state: int) -> None:
    _label(axes, "lag", f"autocorrelation of {_name(context, state)}")
    if context.replicas.runs:
        curves = autocorrelations(context.replicas.measured(state))
        _among_replicas(axes, np.arange(curves.shape[1]) * np.median(np.diff(context.replicas.runs[0].t)), curves)


def drift(axes: Axes, context: DiagnosticContext, state: int) -> None:
    """The mean rate of change in bins of the variable along which the drift varies most, and the model's there."""
    steps = context.steps
    along = _most_telling(steps.points, steps.drift[state], state)
    _label(axes, _name(context, along), f"drift of {_name(context, state)}")
    pushes = steps.excess[state] if np.isfinite(steps.excess[state]).any() else 0 * steps.t
    x, (fitted, pushed), (_, errors) = _binned(steps.points[along], steps.drift[state], pushes)
    axes.plot(x, fitted, **_MODEL)
    axes.errorbar(x, fitted + pushed, 2 * errors, fmt=".", linewidth=0.8, **_DATA)


def noise(axes: Axes, context: DiagnosticContext, state: int) -> None:
    """Likewise the RMS of the noise."""
    steps = context.steps
    model = context.model
    fitted = (model.noise_profile(steps.points)[state] * np.linalg.norm(model.amplitude[state])) ** 2 + 0 * steps.t
    seen = fitted * (steps.excess[state] / steps.excess_sd[state]) ** 2
    along = _most_telling(steps.points, np.minimum(seen, 16 * fitted) if model.noise.is_constant else fitted, state)
    _label(axes, _name(context, along), f"G of {_name(context, state)}")
    x, (expected,), _ = _binned(steps.points[along], fitted)
    axes.plot(x, np.sqrt(expected), **_MODEL)
    x, (found,), (errors,) = _binned(steps.points[along], seen)
    axes.errorbar(x, np.sqrt(found), errors / np.sqrt(np.maximum(found, 1e-300)), fmt=".", linewidth=0.8, **_DATA)
    axes.set_ylim(0, 1.25 * axes.get_ylim()[1])


def residuals(axes: Axes, context: DiagnosticContext, state: int) -> None:
    """Their quantiles against a normal's."""
    _label(axes, "normal quantile", f"residual of {_name(context, state)} / sd")
    scores = np.sort(context.steps.standardized[state][np.isfinite(context.steps.standardized[state])])
    normal = ndtri((np.arange(len(scores)) + 0.5) / max(len(scores), 1))
    shown = (np.abs(normal) > 2.5) | (np.arange(len(scores)) % (len(scores) // 300 + 1) == 0)
    axes.plot(normal[shown], scores[shown], ".", markersize=3, **_DATA)
    axes.plot([-4, 4], [-4, 4], **_MODEL)
    _note_if_empty(axes, scores)


def residual_correlation(axes: Axes, context: DiagnosticContext, state: int) -> None:
    _label(axes, "lag, in steps", f"residual correlation of {_name(context, state)}")
    scores = context.steps.standardized[state]
    count, filled = int(np.isfinite(scores).sum()), np.nan_to_num(scores)
    if _note_if_empty(axes, scores[np.isfinite(scores)]):
        return
    lags = np.arange(1, min(_LAGS, len(scores) // 2) + 1)
    found = np.array([filled[lag:] @ filled[:-lag] for lag in lags]) / (filled @ filled)
    axes.axhspan(-2 / np.sqrt(count), 2 / np.sqrt(count), alpha=0.25, linewidth=0, **_MODEL)
    axes.bar(lags, found, 0.5, **_DATA)
    axes.locator_params("x", integer=True)
    axes.set_ylim(np.array([-1.2, 1.2]) * max(0.15, np.abs(found).max(), 2 / np.sqrt(count)))


def shares(axes: Axes, context: DiagnosticContext, states: list[int]) -> None:
    """Each part's RMS over the data, as a share of the parts' sum."""
    model, points = context.model, context.steps.points
    physics, written = (
        model.drift.known(points, model.physics_values),
        model.drift.with_residuals()(points, model.drift_values),
    )
    parts = {"physics": physics, "sparse terms": written - physics, "network": context.steps.drift - written}
    sizes = np.array([np.linalg.norm(np.nan_to_num(part[states]), axis=1) for part in parts.values()])
    sizes *= 100 / np.maximum(sizes.sum(axis=0), 1e-300)
    for number, (name, size) in enumerate(zip(parts, sizes, strict=True)):
        axes.bar(range(len(states)), size, 0.7, sizes[:number].sum(axis=0), label=name)
    names = [_name(context, state) for state in states]
    axes.set_xticks(
        range(len(states)),
        names,
        parse_math=False,
        rotation=90 * (len(states) > 8),
        fontsize=7 if len(states) > 8 else None,
    )
    axes.set(ylabel="share of the drift, %", ylim=(0, 118), xlim=(-1, len(states)))
    axes.legend(ncols=3, frameon=False, loc="upper center", fontsize=8)


def forecasts(axes: Axes, trials: list[Trial], state: int) -> None:
    """Several forecasts, side by side."""
    first = 0
    for number, (prediction, measured) in enumerate(trials):
        x = first + np.arange(len(prediction.t))
        plot_band(axes, prediction, state, x, labelled=number == 0)
        axes.plot(x, measured[:, state], "k.", markersize=2.5, label="data" if number == 0 else None)
        axes.axvline(first - 1, color="0.85", linewidth=0.8)
        first = x[-1] + 2
        _label(axes, "steps, one forecast after another", prediction.names[state])


def _name(context: DiagnosticContext, variable: int) -> str:
    return context.model.variables.names[variable]


def _label(axes: Axes, x: str, y: str) -> None:
    axes.set_xlabel(x, parse_math=False)
    axes.set_ylabel(fill(y, 26), parse_math=False)


def _note_if_empty(axes: Axes, values: Array) -> bool:
    if len(values) < 4:
        axes.text(0.5, 0.5, "no noise to speak of", ha="center", transform=axes.transAxes)
    return len(values) < 4


def _near(values: Array, data: Array) -> Array:
    """NaN where a simulation has strayed so far that the data would shrink to a line."""
    low, high = np.fmin.reduce(data), np.fmax.reduce(data)
    return np.where((values > 3 * low - 2 * high) & (values < 3 * high - 2 * low), values, np.nan)


def _among_replicas(axes: Axes, x: Array, curves: Array) -> None:
    if len(curves) > 1:
        axes.fill_between(x, *np.quantile(curves[1:], [0.05, 0.95], axis=0), color="C0", alpha=0.25, linewidth=0)
        axes.plot(x, curves[1:].mean(axis=0), linewidth=1.2, **_MODEL)
    axes.plot(x, curves[0], linewidth=1.2, **_DATA)


def _binned(x: Array, *columns: Array) -> tuple[Array, Array, Array]:
    """The mean of `x` in each of its bins, and each column's means and their standard errors."""
    table = np.vstack([x, *columns])
    table = table[:, np.isfinite(table).all(axis=0)]
    places = quantile_bins(table[0], int(np.clip(np.sqrt(table.shape[1]) / 3, 3, 20))) if table.size else np.empty(0)
    groups = [table[:, places == place] for place in np.unique(places)]
    means = np.reshape([group.mean(axis=1) for group in groups], (-1, len(table))).T
    errors = np.reshape([group.std(axis=1) / np.sqrt(group.shape[1]) for group in groups], (-1, len(table))).T
    return means[0], means[1:], errors[1:]


def _most_telling(points: Array, values: Array, own: int) -> int:
    """The state or input in whose bins `values` differ most; the state's `own`, unless another is clearly better."""
    spreads = [float(np.var(means)) if (means := _binned(x[::3], values[::3])[1]).size else 0 for x in points[:-1]]
    return int(np.argmax(spreads)) if max(spreads) > 3 * spreads[own] + 1e-20 * np.nansum(values**2) else own
