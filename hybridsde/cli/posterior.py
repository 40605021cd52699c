"""`hybridsde posterior`."""

from hybridsde.api.report import report_of
from hybridsde.api.run_outputs import REPORT
from hybridsde.cli.saved_run import SavedRun
from hybridsde.files import as_png, write_together


def main(arguments: list[str]) -> None:
    saved = SavedRun("posterior", arguments, ["draws", "chains", "seed", "terms"], "posterior.csv")
    saved.keys.setdefault("seed", 0)  # with no argument at all, it would return the saved draws
    posterior = saved.fit.posterior(**saved.keys, series=saved.data())
    saved.fit.save(saved.folder, overwrite=True)
    print(posterior)
    if saved.keys.get("terms") == "all":
        print(f"\nThe terms whose median passes a threshold chosen by BIC:\n{posterior.sparse()}")
    saved.write(posterior.samples.reset_index(allow_duplicates=True), "the draws")
    figures = {"corner.png": posterior.plot_corner(), "trace.png": posterior.plot_trace()}
    write_together({saved.folder / name: as_png(figure) for name, figure in figures.items()})
    write_together({saved.folder / REPORT: report_of(saved.fit.result, None, saved.source)})
    print(f"Wrote {', '.join(figures)} and {REPORT} to {saved.folder}, and saved the draws with the model")
