"""What goes into `report.html`, and into a notebook's view of a fit."""

from collections.abc import Iterator, Sequence
from itertools import product, zip_longest
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from hybridsde.analysis import tables
from hybridsde.analysis.derived.autonomous import AutonomousModel
from hybridsde.analysis.derived.fixed_points import find_fixed_points, fixed_point_table
from hybridsde.analysis.diagnostics.simulated import coverage, poor_coverage
from hybridsde.analysis.finding import Finding
from hybridsde.analysis.metrics import summary
from hybridsde.analysis.report.curves import plot_function
from hybridsde.analysis.report.equations import equations_of
from hybridsde.analysis.report.page import Section, grid, render
from hybridsde.analysis.report.runs import run_fit
from hybridsde.analysis.writing import with_error
from hybridsde.api.diagnosis import findings_of, with_data
from hybridsde.api.draws_summary import DrawsSummary
from hybridsde.api.plotting import Plotter
from hybridsde.api.result import FitResult
from hybridsde.api.scoring import HeldOut
from hybridsde.api.text import how_fitted, remarks
from hybridsde.arrays import Array
from hybridsde.data.series import Series
from hybridsde.errors import listing
from hybridsde.files import as_yaml
from hybridsde.inference.search.improve import Decision

_MOST_STATES, _MOST_FIXED_POINTS = 4, 12
_MOST_VARIABLES, _MOST_RUNS = 3, 60
_COVERAGE_ERRORS = 4  # more than a normal's, since a few poor forecasts give the coverage a long tail


def report_of(
    result: FitResult, series: Series | None, source: dict[str, Any] | None = None, held_out: HeldOut | None = None
) -> str:
    """Render the HTML page about `series`, or the fit's own data.

    `source` holds the `data.*` keys that made the data, and `held_out` its forecasts, if they are at hand.
    """
    info, data = result.info, result.series if series is None else series
    is_own = data is None or data is result.series or result.was_fitted_to(result.runs_of(data))
    if data is not None:
        result = with_data(result, data)  # so that the findings and the plots share their residuals
    if is_own and info.findings is not None:
        findings = [Finding(*each) for each in info.findings]
    else:
        findings = [] if data is None else findings_of(result, data)
    found_before = {str(Finding(*each)) for each in info.findings or []}
    others = [Finding("", message) for message in info.doubts if message not in found_before]
    facts = [f"Data: {data.describe()}." if data else "Without its data, this report lacks the plots that need it."]
    plotter = Plotter(result, None, held_out, quick=True)
    sections = [
        *_functions(result),
        *_runners_up(result),
        *(_with_data(plotter, findings) if data else []),
        *_without_data(result),
    ]
    return render(
        "page.html",
        title=f"A {info.model} model of {listing(result.variables.states, 6).replace(chr(39), '')}",
        facts=facts + info.method(),
        findings=[*findings, *others],
        sections=sections,
        settings=as_yaml(({"data": source} if source else {}) | (info.settings or {"model": info.model})),
        has_source=bool(source),
        **_estimates(result),
    )


def notebook_view(result: FitResult) -> str:
    """Render the equations, the estimates and the findings as a piece of HTML."""
    findings = [Finding(*each) for each in result.info.findings or []]
    return render("notebook.html", facts=how_fitted(result), findings=findings, **_estimates(result))


def _estimates(result: FitResult) -> dict[str, Any]:
    rows = [(name, with_error(*row)) for name, row in tables.parameters(result.model).iterrows()]
    return {"equations": equations_of(result.model), "parameters": rows, "remarks": remarks(result)}


def _with_data(plotter: Plotter, findings: list[Finding]) -> Iterator[Section]:
    def section(title: str, note: str, kinds: Sequence[str], table: Sequence[Sequence[str]] = ()) -> Section:
        states = plotter.states_of(kinds[-1])
        named_first = sorted(states, key=lambda state: not any(repr(state) in each.message for each in findings))
        shown = [state for state in states if state in named_first[:_MOST_STATES]]
        if len(shown) < len(states):
            note += f" Shown are {len(shown)} of {len(states)} states; fit.plot draws any."
        return Section(title, note, [_panels(plotter, kinds, shown)], table)

    trials, lost, how, *_ = plotter.held_out
    scores = summary(trials, lost)
    table = [list(scores), [f"{value:.3g}" for value in scores.values()]]
    how += _about_coverage(plotter, findings)
    forecasts = [section("Held-out forecasts", how, ["forecast"], table)] if trials else []
    if plotter.result.is_latent:  # the other sections compare measured states
        yield from forecasts
        return
    if plotter.result.model.variation.varying:
        yield _runs_section(plotter)
        note = "The study simulated anew, with new effects. Each band should hold the data's line in 90% of the bins."
        yield section("Quantiles against simulated ones", note, ["quantiles"])
    yield section(
        "Data against simulation",
        "Simulations from the data's start should look like the data, not follow it. The band holds 90% of them.",
        ["simulation", "density", "autocorrelation"],
    )
    yield from _landscape(plotter)
    is_ode = plotter.result.options.noise == "none"
    if plotter.has_spectrum:
        note = "The data's power in bands of frequency, and that of the simulations, 90% of which lie in the band."
        yield section("Spectrum", note, ["spectrum"])
    yield section(
        "Drift and noise against binned estimates",
        "The data's means in bins of one variable, ± two standard errors, and the model's means in the same bins, "
        "with a 90% band for the drift.",
        ["drift"] if plotter.result.variables.remembering or is_ode else ["drift", "noise"],
    )
    if plotter.dependences:
        yield _network_section(plotter)
    yield section(
        "Residuals",
        "They should follow the line, and their correlations stay near the band.",
        ["residuals", "residual_correlation"],
    )
    yield from forecasts
    drift = plotter.result.model.drift
    if sum(map(bool, [drift.known.physics, drift.terms, drift.residuals])) < 2:
        return
    figure = grid(1, 1, float(np.clip(3 + len(plotter.states_of("shares")) / 4, 6, 12)))
    plotter.draw("shares", figure.axes[0], None)
    yield Section("Each part's share", "Its RMS over the data, as a share of the parts' sum.", [figure])


def _runs_section(plotter: Plotter) -> Section:
    """Each run's measurements beside its own fit, for the first columns."""
    runs, columns = plotter.context.runs, range(min(len(plotter.result.model.measured), _MOST_STATES))
    numbers = np.unique(np.linspace(0, len(runs) - 1, _MOST_RUNS // len(columns)).astype(int))
    figure = grid(-(-len(numbers) * len(columns) // 4), 4, row_height=2.0)
    for axes, panel in zip_longest(figure.axes, product(numbers, columns)):
        if panel:
            run_fit(axes, plotter.context, panel[1], panel[0])
        else:
            axes.set_axis_off()
    _add_legend(figure)
    note = "The line is what the run's own values, and its measurements, say about the reading without error."
    return Section("Each run", f"{note} Shown are {len(numbers)} of {len(runs)} runs.", [figure])


def _about_coverage(plotter: Plotter, findings: list[Finding]) -> str:
    """Say what coverage chance allows. One that is worse is added to `findings`, unless they have it."""
    pairs = [(prediction.paths[..., : values.shape[1]], values) for prediction, values in plotter.held_out.trials]
    if not pairs:
        return ""
    if not plotter.result.is_latent and all(finding.code != "poor_coverage" for finding in findings):
        found = poor_coverage(plotter.context.subject, pairs, plotter.context.spreads, errors=_COVERAGE_ERRORS)
        findings += [each._replace(message=f"Held out: {each.message}", serious=False) for each in found]
    lowest = max(0.9 - _COVERAGE_ERRORS * coverage(pairs).error, 0)
    return f" With so few forecasts, a sound model's coverage may be as low as {lowest:.2f}." if lowest < 0.85 else ""


def _landscape(plotter: Plotter) -> Iterator[Section]:
    """The fixed points, with the phase portrait and any potential, for a model of a few states."""
    result = plotter.result
    if len(result.variables.without_memory().states) > _MOST_STATES:
        return
    dynamics, kinds = plotter.dynamics, ["phase", "potential"] if plotter.has_potential else ["phase"]
    figure = grid(1, len(kinds), 6 * len(kinds), 3.6)
    for axes, kind in zip(figure.axes, kinds, strict=True):
        plotter.draw(kind, axes, None)
    _add_legend(figure)
    zeros = find_fixed_points(dynamics)
    note = "Where the drift vanishes near the data, ± one standard error. Bands hold 95%."
    if zeros.has_continuum:
        note += " It vanishes along a whole curve or more, which is not listed."
    if len(dynamics.names) > 2:
        note += " The portrait holds the further states at their means."
    used = [*result.variables.inputs, "t"] if result.model.drift.uses_time else result.variables.inputs
    if held := [f"{name} = {value:.4g}" for name, value in zip(used, dynamics.forcing, strict=False)]:
        note += f" It is taken at the data's median, {', '.join(held)}."
    table = _fixed_point_cells(dynamics, zeros.states[:_MOST_FIXED_POINTS])
    if result.model.drift.uses_time:
        note += " The drift changes with t, and one instant does not tell whether the motion is stable."
        table = [row[: len(dynamics.names)] for row in table]
    yield Section("Fixed points", note, [figure], table)


def _fixed_point_cells(dynamics: AutonomousModel, states: Array) -> list[list[str]]:
    d, rows = len(dynamics.names), []
    for row in fixed_point_table(dynamics, states).itertuples(index=False, name=None):
        places = [
            _place(value, error, spread)
            for value, error, spread in zip(row[:d], row[d : 2 * d], dynamics.extent[1], strict=True)
        ]
        rates = ", ".join(f"{z.real:.3g}{z.imag:+.3g}i" if z.imag else f"{z.real:.3g}" for z in row[2 * d + 1])
        barrier = ["" if np.isnan(row[-2]) else with_error(*row[-2:])] if d == 1 else []
        rows.append([*places, row[2 * d], rates, *barrier])
    header = [*dynamics.names, "Stability", "Eigenvalues"]
    return [[*header, "Barrier"] if d == 1 else header, *rows] if rows else []


def _network_section(plotter: Plotter) -> Section:
    """Each state's residual along the variables that matter most, with a table of all that it depends on."""
    names, shown = plotter.result.variables.names, plotter.dependences[:_MOST_STATES]
    columns = min(max(len(each.variables) for each in shown), _MOST_VARIABLES)
    figure = grid(len(shown), columns, 5 * columns if columns < _MOST_VARIABLES else 12)
    for row, each in enumerate(shown):
        for rank, axes in enumerate(figure.axes[row * columns : (row + 1) * columns]):
            if rank < len(each.variables):
                plotter.draw_network(axes, names[each.state], rank)
            else:
                axes.set_axis_off()
    table = [["Drift of", "Depends on", "Length scale", "ln Bayes factor"]]
    table += [[names[each.state], *each.cells(names)] for each in plotter.dependences]
    note = (
        "What the equations leave to the network, along one variable with the others at their medians. The band "
        "is the drift's 90% band, and the ticks mark the data. Terms can trade a constant or a slope with the network."
    )
    return Section("The network", note, [figure], table)


def _functions(result: FitResult) -> Iterator[Section]:
    if panels := [(name, i) for name, each in result.model.functions.items() for i in range(len(each.ranges))]:
        figure = grid(1, len(panels), min(12, 6 * len(panels)), 3.2)
        for axes, (name, argument) in zip(figure.axes, panels, strict=True):
            plot_function(axes, result.model, name, argument)
        note = "Each along one argument, with any others at their medians. The band holds 90%, and ticks mark the data."
        yield Section("Unknown functions", note, [figure])


def _runners_up(result: FitResult) -> Iterator[Section]:
    if runners_up := result.info.runners_up:
        keys = {"state": "State", "drift": "Drift", "criterion": "Criterion", "place": "Measure near", "there": "There"}
        yield Section(
            "Runners-up",
            "These equations fit about as well as the chosen one. Data from the place named would tell them apart; "
            "the last column has the runner-up's drift there against the chosen one's.",
            table=[list(keys.values()), *([each[key] for key in keys] for each in runners_up)],
        )


def _decisions(result: FitResult) -> Iterator[Section]:
    if contests := [each for each in map(Decision._make, result.info.decisions or []) if each.difference is not None]:
        rows = [[each.question.capitalize(), each.chosen, each.rival, f"{each.difference:,.1f}"] for each in contests]
        note = "What the fit chose between, in order, and by how much the rival's score was worse. Under 6 is close."
        yield Section("Decisions", note, table=[["Question", "Chosen", "Rival", "Difference"], *rows])


def _without_data(result: FitResult) -> Iterator[Section]:
    yield from _decisions(result)
    if result.info.path and result.info.model not in ("neural", "physics"):
        figure = grid(1, 1)
        figure.subplots_adjust(right=0.55)
        Plotter(result, None).draw("selection", figure.axes[0], None)
        if figure.axes[0].get_legend_handles_labels()[0]:
            figure.axes[0].legend(loc="center left", bbox_to_anchor=(1.02, 0.5), frameon=False, fontsize=9)
        note = "Each point is a set of terms that was tried. A rival within about 5 of the best is a close call."
        if result.model.drift.residuals:
            note += " This search came before the network, which may have replaced some of the terms."
        yield Section("The selection", note, [figure])
    if result.draws:
        posterior = DrawsSummary(result.draws)
        note = " ".join([str(posterior).splitlines()[-1], *posterior.doubts()])
        yield Section(
            "The posterior", note, [posterior.plot_corner(), posterior.plot_trace()], _cells(posterior.summary())
        )


def _panels(plotter: Plotter, kinds: Sequence[str], states: Sequence[str]) -> Figure:
    is_row = list(kinds) == ["spectrum"]
    figure = grid(1, len(states), min(12, 6 * len(states))) if is_row else grid(len(states), len(kinds))
    for axes, (state, kind) in zip(figure.axes, [(state, kind) for state in states for kind in kinds], strict=True):
        plotter.draw(kind, axes, state)
    _add_legend(figure)
    return figure


def _add_legend(figure: Figure) -> None:
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="upper right",
        ncols=4,
        frameon=False,
        borderaxespad=0,
        fontsize=9,
    )


def _place(value: float, error: float, spread: float) -> str:
    """A coordinate, without the rounding error of one that the form of the drift fixes."""
    if error > 1e-9 * spread:
        return with_error(value, error)
    return f"{value:.6g}" if abs(value) > 1e-6 * spread else "0"


def _cells(table: pd.DataFrame) -> list[list[str]]:
    rows = [
        [str(name), *("" if np.isnan(value) else f"{value:.4g}" for value in row)] for name, row in table.iterrows()
    ]
    return [["", *table.columns], *rows]
