"""Where the table lies among a file's lines: what is title, header, units, data and footer."""

import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from hybridsde.data.spelling import TIME_NAME, is_value, is_word
from hybridsde.errors import DataError

_SAMPLE = 100
_UNIT = re.compile(
    r"[(\[].*[)\]]|[^(\[]*[/%°^²³].*|[-1]|[fpnuµμmckMG]?(s|m|g|V|A|N|Pa|Hz|K|W|J|M|l|L|rad|mol|bar)"
    r"|h|C|px|dB|ppm|rpm|a\.?u\.?|(?i:(sec|second|min|minute|hour|day|year|deg|degree|volt|count|unit)s?)"
)
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average|avg|median|min|max|sd|std|stdev|count)\W*", re.I)


class TableLayout(NamedTuple):
    """Line numbers. The data is `lines[first:end]`."""

    header: int | None
    first: int
    end: int


def sample_of(lines: list[str]) -> list[str]:
    """Lines with digits from the later half, since a preamble may be longer than the data, and less any padding."""
    end = next((i + 1 for i in reversed(range(len(lines))) if re.search(r"\d", lines[i])), 0)
    spread = lines[max(0, min(end // 2, end - 10)) : end : end // _SAMPLE | 1]
    return [line for line in spread + lines[end - 1 : end] if re.search(r"\d", line)]


def outline(lines: list[str], split: Callable[[str], list[str]], aligned: bool) -> TableLayout:
    """Rows are judged in the columns that usually hold values. If `aligned`, a header names just those there are."""
    rows = _Rows(lines, split)
    anchor = rows.anchor()
    header = rows.header([i for i in range(anchor) if any(rows.cells(i))], len(rows.cells(anchor)) if aligned else None)
    if header is None:
        first = anchor
        while first > 0 and any(rows.cells(first - 1)) and not any(map(is_word, rows.cells(first - 1))):
            first -= 1
    else:
        first = next(i for i in range(header + 1, anchor + 1) if i == anchor or not rows.is_units(i))
    end = len(lines)
    while end - 1 > anchor and rows.is_footer(end - 1):
        end -= 1
    return TableLayout(header, first, end)


class _Rows:
    def __init__(self, lines: list[str], split: Callable[[str], list[str]]) -> None:
        self.count = len(lines)
        self.cells = cache(lambda i: split(lines[i]))
        sample = [split(line) for line in sample_of(lines)]
        # The rows of data are those that have their words in the same places, and most of the values among them.
        forms = [tuple(i for i, cell in enumerate(row) if is_word(cell)) for row in sample]
        places = [[i for i, cell in enumerate(row) if is_value(cell)] for row in sample]
        votes = Counter(form for form, values in zip(forms, places, strict=True) for _ in values)
        if not votes:
            raise DataError("It has no rows of numbers. Check that it is the right file, and how it was exported.")
        usual = min(votes, key=lambda form: (-votes[form], len(form)))
        self.columns = {i for form, values in zip(forms, places, strict=True) if form == usual for i in values}

    def _judged(self, i: int) -> list[str]:
        return [cell for column, cell in enumerate(self.cells(i)) if column in self.columns]

    def words(self, i: int) -> int:
        return sum(map(is_word, self._judged(i)))

    def values(self, i: int) -> int:
        return sum(map(is_value, self._judged(i)))

    def anchor(self) -> int:
        """The first row that is surely data."""
        least = min(2, len(self.columns))
        return next(i for need in (least, 1) for i in range(self.count) if self.values(i) >= need and not self.words(i))

    def header(self, above: list[int], width: int | None) -> int | None:
        """The last of the rows that look most like names."""

        def names_time(i: int) -> bool:
            return any(map(TIME_NAME.fullmatch, self.cells(i)))

        def merit(i: int) -> tuple[bool, ...]:
            needed = self.columns if self.cells(i)[0] else self.columns - {0}  # a saved index has no name
            names_all = self.words(i) + self.values(i) >= len(needed)
            is_units = self._has_units(i, 0.5) and "t" not in self.cells(i)
            return names_all, not self.values(i), not is_units, names_time(i)

        fitting = [i for i in above if width in (None, len(self.cells(i)))]
        worded = [i for i in fitting if self.words(i) > self.values(i) or names_time(i)]
        # A lone cell above several columns is a title.
        candidates = [i for i in worded if len(self.columns) == 1 or merit(i)[0] or sum(map(bool, self.cells(i))) > 1]
        return max(reversed(candidates), key=merit, default=None)

    def _has_units(self, i: int, share: float) -> bool:
        marks = [bool(_UNIT.fullmatch(cell)) for cell in self._judged(i) if cell]
        return bool(marks) and sum(marks) > share * len(marks)

    def is_units(self, i: int) -> bool:
        """For a row under the header: units, more names, dashes or nothing."""
        if self.words(i):
            return not self.values(i) or self._has_units(i, 0.99)
        return not self.cells(i) or bool(re.fullmatch("[-–—]+", "".join(self.cells(i))))

    def is_footer(self, i: int) -> bool:
        label = next(filter(None, self.cells(i)), "")
        if not self.values(i):
            return not label or is_word(label)
        is_new = label not in self.cells(i - 1)  # or else it names a run
        return is_new and is_word(label) and bool(label in self._judged(i) or _SUMMARY.fullmatch(label))
