"""What inputs do between their samples, and how a delay shifts them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.grid import pauses
from hybridsde.data.run import Run, bridged


def cubic_coefficients(t: Array, inputs: Array) -> Array:
    """Return by how much a cubic spline through `inputs` (n, m) leaves the straight lines, as (a, b) in (n, 2, m).

    A share s of the way from row k to the next, the spline is u[k] + s (u[k + 1] − u[k]) + s (1 − s) (a + b s).
    It starts afresh after a pause, and the last row is zero.
    """
    from scipy.interpolate import CubicSpline  # slow to import

    spline = np.zeros((len(t), 2, inputs.shape[1]))
    for rows in np.split(np.arange(len(t)), np.flatnonzero(pauses(t) | (np.diff(t) <= 0)) + 1):
        if len(rows) > 2 and inputs.size:
            times = (t[rows] - t[rows[0]]) / (t[rows[-1]] - t[rows[0]])
            slopes, steps = CubicSpline(times, inputs[rows])(times, 1), np.diff(times)[:, None]
            start, end, change = slopes[:-1] * steps, slopes[1:] * steps, np.diff(inputs[rows], axis=0)
            spline[rows[:-1], 0], spline[rows[:-1], 1] = start - change, 2 * change - start - end
    return spline


class InputCurve(NamedTuple):
    """How a model reads inputs (n, m) that were sampled at the times `t`.

    Attributes:
        held, smooth: whether they keep their values between samples; and if not, whether they follow a cubic spline
            in place of straight lines.
        delays: after how long each acts.
    """

    held: bool
    smooth: bool = False
    delays: tuple[float, ...] = ()

    @property
    def name(self) -> str:
        """Its name under the option `input_curve`."""
        return "held" if self.held else "spline" if self.smooth else "linear"

    def spline_coefficients(self, t: Array, inputs: Array, known: Array | None = None) -> Array:
        """Return the `cubic_coefficients` (n, 2, m + 1) of the inputs and time; no rows unless they are smooth.

        Those that are `known` from a longer run are better near the ends, where a spline has to guess.
        """
        if not self.smooth:
            return np.zeros((0, 2, inputs.shape[1] + 1))
        return np.pad(cubic_coefficients(t, inputs), [(0, 0), (0, 0), (0, 1)]) if known is None else known

    def at(self, times: Array, t: Array, inputs: Array) -> Array:
        """Read the inputs at other `times`. Outside `t` they keep their first or last value."""
        places = np.interp(times, t, np.arange(len(t)))
        rows = np.floor(places + 1e-9).astype(int)
        if self.held:
            return inputs[rows]
        share = (places - rows)[:, None]
        found = inputs[rows] + share * (inputs[np.minimum(rows + 1, len(t) - 1)] - inputs[rows])
        if self.smooth:
            a, b = np.moveaxis(cubic_coefficients(t, inputs)[rows], 1, 0)
            found += share * (1 - share) * (a + b * share)
        return found

    def acting(self, t: Array, inputs: Array) -> Array:
        """Return the inputs as they act at `t`, each after its delay. Before `t` they had their first values.

        A held input that is late by part of a step changes within the step. Its mean over the step stands in for it.
        """
        if not any(self.delays) or len(t) < 2:
            return inputs
        inputs, edges = bridged(t, inputs), np.append(t, 2 * t[-1] - t[-2]) - t[0]
        for column, delay in zip(inputs.T, self.delays, strict=True):
            if self.held:
                area = np.append(0, np.cumsum((column - column[0]) * np.diff(edges)))
                column[:] = column[0] + np.diff(np.interp(edges - delay, edges, area)) / np.diff(edges).clip(1e-300)
            elif np.isfinite(column).all():
                column[:] = self.at(t - delay, t, column[:, None])[:, 0]
        return inputs

    def acting_after(self, history: Run, t: Array, inputs: Array) -> tuple[Run, Array]:
        """Return `history` and the `inputs` at the later times `t`, both as they act. The history's may act in `t`."""
        if not any(self.delays):
            return history, inputs
        past = int(np.searchsorted(history.t, t[0] - 1e-9 * (t[-1] - history.t[0])))
        acting = self.acting(np.append(history.t[:past], t), np.vstack([history.inputs[:past], inputs]))
        return replace(history, inputs=acting[: len(history)], spline_coefficients=None), acting[past:]

    def acting_in(self, runs: list[Run]) -> list[Run]:
        """Return the runs with their inputs as they act, and with any spline for stretches that are cut from them."""
        if any(self.delays):
            runs = [replace(run, inputs=self.acting(run.t, run.inputs)) for run in runs]
        if not self.smooth:
            return runs
        return [replace(run, spline_coefficients=self.spline_coefficients(run.t, run.filled_inputs())) for run in runs]
