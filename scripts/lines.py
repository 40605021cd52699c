"""The package's lines, with docstrings, comments and blank lines counted apart from the code.

python -m scripts.lines [REVISION ...]

The working tree is counted last, after any git revisions.
"""

import argparse
import ast
import io
import subprocess
import tarfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from scripts.trials import print_table

ROOT = Path(__file__).parents[1]
KINDS = ["Code", "Docstrings", "Comments", "Blank"]


def line_counts(source: str) -> Counter[str]:
    """A line of code that ends in a comment counts as code."""
    docstrings = {
        number
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
        for number in range(node.lineno, (node.end_lineno or node.lineno) + 1)
    }

    def kind(number: int, line: str) -> str:
        if number in docstrings:
            return "Docstrings"
        return "Blank" if not line else "Comments" if line.startswith("#") else "Code"

    return Counter(kind(number, line.strip()) for number, line in enumerate(source.splitlines(), 1))


def sources_at(revision: str) -> list[str]:
    packed = subprocess.run(["git", "archive", revision, "hybridsde"], cwd=ROOT, check=True, stdout=subprocess.PIPE)
    with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
        files = [archive.extractfile(member) for member in archive if member.name.endswith(".py")]
        return [file.read().decode() for file in files if file]


def row(name: str, sources: Iterable[str]) -> dict[str, object]:
    files = [line_counts(source) for source in sources]
    counts = sum(files, Counter[str]())
    return {"Revision": name, "Files": len(files), "Lines": f"{counts.total():,}"} | {
        kind: f"{counts[kind]:,}" for kind in KINDS
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("revisions", nargs="*")
    rows = [row(revision, sources_at(revision)) for revision in parser.parse_args().revisions]
    working = (path.read_text(encoding="utf-8") for path in (ROOT / "hybridsde").rglob("*.py"))
    print_table([*rows, row("working tree", working)])


if __name__ == "__main__":
    main()
