"""Names that tell the rows of a report apart."""

from collections import Counter
from collections.abc import Hashable, Sequence

from framecost.axes import axes_of
from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.grouping import group

_TELLING_AXES = ("backbone", *axes_of("input"), "frame_width", "runtime", "weights")


def told_apart(records: Sequence[Record]) -> list[Record]:
    """Have the rows of one model show the axes on which they differ. A label gets only the options that differ."""
    namesakes = group(records, lambda record: record.model)
    # A quantised file brings its own.
    dtype = ["dtype"] if len({record.dtype for record in records}) > 1 else []

    def shown(record: Record) -> Record:
        others = namesakes[record.model]
        axes = [axis for axis in _TELLING_AXES if len({getattr(other, axis) for other in others}) > 1] + dtype
        telling = {axis: getattr(record, axis) for axis in axes if getattr(record, axis) or axis != "weights"}
        differing = {k: v for k, v in record.options.items() if any(other.options.get(k) != v for other in others)}
        settings = cells.settings((differing if record.label else record.options) | telling)
        return record.but(shown_label=cells.name(record) + (f" ({settings})" if settings else ""))

    return [shown(record) for record in records]


def _are_two_networks(first: Sequence[Record], second: Sequence[Record]) -> bool:
    """Whether the user says so, by two labels for one case on one machine, or the counts of an outside model do."""

    def counts(records: Sequence[Record]) -> dict[Hashable, tuple[int | None, int | None]]:
        return {r.case().but(device="", threads=0): (r.params, r.macs) for r in records if r.params is not None}

    def parameters(records: Sequence[Record]) -> dict[Hashable, int]:
        return {(str(r.options), r.backbone, r.classes, r.channels): r.params for r in records if r.params}

    ours, theirs = counts(first), counts(second)
    both, one, other = ours.keys() & theirs.keys(), first[0], second[0]
    if both and one.machine == other.machine and one.label and other.label and one.label != other.label:
        return True
    # The digest of the code also changes with the machine's libraries, so it proves nothing by itself.
    if one.code == other.code or not one.is_outside():
        return False
    if both:
        return any(ours[case] != theirs[case] for case in both)
    known = parameters(second)
    return one.machine == other.machine and any(known.get(form, n) != n for form, n in parameters(first).items())


def _versions(records: Sequence[Record]) -> list[list[Record]]:
    """One model's records, by the network that its name stood for."""
    found: list[list[list[Record]]] = []
    for run in group(records, lambda record: (record.code, record.label)).values():
        same = next((runs for runs in found if not any(_are_two_networks(run, other) for other in runs)), None)
        if same:
            same.append(run)
        else:
            found.append([run])
    return [[record for run in runs for record in run] for runs in found]


def with_one_label_each(records: Sequence[Record]) -> Sequence[Record]:
    """Runs that were labelled apart may disagree. A network gets its last label, and no two networks get the same."""
    named: list[tuple[str | None, list[Record]]] = []
    for model, members in group(records, lambda record: record.model).items():
        versions = _versions(members)
        labels = [next((r.label for r in reversed(version) if r.label), None) for version in versions]
        if len(set(labels)) < len(labels):
            labels = [f"{label or model} [version {number}]" for number, label in enumerate(labels, 1)]
        named += zip(labels, versions, strict=True)
    owners = Counter(label or version[0].model for label, version in named)
    new = {
        id(record): record.but(label=label if owners[label] == 1 else f"{label} ({record.model})")
        for label, version in named
        for record in version
        if label
    }
    return [new.get(id(record), record) for record in records]
