"""The usual observation: each column is an expression in the states, with an error from some family."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from sympy import Expr

from hybridsde.arrays import Array
from hybridsde.data.run import Run, bridged
from hybridsde.model.error_families import FAMILIES
from hybridsde.model.formulas import Formulas, restored_rows, saved_rows
from hybridsde.model.observation import Observation
from hybridsde.model.parameters import Parameter
from hybridsde.model.part import Saved, Surroundings
from hybridsde.model.variables import Variables

_SHORTEST_EXPOSURE = 1e-3


class Sensor(NamedTuple):
    """One column: what it measures, the family of its error, and that error's sd unless it is to be estimated.

    Attributes:
        limits: the lowest and the highest reading. Either may be None, and both are if only single cells have limits.
        resolution: the step to which its readings are rounded, or 0.
        origin: one of the levels to which they are rounded.
    """

    column: str
    expression: Expr
    error: str = "normal"
    sd: float | None = None
    limits: Sequence[float | None] | None = None
    resolution: float = 0.0
    origin: float = 0.0

    def remarks(self) -> str:
        """Word its rounding and its limits, to follow its error in the printed model."""
        ends = zip(("from", "up to"), self.limits or (), strict=False)
        reach = " ".join(f"{word} {end:.6g}" for word, end in ends if end is not None)
        return f", rounded to {self.resolution:.4g}" * bool(self.resolution) + f", read {reach}" * bool(reach)


class Exposure(NamedTuple):
    """Sensors average over a `share` of the sampling `step` that ends at each row. None estimates the share.

    A share of 1 is the whole time since the row before. A count then grows with that time, and is its mean in a `step`.
    """

    share: float | None
    step: float

    @property
    def parameter(self) -> Parameter:
        """The share, free or fixed."""
        if self.share is None:
            return Parameter("exposure", 0.5, low=_SHORTEST_EXPOSURE, high=1, generated=True)
        return Parameter("exposure", self.share, 0, generated=True)


class Sensors(Formulas, Observation, saved_as="sensors"):
    """The parameters list those of the expressions, any exposure, and then those of each column's error."""

    def __init__(
        self,
        variables: Variables,
        sensors: Sequence[Sensor],
        parameters: Sequence[Parameter] = (),
        exposure: Exposure | None = None,
    ) -> None:
        self.sensors, self.exposure, self.columns = list(sensors), exposure, tuple(each.column for each in sensors)
        families = [FAMILIES[sensor.error] for sensor in sensors]
        self.errors = [(f, f.parameters(each.column, each.sd)) for f, each in zip(families, sensors, strict=True)]
        self.is_normal = all(family.is_normal for family in self.families)
        ends = {i: np.array(each.limits, dtype=float) for i, each in enumerate(sensors) if each.limits}
        self.limits = {i: tuple(np.where(np.isnan(own), [-np.inf, np.inf], own)) for i, own in ends.items()}
        self.resolution = {i: each.resolution for i, each in enumerate(sensors) if each.resolution}
        self.fills_intervals = bool(exposure and exposure.share == 1)
        rows = [sensor.expression for sensor in sensors]
        self._declared = [p for p in parameters if any(row.has_free(p.symbol) for row in rows)]
        super().__init__(rows, self._declared, variables)
        of_errors = [p for _, own in self.errors for p in own if p.sd or p.mean]  # an error of zero is none
        self.parameters = [*self.parameters, *([exposure.parameter] if exposure else []), *of_errors]
        self.averaged = self.expressions if exposure else []
        means = self.averages or self.expressions
        self.signals = [family.signal(mean) for family, mean in zip(self.families, means, strict=True)]

    @classmethod
    def direct(cls, variables: Variables, sds: Sequence[float | None] | None = None) -> Self:
        """Measure the states themselves, with normal errors of these `sds`; by default with none."""
        sds = [0.0] * len(variables.measured) if sds is None else sds
        columns = zip(variables.measured, variables.symbols, sds, strict=False)
        return cls(variables, [Sensor(name, symbol, sd=sd) for name, symbol, sd in columns])

    def variance_function(self, values: Array) -> Array:
        found = np.empty((3, len(self.columns), len(values)))
        for i, (family, own) in enumerate(self._each(values)):
            found[0, i], found[1, i], found[2, i] = family.variance_function(own)
        return found

    def exposure_time(self, values: Array) -> Array:
        if self.exposure is None:
            return super().exposure_time(values)
        return self.exposure.step * self.space.pick(values, [self.exposure.parameter])[0]

    def count_steps(self) -> Array:
        if self.exposure is None or not self.fills_intervals:
            return super().count_steps()
        return np.array([self.exposure.step * family.is_count for family in self.families], dtype=float)

    def mean(self, points: Array, values: Array) -> Array:
        return self.tape.broadcast([*np.moveaxis(points, -1, 0), *np.moveaxis(values, -1, 0)], points.shape[:-1])

    def sample(self, means: Array, values: Array, rng: np.random.Generator) -> Array:
        if not (self.variance_function(values).any() or self.limits or self.resolution):
            return means
        pairs = zip(self._each(values), means.T, strict=True)
        readings = np.array([family.sample(mean, own, rng) for (family, own), mean in pairs]).T
        for i, step in self.resolution.items():
            origin, digits = self.sensors[i].origin, 9 - int(np.log10(step))  # so that 3 × 0.1 is the file's 0.3
            readings[..., i] = np.round(origin + np.round((readings[..., i] - origin) / step) * step, digits)
        return self.within_limits(readings)

    def first_values(self, runs: list[Run]) -> Array:
        scaled = [bridged(run.t, self.scaled(self.cleaned(run).values)) for run in runs]
        whole, second = np.concatenate(scaled), np.concatenate([np.diff(rows, 2, axis=0) for rows in scaled])
        variance = np.nanvar(whole, axis=0)
        roughness = np.sqrt((np.nanmean(second**2, axis=0) / 6 if len(second) else variance / 100) + 1e-12 * variance)
        sizes, values = np.sqrt(np.nanmean(whole**2, axis=0)), self.space.neutral
        for (family, own), rough, size in zip(self.errors, roughness, sizes, strict=True):
            for parameter, value in zip(own, family.first_values(rough, size), strict=True):
                values[self.space.index([parameter] * (parameter in self.space))] = value
        return values

    def measurement_sd(self, values: Array) -> Array:
        firsts = [[p for p in own if p.role == "measurement_sd"][:1] for _, own in self.errors]
        sds = [self.space.pick(values[None], first).sum() for first in firsts]
        return np.pad(sds, (0, len(self.reported) - len(sds)))

    def calibrated(self, runs: list[Run]) -> Self:
        """Return these sensors with what only the data says: the levels of rounded readings, and limits in cells.

        The outermost limit of a column's cells is the sensor's too, if no plain reading lies beyond it.
        """
        if not self.resolution and runs[0].censored is None:
            return self
        values, sensors = np.concatenate([run.values for run in runs]), list(self.sensors)
        sides = np.concatenate([0 * run.values if run.censored is None else run.censored for run in runs])
        for i, (sensor, column, side) in enumerate(zip(self.sensors, values.T, sides.T, strict=True)):
            plain = column[(side == 0) & ~np.isnan(column)]
            if sensor.resolution and len(plain):
                sensors[i] = sensor = sensor._replace(origin=float(np.quantile(plain, 0.5, method="lower")))
            if np.nan_to_num(side).any() and not sensor.limits:
                low, high = column[side < 0].min(initial=np.inf), column[side > 0].max(initial=-np.inf)
                ends = [low if np.all(plain >= low) else None, high if np.all(plain <= high) else None]
                limits = [None if self.families[i].is_count else end and float(end) for end in ends]
                sensors[i] = sensor._replace(limits=limits)
        return type(self)(self.variables, sensors, self._declared, self.exposure)

    def with_errors(self, errors: Sequence[str]) -> Self:
        """Return these sensors with another family of error for each column."""
        sensors = [sensor._replace(error=error) for sensor, error in zip(self.sensors, errors, strict=True)]
        return type(self)(self.variables, sensors, self._declared, self.exposure)

    def without(self, absent: Sequence[Parameter]) -> Self:
        sensors = [
            sensor._replace(sd=0.0) if sensor.error == "normal" and own[0] in absent else sensor
            for sensor, (_, own) in zip(self.sensors, self.errors, strict=True)
        ]
        return self if sensors == self.sensors else type(self)(self.variables, sensors, self._declared, self.exposure)

    def described(self) -> list[tuple[str, Expr, str]]:
        """Describe each column but those that show a state by its own name, with a normal error and nothing more."""
        averaged = ", averaged over the exposure" * bool(self.exposure)
        return [
            (each.column, each.expression, f"measured with {each.error.replace('_', ' ')} error{more}")
            for each in self.sensors
            if (more := averaged + each.remarks()) or each.error != "normal" or str(each.expression) != each.column
        ]

    def saved(self) -> Saved:
        sensors = [{key: getattr(each, key) for key in Sensor._fields if key != "expression"} for each in self.sensors]
        return saved_rows(self.rows, self._declared) | {"sensors": sensors, "exposure": self.exposure}

    @classmethod
    def restored(cls, saved: Saved, surroundings: Surroundings) -> Self:
        rows, parameters = restored_rows(saved, surroundings.variables)
        sensors = [Sensor(expression=row, **rest) for row, rest in zip(rows, saved["sensors"], strict=True)]
        return cls(surroundings.variables, sensors, parameters, saved["exposure"] and Exposure(*saved["exposure"]))
