"""The folder of one run: the model, its tables, its config and its TensorBoard events."""

import hashlib
import json
import os
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from hybridsde.api import storage
from hybridsde.api.options import Options
from hybridsde.api.result import FitResult
from hybridsde.api.run_outputs import METRICS, TERMS, write_outputs
from hybridsde.api.saved_files import STRUCTURE, WEIGHTS
from hybridsde.data.blocks import blocks
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, DataError, UnsavedWarning, WriteError
from hybridsde.files import as_yaml, write_together
from hybridsde.training import CHECKPOINT
from hybridsde.training.ranks import is_follower

CONFIG, _FINGERPRINT = "config.yaml", "fingerprint"
_RESULTS = [STRUCTURE, WEIGHTS, CONFIG, TERMS, METRICS, CHECKPOINT]


def fingerprint(series: Series, options: Options) -> str:
    """The same for the same data and settings."""
    layout = [series.names, list(series.inputs), [len(t) for t in series.t], options.settings()]
    digest = hashlib.sha256(json.dumps(layout).encode())
    for runs in (series.t, series.values, *series.inputs.values()):
        for block in blocks(*runs):
            digest.update(np.ascontiguousarray(block).data)
    return digest.hexdigest()


class RunFolder:
    """Checked before the fit starts, so that no work is done for a place that cannot take it."""

    def __init__(self, path: Path, series: Series, options: Options, source: dict[str, Any] | None) -> None:
        self.path = path.expanduser()
        self.fingerprint = fingerprint(series, options)
        self.writes = not is_follower(options.trainer)
        self.config = ({"data": source} if source else {}) | options.settings()
        nearest = next(place for place in (self.path, *self.path.absolute().parents) if place.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise ConfigError(f"Cannot write to {self.path}: {nearest} is not a writable folder. Change out.")
        if (
            self.writes
            and not (options.overwrite or self._is_ours())
            and any((self.path / name).exists() for name in _RESULTS)
        ):
            raise ConfigError(
                f"{self.path} holds the results of other data or options. Change out, or set overwrite=true."
            )
        if self._is_ours() and _is_damaged(self.path / CHECKPOINT):
            raise DataError(
                f"{self.path / CHECKPOINT} is damaged, so training cannot resume. Restore it, or delete it to train "
                "from the start."
            )

    def _is_ours(self) -> bool:
        marker = self.path / _FINGERPRINT
        return marker.exists() and marker.read_bytes() == self.fingerprint.encode()

    def begin(self) -> Path:
        """Claim the folder. Another run's checkpoint must not be resumed, nor its events shown."""
        if not self.writes:
            return self.path
        if not self._is_ours():
            for stale in [self.path / CHECKPOINT, *self.path.glob("events.out.tfevents.*.training")]:
                stale.unlink(missing_ok=True)
        write_together({self.path / _FINGERPRINT: self.fingerprint, self.path / CONFIG: as_yaml(self.config)})
        return self.path

    def finish(self, result: FitResult) -> None:
        """The model goes first, and no failure here keeps it from the caller."""
        if not self.writes:
            return
        try:
            storage.save(self.begin(), result, overwrite=True)
        except (WriteError, OSError) as error:
            warnings.warn(f"The model is not in {self.path}. {error} {_rescued(result)}", UnsavedWarning, stacklevel=2)
            return
        try:
            write_outputs(self.path, result, self.config)
        except Exception as error:
            message = f"The model is saved in {self.path}, but not all that goes with it. {error}"
            warnings.warn(message, UnsavedWarning, stacklevel=2)


def _is_damaged(checkpoint: Path) -> bool:
    """A checkpoint is a zip archive, whose checksums torch does not test."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            return archive.testzip() is not None
    except Exception as error:  # a changed byte can raise almost anything
        return not isinstance(error, FileNotFoundError)


def _rescued(result: FitResult) -> str:
    """The temporary folder is often on another disk."""
    try:
        storage.save(spare := Path(tempfile.mkdtemp(prefix="hybridsde-")), result, overwrite=False)
    except (WriteError, OSError):
        return "Save the returned Fit elsewhere, or repeat the command; training resumes from its checkpoint."
    return f"It was saved in {spare} instead; move it from there."
