"""How each closed-form likelihood averages the drift over a step, and the residuals that it leaves.

    euler:      Δh/Δt = f_k + noise
    trapezoid:  Δh/Δt = (f_k + f_k+1)/2 − Δt (ḟ_k+1 − ḟ_k)/12 + noise

The last term is the Euler–Maclaurin end correction. It is small, so a first fit can supply it.
Data simulated by m Euler steps a sample lies between the two rules: subtract (f_k+1 − f_k)/2m as well.
"""

from collections.abc import Callable

import numpy as np

from hybridsde.arrays import Array
from hybridsde.data.increments import Chunk, Increments
from hybridsde.model.model import StateSpaceModel

_DETERMINANT_WORK = 2e7  # steps times d³, in each chunk
_FEWEST_DETERMINANTS = 50


def averaged(drift: Callable[[Array, Array], Array], chunk: Chunk, values: Array, likelihood: str) -> Array:
    """Average `drift` over each step by the likelihood's rule. Returns (d, n)."""
    if likelihood == "euler":
        return drift(chunk.start, values)
    return np.add(*chunk.at_ends(lambda points: drift(points, values))) / 2


class EndCorrection:
    """The end correction under a first fit.

    Attributes:
        lag: 1/m, if the data was made by m Euler steps a sample.
        coarseness: its size against the drift's, about (ω Δt)²/12 for motion at the frequency ω.
        remainder: for each state, the mean of Δt times the squared error that is left after it.
    """

    def __init__(self, model: StateSpaceModel, sample: Chunk, lag: float = 0.0) -> None:
        self.model, self.lag = model, lag
        self.drift_sizes = _rms(model.drift_at(sample.start))
        sizes = _rms(self._of_ends(sample))
        self.coarseness = float(np.max(sizes / np.where(self.drift_sizes > 0, self.drift_sizes, np.inf)))
        # The next term of the series, and the first fit's own error, are smaller by about these ratios.
        ratio = 3 * self.coarseness + lag * np.sqrt(12 * self.coarseness)
        self.remainder = (ratio * sizes) ** 2 * sample.dt.mean()

    def __call__(self, chunk: Chunk) -> Array:
        if not self.lag:
            return self._of_ends(chunk)
        start, end = chunk.at_ends(self.model.drift_at)
        return self._of_ends(chunk) - self.lag * (end - start) / 2

    def _of_ends(self, chunk: Chunk) -> Array:
        inputs = slice(len(chunk.rate), -1)
        input_rates = (chunk.end[inputs] - chunk.start[inputs]) / chunk.dt
        drift, values = self.model.drift, self.model.drift_values
        start, end = chunk.at_ends(lambda points: drift.acceleration(points, input_rates, values))
        correction = (start - end) * (chunk.dt / 12)
        # Where it is not small the series does not converge, as at the foot of a square root.
        correction[~(np.abs(correction) < self.drift_sizes[:, None])] = 0
        return correction


def centres(model: StateSpaceModel, chunk: Chunk, likelihood: str) -> Array:
    """Choose a point to stand for each step: its start, or its expected midpoint.

    Neither depends on the step's noise.
    """
    if likelihood == "euler":
        return chunk.start
    points, d = (chunk.start + chunk.end) / 2, len(chunk.rate)
    points[:d] = chunk.start[:d] + model.drift_at(chunk.start) * chunk.dt / 2
    return np.where(np.isfinite(model.drift_at(points)).all(axis=0), points, chunk.start)


def profile(model: StateSpaceModel, chunk: Chunk, likelihood: str) -> Array:
    """Evaluate the noise's profile in each step."""
    return model.noise_profile(chunk.start if model.noise.is_constant else centres(model, chunk, likelihood))


def noise_increments(model: StateSpaceModel, chunk: Chunk, likelihood: str, correction: EndCorrection | None) -> Array:
    """Subtract the drift from each step, and divide by √Δt. Returns (d, n), with the covariance G Gᵀ."""
    expected = averaged(model.drift, chunk, model.drift_values, likelihood)
    return (chunk.rate - expected - (correction(chunk) if correction else 0)) * np.sqrt(chunk.dt)


def residuals(model: StateSpaceModel, chunk: Chunk, likelihood: str, correction: EndCorrection | None) -> Array:
    """Scale the noise increments to the same covariance in every step."""
    return noise_increments(model, chunk, likelihood, correction) / profile(model, chunk, likelihood)


def log_volume(model: StateSpaceModel, increments: Increments, likelihood: str) -> float:
    """Average ln |∂ residual / ∂ h_k+1| over the steps. That Jacobian turns the residuals' density into the data's."""
    return sum(log_volumes(model, chunk, likelihood).sum() for chunk in increments.chunks()) / len(increments)


def log_volumes(model: StateSpaceModel, chunk: Chunk, likelihood: str) -> Array:
    """Compute ln |∂ residual / ∂ h_k+1| for each step."""
    found = -len(chunk.rate) * np.log(chunk.dt) / 2 - np.log(profile(model, chunk, likelihood)).sum(axis=0)
    return found + _log_determinants(model, chunk) if likelihood == "trapezoid" else found


def _log_determinants(model: StateSpaceModel, chunk: Chunk) -> Array:
    """Compute ln |det(I − A)| for each step, where A = J Δt/2.

    A determinant costs d³. So with many states the series −tr A − tr A²/2 is taken at all steps, from the
    Jacobian's entries that are not zero, and only what the series leaves is estimated from some of the steps.
    """
    drift, values, d, n = model.drift, model.drift_values, *chunk.rate.shape
    stride = int(np.ceil(n / max(_DETERMINANT_WORK / d**3, _FEWEST_DETERMINANTS)))
    half_steps = drift.jacobian(chunk.end[:, ::stride], values) * (chunk.dt[::stride] / 2)[:, None, None]
    exact = _log_absolute_determinants(np.eye(d) - np.nan_to_num(half_steps))
    if stride == 1:
        return np.where(np.isfinite(exact), exact, 0)
    rows, columns = drift.jacobian_pattern
    _, own, mirrored = np.intersect1d(rows * d + columns, columns * d + rows, return_indices=True)
    entries = np.nan_to_num(drift.jacobian_tape(chunk.end, values), posinf=0, neginf=0) * (chunk.dt / 2)
    series = -entries[rows == columns].sum(axis=0) - np.einsum("en,en->n", entries[own], entries[mirrored]) / 2
    left = exact - series[::stride]
    return series + left[np.isfinite(left)].sum() / len(left)


def _log_absolute_determinants(matrices: Array) -> Array:
    """Compute ln |det| of `matrices` (n, d, d).

    For small ones, a call of LAPACK costs far more than the triple product.
    """
    if (d := matrices.shape[1]) > 3:
        return np.linalg.slogdet(matrices)[1]
    rows = np.eye(3)[..., None].repeat(len(matrices), axis=-1)
    rows[:d, :d] = matrices.T
    with np.errstate(all="ignore"):
        return np.log(np.abs(np.sum(rows[0] * np.cross(rows[1], rows[2], axis=0), axis=0)))


def _rms(rows: Array) -> Array:
    return np.sqrt(np.mean(rows**2, axis=1))
