"""Draw the pictures of the README, of the guide to the report, and of the gallery.

python -m scripts.gallery [--data FOLDER] [--out docs] [NAME ...]

Each picture is drawn from the variables that its code in the manual leaves. The gallery's studies need the folder with
their data, and print their results as they run. The walks are drawn by scripts.mocap.
"""

import argparse
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace as Study
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

DOCS = Path(__file__).parents[1] / "docs"
OTHER: dict[str, Any] = {"color": "C1", "linestyle": "--"}


def panels(*labels: tuple[str, str]) -> tuple[Figure, list[Axes]]:
    """Make a row of axes, each with the labels of its x and its y."""
    figure = Figure(figsize=(9, 3.1), layout="constrained")
    for place, (x, y) in enumerate(labels, 1):
        figure.add_subplot(1, len(labels), place, xlabel=x, ylabel=y).spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def band(axes: Axes, x: Any, middle: Any, edges: Any, label: str | None, color: str = "C0") -> None:
    axes.fill_between(x, *edges, color=color, alpha=0.25, linewidth=0)
    axes.plot(x, middle, color=color, label=label)


def friction(study: Study) -> Figure:
    figure, (swing, curve) = panels(("t", "Measured x and v"), ("v", "Friction f(v)"))
    for values, name, color in zip(study.series.values[0].T, "xv", ["k", "0.6"], strict=True):
        swing.plot(study.series.t[0], values, ".", color=color, markersize=3, label=name)
    speeds = study.series.values[0][:, 1]
    v = np.linspace(speeds.min(), speeds.max(), 200)
    learned, formula = study.fit.function("f", v), study.formula.drift(np.column_stack([0 * v, v]))[:, 1]
    band(curve, v, learned.mean, learned.quantile([0.05, 0.95]), "Learned, with its 90% band")
    size, width = study.formula.parameters.value[["f_c", "f_K"]]
    curve.plot(v, -formula, **OTHER, label=f"Formula: {size:.2f} tanh(v/{width:.2f})")
    curve.plot(v, 0.5 * np.tanh(3 * v), "k:", label="Truth: 0.5 tanh(3v)")
    return figure


def report(study: Study) -> Figure:
    figure = Figure(figsize=(9, 2.7), layout="constrained")
    for axes, kind in zip(figure.subplots(1, 3), ["simulation", "density", "autocorrelation"], strict=True):
        study.fit.plot(kind, axes)
    figure.axes[0].set_ylim(top=32)  # room for the legend
    return figure


def c_peptide(study: Study) -> Figure:
    figure, (subjects, curve) = panels(("Minutes", "C-peptide (nM)"), ("Rise of glucose (mM)", "Production (nM/min)"))
    for t, values in zip(study.seen.t, study.seen.values, strict=True):
        subjects.plot(t, values, "k.-", linewidth=0.5, markersize=3, alpha=0.4)
    rises = np.concatenate(study.seen.inputs["rise"])
    rise, k = np.linspace(rises.min(), rises.max(), 200), study.fits["published"].parameters.value["k"]
    learned = study.fits["a*f(rise)"].function("f", rise)
    band(curve, rise, learned.mean, learned.quantile([0.05, 0.95]), "Learned, with its 90% band")
    curve.plot(rise, 1.78 * rise.clip(0) / (rise.clip(0) + k), **OTHER, label="Published law")
    curve.plot(rises, 0 * rises + 0.02, "k|", alpha=0.3, transform=curve.get_xaxis_transform())
    return figure


def dose_study(study: Study) -> Figure:
    figure, (infant, all_infants) = panels(("", ""), ("", ""))
    study.fit.plot("run", infant).set(xlabel="Hours", ylabel="Phenobarbital in one infant (mg/l)")
    study.fit.plot("quantiles", all_infants).set(xlabel="Hours", ylabel="10%, 50% and 90% of all (mg/l)")
    return figure


def epidemic(study: Study) -> Figure:
    figure, (axes,) = panels(("Day", "Boys in bed"))
    days = np.linspace(0, 17, 171)
    axes.plot(days, study.fit.simulate({"I": 1, "S": 762}, days)[0, :, 0], label="Fitted epidemic")
    low, middle, high = study.forecast.quantile([0.05, 0.5, 0.95])[..., 0]
    axes.errorbar(study.forecast.t, middle, [middle - low, high - middle], fmt="C1.", label="Forecast, with 90%")
    axes.plot(study.series.t[0], study.series.values[0], "k.", label="Counted")
    return figure


def measles(study: Study) -> Figure:
    figure, (cases, chance) = panels(("Week", "Reported cases"), ("Week", "Infectious people"))
    weeks, rho = study.series.t[0], study.fit.parameters.value["rho"]
    states = study.fit.smooth(study.series)
    mean, sd = (2 * rho * each[0][:, states.names.index("I")] for each in (states.mean, states.sd))
    band(cases, weeks, mean, ((mean - sd).clip(0), mean + sd), "Fitted rate ± one sd")
    cases.plot(weeks, study.series.values[0], "k.", label="Counted")
    chance.plot(study.paths[:40, :, states.names.index("I")].T, color="C0", linewidth=0.7, alpha=0.7)
    chance.set(yscale="symlog", ylim=(0, None), title="40 simulated outbreaks")
    return figure


def filmed_bead(study: Study) -> Figure:
    figure, (film, power) = panels(("Seconds", "Position (nm)"), ("", ""))
    film.plot(study.series.t[0][:300], 1e9 * study.series.values[0][:300], "k", linewidth=0.7)
    study.fit.plot("spectrum", power).set(xlabel="Frequency (Hz)", ylabel="Power (m²/Hz)")
    return figure


def pendulum(study: Study) -> Figure:
    figure, (swing, force) = panels(("Seconds", "Angle θ (rad)"), ("Angle θ (rad)", "Acceleration at rest (rad/s²)"))
    swing.plot(study.series.t[0][::5], study.series.values[0][::5], "k", linewidth=0.7)
    theta = np.linspace(min(map(np.min, study.angles)), max(map(np.max, study.angles)), 100)
    force.plot(theta, study.fit.drift(np.column_stack([theta, 0 * theta]))[:, 1], linewidth=3, label="Fitted")
    force.plot(theta, 64.22 * np.sin(theta), **OTHER, label="Published")
    return figure


def lynx_hare(study: Study) -> Figure:
    figure, (axes,) = panels(("Year", "Thousands of pelts"))
    years = study.series.t[0]
    forecast = study.fit.forecast(study.series, years[-1] + np.linspace(0.01, 10, 100), paths=2000)
    low, middle, high = np.exp(forecast.quantile([0.05, 0.5, 0.95]))
    for i, name in enumerate(["Hare", "Lynx"]):
        axes.plot(years, study.counts.values[0][:, i], ".-", color=f"C{i}", linewidth=0.6)
        band(axes, forecast.t, middle[:, i], (low[:, i], high[:, i]), name, f"C{i}")
    axes.locator_params("x", integer=True)
    return figure


def cascaded_tanks(study: Study) -> Figure:
    figure, (axes,) = panels(("Seconds", "Level of the lower tank (V)"))
    forecast = study.forecast
    band(axes, forecast.t, forecast.mean[:, 0], forecast.quantile([0.05, 0.95])[..., 0], "Free run, with its 90% band")
    axes.plot(study.t, study.level, "k", linewidth=0.8, label="Measured")
    return figure


def drone(study: Study) -> Figure:
    figure, both = panels(("Seconds", "Velocity along x (m/s)"), ("Seconds", "Roll rate (rad/s)"))
    rows = np.arange(study.firsts.start, study.firsts.stop + 1)
    for axes, state in zip(both, map(study.STATES.index, ["vx", "wx"]), strict=True):
        for first, forecast in zip(study.firsts, study.forecasts, strict=True):
            edges = forecast.quantile([0.05, 0.95])[..., state]
            label = "Forecasts, with 90% bands" if first == rows[0] and axes is both[0] else None
            band(axes, 0.01 * (first - 1) + forecast.t, forecast.mean[:, state], edges, label)
        axes.plot(
            0.01 * rows, study.flight[rows, state], "k", linewidth=0.8, label="Flown" if axes is both[0] else None
        )
    return figure


# Each drawing function, with the page whose first block it draws, or else the data file of its worked example.
SOURCES: dict[Callable[[Study], Figure], str] = {
    friction: "../README.md",
    report: "fitting.md",
    c_peptide: "c_peptide.csv",
    dose_study: "phenobarbital.dta",
    epidemic: "boarding_school_flu.csv",
    measles: "consett_measles.csv",
    filmed_bead: "trapped_bead.txt",
    pendulum: "pendulum.mat",
    lynx_hare: "lynx_hare.csv",
    cascaded_tanks: "cascaded_tanks.csv",
    drone: "drone.npz",
}


def run(name: str, source: str, data: Path) -> Study:
    if source.endswith(".md"):
        variables: dict[str, Any] = {}
        exec(re.findall(r"```python\n(.*?)```", (DOCS / source).read_text("utf-8"), re.DOTALL)[0], variables)
        return Study(**variables)
    sys.argv = [name, str(data / source)]
    return Study(**runpy.run_path(str(DOCS / "examples" / f"{name}.py")))


def save(figure: Figure, path: Path) -> None:
    """Add the legends, and write a PNG with a palette, which is a third of the size."""
    for axes in figure.axes:
        if axes.get_legend_handles_labels()[0] and not axes.get_legend():
            axes.legend(frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)
    Image.open(path).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(draw.__name__ for draw in SOURCES))
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--out", type=Path, default=DOCS)
    given = parser.parse_args()
    for draw, source in SOURCES.items():
        if (name := draw.__name__) in given.names or not given.names:
            save(draw(run(name, source, given.data)), given.out / f"{name}.png")


if __name__ == "__main__":
    main()
