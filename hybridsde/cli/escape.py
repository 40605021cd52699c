"""Carry any text through Hydra, whose grammar knows only ASCII keys and gives `.`, `${` and `???` a meaning."""

import re
from collections.abc import Callable
from typing import Any

_WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_ESCAPED = re.compile(r"_0x((?:[0-9a-f]{2})*)_")


def escaped(text: str) -> str:
    """Encode `text` as a plain word, even if it is `true` or `null`."""
    if _WORD.fullmatch(text) and text.lower() not in ("true", "false", "null", "inf", "nan"):
        return text
    return f"_0x{text.encode(errors='surrogateescape').hex()}_"


def unescaped(text: str) -> str:
    """Restore every `escaped` word in `text`."""
    return _ESCAPED.sub(lambda word: bytes.fromhex(word[1]).decode(errors="surrogateescape"), text)


def throughout(content: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every text in `content`, keys included."""
    if isinstance(content, dict):
        return {change(str(key)): throughout(value, change) for key, value in content.items()}
    if isinstance(content, list):
        return [throughout(item, change) for item in content]
    return change(content) if isinstance(content, str) else content
