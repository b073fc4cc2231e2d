"""Numbers as text. Every figure in a table, an export or a sentence is written here."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from framecost.bench.records.measurement import Interval
from framecost.reports.formats.document import MISSING

Kind = Literal["counted", "timed", "measured", "estimated", "ratio", "score", "error"]
# An interval from very few pairs can end at an absurd ratio.
_LARGEST_END = 100


def number(value: float | None, unit: float = 1, *, signed: bool = False, digits: int = 3) -> str:
    """Write value / unit with so many significant digits. Only a true zero reads 0."""
    if value is None:
        return MISSING
    if value == 0:
        return "0"
    scaled = value / unit
    return fixed(scaled, max(0, digits - 1 - math.floor(math.log10(abs(scaled)))), signed=signed)


def exact(value: Any, *, signed: bool = False) -> str:
    """Write a count with all its digits. A truth value reads yes or no, and text stays as it is."""
    if value is None:
        return MISSING
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return f"{value:{'+' if signed else ''},}" if isinstance(value, int | float) else str(value)


def fixed(value: float | None, decimals: int = 2, *, signed: bool = False) -> str:
    return MISSING if value is None else f"{value:{'+' if signed else ''}z.{decimals}f}"


def span(interval: Interval | None, write: Callable[[float], str] = number) -> str:
    return MISSING if interval is None else "–".join(map(write, interval))


def share(part: float | None, decimals: int | None = None) -> str:
    """Write a part of a whole as a percentage. By default only a small one has a decimal."""
    if part is None:
        return MISSING
    return f"{fixed(100 * part, int(abs(part) < 0.1) if decimals is None else decimals)}%"


def share_of_call(part: float) -> str:
    """Write a part's share of a call. It was timed in other calls than the whole, and so can seem to exceed it."""
    return "about all" if round(part, 2) > 1 else share(part)


def percent(difference: float) -> str:
    """Write a relative difference with its sign. Only the loss of everything reads -100%."""
    digits = max(2, math.ceil(-math.log10(1 + difference))) if -1 < difference < 0 else 2
    return f"{number(100 * difference, signed=True, digits=digits)}%"


def more(quotient: float, than: str = "") -> str:
    """Say how much larger something is. From double on that is a multiple, as a large percentage is easily misread."""
    if quotient < 2:
        amount, link = f"{percent(quotient - 1).lstrip('+')} more", "than"
    else:
        amount, link = f"{quotient:,.{1 if round(quotient, 1) < 10 else 0}f} times as many", "as"
    return f"{amount} {link} {than}" if than else amount


def ratio(quotient: float, interval: Interval | None = None) -> str:
    """Write a ratio and any interval, with the decimals that it takes to show the interval's width."""
    if interval is None:
        return number(quotient, digits=2) if quotient < 0.1 else fixed(quotient)
    if interval == (1, 1):
        return "1"
    low, high = interval
    decimals = 4 if high - low < 0.002 else 3 if high - low < 0.02 or low < 0.1 else 2
    return f"{fixed(quotient, decimals)} ({span(interval, partial(fixed, decimals=decimals))})"


def change(quotient: float, interval: Interval | None = None, *, brackets: bool = True) -> str:
    """Write a ratio as a percentage more or less. It is as precise as its interval, which follows in `brackets`."""
    if interval is None:
        return percent(quotient - 1)
    middle, low, high = (100 * (each - 1) for each in (quotient, *interval))
    decimals = 2 if high - low < 0.2 else 1 if high - low < 2 or abs(middle) < 10 else 0
    text = f"{fixed(middle, decimals, signed=True)}%"
    end = f"over {100 * (_LARGEST_END - 1)}" if interval[1] > _LARGEST_END > 2 * quotient else fixed(high, decimals)
    return f"{text} ({fixed(low, decimals)} to {end})" if brackets else text


@dataclass(frozen=True)
class Figure:
    """A number in its table's unit, with all that decides how it reads. Without a value, `absence` may say why."""

    value: float | None
    kind: Kind = "measured"
    interval: Interval | None = None
    digits: int = 3
    is_signed: bool = False
    is_lower_bound: bool = False
    absence: str = ""

    def __str__(self) -> str:
        if self.value is None:
            return self.absence or MISSING
        if self.kind == "ratio":
            return ratio(self.value, self.interval)
        if self.kind == "score":
            return f"{fixed(self.value, 1)} ({span(self.interval, partial(fixed, decimals=0))})"
        if self.kind == "estimated":
            return "~" + (span(self.interval, self._rounded) if self.interval else self._rounded(self.value))
        if self.kind == "error":
            return f"{self.value:.2g}"
        return self.bound() + number(self.value, signed=self.is_signed, digits=self.digits)

    def _rounded(self, value: float) -> str:
        """An estimate shows none of the digits that it cannot know, even before the point."""
        return number(float(f"{value:.{self.digits}g}"), digits=self.digits)

    def end(self, index: int) -> "Figure":
        """The low or the high end of its interval."""
        return Figure(self.interval[index] if self.interval and self.value is not None else None)

    def bound(self) -> str:
        return "≥" if self.is_lower_bound else ""

    def margin(self) -> str:
        if not (self.interval and self.value):
            return ""
        reach = math.ceil(100 * (self.interval[1] / self.value - 1))
        return f"±{reach}%" if reach <= 100 else "±>100%"

    def with_margin(self, unit: str = "") -> str:
        return " ".join(filter(None, [str(self), unit, self.margin()]))

    def in_full(self) -> str:
        """Write the figure for a program to read: without rounding, marks or interval."""
        if self.value is None:
            return self.absence
        return f"{self.bound()}{self.value:.{15 if self.kind == 'counted' else 6}g}"

    def times(self, factor: float) -> "Figure":
        interval = self.interval and (factor * self.interval[0], factor * self.interval[1])
        return replace(self, value=self.value and factor * self.value, interval=interval)
