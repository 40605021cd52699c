"""Phase portraits, potentials and spectra, of a model beside its data."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator
from scipy import fft
from scipy.integrate import cumulative_trapezoid

from hybridsde.analysis.derived.autonomous import AutonomousModel
from hybridsde.analysis.derived.fixed_points import find_fixed_points, fixed_point_table
from hybridsde.analysis.derived.intervals import among_draws
from hybridsde.analysis.derived.spectra import model_spectrum, periodograms
from hybridsde.analysis.diagnostics.statistics import binned_means
from hybridsde.analysis.diagnostics.subject import Subject
from hybridsde.analysis.plots import DATA, MODEL, label, plot_in_band
from hybridsde.arrays import Array
from hybridsde.data.run import Run, median_step
from hybridsde.errors import ConfigError, DataError

_GRID, _CURVE = 21, 150
_DOTS = 3000
_BANDS = 45
_SEGMENT = 4096
SPECTRUM_ROWS = 16  # in a run, at least


def phase(axes: Axes, subject: Subject, state: int) -> None:
    """Draw the flow of a state and the next, or its velocity, over the data. Further states are held at their means."""
    variables, dynamics, steps = subject.variables.without_memory(), subject.dynamics, subject.steps
    if len(variables.states) == 1:
        _phase_line(axes, subject)
        return
    pair = state, (state + (len(variables.measured) if variables.order == 2 else 1)) % len(variables.states)
    x, y = (_grid_over(steps.points[each], 0.12, _GRID) for each in pair)
    states = np.tile(dynamics.extent[0], (_GRID**2, 1))
    states[:, pair] = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
    flow = np.ma.masked_invalid(dynamics.drift(states)[:, pair].T.reshape(2, _GRID, _GRID))
    axes.plot(*steps.points[list(pair), :: len(steps.t) // _DOTS + 1], ".", markersize=1.5, alpha=0.3, **DATA)
    axes.streamplot(x, y, flow[0], flow[1], color=MODEL["color"], density=0.6, linewidth=0.7, arrowsize=0.8)
    axes.plot([], [], **MODEL)
    _mark_fixed_points(axes, dynamics, pair)
    axes.set(xlim=x[[0, -1]], ylim=y[[0, -1]])
    label(axes, dynamics.names[pair[0]], dynamics.names[pair[1]])


def _phase_line(axes: Axes, subject: Subject) -> None:
    """Draw a lone state's drift with its 95% band, the data's binned rates, and the fixed points."""
    x, drifts = _drifts_along_first(subject, 0)
    plot_in_band(axes, x, drifts[0], among_draws(drifts[1:]))
    places, excess, errors = _binned_excess(subject, 0)
    rates = subject.dynamics.drift(_along_first(subject.dynamics, places))[:, 0] + excess
    axes.errorbar(places, rates, 2 * errors, fmt=".", linewidth=0.8, **DATA)
    axes.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    _mark_fixed_points(axes, subject.dynamics, (0,))
    axes.set_xlim(x[0], x[-1])
    label(axes, subject.dynamics.names[0], "drift")


def has_potential(subject: Subject) -> bool:
    """Tell whether there is one state, or one position under a force."""
    return len(subject.variables.without_memory().states) == subject.variables.order


def potential(axes: Axes, subject: Subject, _: int) -> None:
    """Draw U = −∫ drift dx along the first state with a 95% band, and the same integral of the data's rates.

    Under order 2 it is the drift of the velocity, which is held at zero.
    """
    if not has_potential(subject):
        raise ConfigError("A drift of several states has in general no potential. Plot 'phase'.")
    x, drifts = _drifts_along_first(subject, driven := subject.variables.order - 1)
    heights = -cumulative_trapezoid(np.nan_to_num(drifts), x, initial=0)
    heights -= heights[:, [np.argmin(heights[0])]]
    plot_in_band(axes, x, heights[0], among_draws(heights[1:]))
    places, excess, _errors = _binned_excess(subject, driven)
    if len(places) > 1:
        # Only the excess is integrated over the bins, which are too wide for the drift itself.
        added = -cumulative_trapezoid(excess, places, initial=0)
        axes.plot(places, np.interp(places, x, heights[0]) + added - added.mean(), ".", **DATA)
    label(axes, subject.dynamics.names[0], "potential")


def _drifts_along_first(subject: Subject, driven: int) -> tuple[Array, Array]:
    """Return a grid over the first state, and there the drift of `driven`: at the estimate, then under each draw."""
    x, dynamics = _grid_over(subject.steps.points[0], 0.03, _CURVE), subject.dynamics
    states = _along_first(dynamics, x)
    return x, np.vstack([dynamics.drift(states)[:, driven], dynamics.drift_draws(states)[..., driven]])


def _along_first(dynamics: AutonomousModel, x: Array) -> Array:
    return np.pad(x[:, None], [(0, 0), (0, len(dynamics.names) - 1)])


def _binned_excess(subject: Subject, driven: int) -> tuple[Array, Array, Array]:
    """Return bins of the first state, and in each by how much `driven` moved faster than its drift, with the error."""
    steps = subject.steps
    excess = steps.excess[driven] if np.isfinite(steps.excess[driven]).any() else 0 * steps.t
    places, (mean,), (error,) = binned_means(steps.points[0], excess)
    return places, mean, error


def _mark_fixed_points(axes: Axes, dynamics: AutonomousModel, shown: tuple[int, ...]) -> None:
    """Draw the fixed points, the stable ones filled, with bars of two standard errors."""
    table, d = fixed_point_table(dynamics, find_fixed_points(dynamics).states), len(dynamics.names)
    columns = table.iloc[:, : 2 * d].to_numpy(float)
    places, errors = (np.pad(columns[:, np.add(shown, first)], [(0, 0), (0, 2 - len(shown))]) for first in (0, d))
    is_stable = table.iloc[:, 2 * d].to_numpy() == "stable"
    stable = "stable at this t" if dynamics.model.drift.uses_time else "stable"
    for marked, face, name in [(is_stable, "C3", stable), (~is_stable, "w", f"not {stable}")]:
        if marked.any():
            (x, y), (across, up) = places[marked].T, 2 * errors[marked].T
            axes.errorbar(x, y, up, across, "o", color="C3", markerfacecolor=face, markersize=6, label=name, zorder=5)


def _grid_over(values: Array, margin: float, count: int) -> Array:
    low, high = np.nanquantile(values, [0.001, 0.999])
    room = margin * (high - low) or 1
    return np.linspace(low - room, high + room, count)


def _banded_power(stretches: list[tuple[Run, Array]], dt: float) -> tuple[Array, Array]:
    """Return frequencies, and the power (k, frequencies) in bands that widen with them.

    Each run gives rows (k, len(run)).
    """
    even = [_on_grid(run, rows, dt) for run, rows in stretches if np.isfinite(rows[0]).any()]
    lengths = [rows.shape[1] for rows in even]
    length = int(min(max(sum(lengths) // 6, 16), np.quantile(lengths, 0.75, method="higher"), _SEGMENT))
    usable, mean = [rows for rows in even if rows.shape[1] >= length], np.hstack(even).mean(axis=1)[:, None]
    powers = [periodograms((rows - mean)[..., None], length, dt)[..., 0] for rows in usable]
    power = np.average(powers, axis=0, weights=[rows.shape[1] for rows in usable])
    # The first two bins hold what is left of the mean.
    edges = np.unique(np.geomspace(min(2, power.shape[1] - 1), power.shape[1], _BANDS).round().astype(int))
    frequencies = np.add.reduceat(fft.rfftfreq(length, dt), edges[:-1]) / np.diff(edges)
    return frequencies, np.add.reduceat(power, edges[:-1], axis=1) / np.diff(edges)


def _on_grid(run: Run, rows: Array, dt: float) -> Array:
    """Resample `rows` at even steps of `dt`, with straight lines across gaps."""
    t, seen = np.arange(run.t[0], min(run.t[-1] + dt / 2, run.t[0] + 10 * len(run) * dt), dt), np.isfinite(rows[0])
    return np.array([np.interp(t, run.t[seen], row[seen]) for row in rows])


def spectrum(axes: Axes, subject: Subject, column: int, quick: bool = False) -> None:
    """Draw the data's power as dots, and the model's with its band.

    If that should be `quick`, or if inputs or time shape it too, it is the power of the checks' simulations.
    """
    if max(map(len, subject.runs)) < SPECTRUM_ROWS:
        raise DataError(f"A spectrum needs a run of at least {SPECTRUM_ROWS} rows.")
    model, dt = subject.model, median_step(subject.plotted_runs)
    bands, (measured,) = _banded_power([(run, run.values[None, :, column]) for run in subject.plotted_runs], dt)
    axes.loglog()
    if not (quick or model.variables.inputs or model.uses_time):
        frequencies = np.geomspace(bands[0], 0.5 / dt, 200)
        found = np.array(model_spectrum(subject.dynamics, frequencies, dt))[..., column]
        plot_in_band(axes, frequencies, found[0], found[1:])
    elif (simulated := subject.plotted_replicas.measured(column)) and len(simulated[0]) > 2:
        frequencies, powers = _banded_power([*zip(subject.plotted_replicas.runs, simulated, strict=True)], dt)
        plot_in_band(axes, frequencies, powers[1:].mean(axis=0), np.quantile(powers[1:], [0.05, 0.95], axis=0))
    axes.plot(bands, measured, ".", markersize=4, **DATA)
    axes.minorticks_off()
    for axis in (axes.xaxis, axes.yaxis):
        is_short = np.ptp(np.log10(axis.get_view_interval())) < 2
        axis.set(major_locator=LogLocator(subs=(1, 2, 5) if is_short else (1,)), major_formatter="{x:g}")
    label(axes, "frequency", "power", model.measured[column])
