"""TensorBoard events of a likelihood fit. They are written without torch, which is slow to import."""

import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from hybridsde.api.result import FitResult
from hybridsde.api.text import describe


def log_selection(folder: Path, result: FitResult) -> None:
    """Write the equations, and each set of terms that selection tried."""
    for stale in folder.glob("events.out.tfevents.*.selection"):
        stale.unlink()
    path = result.info.path or [{"terms": len(result.equations.drift.terms), "criterion": result.info.criterion}]
    summaries = [
        Summary(value=[Summary.Value(tag=f"selection/{key}", simple_value=x) for key, x in visit.items()])
        for visit in path
    ]
    equations = text_pb("equations/text_summary", "\n".join(f"    {line}" for line in describe(result).splitlines()))
    writer = EventFileWriter(str(folder), filename_suffix=".selection")
    for step, summary in [*enumerate(summaries), (0, equations)]:
        writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
    writer.close()
