import os
import shutil
import subprocess
import sys
from pathlib import Path

import hybridsde as hs

PROGRAM = """
import hybridsde.solvers.compiled.kernel as kernel
print(kernel.__file__, kernel._apply(kernel._DIVIDE, 1.0, 4.0))
"""


def test_the_solvers_run_where_no_cache_can_be_written(tmp_path):
    package = tmp_path / "hybridsde"
    shutil.copytree(Path(hs.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    # A file in a folder's place stops root too, which permissions would not.
    for blocked in (package / "solvers/compiled/__pycache__", tmp_path / "home"):
        blocked.touch()
    home = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / "home"))
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | home
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.stdout.split() == [str(package / "solvers/compiled/kernel.py"), "0.25"]
    assert done.stderr.count("NUMBA_CACHE_DIR") == 1
