"""`hybridsde fit`."""

import io
import re
import textwrap
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hybridsde.analysis import tables
from hybridsde.analysis.writing import as_text, with_error
from hybridsde.api.fit import Fit
from hybridsde.api.options import Options
from hybridsde.api.pipeline import run
from hybridsde.api.resolution import resolve_options
from hybridsde.api.run_folder import fingerprint
from hybridsde.api.run_outputs import REPORT
from hybridsde.cli.arguments import rewrite
from hybridsde.cli.config import configs
from hybridsde.cli.escape import escaped
from hybridsde.cli.launch import launch
from hybridsde.cli.sources import READ_KEYS, load_source
from hybridsde.errors import ConfigError
from hybridsde.model.model import Model
from hybridsde.training.ranks import is_follower

_TABLE_ROWS = 40

Job = tuple[dict[str, Any], Options]  # the `data.*` keys, and the rest


def main(arguments: list[str]) -> int | None:
    paths, overrides, multirun = rewrite(arguments)
    launcher = [override for override in overrides if override.lstrip("+").startswith("hydra")]
    if launcher and not multirun:
        raise ConfigError(f"{launcher[0]} sets how a sweep is launched. Add --multirun.")
    # Every job is checked before the first one starts.
    checked = jobs_of(paths, [override for override in overrides if override not in launcher])
    if not multirun:
        _fit(*checked[0])
        return None
    folder, jobs = checked[0][1].out, []
    for number, (data, options) in enumerate(checked):
        options = replace(options, out=options.out and Path(options.out) / str(number))
        jobs.append(partial(_fit, data, options, f"\nJob {number} (of 0 to {len(checked) - 1})\n"))
    if launcher:
        return launch(jobs, launcher, Path(folder or "runs"))
    for job in jobs:
        job()
    return None


def jobs_of(paths: list[str], overrides: list[str]) -> list[Job]:
    files = ",".join(map(escaped, paths))
    jobs = configs("fit", overrides + [f"++data.path={f'[{files}]' if len(paths) > 1 else files}"] * bool(paths))
    for key in READ_KEYS & jobs[0].keys():
        raise ConfigError(f"Unknown option {key!r}. In a command it is data.{key}.")
    return [(job.pop("data", None) or {}, resolve_options(job)) for job in jobs]


def _fit(data: dict[str, Any], options: Options, heading: str = "") -> None:
    with redirect_stdout(io.StringIO()) if is_follower(options.trainer) else nullcontext():
        print(end=heading)
        source = load_source(data, options.seed)
        print(f"Data: {source.series.describe()}", flush=True)
        if source.truth:
            _section("True equations", "\n".join(as_text(Model(source.truth))))
        out = Path(options.out or source.folder(fingerprint(source.series, options)))
        fit = Fit(run(source.series, replace(options, out=out), source.keys))
        _section("Found equations", str(fit))
        _section("Estimates and standard errors", _estimates(fit))
        print(f"\nRun folder: {out}\nReport: {out / REPORT}")


def _section(title: str, text: str) -> None:
    print(f"\n{title}\n{textwrap.indent(text, '  ')}", flush=True)


def _estimates(fit: Fit) -> str:
    rows = [(f"d{state}: {term}", with_error(*numbers)) for state, term, *numbers in fit.terms.to_numpy()]
    if len(rows) > _TABLE_ROWS:
        rows[_TABLE_ROWS:] = [("…", f"{len(rows) - _TABLE_ROWS} more terms in terms.csv")]
    rows += [
        (name, with_error(*numbers))
        for name, numbers in fit.parameters.iterrows()
        if re.match(tables.IN_EQUATIONS, name)
    ]
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {' ' * (text[0] != '-')}{text}" for name, text in rows)
