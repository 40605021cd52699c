import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hybridsde as hs
from hybridsde.solvers.compiled.cache import SOURCES

PACKAGE = Path(hs.__file__).parent
CALLER = """
import numpy as np
from hybridsde.solvers.compiled.kernel import compiled, dot

@compiled
def square(vector):
    return dot(vector, vector)

print(square(np.array([3.0])), len(square.stats.cache_hits))
"""


@pytest.fixture
def package(tmp_path):
    """A copy of the package, with one more file whose compiled function calls one of another file."""
    copy = shutil.copytree(PACKAGE, tmp_path / "hybridsde", ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "solvers/compiled/caller.py").write_text(CALLER)
    return copy


def run(package, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-c", "import hybridsde.solvers.compiled.caller"]
    return subprocess.run(command, cwd=package.parent, env=environment, capture_output=True, text=True)


def test_the_solvers_run_where_no_cache_can_be_written(package, tmp_path):
    # A file in a folder's place stops root too, which permissions would not.
    for blocked in (package / "solvers/compiled/__pycache__", tmp_path / "home"):
        blocked.touch()
    done = run(package, HOME=str(tmp_path / "home"), XDG_CACHE_HOME=str(tmp_path / "home"))
    assert done.stdout.split() == ["9.0", "0"]
    assert done.stderr.count("NUMBA_CACHE_DIR") == 1


def test_a_change_in_a_called_function_reaches_its_callers(package):
    assert run(package).stdout.split() == ["9.0", "0"]
    outdated = list(package.rglob("*.nb[ic]"))
    kernel = package / "solvers/compiled/kernel.py"
    kernel.write_bytes(kernel.read_bytes().replace(b"first[j] * second[j]", b"first[j] + second[j]"))
    assert run(package).stdout.split() == ["6.0", "0"]
    assert outdated and not any(path.exists() for path in outdated)


def test_the_cache_watches_every_file_that_compiled_code_takes_a_name_from():
    needed = set()
    for path in (PACKAGE / "solvers/compiled").rglob("*.py"):
        body = ast.parse(path.read_bytes()).body
        homes = {name.name: node.module for node in body if isinstance(node, ast.ImportFrom) for name in node.names}
        for node in body:
            decorators = {ast.unparse(decorator) for decorator in getattr(node, "decorator_list", [])}
            if isinstance(node, ast.Assign) or decorators & {"compiled", "in_place", "inlined", "summing"}:
                needed |= {homes.get(name.id, "") for name in ast.walk(node) if isinstance(name, ast.Name)}
    ours = {module for module in needed if module.startswith("hybridsde.")} - {"hybridsde.arrays"}  # only annotations
    assert "hybridsde.symbolic.tape" in ours
    assert not {PACKAGE.parent / f"{module.replace('.', '/')}.py" for module in ours} - set(SOURCES)
