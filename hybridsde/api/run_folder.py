"""The folder of one run: the model, its tables, its config and its TensorBoard events."""

import hashlib
import json
import math
import os
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hybridsde.api import folder_guard, storage
from hybridsde.api.folder_guard import CONFIG, FINGERPRINT, TRAINING_FILES
from hybridsde.api.options import Options
from hybridsde.api.result import FitResult
from hybridsde.api.run_outputs import METRICS, TERMS, write_outputs
from hybridsde.api.saved_files import STRUCTURE, WEIGHTS, read_files
from hybridsde.data.blocks import blocks
from hybridsde.data.series import Series
from hybridsde.errors import ConfigError, DataError, UnsavedWarning, WriteError
from hybridsde.files import as_yaml, write_together
from hybridsde.training import CHECKPOINT
from hybridsde.training.ranks import is_follower

_RESULTS = [STRUCTURE, WEIGHTS, CONFIG, TERMS, METRICS, CHECKPOINT]


def fingerprint(series: Series, options: Options) -> str:
    """Hash the data and the settings, so that a run knows its own folder."""
    return _digest(series, options.settings(), *[options.config()] * bool(options.recipes))


def _digest(series: Series, *settings: dict[str, Any]) -> str:
    layout = [series.names, list(series.inputs), [len(t) for t in series.t], *settings]
    digest = hashlib.sha256(json.dumps(layout).encode())
    for runs in (series.t, series.values, *series.inputs.values()):
        for block in blocks(*runs):
            digest.update(np.ascontiguousarray(block).data)
    return digest.hexdigest()


@contextmanager
def open_run_folder(series: Series, options: Options, source: dict[str, Any] | None) -> Iterator["RunFolder | None"]:
    """Lock and check the folder `options.out`, if any, so that no work is done for a place that cannot take it."""
    if options.out is None:
        yield None
        return
    folder = RunFolder(Path(options.out), series, options, source)
    with folder_guard.locked(folder.path) if folder.writes else nullcontext():
        folder.require_free(options.overwrite or _repeats_older_run(folder.path, series, options))
        yield folder


def _repeats_older_run(folder: Path, series: Series, options: Options) -> bool:
    """Whether an earlier version wrote `folder` from the same data and options.

    Its fingerprint differs, because it lacks the options that came later. Those count as left at their defaults.
    """
    try:
        saved = read_files(folder, math.inf)[0]["record"]["settings"]
        if saved.keys() >= options.settings().keys() or (folder / FINGERPRINT).read_text() != _digest(series, saved):
            return False
        return Options.of({"library": options.library} | saved).settings() == options.settings()
    except (OSError, ValueError, KeyError, AttributeError):
        return False


class RunFolder:
    """Writes one fit's files. Make it with `open_run_folder`, which holds the folder's lock."""

    def __init__(self, path: Path, series: Series, options: Options, source: dict[str, Any] | None) -> None:
        self.path = path.expanduser()
        self.fingerprint = fingerprint(series, options)
        self.writes = not is_follower(options.trainer)
        self.config = ({"data": source} if source else {}) | options.config()
        nearest = next(place for place in (self.path, *self.path.absolute().parents) if place.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise ConfigError(f"Cannot write to {self.path}: {nearest} is not a writable folder. Change out.")

    def require_free(self, overwrite: bool) -> None:
        """Refuse to replace another run's results unless asked to, or to resume from a damaged checkpoint."""
        if self.writes and not (overwrite or self._is_ours()) and any((self.path / name).exists() for name in _RESULTS):
            raise ConfigError(
                f"{self.path} holds the results of other data or options. Change out, or set overwrite=true."
            )
        if self._is_ours() and _is_damaged(self.path / CHECKPOINT):
            raise DataError(
                f"{self.path / CHECKPOINT} is damaged, so training cannot resume. Restore it, or delete it to train "
                "from the start."
            )

    def _is_ours(self) -> bool:
        marker = self.path / FINGERPRINT
        return marker.exists() and marker.read_bytes() == self.fingerprint.encode()

    def begin(self) -> Path:
        """Claim the folder. Another run's checkpoint must not be resumed, nor its events shown."""
        if not self.writes:
            return self.path
        if not self._is_ours():
            folder_guard.remove(self.path, TRAINING_FILES)
        write_together({self.path / FINGERPRINT: self.fingerprint})
        if not (self.path / STRUCTURE).exists():  # an old model keeps its config until it is replaced
            write_together({self.path / CONFIG: as_yaml(self.config)})
        return self.path

    def finish(self, result: FitResult) -> None:
        """Write the model and then its results. No failure here keeps the model from the caller."""
        if not self.writes:
            return
        try:
            if (self.path / STRUCTURE).exists() and not folder_guard.holds(self.path, result):
                folder_guard.remove_results(self.path)
            storage.save(self.begin(), result, overwrite=True)
        except (WriteError, OSError) as error:
            warnings.warn(f"The model is not in {self.path}. {error} {_rescued(result)}", UnsavedWarning, stacklevel=2)
            return
        try:
            write_together({self.path / CONFIG: as_yaml(self.config)})
            write_outputs(self.path, self._with_saved_draws(result), self.config)
        except Exception as error:
            message = f"The model is saved in {self.path}, but not all that goes with it. {error}"
            warnings.warn(message, UnsavedWarning, stacklevel=2)

    def _with_saved_draws(self, result: FitResult) -> FitResult:
        """The saved model of a repeated fit keeps its posterior, so its report must too."""
        if "posterior" not in read_files(self.path, math.inf)[0]:
            return result
        return replace(result, draws=storage.load(self.path, result.options.modules).draws)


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
