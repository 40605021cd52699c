"""Keep a folder to one result: one writer at a time, and nothing of an old model beside a new one."""

import hashlib
import json
import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hybridsde.api import storage
from hybridsde.api.result import FitResult
from hybridsde.api.run_outputs import METRICS, REPORT, TERMS
from hybridsde.api.saved_files import STRUCTURE, read_files
from hybridsde.errors import ConfigError, DataError, listing
from hybridsde.files import write_together
from hybridsde.training import CHECKPOINT

CONFIG, FINGERPRINT = "config.yaml", "fingerprint"
TRAINING_FILES = [CHECKPOINT, "events.out.tfevents.*.training"]

_LOCK, _MANIFEST = ".lock", ".written.json"
_BY_COMMANDS = ["forecast.csv", "forecast.png", "simulation.csv", "posterior.csv", "corner.png", "trace.png"]
_PATIENCE = 30  # seconds; enough for another command to write its files
_IDENTITY = ("model", "signature", "settings", "log_likelihood")


@contextmanager
def locked(folder: Path, wait: float = 0) -> Iterator[None]:
    """Be the only writer of `folder`, or raise after `wait` seconds. The system releases the lock of a killed process.

    A folder that is made here and then stays empty is removed again.
    """
    made = [place for place in (folder, *folder.parents) if not place.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(folder / _LOCK, timeout=wait))
        except Timeout:
            raise ConfigError(f"Another run is writing to {folder}. Wait until it ends, or change out.") from None
        except (NotImplementedError, OSError) as error:  # as on some network file systems
            warnings.warn(f"Cannot lock {folder} ({error}). Let only one run write to it.", RuntimeWarning, 3)
        try:
            yield
        finally:
            with suppress(OSError):
                if made and [path.name for path in folder.iterdir()] == [_LOCK]:
                    (folder / _LOCK).unlink()
                    for place in made:
                        place.rmdir()


def holds(folder: Path, result: FitResult) -> bool:
    """Whether the model in `folder` comes from the same fit as `result`, whatever draws either has."""
    try:
        stored = read_files(folder, math.inf)[0]["record"]
    except DataError:
        return False
    return all(json.dumps(stored[key]) == json.dumps(getattr(result.info, key)) for key in _IDENTITY if key in stored)


def save_model(folder: Path, result: FitResult, overwrite: bool) -> None:
    """Save `result` outside a fit. Over another model, it also removes what was written about that one."""
    if not (folder / _LOCK).exists() and not (folder / FINGERPRINT).exists():  # nothing but a model was written there
        storage.save(folder, result, overwrite)
        return
    with locked(folder, _PATIENCE):
        is_other = not holds(folder, result)
        storage.save(folder, result, overwrite)
        if is_other:
            remove_results(folder)
            if (folder / FINGERPRINT).exists():
                remove(folder, [*TRAINING_FILES, CONFIG, FINGERPRINT])


@contextmanager
def adding_to(folder: Path, result: FitResult) -> Iterator[None]:
    """Lock `folder` for a command that loaded `result` from it, and make sure that it is still the model there."""
    with locked(folder, _PATIENCE):
        if not holds(folder, result):
            raise ConfigError(f"Another run has replaced the model in {folder} meanwhile. Repeat the command.")
        yield


def write_recorded(folder: Path, contents: dict[str, bytes | str]) -> None:
    """Write files about the model into its locked `folder`, and record them so that they go when the model does."""
    encoded = {name: content.encode() if isinstance(content, str) else content for name, content in contents.items()}
    manifest = _manifest(folder) | {name: hashlib.sha256(content).hexdigest() for name, content in encoded.items()}
    write_together(
        {folder / name: content for name, content in encoded.items()} | {folder / _MANIFEST: json.dumps(manifest)}
    )


def remove_results(folder: Path) -> None:
    """Remove what was written about the model in `folder`. Others' files stay, and so do ours that were edited."""
    manifest = _manifest(folder)
    for path in (folder / name for name in [*_BY_COMMANDS, METRICS, REPORT] if name in manifest):
        if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == manifest[path.name]:
            path.unlink()
    if (folder / FINGERPRINT).exists():
        remove(folder, [TERMS, METRICS, REPORT, "events.out.tfevents.*.selection"])
    remove(folder, [_MANIFEST])
    if (folder / STRUCTURE).exists() and (kept := [name for name in _BY_COMMANDS if (folder / name).exists()]):
        warnings.warn(
            f"Kept {listing(kept)} in {folder}, as not known to be written by a command. They do not describe the "
            "new model.",
            RuntimeWarning,
            stacklevel=2,
        )


def remove(folder: Path, patterns: list[str]) -> None:
    """Remove the files of `folder` that match any of these patterns."""
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        path.unlink(missing_ok=True)


def _manifest(folder: Path) -> dict[str, str]:
    """The checksum of each file that a command wrote. A damaged list names none."""
    try:
        return dict(json.loads((folder / _MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
