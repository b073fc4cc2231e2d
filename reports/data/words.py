"""Lists and optional parts, as they stand in a sentence."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from framecost.axes import SWEPT

# The short names of the axes that have one, such as T for frames.
_SYMBOLS = {name: axis.symbol for name, axis in SWEPT.items() if axis.symbol}

Text = TypeVar("Text", bound=str)


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, as in "1 stream" or "1,024 streams"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def cases(count: int) -> str:
    return counted(count, "case")


def ordinal(place: int) -> str:
    """Write a place in a ranking, as in "2nd" or "12th"."""
    if place % 100 in (11, 12, 13):
        return f"{place}th"
    ending = {1: "st", 2: "nd", 3: "rd"}.get(place % 10, "th")
    return f"{place}{ending}"


def settings(values: Mapping[str, Any]) -> str:
    """Write axes or options with their values, as in "T=8, batch=2"."""
    return ", ".join(f"{_SYMBOLS.get(key, key)}={value}" for key, value in values.items())


def listed(names: Iterable[str], most: int = 4) -> str:
    """Write names as "a, b and c", each once. If there are over `most`, the list ends as in "a, b, c and 5 more"."""
    unique = list(dict.fromkeys(names))
    *others, last = unique
    if len(unique) > most:
        others = unique[: most - 1]
        last = f"{len(unique) - len(others):,} more"
    # A comma inside a name would read as the end of that name, unless it is in brackets.
    needs_semicolons = any(", " in re.sub(r"\(.*?\)", "", name) for name in unique)
    if len(unique) > 1 and needs_semicolons:
        return f"{'; '.join(others)}; and {last}"
    return f"{', '.join(others)} and {last}" if others else last


def within_the_noise(names: Sequence[str], most: int = 4) -> str:
    """Name the rows that tie with the best one, in a sentence to append to its finding. It is empty if none ties."""
    return f" Within the noise of that: {listed(names, most)}." if names else ""


def distinct(values: Iterable[object], separator: str = " or ") -> str:
    """Name each value once, as in "float32 or int8"."""
    return separator.join(dict.fromkeys(map(str, values)))


def sentences(*parts: str) -> str:
    """Join sentences with spaces, and leave out the empty ones."""
    return " ".join(filter(None, parts))


def texts_that_apply(conditions: Mapping[Text, object]) -> list[str]:
    """Given texts that each map to a condition, keep those whose condition is true."""
    return [text for text, holds in conditions.items() if holds]
