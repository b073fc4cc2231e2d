"""Several folders' records as one set, with a name for each machine."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence

import pandas as pd

from framecost.bench.records.record import Machine, Record


def _names(machine: Machine, among: Collection[Machine]) -> list[str]:
    """A machine's names, from the shortest to the most telling."""
    models = {other.cpu_model for other in among if other.cpu == machine.cpu and other.cpu_model}
    cpu = f"{machine.cpu} ({machine.cpu_model or 'model not recorded'})" if len(models) > 1 else machine.cpu
    hardware = machine.accelerator or f"{cpu}, {machine.cores} cores"
    with_torch = f"{hardware}, torch {machine.versions.get('torch')}"
    return [hardware, with_torch, f"{with_torch}, {machine.system}, {machine.memory_gb:g} GB"]


def _row_of(record: Record) -> Hashable:
    """An evaluation has a row for each of a case's views."""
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
