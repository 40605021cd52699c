"""How people spell numbers, missing values and names in a cell."""

import math
import re
import unicodedata
from collections.abc import Iterable

TIME_NAME = re.compile(
    r"(t|time|times|timestamp|elapsed|seconds|minutes|hours?|days?|years?)(\s*[(\[/].*|_(s|ms|us|sec|min|h))?", re.I
)
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:r?uary|ch|il|e|y|ust|t?ember|ober)?"

_MISSING = re.compile(r"|[-+]?nan|n\.?[/ ]?[ad]\.?|<na>|nat|#n/?[av]|null|none|nil|missing|[-–—]+|[.?]", re.I)
# Wider than what can be read, so that a row with "(1.5)" or "#DIV/0!" is refused rather than passed over as a title.
_VALUE = re.compile(
    rf"\W*\d[\d\W]*([ed][-+−]?\d+)?|[-+]?inf(inity)?|#[A-Z/0]+[!?]"
    rf"|(\d+\W+)?{MONTH}\W+\d.*|[\d/.-]+[T ](days?,? )?\d+:\d\d.*|\d+:[\d:.]+ ?[ap]m",
    re.I,
)
_NUMBERS = {
    point: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([{group} '’]\d{{3}})+|\d+)([{point}]\d*)?|[{point}]\d+)([ed][-+]?\d+)?", re.I
    )
    for point, group in (".,", ",.")
}
_SIGNS = str.maketrans("−–－．\u00a0\u202f\u2009", "---.   ")


def is_missing(cell: str) -> bool:
    """Tell whether a cell is empty, or one of the usual marks for a missing value."""
    return bool(_MISSING.fullmatch(cell.strip()))


def is_value(cell: str) -> bool:
    """Tell whether a cell is meant as a number, a date or a time of day."""
    return bool(_VALUE.fullmatch(cell))


def is_word(cell: str) -> bool:
    """Tell whether a cell is text, and neither a value nor a mark for a missing one."""
    return not is_value(cell) and not is_missing(cell)


def readings(cell: str) -> dict[str, float]:
    """Return the number that `cell` is, under each decimal mark that makes it one. `1,234` has two."""
    cell = cell.translate(_SIGNS).strip()
    return {
        point: float(re.sub(rf"[^-+\de{point}]", "", cell.lower().replace("d", "e")).replace(",", "."))
        for point, form in _NUMBERS.items()
        if form.fullmatch(cell)
    }


def decimal_mark(cells: Iterable[dict[str, float]]) -> str | None:
    """Infer the decimal mark from the cells' `readings`: the one that some need, unless others need the other."""
    needed = {next(iter(cell)) for cell in cells if len(cell) == 1}
    return needed.pop() if len(needed) == 1 else None


def number(cell: dict[str, float], mark: str) -> float:
    """Choose among a cell's `readings` by the decimal mark. NaN if it has none."""
    return cell.get(mark, next(iter(cell.values()), math.nan))


def tidy(name: str) -> str:
    """Strip a name of padding, line breaks and invisible marks."""
    return "".join(filter(str.isprintable, " ".join(unicodedata.normalize("NFC", name).split())))


def folded(name: object) -> str:
    """Return what all spellings of a name share, whatever their letter case and spacing."""
    return unicodedata.normalize("NFKC", tidy(str(name))).casefold()


def matches(name: object, known: Iterable[object]) -> list[int]:
    """Find where `name` stands in `known`: as it is or, failing that, in another letter case or spacing."""
    known = list(known)
    exact = [i for i, other in enumerate(known) if other == name]
    return exact or [i for i, other in enumerate(known) if isinstance(other, str) and folded(other) == folded(name)]
