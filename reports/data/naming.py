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
# The axes that describe a model's input, such as the frames and the batch.
INPUT = axes_of("input")
# The axes that say where and how a model runs, such as the device and the threads.
CONDITIONS = ("machine", *axes_of("way", "condition"))
# The axes that every record has. A model's own options are axes too, but are not among these.
_BUILT_IN_AXES = ("model", *axes_of("model"), *INPUT, *CONDITIONS)
# If a model's option has the name of a built-in axis, such as `size`, its axis is called `set.size`.
_OPTION_PREFIX = "set."
# The prefixes of the models that come from a library.
_LIBRARIES = ("torchvision:", "timm:", "hf:")
# The axes that `with_distinct_names` adds to the names of a model's rows, if those rows differ in them.
_NAMING_AXES = ("backbone", *axes_of("input"), "frame_width", "runtime", "weights")


def group(members: Iterable[Member], key: Callable[[Member], Key]) -> dict[Key, list[Member]]:
    """The members that share each key, in the order in which the keys first appear."""
    groups: dict[Key, list[Member]] = {}
    for member in members:
        groups.setdefault(key(member), []).append(member)
    return groups


def model_name(record: Record) -> str:
    """The user's label, or else the model."""
    return record.label or record.model


def with_settings(name: str, settings_text: str) -> str:
    """A name with any settings in brackets, as in "shift (fraction=0.25)"."""
    return f"{name} ({settings_text})" if settings_text else name


def row_name(record: Record) -> str:
    """The name that the report gave this row. Without one, it is the user's label, or the model with its options."""
    if record.shown_label:
        return record.shown_label
    if record.label:
        return record.label
    return with_settings(record.model, settings(record.options))


def approach(record: Record) -> str:
    """A row's name, after the article's name for its approach, as in "Recurrence: lstm". A label stands alone."""
    if record.article_row is None or record.label:
        return row_name(record)
    _, approach_name = record.article_row
    return f"{approach_name}: {row_name(record)}"


def published_name(record: Record) -> str:
    """A row's name, with a dagger if the network is reconstructed from its paper."""
    return row_name(record) + (" †" if record.is_reconstruction() else "")


def is_users_model(record: Record) -> bool:
    """Whether the row's model is the user's own factory, block or ONNX file, and neither ours nor a library's."""
    is_our_block = ":framecost." in record.model
    return record.is_outside() and not is_our_block and not record.model.startswith(_LIBRARIES)


def users_rows(records: Sequence[Record]) -> list[Record]:
    """The rows of the user's own models, or else of those that the user brought from a library."""
    of_user = [record for record in records if is_users_model(record)]
    return of_user or [record for record in records if record.model.startswith(_LIBRARIES)]


def without_flow(record: Record) -> str:
    """A row's name, for use beside its latency. If the model reads optical flow, it says that flow is left out."""
    return row_name(record) + (" (without flow)" if cells.reads_flow(record) else "")


def with_names(records: Iterable[Record], name: Callable[[Record], str]) -> list[Record]:
    """Copies of the records, for each of which `row_name` will give `name(record)`."""
    return [record.but(shown_label=name(record)) for record in records]


def with_distinct_names(records: Sequence[Record]) -> list[Record]:
    """Name each row by its model, its options, and the axes on which that model's rows differ.

    A row that the user labelled gets only those options in which its model's rows differ.
    """
    rows_by_model = group(records, lambda record: record.model)
    # A quantised file is the only row of its model, yet has another dtype than the other models. So dtypes are
    # compared over the whole table.
    dtypes_differ = varies(records, "dtype")

    def name(record: Record) -> str:
        same_model = rows_by_model[record.model]
        shown = {}
        for option, setting in record.options.items():
            if not record.label or any(other.options.get(option) != setting for other in same_model):
                shown[option] = setting
        for axis in _NAMING_AXES:
            if axis == "weights" and not record.weights:
                continue
            if len({getattr(other, axis) for other in same_model}) > 1:
                shown[axis] = getattr(record, axis)
        if dtypes_differ:
            shown["dtype"] = record.dtype
        return with_settings(model_name(record), settings(shown))

    return with_names(records, name)


def _option_axis(option: str) -> str:
    """The name of the axis for a model's option."""
    return _OPTION_PREFIX + option if option in (*_BUILT_IN_AXES, "patches") else option


def value(record: Record, axis: str) -> Any:
    """A record's value on a built-in axis or for a model's option, in a form that can be shown and hashed."""
    if axis == "machine":
        return record.column
    if axis == "model":
        return model_name(record)
    if axis == "size":
        return cells.size(record)
    if axis == "channels":
        # A record that names no channels has the three of RGB.
        return 3 if record.channels is None else record.channels
    if axis in _BUILT_IN_AXES or axis == "patches":
        return getattr(record, axis)
    option = axis.removeprefix(_OPTION_PREFIX)
    setting = record.options.get(option, record.default_options.get(option))
    return setting if isinstance(setting, Hashable) else str(setting)


def input_and_conditions(record: Record) -> tuple[object, ...]:
    """A key that is equal for rows with the same input, machine, threads, precision and other conditions."""
    return cells.same_input(record), *(value(record, axis) for axis in CONDITIONS)


def varies(records: Iterable[Record], axis: str) -> bool:
    return len({value(record, axis) for record in records}) > 1


def rank(record: Record, axis: str) -> float:
    """A key that sorts records along an axis. All values that are not numbers get the same key, and so keep order."""
    position = record.area_in_patches() if axis == "size" else value(record, axis)
    return position if isinstance(position, int | float) else 0


def _varies_within_a_group(groups: Iterable[Sequence[Record]], axis: str) -> bool:
    return any(varies(members, axis) for members in groups)


def _is_shared_axis(records: Sequence[Record], axis: str) -> bool:
    """Whether the records differ in an input or a condition, and the difference does not just follow from another."""
    if axis == "classes":
        # A factory that takes no `classes` argument records None, whatever number the other models were given.
        numbers = {record.classes for record in records} - {None}
        return len(numbers) > 1 or _varies_within_a_group(group(records, model_name).values(), axis)
    if axis == "allocator":
        # In older results, `--optimize tuned` also chose the allocator. That difference belongs to `optimize`.
        return _varies_within_a_group(group(records, lambda record: record.optimize).values(), axis)
    return varies(records, axis)


class Axes:
    """The axes on which a set of records differ, and the names that those give to their rows."""

    def __init__(self, records: Sequence[Record]) -> None:
        models = group(records, model_name)
        # The options that any record sets.
        self.options = list(dict.fromkeys(_option_axis(option) for record in records for option in record.options))
        # The settings that make variants of a model: the options, and axes such as the backbone. A backbone that
        # differs only from one model to another makes no variants, and so is left out.
        self.of_models = [axis for axis in axes_of("model") if _varies_within_a_group(models.values(), axis)]
        self.of_models += self.options
        # The inputs and conditions that differ among the records. They apply to every model.
        self.shared = [axis for axis in (*INPUT, *CONDITIONS) if _is_shared_axis(records, axis)]
        # Those of the shared axes on which some model has several values.
        self.swept = [axis for axis in self.shared if _varies_within_a_group(models.values(), axis)]
        # For each model's name, those of `of_models` on which its records differ.
        self.varied: dict[str, list[str]] = {}
        for name, members in models.items():
            self.varied[name] = [axis for axis in self.of_models if varies(members, axis)]
        # If every frame is a square of whole patches, names give the number of patches in place of the size.
        self._size_as_patches = all(record.patches and not record.frame_width for record in records)

    def named(self, names: Iterable[str]) -> list[str]:
        """Check the names of axes that the user gave. If sizes cannot be shown as patches, `patches` becomes `size`."""
        known = [*_BUILT_IN_AXES, "patches", *self.options]
        axes = []
        for name in names:
            if name not in known:
                raise InputError(f"The results have no axis {name!r}. {suggest(name, known)}")
            axes.append("size" if name == "patches" and not self._size_as_patches else name)
        return axes

    def describe(self, record: Record, axes: Iterable[str]) -> str:
        """Write the record's values on these axes, as in "T=8, batch=2". An axis without a value is left out."""
        shown = ["patches" if axis == "size" and self._size_as_patches else axis for axis in axes]
        values = {axis: value(record, axis) for axis in shown}
        return settings({axis: setting for axis, setting in values.items() if setting is not None})

    def variant(self, record: Record) -> str:
        """The model's name with its own settings. A labelled model gets only those in which its rows differ."""
        axes = self.varied[model_name(record)] if record.label else self.of_models
        return with_settings(model_name(record), self.describe(record, axes))

    def context(self, record: Record, *without: str) -> str:
        """Write the record's values on the shared axes, except those named in `without`."""
        return self.describe(record, (axis for axis in self.shared if axis not in without))

    def name(self, record: Record, *without: str) -> str:
        """Name a row by every axis that varies. `without` names shared axes that the table or plot shows elsewhere."""
        return ", ".join(filter(None, [self.variant(record), self.context(record, *without)]))

    def series(self, records: Iterable[Record], along: str) -> dict[str, list[Record]]:
        """Group the records that differ only in the axis `along`, and sort each group by that axis."""
        groups = group(records, lambda record: self.name(record, along))
        return {name: sorted(members, key=lambda record: rank(record, along)) for name, members in groups.items()}
