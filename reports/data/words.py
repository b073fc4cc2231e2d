"""Lists and optional parts, as they stand in a sentence."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from framecost.axes import SWEPT

_SYMBOLS = {name: axis.symbol for name, axis in SWEPT.items() if axis.symbol}

Text = TypeVar("Text", bound=str)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def cases(count: int) -> str:
    return counted(count, "case")


def ordinal(place: int) -> str:
    ending = "th" if place % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(place % 10, "th")
    return f"{place}{ending}"


def settings(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{_SYMBOLS.get(key, key)}={value}" for key, value in values.items())


def listed(names: Iterable[str], most: int = 4) -> str:
    """Write names as "a, b and c". Beyond `most`, the rest are only counted."""
    *others, last = every = list(dict.fromkeys(names))
    if len(every) > most:
        others, last = every[: most - 1], f"{len(every) - most + 1:,} more"
    if len(every) > 1 and any(", " in re.sub(r"\(.*?\)", "", name) for name in every):
        return f"{'; '.join(others)}; and {last}"
    return f"{', '.join(others)} and {last}" if others else last


def within_the_noise(names: Sequence[str], most: int = 4) -> str:
    """The sentence that follows a winner, with the rows that tie with it. It is empty if none does."""
    return f" Within the noise of that: {listed(names, most)}." if names else ""


def distinct(values: Iterable[object], separator: str = " or ") -> str:
    """Name each value once, as in "float32 or int8"."""
    return separator.join(dict.fromkeys(map(str, values)))


def sentences(*parts: str) -> str:
    """Join the parts that are not empty."""
    return " ".join(filter(None, parts))


def texts_that_apply(conditions: Mapping[Text, object]) -> list[str]:
    """The texts whose conditions hold."""
    return [text for text, holds in conditions.items() if holds]
