"""The axes on which records differ, and the names that tell their rows apart.

A report names its rows once, by `with_distinct_names` or `with_names`.
Its tables, plots and findings then ask `row_name`.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from framecost.axes import axes_of
from framecost.bench.records.record import Record
from framecost.errors import InputError, suggest
from framecost.reports.data import cells
from framecost.reports.data.words import settings

Key = TypeVar("Key", bound=Hashable)
Member = TypeVar("Member")
INPUT, CONDITIONS = axes_of("input"), ("machine", *axes_of("way", "condition"))
_FIXED = ("model", *axes_of("model"), *INPUT, *CONDITIONS)
_OPTION = "set."
_LIBRARIES = ("torchvision:", "timm:", "hf:")
_TELLING_AXES = ("backbone", *axes_of("input"), "frame_width", "runtime", "weights")


def group(members: Iterable[Member], key: Callable[[Member], Key]) -> dict[Key, list[Member]]:
    """The members that share each key, in the order in which the keys first appear."""
    groups: dict[Key, list[Member]] = {}
    for member in members:
        groups.setdefault(key(member), []).append(member)
    return groups


def model_name(record: Record) -> str:
    """The user's label, or else the model."""
    return record.label or record.model


def with_settings(name: str, own: str) -> str:
    return f"{name} ({own})" if own else name


def row_name(record: Record) -> str:
    """The name that the report gave this row. Without one, it is the user's label, or the model with its options."""
    return record.shown_label or record.label or with_settings(model_name(record), settings(record.options))


def approach(record: Record) -> str:
    """A row's name, after the article's name for its approach unless the user gave it a label."""
    return (
        f"{record.article_row[1]}: {row_name(record)}" if record.article_row and not record.label else row_name(record)
    )


def published_name(record: Record) -> str:
    """A row's name, with a dagger if the network is reconstructed from its paper."""
    return row_name(record) + (" †" if record.is_reconstruction() else "")


def is_users_model(record: Record) -> bool:
    """Whether the row's model is the user's own factory, block or ONNX file, and neither ours nor a library's."""
    is_our_block = ":framecost." in record.model
    return record.is_outside() and not is_our_block and not record.model.startswith(_LIBRARIES)


def users_rows(records: Sequence[Record]) -> list[Record]:
    """The rows of the user's own models, or else of those that the user brought from a library."""
    own = [record for record in records if is_users_model(record)]
    return own or [record for record in records if record.model.startswith(_LIBRARIES)]


def without_flow(record: Record) -> str:
    """A row's name, beside a time that leaves out its optical flow."""
    return row_name(record) + (" (without flow)" if cells.reads_flow(record) else "")


def with_names(records: Iterable[Record], name: Callable[[Record], str]) -> list[Record]:
    return [record.but(shown_label=name(record)) for record in records]


def with_distinct_names(records: Sequence[Record]) -> list[Record]:
    """Name the rows of a table by the axes on which one model's rows differ. A label gets only differing options."""
    namesakes = group(records, lambda record: record.model)
    # A quantised file brings its own.
    dtype = ["dtype"] if varies(records, "dtype") else []

    def name(record: Record) -> str:
        others = namesakes[record.model]
        axes = [axis for axis in _TELLING_AXES if len({getattr(other, axis) for other in others}) > 1] + dtype
        telling = {axis: getattr(record, axis) for axis in axes if getattr(record, axis) or axis != "weights"}
        differing = {k: v for k, v in record.options.items() if any(other.options.get(k) != v for other in others)}
        return with_settings(model_name(record), settings((differing if record.label else record.options) | telling))

    return with_names(records, name)


def _option_axis(key: str) -> str:
    """The axis of a model's option. It gets a prefix if one of our axes has its name."""
    return _OPTION + key if key in (*_FIXED, "patches") else key


def value(record: Record, axis: str) -> Any:
    if axis == "machine":
        return record.column
    if axis == "model":
        return model_name(record)
    if axis == "size":
        return cells.size(record)
    if axis == "channels":
        return record.channels or 3
    if axis in _FIXED or axis == "patches":
        return getattr(record, axis)
    axis = axis.removeprefix(_OPTION)
    option = record.options.get(axis, record.default_options.get(axis))
    return option if isinstance(option, Hashable) else str(option)


def varies(records: Iterable[Record], axis: str) -> bool:
    return len({value(record, axis) for record in records}) > 1


def rank(record: Record, axis: str) -> float:
    """Where a record comes along an axis. Text has no order."""
    found = record.area_in_patches() if axis == "size" else value(record, axis)
    return found if isinstance(found, int | float) else 0


class Axes:
    """The axes on which a set of records differ. A backbone or an option that follows from the model is not one."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.options = list(dict.fromkeys(_option_axis(key) for record in records for key in record.options))
        models = group(records, model_name)
        within_a_model = {axis: any(varies(members, axis) for members in models.values()) for axis in _FIXED}
        overall = {axis: varies(records, axis) for axis in _FIXED}
        # A factory that is not told the classes has its own, at every value of this axis.
        overall["classes"] = within_a_model["classes"] or len({record.classes for record in records} - {None}) > 1
        # In stored results the tuned path may have brought its own allocator, which is then no axis.
        overall["allocator"] = any(varies(each, "allocator") for each in group(records, lambda r: r.optimize).values())
        self.of_models = [axis for axis in axes_of("model") if within_a_model[axis]] + self.options
        self.shared = [axis for axis in (*INPUT, *CONDITIONS) if overall[axis]]
        self.swept = [axis for axis in self.shared if within_a_model[axis]]
        # For each model, those of its own axes on which its records differ.
        self.varied = {
            name: [axis for axis in self.of_models if varies(members, axis)] for name, members in models.items()
        }
        self._as_patches = all(record.patches and not record.frame_width for record in records)

    def named(self, names: Iterable[str]) -> list[str]:
        known = [*_FIXED, "patches", *self.options]
        for name in names:
            if name not in known:
                raise InputError(f"The results have no axis {name!r}. {suggest(name, known)}")
        return [name if self._as_patches or name != "patches" else "size" for name in names]

    def describe(self, record: Record, axes: Iterable[str]) -> str:
        shown = ("patches" if axis == "size" and self._as_patches else axis for axis in axes)
        return settings({axis: v for axis in shown if (v := value(record, axis)) is not None})

    def variant(self, record: Record) -> str:
        """The model with its own settings. A label gets only those that tell its rows apart."""
        own = self.varied[model_name(record)] if record.label else self.of_models
        return with_settings(model_name(record), self.describe(record, own))

    def context(self, record: Record, *without: str) -> str:
        return self.describe(record, (axis for axis in self.shared if axis not in without))

    def name(self, record: Record, *without: str) -> str:
        """Name a row of a sweep by every axis that varies, except those that stand beside it."""
        return ", ".join(filter(None, [self.variant(record), self.context(record, *without)]))

    def series(self, records: Iterable[Record], along: str) -> dict[str, list[Record]]:
        """Records that differ only in `along`, in its order."""
        groups = group(records, lambda record: self.name(record, along))
        return {name: sorted(members, key=lambda record: rank(record, along)) for name, members in groups.items()}
