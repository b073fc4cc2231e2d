"""Several folders' records as one set, with a name for each machine."""

from collections.abc import Mapping, Sequence

from framecost.bench.records.record import Machine, Record
from framecost.reports.data.grouping import group


def _names(machine: Machine) -> list[str]:
    """From the shortest to the most telling."""
    hardware = machine.accelerator or f"{machine.cpu}, {machine.cores} cores"
    with_torch = f"{hardware}, torch {machine.versions.get('torch')}"
    return [hardware, with_torch, f"{with_torch}, {machine.system}, {machine.memory_gb:g} GB"]


def join(folders: Mapping[str, Sequence[Record]]) -> list[Record]:
    """Folders, or kinds of node, share a column only if they describe the same machine and hold different cases."""
    tagged = [(folder, record) for folder, records in folders.items() for record in records]
    machines = {record.machine.model_dump_json(): record.machine for _, record in tagged}
    level = max(range(3), key=lambda level: len({_names(machine)[level] for machine in machines.values()}))

    def name(record: Record) -> str:
        return _names(record.machine)[level]

    def source(folder: str, record: Record) -> str:
        return " ".join(filter(None, [folder if len(folders) > 1 else "", record.node]))

    holders: dict[object, set[str]] = {}
    for folder, record in tagged:
        holders.setdefault((name(record), record.case()), set()).add(source(folder, record))
    repeated = {key[0] for key, found in holders.items() if len(found) > 1}  # type: ignore[index]
    joined = []
    # Each folder counts its rounds from 1, so in a shared column later folders count on from the earlier ones.
    last_rounds: dict[str, int] = {}
    offsets: dict[tuple[str, str], int] = {}
    for folder, record in tagged:
        label = f"{name(record)} [{source(folder, record)}]" if name(record) in repeated else name(record)
        number = record.round and record.round + offsets.setdefault((label, folder), last_rounds.get(label, 0))
        last_rounds[label] = max(last_rounds.get(label, 0), number or 0)
        joined.append(record.model_copy(update={"column": label, "folder": folder, "round": number}))
    # Within a folder the latest record of a case stands.
    return [members[-1] for members in group(joined, lambda record: (record.column, record.case())).values()]
