"""Format users' text and counts for messages."""

import re
from collections.abc import Iterable

_CONTROL_CHARACTERS = "[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
_MAX_QUOTED_LENGTH = 60


def escape_control_characters(text: str) -> str:
    """Replace the characters that a terminal would interpret by their escape sequences."""
    return re.sub(_CONTROL_CHARACTERS, lambda match: match[0].encode("unicode_escape").decode(), text)


def quote_text(value: object) -> str:
    text = str(value)
    return f"'{text if len(text) <= _MAX_QUOTED_LENGTH else text[: _MAX_QUOTED_LENGTH - 3] + '...'}'"


def join_items(items: Iterable[str], max_count: int = 12) -> str:
    items = list(items)
    return ", ".join(items[:max_count]) + (f" and {len(items) - max_count:,} more" if len(items) > max_count else "")


def quote_all(values: Iterable[object], max_count: int = 12) -> str:
    return join_items(map(quote_text, values), max_count)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
