"""What the user says about rows: labels, accuracies and views. They can change without measuring again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from framecost.bench.records.privacy import short_value
from framecost.bench.records.record import Record
from framecost.errors import InputError, suggest

Views = tuple[int, int]
_MEASURED_VIEWS = ("evaluation", "video")


class SeveralNetworks(InputError):
    """One accuracy was given for rows that are different networks."""


def _trained_form(record: Record) -> tuple[object, ...]:
    """What an accuracy depends on. Threads, devices and runtimes leave it alone."""
    network = (record.model, record.backbone, record.weights, sorted(map(str, record.options.items())))
    return str(network), record.frames, record.sides(), record.channels, record.classes, record.dtype


@dataclass(frozen=True)
class Annotations:
    """Each mapping is keyed by a model, a label, or a row's whole name. The views under "" are for all rows.

    An accuracy is text, so that it keeps its digits. None removes what a row has.
    """

    labels: Mapping[str, str] = field(default_factory=dict)
    accuracies: Mapping[str, str | None] = field(default_factory=dict)
    views: Mapping[str, Views | None] = field(default_factory=dict)

    def has_changes(self) -> bool:
        return bool(self.labels or self.accuracies or self.views)

    def changes(self, records: Sequence[Record], row_names: Sequence[Sequence[str]]) -> list[dict[str, Any]]:
        """The fields to change in each record. `row_names` are the names that tables print for each."""
        changes: list[dict[str, Any]] = [{} for _ in records]

        def rows(option: str, name: str, *, whole_names: bool = True) -> list[int]:
            def names(at: int) -> set[str | None]:
                record = records[at]
                own = {record.model, changes[at].get("label", record.label)}
                return own | set(row_names[at] if whole_names else ())

            found = [at for at in range(len(records)) if names(at) & {name, short_value(name)}]
            if not found and any(name in printed for printed in row_names):
                raise InputError(f"{option} is for all the rows of a model, and {name!r} is one row. Name its model.")
            if not found:
                known = dict.fromkeys(
                    new.get("label", r.label) or r.model for r, new in zip(records, changes, strict=True)
                )
                raise InputError(f"{option} names {name!r}, which is not in the table. {suggest(name, known)}")
            return found

        labelled = {at: new for name, new in self.labels.items() for at in rows("A label", name, whole_names=False)}
        for at, label in labelled.items():
            changes[at]["label"] = label
        if (self.views or self.accuracies) and any(r.run.kind in _MEASURED_VIEWS for r in records):
            raise InputError("These results were measured on their own views. Leave out --views and --accuracy.")
        for name, views in sorted(self.views.items()):
            for at in rows("--views", name) if name else range(len(records)):
                changes[at]["views"] = views
        for name, typed in self.accuracies.items():
            found = rows("--accuracy", name)
            # A baseline that joined at another input is not the network that the accuracy belongs to.
            found = [at for at in found if not records[at].only_a_baseline] or found
            if typed and len({_trained_form(records[at]) for at in found}) > 1:
                raise SeveralNetworks(
                    f"{name} has several rows, and one accuracy cannot be true of all. Name the row, as in "
                    f"`--accuracy '{row_names[found[-1]][0]}={typed}'`."
                )
            for at in found:
                changes[at] |= {"accuracy": float(typed) if typed else None, "accuracy_text": typed}
        return changes
