"""Apply the user's labels, accuracies and views to rows. These can change without measuring again.

A label is the name that reports show for a model. An accuracy is one that the user typed, and that framecost did not
measure. Views are the clips and crops of each video on which such an accuracy was found.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from framecost.bench.records.privacy import short_value
from framecost.bench.records.record import Record
from framecost.errors import InputError, suggest

# The number of clips that are taken from each video, and the number of crops of each clip.
Views = tuple[int, int]
# A run of one of these kinds reads real videos with particular views, so the user cannot declare other views.
_KINDS_WITH_MEASURED_VIEWS = ("evaluation", "video")


class SeveralNetworks(InputError):
    """One accuracy was given for rows that are different networks."""


def _network_identity(record: Record) -> tuple[object, ...]:
    """The settings that an accuracy depends on. Threads, devices and runtimes are not among them."""
    network = (record.model, record.backbone, record.weights, sorted(map(str, record.options.items())))
    height_and_width = record.sides()
    return str(network), record.frames, height_and_width, record.channels, record.classes, record.dtype


@dataclass(frozen=True)
class Annotations:
    """The values of --label, --accuracy and --views, each keyed by a model, a label, or a row's printed name.

    In `views`, the empty key stands for all rows. An accuracy is text, so that its digits stay as they were typed.
    An accuracy or views of None removes the value that a row has.
    """

    labels: Mapping[str, str] = field(default_factory=dict)
    accuracies: Mapping[str, str | None] = field(default_factory=dict)
    views: Mapping[str, Views | None] = field(default_factory=dict)

    def has_changes(self) -> bool:
        return bool(self.labels or self.accuracies or self.views)

    def changes(self, records: Sequence[Record], row_names: Sequence[Sequence[str]]) -> list[dict[str, Any]]:
        """The fields to change in each record. `row_names` are the names that tables print for each."""
        changes: list[dict[str, Any]] = [{} for _ in records]
        labels = [record.label for record in records]

        def rows_named(option: str, name: str, *, match_printed_names: bool = True) -> list[int]:
            """Find the positions of the rows whose model, block or label is `name`.

            With `match_printed_names`, a row's printed name can match too. Errors say that `option` gave the name.
            """
            # A name may contain a path. Records store it with the path shortened, so both spellings are tried.
            spellings = {name, short_value(name)}
            positions = []
            for index, record in enumerate(records):
                names = {record.model, record.block_class(), labels[index]}
                if match_printed_names:
                    names.update(row_names[index])
                if names & spellings:
                    positions.append(index)
            if positions:
                return positions
            if any(name in printed for printed in row_names):
                raise InputError(f"{option} is for all the rows of a model, and {name!r} is one row. Name its model.")
            known = dict.fromkeys(label or record.model for record, label in zip(records, labels, strict=True))
            raise InputError(f"{option} names {name!r}, which is not in the table. {suggest(name, known)}")

        # All rows are looked up under their old labels first. Views and accuracies then refer to the new labels.
        new_labels: dict[int, str] = {}
        for name, label in self.labels.items():
            new_labels |= dict.fromkeys(rows_named("A label", name, match_printed_names=False), label)
        for index, label in new_labels.items():
            labels[index] = label
            changes[index]["label"] = label

        has_measured_views = any(record.run.kind in _KINDS_WITH_MEASURED_VIEWS for record in records)
        if (self.views or self.accuracies) and has_measured_views:
            raise InputError("These results were measured on their own views. Leave out --views and --accuracy.")
        # The views for all rows sort first, so that those for a named row override them.
        for name, views in sorted(self.views.items()):
            positions = rows_named("--views", name) if name else list(range(len(records)))
            for index in positions:
                changes[index]["views"] = views

        for name, text in self.accuracies.items():
            positions = rows_named("--accuracy", name)
            # A model may have a second row, added only to be the baseline of a case with another input.
            # The user did not ask for that row, so the accuracy is not meant for it.
            asked_for = [index for index in positions if not records[index].only_a_baseline]
            positions = asked_for or positions
            if text and len({_network_identity(records[index]) for index in positions}) > 1:
                raise SeveralNetworks(
                    f"{name} has several rows, and one accuracy cannot be true of all. Name the row, as in "
                    f"`--accuracy '{row_names[positions[-1]][0]}={text}'`."
                )
            for index in positions:
                changes[index] |= {"accuracy": float(text) if text else None, "accuracy_text": text}
        return changes
