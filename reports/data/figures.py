"""Numbers as text. Every figure in a table, an export or a sentence is written here."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from framecost.bench.records.measurement import Interval
from framecost.reports.formats.document import MISSING

# How a figure was obtained, which decides how it is written. A "score" is an accuracy in percent, and an "error" is a
# relative difference between two outputs.
Kind = Literal["counted", "timed", "measured", "estimated", "ratio", "score", "error"]
# The interval of a ratio from very few pairs of processes can reach absurdly high. An upper end beyond this ratio is
# written only as "over 9900" percent.
_LARGEST_SHOWN_RATIO = 100


def number(value: float | None, unit: float = 1, *, signed: bool = False, digits: int = 3) -> str:
    """Write value / unit with at least `digits` significant digits. Only a true zero reads 0."""
    if value is None:
        return MISSING
    if value == 0:
        return "0"
    scaled = value / unit
    exponent = math.floor(math.log10(abs(scaled)))
    return fixed(scaled, max(0, digits - 1 - exponent), signed=signed)


def exact(value: Any, *, signed: bool = False) -> str:
    """Write a count with all its digits. A truth value reads yes or no, and text stays as it is."""
    if value is None:
        return MISSING
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int | float):
        return str(value)
    return f"{value:+,}" if signed else f"{value:,}"


def fixed(value: float | None, decimals: int = 2, *, signed: bool = False) -> str:
    """Write a number with a fixed count of decimals."""
    if value is None:
        return MISSING
    sign = "+" if signed else ""
    # The format's `z` drops the minus sign of a value that rounds to zero.
    return f"{value:{sign}z.{decimals}f}"


def span(interval: Interval | None, write: Callable[[float], str] = number) -> str:
    """Write an interval as "low–high"."""
    return MISSING if interval is None else "–".join(map(write, interval))


def share(part: float | None, decimals: int | None = None) -> str:
    """Write a part of a whole as a percentage. By default it has one decimal below 10%, and otherwise none."""
    if part is None:
        return MISSING
    if decimals is None:
        decimals = 1 if abs(part) < 0.1 else 0
    return f"{fixed(100 * part, decimals)}%"


def share_of_call(part: float) -> str:
    """Write the share of a call's time that one of its parts takes.

    The part and the whole are timed in different calls, so noise can put the share above 100%.
    """
    return "about all" if round(part, 2) > 1 else share(part)


def percent(difference: float) -> str:
    """Write a relative difference with its sign. For example, 0.25 reads "+25%"."""
    digits = 2
    if -1 < difference < 0:
        # Only a fall to zero may read -100%, so a fall to nearly zero gets more digits, as in -99.6%.
        digits = max(digits, math.ceil(-math.log10(1 + difference)))
    return f"{number(100 * difference, signed=True, digits=digits)}%"


def more(quotient: float, than: str = "") -> str:
    """Say how much larger something is. From double on that is a multiple, as a large percentage is easily misread."""
    if quotient < 2:
        amount = f"{percent(quotient - 1).lstrip('+')} more"
        conjunction = "than"
    else:
        decimals = 1 if round(quotient, 1) < 10 else 0
        amount = f"{quotient:,.{decimals}f} times as many"
        conjunction = "as"
    return f"{amount} {conjunction} {than}" if than else amount


def ratio(quotient: float, interval: Interval | None = None) -> str:
    """Write a ratio and any interval, with the decimals that it takes to show the interval's width."""
    if interval is None:
        return number(quotient, digits=2) if quotient < 0.1 else fixed(quotient)
    # This is a baseline's ratio to itself.
    if interval == (1, 1):
        return "1"
    low, high = interval
    if high - low < 0.002:
        decimals = 4
    elif high - low < 0.02 or low < 0.1:
        decimals = 3
    else:
        decimals = 2
    return f"{fixed(quotient, decimals)} ({span(interval, partial(fixed, decimals=decimals))})"


def change(quotient: float, interval: Interval | None = None, *, brackets: bool = True) -> str:
    """Write a ratio as a change in percent, as in "+3.5% (2.8 to 4.2)".

    A narrower interval gives more decimals. With `brackets` false, the interval is not shown.
    """
    if interval is None:
        return percent(quotient - 1)
    middle, low, high = (100 * (value - 1) for value in (quotient, *interval))
    if high - low < 0.2:
        decimals = 2
    elif high - low < 2 or abs(middle) < 10:
        decimals = 1
    else:
        decimals = 0
    text = f"{fixed(middle, decimals, signed=True)}%"
    if not brackets:
        return text
    # If the ratio is itself near the limit or above it, a high upper end is not absurd.
    is_absurd = interval[1] > _LARGEST_SHOWN_RATIO and quotient < _LARGEST_SHOWN_RATIO / 2
    upper_end = f"over {100 * (_LARGEST_SHOWN_RATIO - 1)}" if is_absurd else fixed(high, decimals)
    return f"{text} ({fixed(low, decimals)} to {upper_end})"


@dataclass(frozen=True)
class Figure:
    """A number in its table's unit, with all that decides how it is written."""

    value: float | None
    kind: Kind = "measured"
    interval: Interval | None = None
    # The number of significant digits.
    digits: int = 3
    # Whether a positive value is written with a plus sign.
    is_signed: bool = False
    is_lower_bound: bool = False
    # What to write if there is no value, such as "timeout" or "withheld".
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
        """Write an estimate with only its significant digits. With two of them, 1234 reads 1200."""
        return number(float(f"{value:.{self.digits}g}"), digits=self.digits)

    def end(self, index: int) -> "Figure":
        """One end of the interval as a figure: the low end for index 0, and the high end for index 1."""
        if self.value is None or self.interval is None:
            return Figure(None)
        return Figure(self.interval[index])

    def bound(self) -> str:
        """The sign that goes before a lower bound. It is empty for any other figure."""
        return "≥" if self.is_lower_bound else ""

    def margin(self) -> str:
        """How far the interval reaches above the value, rounded up, as in "±3%". It is empty without an interval."""
        if not (self.interval and self.value):
            return ""
        reach = math.ceil(100 * (self.interval[1] / self.value - 1))
        return f"±{reach}%" if reach <= 100 else "±>100%"

    def with_margin(self, unit: str = "") -> str:
        return " ".join(filter(None, [str(self), unit, self.margin()]))

    def in_full(self) -> str:
        """Write the figure for a program to read: with many digits, and without marks or interval."""
        if self.value is None:
            return self.absence
        digits = 15 if self.kind == "counted" else 6
        return f"{self.bound()}{self.value:.{digits}g}"

    def times(self, factor: float) -> "Figure":
        """This figure with its value and its interval multiplied by `factor`."""
        value = None if self.value is None else factor * self.value
        interval = None if self.interval is None else (factor * self.interval[0], factor * self.interval[1])
        return replace(self, value=value, interval=interval)
