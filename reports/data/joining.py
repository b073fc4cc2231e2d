"""Several runs' records as one set, with a name for each machine and a label for each network."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence

import pandas as pd

from framecost.bench.records.record import Machine, Record
from framecost.reports.data.cells import can_be_explained
from framecost.reports.data.naming import group, input_and_conditions, with_settings
from framecost.reports.data.words import settings


def _possible_names(machine: Machine, all_machines: Collection[Machine]) -> list[str]:
    """Three names for a machine, each with more detail than the one before."""
    # Virtual machines give processors of several generations one name, and only `cpu_model` tells them apart.
    cpu_models = {other.cpu_model for other in all_machines if other.cpu == machine.cpu and other.cpu_model}
    cpu = machine.cpu
    if len(cpu_models) > 1:
        cpu += f" ({machine.cpu_model or 'model not recorded'})"
    hardware = machine.accelerator or f"{cpu}, {machine.cores} cores"
    with_torch = f"{hardware}, torch {machine.versions.get('torch')}"
    return [hardware, with_torch, f"{with_torch}, {machine.system}, {machine.memory_gb:g} GB"]


def _machine_names(records: Sequence[Record]) -> list[str]:
    """The name of each record's machine, with the least detail that tells the most machines apart."""
    machines = {record.machine.model_dump_json(): record.machine for record in records}
    possible = {key: _possible_names(machine, machines.values()) for key, machine in machines.items()}
    detail = max(range(3), key=lambda level: len({names[level] for names in possible.values()}))
    return [possible[record.machine.model_dump_json()][detail] for record in records]


def _repeat_key(record: Record) -> Hashable:
    """A key that is equal for a record and a repeat of it: the case, and in an evaluation also the views."""
    return (record.case(), record.views) if record.run.kind == "evaluation" else record.case()


def _source_names(frame: pd.DataFrame, *, with_folder: bool) -> pd.Series:
    """Say where each record came from: its folder, its kind of cluster node, and "run 2" if it repeats a case."""
    place = ["folder", "machine", "node"]
    repeat = frame.groupby([*place, "case"]).cumcount() + 1
    has_repeats = frame.assign(repeat=repeat).groupby(place)["repeat"].transform("max") > 1
    runs = ("run " + repeat.astype(str)).where(has_repeats, "")
    folders = frame["folder"] if with_folder else [""] * len(frame)
    return pd.Series([" ".join(filter(None, parts)) for parts in zip(folders, frame["node"], runs, strict=True)])


def _renumbered_rounds(frame: pd.DataFrame) -> list[int | None]:
    """The number of each record's round, which is None if it was timed in no round.

    Every command numbers its rounds from 1. If two commands' records share a column, and their numbers clash, the
    later command's rounds are numbered on from the highest so far.
    """
    in_a_round = frame[frame["round"].notna()].astype({"round": int})
    numbers: dict[int, int] = {}
    taken: defaultdict[str, set[int]] = defaultdict(set)
    for (column, _, _), rounds in in_a_round.groupby(["column", "folder", "command"], sort=False)["round"]:
        offset = 0 if taken[column].isdisjoint(rounds) else max(taken[column])
        for position, number in rounds.items():
            numbers[position] = number + offset
            taken[column].add(number + offset)
    return [numbers.get(position) for position in frame.index]


def join(folders: Mapping[str, Sequence[Record]]) -> list[Record]:
    """Put all the records of several folders in one list, and set each one's `folder`, `column` and `round`.

    `column` is the heading under which a table of machines shows the record. It is the machine's name. If a machine
    measured some case more than once, its columns also name the folder, the kind of node or the repeat.
    """
    records = [record for members in folders.values() for record in members]
    frame = pd.DataFrame(
        {
            "folder": [folder for folder, members in folders.items() for _ in members],
            "machine": _machine_names(records),
            "node": ["" if record.node is None else record.node for record in records],
            # factorize gives equal keys the same integer.
            "case": pd.Series(list(map(_repeat_key, records)), dtype=object).factorize()[0],
            "command": [record.run.command for record in records],
            "round": [record.round for record in records],
        }
    )
    sources = _source_names(frame, with_folder=len(folders) > 1)
    machine_repeats_a_case = frame.duplicated(["machine", "case"]).groupby(frame["machine"]).transform("any")
    frame["column"] = frame["machine"].mask(machine_repeats_a_case, frame["machine"] + " [" + sources + "]")
    rounds = _renumbered_rounds(frame)
    return [
        record.but(column=column, folder=folder, round=number)
        for record, column, folder, number in zip(records, frame["column"], frame["folder"], rounds, strict=True)
    ]


def _counts_by_case(records: Sequence[Record]) -> dict[Hashable, tuple[int, int | None]]:
    """The parameters and macs of each case. Neither depends on the device or the threads, so the key has neither."""
    return {
        record.case().but(device="", threads=0): (record.params, record.macs)
        for record in records
        if record.params is not None
    }


def _params_by_settings(records: Sequence[Record]) -> dict[Hashable, int]:
    """The number of parameters, for each combination of the settings that usually decide it."""
    return {
        (str(record.options), record.backbone, record.classes, record.channels): record.params
        for record in records
        if record.params
    }


def _are_two_networks(first_run: Sequence[Record], second_run: Sequence[Record]) -> bool:
    """Tell whether two runs of one model name measured different networks, as when the user edited the model between.

    They did if one case has two labels on one machine, or if the counts of a model from outside changed.
    """
    first = first_run[0]
    second = second_run[0]
    first_counts = _counts_by_case(first_run)
    second_counts = _counts_by_case(second_run)
    common_cases = first_counts.keys() & second_counts.keys()
    is_same_machine = first.machine == second.machine
    has_two_labels = first.label and second.label and first.label != second.label
    if common_cases and is_same_machine and has_two_labels:
        return True
    # `code` is a digest of the model's code. It also changes with the machine's libraries, so equal digests show that
    # the network is the same, but different digests do not show that it changed.
    if first.code == second.code or not first.is_outside():
        return False
    if common_cases:
        return any(first_counts[case] != second_counts[case] for case in common_cases)
    first_params = _params_by_settings(first_run)
    second_params = _params_by_settings(second_run)
    common_settings = first_params.keys() & second_params.keys()
    return is_same_machine and any(first_params[key] != second_params[key] for key in common_settings)


def _versions(records: Sequence[Record]) -> list[list[Record]]:
    """Split the records of one model name into versions: a list for each network that the name has stood for."""
    runs_by_version: list[list[list[Record]]] = []
    for run in group(records, lambda record: (record.code, record.label)).values():
        for known_runs in runs_by_version:
            if not any(_are_two_networks(run, known) for known in known_runs):
                known_runs.append(run)
                break
        else:
            runs_by_version.append([run])
    return [[record for run in runs for record in run] for runs in runs_by_version]


def _last_label(records: Sequence[Record]) -> str | None:
    return next((record.label for record in reversed(records) if record.label), None)


def _short_name_of_block(records: Sequence[Record]) -> str | None:
    """Name a user's block by its class and its rows' shared options. PLACE:FILE:CLASS is too long for a table."""
    first = records[0]
    block_class = first.block_class()
    if block_class is None:
        return None
    shared = dict(item for item in first.options.items() if all(item in row.options.items() for row in records))
    return with_settings(block_class, settings(shared))


def with_one_label_each(records: Sequence[Record]) -> Sequence[Record]:
    """Give each network the last label that any run gave it, and make sure that no two networks share one.

    A user's block that has no label is called by its class.
    """
    labelled_versions: list[tuple[str | None, list[Record]]] = []
    for model, members in group(records, lambda record: record.model).items():
        versions = _versions(members)
        labels = [_last_label(version) or _short_name_of_block(version) for version in versions]
        if len(set(labels)) < len(labels):
            labels = [f"{label or model} [version {number}]" for number, label in enumerate(labels, 1)]
        labelled_versions += zip(labels, versions, strict=True)

    networks_per_name = Counter(label or version[0].model for label, version in labelled_versions)
    relabelled_by_id = {}
    for label, version in labelled_versions:
        if not label:
            continue
        unique_label = label if networks_per_name[label] == 1 else f"{label} ({version[0].model})"
        for record in version:
            relabelled_by_id[id(record)] = record.but(label=unique_label)
    return [relabelled_by_id.get(id(record), record) for record in records]


def with_baseline_details(records: Sequence[Record]) -> Sequence[Record]:
    """Copy to each row what a report must know of its baseline's row.

    The row gets its baseline's label, whether the baseline's macs are only a lower bound, and whether a finding may
    rest on the baseline's time. If that time is withheld, the row loses its ratio to it.
    """
    model_labels = {(record.model, record.label) for record in records if record.label}
    # A record names only its baseline's model. If that model has several labels, the right one is unknown.
    labels_per_model = Counter(model for model, _ in model_labels)
    labels = {model: label for model, label in model_labels if labels_per_model[model] == 1}
    baselines = [record for record in records if record.baseline == record.model]
    time_withheld = {(record.model, record.round) for record in baselines if "latency" in record.doubts}
    undercounted = {record.model for record in baselines if record.uncounted}
    unexplained = {(record.model, input_and_conditions(record)) for record in baselines if not can_be_explained(record)}

    def with_details(record: Record) -> Record:
        baseline = record.baseline
        if not baseline:
            return record
        if (baseline, record.round) in time_withheld:
            record = record.without_ratio()
        return record.but(
            baseline_label=labels.get(baseline),
            baseline_is_undercounted=baseline in undercounted,
            baseline_can_be_explained=(baseline, input_and_conditions(record)) not in unexplained,
        )

    return [with_details(record) for record in records]
