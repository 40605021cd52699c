"""Phase portraits, potentials and spectra, of a model beside its data."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator
from scipy import fft
from scipy.integrate import cumulative_trapezoid

from hybridsde.analysis.derived.autonomous import AutonomousModel
from hybridsde.analysis.derived.fixed_points import find_fixed_points, fixed_point_table
from hybridsde.analysis.derived.intervals import among_draws
from hybridsde.analysis.derived.spectra import Spectrum, periodograms
from hybridsde.analysis.diagnostics.statistics import binned_means
from hybridsde.analysis.plots import DATA, MODEL, label
from hybridsde.arrays import Array
from hybridsde.data.run import Run
from hybridsde.inference.likelihoods.steps import Steps

_GRID, _CURVE = 21, 150
_DOTS = 3000
_BANDS = 45
_SEGMENT = 4096


def phase_portrait(axes: Axes, dynamics: AutonomousModel, steps: Steps, pair: tuple[int, int]) -> None:
    """Draw the flow of two states over the data, with the fixed points. Further states are held at their means."""
    x, y = (
        np.linspace(*_span(steps.points[pair[0]], 0.12), _GRID),
        np.linspace(*_span(steps.points[pair[1]], 0.12), _GRID),
    )
    states = np.tile(dynamics.extent[0], (_GRID**2, 1))
    states[:, pair] = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
    flow = np.ma.masked_invalid(dynamics.drift(states)[:, pair].T.reshape(2, _GRID, _GRID))
    axes.plot(*steps.points[list(pair), :: len(steps.t) // _DOTS + 1], ".", markersize=1.5, alpha=0.3, **DATA)
    axes.streamplot(x, y, flow[0], flow[1], color=MODEL["color"], density=0.6, linewidth=0.7, arrowsize=0.8)
    axes.plot([], [], **MODEL)
    _mark_fixed_points(axes, dynamics, pair)
    axes.set(xlim=x[[0, -1]], ylim=y[[0, -1]])
    label(axes, dynamics.names[pair[0]], dynamics.names[pair[1]])


def phase_line(axes: Axes, dynamics: AutonomousModel, steps: Steps) -> None:
    """Draw a lone state's drift with its 95% band, the data's binned rates, and the fixed points."""
    x = np.linspace(*_span(steps.points[0], 0.03), _CURVE)
    states = _along_first(dynamics, x)
    _with_band(axes, x, dynamics.drift(states)[:, 0], dynamics.drift_draws(states)[..., 0])
    places, rates, errors = _measured_rates(dynamics, steps, 0)
    axes.errorbar(places, rates, 2 * errors, fmt=".", linewidth=0.8, **DATA)
    axes.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    _mark_fixed_points(axes, dynamics, (0,))
    axes.set_xlim(x[0], x[-1])
    label(axes, dynamics.names[0], "drift")


def potential(axes: Axes, dynamics: AutonomousModel, steps: Steps, driven: int) -> None:
    """Draw U = −∫ drift dx along the first state with a 95% band, and the same integral of the data's rates.

    `driven` is the state whose drift is integrated: the first itself, or its velocity, which is then held at zero.
    """
    x = np.linspace(*_span(steps.points[0], 0.03), _CURVE)
    states = _along_first(dynamics, x)
    drifts = np.vstack([dynamics.drift(states)[:, driven], dynamics.drift_draws(states)[..., driven]])
    heights = -cumulative_trapezoid(np.nan_to_num(drifts), x, initial=0)
    heights -= heights[:, [np.argmin(heights[0])]]
    _with_band(axes, x, heights[0], heights[1:])
    places, rates, _ = _measured_rates(dynamics, steps, driven)
    if len(places) > 1:
        # Only the departure is integrated over the bins, which are too wide for the drift itself.
        departure = rates - dynamics.drift(_along_first(dynamics, places))[:, driven]
        added = -cumulative_trapezoid(departure, places, initial=0)
        axes.plot(places, np.interp(places, x, heights[0]) + added - added.mean(), ".", **DATA)
    label(axes, dynamics.names[0], "potential")


def _along_first(dynamics: AutonomousModel, x: Array) -> Array:
    return np.pad(x[:, None], [(0, 0), (0, len(dynamics.names) - 1)])


def _measured_rates(dynamics: AutonomousModel, steps: Steps, driven: int) -> tuple[Array, Array, Array]:
    """Bin the rate at which the data moved `driven` by the first state.

    Each bin gives that state's mean, the mean rate, and its standard error.
    """
    excess = steps.excess[driven] if np.isfinite(steps.excess[driven]).any() else 0 * steps.t
    places, (mean,), (error,) = binned_means(steps.points[0], excess)
    return places, dynamics.drift(_along_first(dynamics, places))[:, driven] + mean, error


def _with_band(axes: Axes, x: Array, estimate: Array, draws: Array) -> None:
    axes.fill_between(x, *among_draws(draws), color=MODEL["color"], alpha=0.25, linewidth=0)
    axes.plot(x, estimate, **MODEL)


def _mark_fixed_points(axes: Axes, dynamics: AutonomousModel, shown: tuple[int, ...]) -> None:
    """Draw the fixed points, the stable ones filled, with bars of two standard errors."""
    table, d = fixed_point_table(dynamics, find_fixed_points(dynamics).states), len(dynamics.names)
    places, errors = (
        np.pad(table.iloc[:, np.add(shown, first)].to_numpy(float), [(0, 0), (0, 2 - len(shown))]) for first in (0, d)
    )
    is_stable = table.iloc[:, 2 * d].to_numpy() == "stable"
    stable = "stable at this t" if dynamics.model.drift.uses_time else "stable"
    for marked, face, name in [(is_stable, "C3", stable), (~is_stable, "w", f"not {stable}")]:
        if marked.any():
            (x, y), (across, up) = places[marked].T, 2 * errors[marked].T
            axes.errorbar(x, y, up, across, "o", color="C3", markerfacecolor=face, markersize=6, label=name, zorder=5)


def _span(values: Array, margin: float) -> tuple[float, float]:
    low, high = np.nanquantile(values, [0.001, 0.999])
    room = margin * (high - low) or 1
    return low - room, high + room


def banded_power(stretches: list[tuple[Run, Array]], dt: float) -> tuple[Array, Array]:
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


def spectrum(axes: Axes, name: str, measured: tuple[Array, Array], frequencies: Array, model: Spectrum) -> None:
    """Draw the `measured` powers as dots, and one column of the model's spectrum with its band."""
    axes.fill_between(frequencies, model.low, model.high, color=MODEL["color"], alpha=0.25, linewidth=0)
    axes.loglog(frequencies, model.value, **MODEL)
    axes.loglog(*measured, ".", markersize=4, **DATA)
    # Matplotlib labels the minor ticks of a short logarithmic axis, and those labels overlap.
    axes.tick_params("x", which="minor", labelbottom=False)
    if np.ptp(np.log10(axes.get_xlim())) < 2:
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
    label(axes, "frequency", "power", name)
