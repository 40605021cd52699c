"""What goes into `report.html`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from hybridsde.analysis import tables
from hybridsde.analysis.finding import Finding
from hybridsde.analysis.report.equations import equations_of
from hybridsde.analysis.report.page import Section, grid, page
from hybridsde.analysis.scores import summary
from hybridsde.analysis.writing import with_error
from hybridsde.api.diagnosis import findings_of, with_data
from hybridsde.api.draws_summary import DrawsSummary
from hybridsde.api.plotting import OF_MEASURED, Plotter
from hybridsde.api.result import FitResult
from hybridsde.api.scoring import HeldOut
from hybridsde.data.series import Series
from hybridsde.errors import listing
from hybridsde.files import as_yaml

_MOST_STATES = 4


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
    parameters = tables.parameters(result.model)
    return page(
        title=f"A {info.model} model of {listing(result.variables.states, 6).replace(chr(39), '')}",
        facts=facts + info.method(),
        findings=[*findings, *others],
        equations=equations_of(result.model),
        parameters=[("Parameter", "Estimate"), *((name, with_error(*row)) for name, row in parameters.iterrows())],
        sections=[*(_with_data(Plotter(result, None, held_out), findings) if data else []), *_without_data(result)],
        settings=as_yaml(({"data": source} if source else {}) | (info.settings or {"model": info.model})),
        has_source=bool(source),
    )


def _with_data(plotter: Plotter, findings: list[Finding]) -> Iterator[Section]:
    variables = plotter.result.variables
    noisy = [state for state, is_noisy in zip(variables.states, variables.noisy, strict=True) if is_noisy]

    def section(title: str, note: str, kinds: Sequence[str], table: Sequence[Sequence[str]] = ()) -> Section:
        states = plotter.result.model.measured if kinds[0] in OF_MEASURED else noisy
        named_first = sorted(states, key=lambda state: not any(repr(state) in each.message for each in findings))
        shown = [state for state in states if state in named_first[:_MOST_STATES]]
        more = f" Shown are {len(shown)} of {len(states)} states; fit.plot draws any." * (len(shown) < len(states))
        return Section(title, note + more, [_panels(plotter, kinds, shown)], table)

    trials, lost, how, *_ = plotter.held_out
    scores = summary(trials, lost)
    table = [list(scores), [f"{value:.3g}" for value in scores.values()]]
    forecasts = [section("Held-out forecasts", how, ["forecast"], table)] if trials else []
    if plotter.result.is_latent:  # the other sections compare measured states
        yield from forecasts
        return
    yield section(
        "Data against simulation",
        "Simulations from the data's start should look like the data, not follow it. The band holds 90% of them.",
        ["simulation", "density", "autocorrelation"],
    )
    yield section(
        "Drift and noise against binned estimates",
        "The data's means in bins of one variable, ± two standard errors, and the model's means in the same bins.",
        ["drift", "noise"],
    )
    yield section(
        "Residuals",
        "They should follow the line, and their correlations stay near the band.",
        ["residuals", "residual_correlation"],
    )
    yield from forecasts
    figure = grid(1, 1, float(np.clip(3 + len(noisy) / 4, 6, 12)))
    plotter.draw("shares", figure.axes[0], None)
    yield Section("Each part's share", "Its RMS over the data, as a share of the parts' sum.", [figure])


def _without_data(result: FitResult) -> Iterator[Section]:
    if result.info.path and result.info.model != "neural":
        figure = grid(1, 1, 7)
        figure.subplots_adjust(right=0.9)
        Plotter(result, None).draw("selection", figure.axes[0], None)
        yield Section(
            "The selection",
            "Each point is a set of terms that was tried. A rival within about 5 of the best is a close call.",
            [figure],
        )
    if result.draws:
        posterior = DrawsSummary(result.draws)
        note = " ".join([str(posterior).splitlines()[-1], *posterior.doubts()])
        yield Section(
            "The posterior", note, [posterior.plot_corner(), posterior.plot_trace()], _cells(posterior.summary())
        )


def _panels(plotter: Plotter, kinds: Sequence[str], states: Sequence[str]) -> Figure:
    figure = grid(len(states), len(kinds))
    for axes, (state, kind) in zip(figure.axes, [(state, kind) for state in states for kind in kinds], strict=True):
        plotter.draw(kind, axes, state)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="upper right",
        ncols=3,
        frameon=False,
        borderaxespad=0,
        fontsize=9,
    )
    return figure


def _cells(table: pd.DataFrame) -> list[list[str]]:
    rows = [
        [str(name), *("" if np.isnan(value) else f"{value:.4g}" for value in row)] for name, row in table.iterrows()
    ]
    return [["", *table.columns], *rows]
