"""CMU's files, fetched once into a cache."""

import os
import sys
import tempfile
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from hybridsde.datasets.mocap.acclaim import read_amc, read_asf
from hybridsde.errors import DataError
from hybridsde.files import write_together

_CMU = "http://mocap.cs.cmu.edu/subjects"
_TIMEOUT = 30  # seconds


def cached(name: str) -> Path:
    """The path of a file such as `35_01.amc` or `35.asf`. HYBRIDSDE_MOCAP_URL names a mirror."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hybridsde" / "mocap" / name
    if not path.exists():
        subject = path.stem.partition("_")[0]
        url = f"{os.environ.get('HYBRIDSDE_MOCAP_URL', _CMU).rstrip('/')}/{subject}/{name}"
        print(f"Downloading {url}", file=sys.stderr)
        try:
            with urlopen(url, timeout=_TIMEOUT) as response:
                content = response.read()
        except (OSError, HTTPException, ValueError) as error:
            raise _failure(url, path, getattr(error, "reason", error)) from None
        if not _is_readable(name, content):
            raise _failure(url, path, "the answer is not an Acclaim file")
        write_together({path: content})
    return path


def _is_readable(name: str, content: bytes) -> bool:
    """A network's login page must not be cached in place of the data."""
    with tempfile.TemporaryDirectory() as folder:
        (trial := Path(folder) / name).write_bytes(content)
        try:
            (read_asf if trial.suffix == ".asf" else read_amc)(trial)
        except DataError:
            return False
    return True


def _failure(url: str, path: Path, reason: object) -> DataError:
    return DataError(
        f"Cannot download {url}: {reason}. If this machine is offline, copy the files into {path.parent}, "
        "or give a folder of them, or mocap35.mat, as data.path."
    )
