"""Grouping records by their axes."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import pandas as pd

from framecost.axes import axes_of
from framecost.bench.records.record import Record
from framecost.errors import InputError, suggest
from framecost.reports.data import cells

Key = TypeVar("Key", bound=Hashable)
Member = TypeVar("Member")

INPUT, CONDITIONS = axes_of("input"), ("machine", *axes_of("way", "condition"))
_FIXED = ("model", *axes_of("model"), *INPUT, *CONDITIONS)
_OPTION = "set."


def option_axis(key: str) -> str:
    """A model's option may share its name with one of our axes."""
    return _OPTION + key if key in (*_FIXED, "patches") else key


def value(record: Record, axis: str) -> Any:
    if axis == "machine":
        return record.column
    if axis == "model":
        return cells.name(record)
    if axis == "size":
        return cells.size(record)
    if axis == "channels":
        return record.channels or 3
    if axis in _FIXED or axis == "patches":
        return getattr(record, axis)
    axis = axis.removeprefix(_OPTION)
    option = record.options.get(axis, record.default_options.get(axis))
    return option if isinstance(option, Hashable) else str(option)


def rank(record: Record, axis: str) -> float:
    """Where a record comes along an axis. Text has no order."""
    found = record.area_in_patches() if axis == "size" else value(record, axis)
    return found if isinstance(found, int | float) else 0


def group(members: Iterable[Member], key: Callable[[Member], Key]) -> dict[Key, list[Member]]:
    """The members that share each key, in the order in which the keys first appear."""
    members = list(members)
    keys = list(map(key, members))
    column = pd.Series(keys, dtype=object)
    # Numbered first, so that None and tuples are keys like any other.
    positions = column.groupby(column.factorize(use_na_sentinel=False)[0]).indices
    return {keys[found[0]]: [members[position] for position in found] for found in positions.values()}


def caveats(records: Sequence[Record]) -> str:
    """What a figure drawn from these records leaves out."""
    notes = ["macs are a lower bound"] if any(record.uncounted for record in records) else []
    notes += ["without flow"] if any(map(cells.reads_flow, records)) else []
    return f" ({'; '.join(notes)})" if notes else ""


class Axes:
    """The axes on which a set of records differ. A backbone or an option that follows from the model is not one."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.options = list(dict.fromkeys(option_axis(key) for record in records for key in record.options))
        frame = pd.DataFrame({axis: [value(record, axis) for record in records] for axis in _FIXED}, dtype=object)
        within_a_model = frame.groupby("model").nunique(dropna=False).max() > 1
        overall = frame.nunique(dropna=False) > 1
        # A factory that is not told the classes has its own, at every value of this axis.
        overall["classes"] = within_a_model["classes"] or frame["classes"].nunique() > 1
        # The first release's tuned path brought its own allocator, which is then no axis.
        overall["allocator"] = frame.groupby("optimize")["allocator"].nunique().max() > 1
        self.own = [axis for axis in axes_of("model") if within_a_model[axis]] + self.options
        self.shared = [axis for axis in (*INPUT, *CONDITIONS) if overall[axis]]
        self.swept = [axis for axis in self.shared if within_a_model[axis]]
        self._models = group(records, cells.name)
        self._varied: dict[str, list[str]] = {}
        self._as_patches = all(record.patches and not record.frame_width for record in records)

    def named(self, names: Iterable[str]) -> list[str]:
        known = [*_FIXED, "patches", *self.options]
        for name in names:
            if name not in known:
                raise InputError(f"The results have no axis {name!r}. {suggest(name, known)}")
        return [name if self._as_patches or name != "patches" else "size" for name in names]

    def describe(self, record: Record, axes: Iterable[str]) -> str:
        shown = ("patches" if axis == "size" and self._as_patches else axis for axis in axes)
        return cells.settings({axis: v for axis in shown if (v := value(record, axis)) is not None})

    def varied(self, record: Record) -> list[str]:
        """The model's own axes on which its records differ."""
        name = cells.name(record)
        if name not in self._varied:
            members = self._models.get(name, [])
            self._varied[name] = [axis for axis in self.own if len({value(each, axis) for each in members}) > 1]
        return self._varied[name]

    def variant(self, record: Record) -> str:
        """The model with its own settings. A label gets only those that tell its rows apart."""
        own = self.describe(record, self.varied(record) if record.label else self.own)
        return f"{cells.name(record)} ({own})" if own else cells.name(record)

    def context(self, record: Record, *without: str) -> str:
        return self.describe(record, (axis for axis in self.shared if axis not in without))

    def name(self, record: Record, *without: str) -> str:
        return ", ".join(filter(None, [self.variant(record), self.context(record, *without)]))

    def series(self, records: Iterable[Record], along: str) -> dict[str, list[Record]]:
        """Records that differ only in `along`, in its order."""
        groups = group(records, lambda record: self.name(record, along))
        return {name: sorted(members, key=lambda record: rank(record, along)) for name, members in groups.items()}
