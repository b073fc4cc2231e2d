"""Several runs' records as one set, with a name for each machine and a label for each network."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence

import pandas as pd

from framecost.bench.records.record import Machine, Record
from framecost.reports.data.naming import group


def _names(machine: Machine, among: Collection[Machine]) -> list[str]:
    """A machine's names, from the shortest to the most telling."""
    models = {other.cpu_model for other in among if other.cpu == machine.cpu and other.cpu_model}
    cpu = f"{machine.cpu} ({machine.cpu_model or 'model not recorded'})" if len(models) > 1 else machine.cpu
    hardware = machine.accelerator or f"{cpu}, {machine.cores} cores"
    with_torch = f"{hardware}, torch {machine.versions.get('torch')}"
    return [hardware, with_torch, f"{with_torch}, {machine.system}, {machine.memory_gb:g} GB"]


def _row_of(record: Record) -> Hashable:
    """What tells a record from a repeat of it: its case, and in an evaluation also its views."""
    return (record.case(), record.views) if record.run.kind == "evaluation" else record.case()


def join(folders: Mapping[str, Sequence[Record]]) -> list[Record]:
    """Give every record its column, and its round among the others. None is left out.

    Folders, kinds of node and repeated runs share a column only if they describe the same machine and hold
    different cases.
    """
    records = [record for each in folders.values() for record in each]
    machines = {record.machine.model_dump_json(): record.machine for record in records}
    names = {key: _names(machine, machines.values()) for key, machine in machines.items()}
    level = max(range(3), key=lambda level: len({each[level] for each in names.values()}))
    frame = pd.DataFrame(
        {
            "folder": [folder for folder, each in folders.items() for _ in each],
            "machine": [names[record.machine.model_dump_json()][level] for record in records],
            "node": [record.node or "" for record in records],
            "case": pd.Series(list(map(_row_of, records)), dtype=object).factorize()[0],
            "command": [record.run.command for record in records],
            "round": [record.round or 0 for record in records],
        }
    )
    frame["repeat"] = frame.groupby(["folder", "machine", "node", "case"]).cumcount() + 1
    repeats = frame.groupby(["folder", "machine", "node"])["repeat"].transform("max") > 1
    parts = [frame["folder"] if len(folders) > 1 else [""] * len(frame), frame["node"]]
    parts.append(("run " + frame["repeat"].astype(str)).where(repeats, ""))
    sources = pd.Series([" ".join(filter(None, source)) for source in zip(*parts, strict=True)])
    clashes = frame.duplicated(["machine", "case"]).groupby(frame["machine"]).transform("any")
    frame["column"] = frame["machine"].where(~clashes, frame["machine"] + " [" + sources + "]")
    return [
        record.but(column=column, folder=folder, round=number or None)
        for record, column, folder, number in zip(
            records, frame["column"], frame["folder"], _rounds(frame), strict=True
        )
    ]


def _rounds(frame: pd.DataFrame) -> list[int]:
    """Number the rounds. Each run counts from 1, so in a shared column a later one counts on from the earlier ones."""
    rounds, taken = frame["round"].copy(), defaultdict[str, set[int]](set)
    for (column, *_), own in frame[rounds > 0].groupby(["column", "folder", "command"], sort=False)["round"]:
        if not taken[column].isdisjoint(own):
            rounds[own.index] = own + max(taken[column])
        taken[column].update(rounds[own.index])
    return list(map(int, rounds))


def _are_two_networks(first: Sequence[Record], second: Sequence[Record]) -> bool:
    """Tell whether two runs of one model measured different networks.

    They did if one case has two labels on one machine, or if the counts of a model from outside changed.
    """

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
    """Give each network the last label that any run gave it, and make sure that no two networks share one."""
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


def with_baseline_details(records: Sequence[Record]) -> Sequence[Record]:
    """Give each row its baseline's label, and what is wrong with that baseline's figures."""
    named = {(record.model, record.label) for record in records if record.label}
    # Where a model has several versions, a record does not say which was its baseline.
    versions = Counter(model for model, _ in named)
    labels = {model: label for model, label in named if versions[model] == 1}
    baselines = [record for record in records if record.baseline == record.model]
    untimed = {(record.model, record.round) for record in baselines if "latency" in record.doubts}
    records = [record.without_ratio() if (record.baseline, record.round) in untimed else record for record in records]
    undercounted = {record.model for record in baselines if record.uncounted}
    return [
        record.but(
            baseline_label=labels.get(record.baseline),
            baseline_is_undercounted=record.baseline in undercounted,
        )
        if record.baseline
        else record
        for record in records
    ]
