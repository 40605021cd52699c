"""A run's final TensorBoard events. They are written without torch, which is slow to import."""

import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from hybridsde.api.result import FitResult
from hybridsde.api.text import describe

_SUFFIX = ".selection"


def write_events(folder: Path, result: FitResult, config: Mapping[str, Any], scores: Mapping[str, float]) -> None:
    """Write the equations, each set of terms that selection tried, the hyper-parameters and the final scores."""
    for stale in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
        stale.unlink()
    visits = result.info.path or [{"terms": len(result.model.drift.terms), "criterion": result.info.criterion}]
    equations = "\n".join(f"    {line}" for line in describe(result).splitlines())
    summaries = [
        *enumerate(_scalars("selection", visit) for visit in visits),
        (0, text_pb("equations/text_summary", equations)),
        # Without an id of its own, TensorBoard would average the runs whose hyper-parameters are equal.
        (0, hparams_pb(dict(_flattened(config)), trial_id=str(folder))),
        (0, _scalars("final", scores)),
    ]
    writer = EventFileWriter(str(folder), filename_suffix=_SUFFIX)
    for step, summary in summaries:
        writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
    writer.close()


def _scalars(prefix: str, values: Mapping[str, float]) -> Summary:
    return Summary(
        value=[Summary.Value(tag=f"{prefix}/{key}", simple_value=x) for key, x in values.items() if key != "rival"]
    )


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str | float]]:
    """Yield the leaves by dotted key, as the numbers, flags and texts that TensorBoard takes. None is left out."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value if isinstance(value, str | int | float) else json.dumps(value, ensure_ascii=False)
