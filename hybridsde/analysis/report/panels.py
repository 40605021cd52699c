"""Plots of a model beside its data. Each draws one state on the axes that it is given."""

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from hybridsde.analysis.diagnostics.replicas import autocorrelations
from hybridsde.analysis.diagnostics.statistics import binned_means
from hybridsde.analysis.diagnostics.subject import Subject
from hybridsde.analysis.metrics import Trial
from hybridsde.analysis.plots import DATA, MODEL, label, mark_events, plot_band, plot_in_band
from hybridsde.analysis.uncertainty import Z90, drift_sd
from hybridsde.arrays import Array
from hybridsde.data.run import median_step

_TRACE_ROWS = 3000
_LAGS = 20
_FORECASTS = 5
_BAND_POINTS = 60  # in a bin
_DECAYED, _DECAYS_SHOWN, _SWINGS = 0.3, 4, 6


def simulation(axes: Axes, subject: Subject, column: int) -> None:
    """Draw the data's longest stretch, and one simulation from its start."""
    label(axes, "t", "", subject.model.measured[column])
    for run, paths in zip(subject.replicas.runs[:1], subject.replicas.paths, strict=False):
        t, values = run.t[:_TRACE_ROWS], run.values[:_TRACE_ROWS, column]
        seen = np.isfinite(values)
        axes.plot(t[seen], values[seen], "." if seen.sum() < 60 else "-", linewidth=0.7, **DATA)
        axes.plot(t, _near(paths[0, :_TRACE_ROWS, column], values), linewidth=0.7, alpha=0.8, **MODEL)
        fires = subject.model.events.fires(t, run.filled_inputs()[: len(t)]).any(axis=1)
        mark_events(axes, np.append(t[fires], subject.model.events.missing_times(t)))


def density(axes: Axes, subject: Subject, column: int) -> None:
    """Draw the histogram of all runs, among those of the simulations."""
    label(axes, subject.model.measured[column], "density")
    data = np.concatenate([run.values[:, column] for run in subject.plotted_runs])
    if not len(data := data[np.isfinite(data)]):
        return
    simulated = np.empty((0, 1))
    if subject.plotted_replicas.runs:
        values = np.hstack(subject.plotted_replicas.measured(column))
        simulated = _near(values[1:, np.isfinite(values[0])], data)
    sample = np.append(simulated[:, :: simulated.shape[1] // 2000 + 1], data[:: len(data) // 50_000 + 1])
    low, high = np.nanquantile(sample, [0.001, 0.999])
    edges = np.linspace(low, max(high, np.nextafter(low, np.inf)), int(np.clip(np.sqrt(len(data)) / 2, 6, 40)))
    heights = np.array([np.histogram(row, edges)[0] / max(len(row), 1) for row in [data, *simulated]]) / np.diff(edges)
    _among_replicas(axes, (edges[1:] + edges[:-1]) / 2, heights)


def autocorrelation(axes: Axes, subject: Subject, column: int) -> None:
    """Draw that of all runs among those of the simulations, over a few times its decay."""
    label(axes, "lag", "autocorrelation", subject.model.measured[column])
    curves = autocorrelations([run.values[None, :, column] for run in subject.plotted_runs])
    if subject.plotted_replicas.runs:
        simulated = autocorrelations(subject.plotted_replicas.measured(column))[1:]
        lags = min(curves.shape[1], simulated.shape[1])
        curves = np.vstack([curves[:, :lags], simulated[:, :lags]])
    lags = max(_decay(curves[0]), _decay(curves[1:].mean(axis=0)) if len(curves) > 1 else 0)
    curves = curves[:, : max(_DECAYS_SHOWN * lags, 10)]
    _among_replicas(axes, np.arange(curves.shape[1]) * median_step(subject.plotted_runs), curves)


def _decay(curve: Array) -> int:
    """Find the first lag from which an autocorrelation stays low for as long again; an oscillation only passes zero."""
    high = np.append(0, np.cumsum(np.abs(curve) > _DECAYED))
    lags = np.arange(1, len(curve))
    is_low = high[np.minimum(2 * lags + 2, len(curve))] == high[lags]
    swings = np.flatnonzero(np.diff(curve > 0))
    # One that rings on is shown for some periods, which can still be told apart.
    return int(min(lags[is_low].min(initial=len(curve)), swings[_SWINGS] if len(swings) > _SWINGS else len(curve)))


def drift(axes: Axes, subject: Subject, state: int) -> None:
    """Draw the mean rate of change, and the model's, in bins of the variable along which the drift varies most."""
    steps = subject.steps
    along = _best_abscissa(steps.points, steps.drift[state], state)
    label(axes, subject.variables.names[along], "drift", subject.variables.names[state])
    excess = steps.excess[state] if np.isfinite(steps.excess[state]).any() else 0 * steps.t
    x, (fitted, added), (_, errors) = binned_means(steps.points[along], steps.drift[state], excess)
    width = Z90 * _binned_sd(subject, state, steps.points[along], x)
    plot_in_band(axes, x, fitted, fitted + np.outer([-1, 1], width), "90% band")
    axes.errorbar(x, fitted + added, 2 * errors, fmt=".", linewidth=0.8, **DATA)


def noise(axes: Axes, subject: Subject, state: int) -> None:
    """Draw the RMS of the noise in bins of the variable along which it varies most, and the model's G there."""
    model, steps = subject.model, subject.steps
    fitted = (model.noise_profile(steps.points)[state] * np.linalg.norm(model.amplitude[state])) ** 2 + 0 * steps.t
    seen = fitted * (steps.excess[state] / steps.excess_sd[state]) ** 2
    along = _best_abscissa(steps.points, np.minimum(seen, 16 * fitted) if model.noise.is_constant else fitted, state)
    label(axes, subject.variables.names[along], "G", subject.variables.names[state])
    x, (expected,), _ = binned_means(steps.points[along], fitted)
    axes.plot(x, np.sqrt(expected), **MODEL)
    x, (found,), (errors,) = binned_means(steps.points[along], seen)
    axes.errorbar(x, np.sqrt(found), errors / np.sqrt(np.maximum(found, 1e-300)), fmt=".", linewidth=0.8, **DATA)
    axes.set_ylim(0, 1.25 * axes.get_ylim()[1])


def residuals(axes: Axes, subject: Subject, state: int) -> None:
    """Draw the residuals' quantiles against a normal's."""
    label(axes, "normal quantile", "residual / sd", subject.model.measured[state])
    values = np.sort(subject.steps.standardized[state][np.isfinite(subject.steps.standardized[state])])
    normal = ndtri((np.arange(len(values)) + 0.5) / max(len(values), 1))
    shown = (np.abs(normal) > 2.5) | (np.arange(len(values)) % (len(values) // 300 + 1) == 0)
    axes.plot(normal[shown], values[shown], ".", markersize=3, **DATA)
    axes.plot([-4, 4], [-4, 4], **MODEL)
    _note_if_empty(axes, values)


def residual_correlation(axes: Axes, subject: Subject, state: int) -> None:
    """Draw the residuals' correlation at each lag, and the band that chance allows."""
    label(axes, "lag, in steps", "residual correlation", subject.model.measured[state])
    values = subject.steps.standardized[state]
    count, filled = int(np.isfinite(values).sum()), np.nan_to_num(values)
    if _note_if_empty(axes, values[np.isfinite(values)]):
        return
    lags = np.arange(1, min(_LAGS, len(values) // 2) + 1)
    found = np.array([filled[lag:] @ filled[:-lag] for lag in lags]) / (filled @ filled)
    axes.axhspan(-2 / np.sqrt(count), 2 / np.sqrt(count), alpha=0.25, linewidth=0, **MODEL)
    axes.bar(lags, found, 0.5, **DATA)
    axes.locator_params("x", integer=True)
    axes.set_ylim(np.array([-1.2, 1.2]) * max(0.15, np.abs(found).max(), 2 / np.sqrt(count)))


def shares(axes: Axes, subject: Subject, states: list[int]) -> None:
    """Draw each part's RMS over the data, as a share of the parts' sum."""
    model, variables = subject.model, subject.model.variables
    # A memory's force is noise, and no part of the drift.
    points = subject.steps.points * ~np.isin(variables.names, list(variables.remembering.values()))[:, None]
    physics = model.drift.known(points, model.physics_values)
    written = model.drift.with_residuals()(points, model.drift_values)
    parts = {"physics": physics, "sparse terms": written - physics, "network": model.drift_at(points) - written}
    sizes = np.array([np.linalg.norm(np.nan_to_num(part[states]), axis=1) for part in parts.values()])
    sizes *= 100 / np.maximum(sizes.sum(axis=0), 1e-300)
    for number, (name, size) in enumerate(zip(parts, sizes, strict=True)):
        axes.bar(range(len(states)), size, 0.7, sizes[:number].sum(axis=0), label=name)
    axes.set_xticks(range(len(states)), [variables.names[state] for state in states], parse_math=False)
    if len(states) > 8:
        axes.tick_params("x", labelrotation=90, labelsize=7)
    axes.set(ylabel="share of the drift, %", ylim=(0, 118), xlim=(-1, len(states)))
    axes.legend(ncols=3, frameon=False, loc="upper center", fontsize=8)


def forecasts(axes: Axes, trials: list[Trial], state: int) -> None:
    """Draw a few of the forecasts side by side."""
    first = 0
    for number, (prediction, measured) in enumerate(trials[:: -(-len(trials) // _FORECASTS) or 1]):
        x = first + np.arange(len(prediction.t))
        plot_band(axes, prediction, state, x, labelled=number == 0)
        axes.plot(x, measured[:, state], "k.", markersize=2.5, label="data" if number == 0 else None)
        axes.axvline(first - 1, color="0.85", linewidth=0.8)
        first = x[-1] + 2
        label(axes, "", "", prediction.names[state])
    axes.set_xlabel("steps, one forecast after another")


def _note_if_empty(axes: Axes, values: Array) -> bool:
    if len(values) < 4:
        axes.text(0.5, 0.5, "no noise to speak of", ha="center", transform=axes.transAxes)
    return len(values) < 4


def _near(values: Array, data: Array) -> Array:
    """Blank a simulation where it has strayed so far that the data would shrink to a line."""
    low, high = np.fmin.reduce(data), np.fmax.reduce(data)
    return np.where((values > 3 * low - 2 * high) & (values < 3 * high - 2 * low), values, np.nan)


def _among_replicas(axes: Axes, x: Array, curves: Array) -> None:
    if len(curves) > 1:
        plot_in_band(axes, x, curves[1:].mean(axis=0), np.quantile(curves[1:], [0.05, 0.95], axis=0))
    axes.plot(x, curves[0], linewidth=1.2, **DATA)


def _binned_sd(subject: Subject, state: int, x: Array, centres: Array) -> Array:
    """Compute the sd of the drift's mean over the steps whose `x` is nearest to each of the `centres`."""
    if not len(centres):
        return centres
    places, is_known = np.searchsorted((centres[1:] + centres[:-1]) / 2, x), np.isfinite(x + subject.steps.drift[state])
    groups = [np.flatnonzero(is_known & (places == place)) for place in range(len(centres))]
    groups = [rows[:: len(rows) // _BAND_POINTS + 1] for rows in groups]
    weights = np.repeat(np.diag([1 / max(len(rows), 1) for rows in groups]), list(map(len, groups)), axis=0)
    return drift_sd(subject.model, subject.steps.points[:, np.concatenate(groups)], weights)[state]


def _best_abscissa(points: Array, values: Array, own: int) -> int:
    """Find the variable in whose bins `values` differ most: the state's `own`, unless another is clearly better."""
    spreads = [float(np.var(means)) if (means := binned_means(x[::3], values[::3])[1]).size else 0 for x in points[:-1]]
    return int(np.argmax(spreads)) if max(spreads) > 3 * spreads[own] + 1e-20 * np.nansum(values**2) else own
