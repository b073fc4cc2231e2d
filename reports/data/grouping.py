"""Grouping records by their axes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from framecost.bench.records.record import Record
from framecost.errors import InputError, suggest
from framecost.reports.data import cells

Key = TypeVar("Key", bound=Hashable)
Member = TypeVar("Member")

INPUT = ("frames", "size", "batch", "classes")
CONDITIONS = ("machine", "device", "threads", "dtype", "optimize", "mode", "fps", "video", "flow")
_FIXED = ("model", "backbone", "layout", *INPUT, *CONDITIONS)
_OPTION = "set."


def _option_axis(key: str) -> str:
    """A model's option may share its name with one of our axes."""
    return _OPTION + key if key in (*_FIXED, "patches") else key


def value(record: Record, axis: str) -> Any:
    if axis == "machine":
        return record.column
    if axis in _FIXED or axis == "patches":
        return getattr(record, axis)
    axis = axis.removeprefix(_OPTION)
    option = record.options.get(axis, record.default_options.get(axis))
    return option if isinstance(option, Hashable) else str(option)


def group(records: Iterable[Member], key: Callable[[Member], Key]) -> dict[Key, list[Member]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return dict(groups)


def caveats(records: Sequence[Record]) -> str:
    """What a figure drawn from these records leaves out."""
    notes = ["macs are a lower bound"] if any(record.uncounted for record in records) else []
    notes += ["without flow"] if any(record.flow_ms for record in records) else []
    return f" ({'; '.join(notes)})" if notes else ""


class Axes:
    """The axes on which a set of records differ. A backbone or an option that follows from the model is not one."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.options = list(dict.fromkeys(_option_axis(key) for record in records for key in record.options))
        by_model = group(records, lambda record: record.model).values()

        def differs(axis: str, among: Iterable[Record]) -> bool:
            # A factory that is not told the classes has its own, at every value of this axis.
            return len({value(record, axis) for record in among} - ({None} if axis == "classes" else set())) > 1

        self.own = [a for a in ("backbone", "layout") if any(differs(a, same) for same in by_model)] + self.options
        self.shared = [axis for axis in (*INPUT, *CONDITIONS) if differs(axis, records)]
        self.swept = [axis for axis in self.shared if any(differs(axis, same) for same in by_model)]
        self._as_patches = all(record.patches for record in records)

    def named(self, names: Iterable[str]) -> list[str]:
        known = [*_FIXED, "patches", *self.options]
        for name in names:
            if name not in known:
                raise InputError(f"The results have no axis {name!r}. {suggest(name, known)}")
        return [name if self._as_patches or name != "patches" else "size" for name in names]

    def describe(self, record: Record, axes: Iterable[str]) -> str:
        shown = ("patches" if axis == "size" and self._as_patches else axis for axis in axes)
        return cells.settings({axis: v for axis in shown if (v := value(record, axis)) is not None})

    def variant(self, record: Record) -> str:
        """The model with its own settings."""
        own = self.describe(record, self.own)
        return f"{record.model} ({own})" if own else record.model

    def context(self, record: Record, *without: str) -> str:
        return self.describe(record, (axis for axis in self.shared if axis not in without))

    def name(self, record: Record, *without: str) -> str:
        return ", ".join(filter(None, [self.variant(record), self.context(record, *without)]))

    def series(self, records: Iterable[Record], along: str) -> dict[str, list[Record]]:
        """Records that differ only in `along`, in its order."""
        groups = group(records, lambda record: self.name(record, along))
        return {name: sorted(members, key=lambda record: value(record, along)) for name, members in groups.items()}
