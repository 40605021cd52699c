"""`hybridsde fit`."""

import re
import textwrap
from pathlib import Path
from typing import Any

from hybridsde.analysis.writing import as_text, with_error
from hybridsde.api.fitting import run
from hybridsde.api.options import Options
from hybridsde.api.result import Fit
from hybridsde.api.run_folder import fingerprint
from hybridsde.cli.arguments import rewrite
from hybridsde.cli.config import configs
from hybridsde.cli.shield import shielded
from hybridsde.cli.sources import READ_KEYS, load_source
from hybridsde.errors import ConfigError
from hybridsde.model.model import Model

_TABLE_ROWS = 40


def main(arguments: list[str]) -> None:
    paths, overrides, multirun = rewrite(arguments)
    files = ",".join(map(shielded, paths))
    jobs = configs("fit", overrides + [f"++data.path={f'[{files}]' if len(paths) > 1 else files}"] * bool(paths))
    for key in READ_KEYS & jobs[0].keys():
        raise ConfigError(f"Unknown option {key!r}. In a command it is data.{key}.")
    # Every job is checked before the first one starts.
    checked = [(job.pop("data", None) or {}, Options.of(job)) for job in jobs]
    for number, (data, options) in enumerate(checked):
        if multirun:
            print(f"\nJob {number} (of 0 to {len(jobs) - 1})")
            options.out = options.out and Path(options.out) / str(number)
        _fit(data, options)


def _fit(data: dict[str, Any], options: Options) -> None:
    source = load_source(data, options.seed)
    print(f"Data: {repr(source.series).removeprefix('Series(')[:-1]}", flush=True)
    if source.truth:
        _section("True equations", "\n".join(as_text(Model(source.truth))))
    name = re.sub(r"[^\w-]+", "_", source.name)[:60].strip("_") or "run"
    options.out = options.out or Path("runs") / f"{name}-{fingerprint(source.series, options)[:8]}"
    fit = run(source.series, options, source.keys)
    _section("Found equations", str(fit))
    _section("Estimates and standard errors", _estimates(fit))
    print(f"\nRun folder: {options.out}")


def _section(title: str, text: str) -> None:
    print(f"\n{title}\n{textwrap.indent(text, '  ')}", flush=True)


def _estimates(fit: Fit) -> str:
    rows = [(f"d{state}: {term}", with_error(*numbers)) for state, term, *numbers in fit.terms.to_numpy()]
    if len(rows) > _TABLE_ROWS:
        rows[_TABLE_ROWS:] = [("…", f"{len(rows) - _TABLE_ROWS} more terms in terms.csv")]
    rows += [(name, with_error(*numbers)) for name, numbers in fit.parameters.iterrows() if name[:2] in ("G", "G[")]
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {' ' * (text[0] != '-')}{text}" for name, text in rows)
