"""What a check of a fit reports."""

from typing import NamedTuple


class Finding(NamedTuple):
    """`message` says what was seen and what to try. A `serious` finding is also raised as a warning."""

    code: str
    message: str
    serious: bool = True

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"
