"""What every report ends with: problems, the machine, the method and the command."""

from collections.abc import Callable, Sequence

from framecost.axes import AXES, axes_of
from framecost.bench.records.measurements import KEEPS_PAGES, OUTSIDE_TORCH
from framecost.bench.records.record import Machine, Record
from framecost.reports.data import cells
from framecost.reports.formats.document import Block, Bullets, Command, Heading, Problems
from framecost.reports.sections import method


def _weights(records: Sequence[Record]) -> str:
    loaded = dict.fromkeys(f"{cells.name(r)} has the weights {r.weights}." for r in records if r.weights)
    if all(record.weights or record.counted_by == "graph" for record in records):
        return " ".join(loaded)
    is_users = any(".py:" in record.model or record.model.startswith("python:") for record in records)
    unless = ", unless a factory loads its own" if is_users else ""
    return " ".join([*loaded, f"{'Other weights' if loaded else 'Weights'} are random{unless}."])


def hardware(machine: Machine) -> str:
    return machine.accelerator or machine.cpu


def counting(records: Sequence[Record]) -> str:
    return f"{method.summaries('Counts')[0]} {_weights(records)}".strip()


def against_noise(records: Sequence[Record]) -> str:
    if all(record.run.effort == "careful" for record in records):
        return "A quieter machine would narrow the intervals."
    return "--effort careful samples for longer."


def _problems(records: Sequence[Record], name: Callable[[Record], str]) -> list[str]:
    found = []
    for record in records:
        notes = list(record.notes)
        if record.finished_stages is not None:
            notes.append("Its run was stopped before it was finished. The same command carries on.")
        if record.error:
            notes.append(f"{record.status}. {record.error}")
        notes += record.doubts.values()
        if OUTSIDE_TORCH in record.uncounted:
            time = (
                f"spends {cells.share(record.outside_torch_share)} of its time"
                if record.outside_torch_share
                else "works"
            )
            notes.append(
                f"It {time} outside torch's operators. Its parameters, macs and bytes leave that out, and only "
                "its resident memory covers all of it. framecost.register_formula can supply the macs."
            )
        if unnamed := [name for name in record.uncounted if name != OUTSIDE_TORCH]:
            notes.append(f"Its macs are a lower bound: there is no formula for {', '.join(unnamed)}.")
        found += [f"{name(record)}: {note}" for note in notes]
    rounds = {(record.folder, record.round) for record in records if record.round and record.run.kind != "sweep"}
    if len(rounds) > len({folder for folder, _ in rounds}):
        found.append(
            "The models were timed in several rounds, for lack of room or after a stop. Ratios are within a "
            "round; milliseconds from different rounds also differ by the machine's drift."
        )
    if len({(r.column, r.model, r.weights, r.code) for r in records}) > len(
        {(r.column, r.model, r.weights) for r in records}
    ):
        found.append("Some models' records were made by different versions of the code. Measure again to mend that.")
    timed = [record for record in records if record.mode != "stream" and (record.latency_ms or record.stages_ms)]
    if any(record.flow for record in timed) and not method.flow(timed):
        found.append("None of the timed models reads optical flow, so --flow had no effect.")
    if any(r.allocator == "keep" and r.backend.get("allocator", KEEPS_PAGES) != KEEPS_PAGES for r in records):
        found.append("Only glibc's allocator can be told to keep its pages, so these times may include page faults.")
    if any(r.dtype == "float32" and (r.backend.get("matmul_tf32") or r.backend.get("cudnn_tf32")) for r in records):
        found.append("Some float32 cases multiplied in TF32, as the settings under Machine show, and so ran faster.")
    if (
        len(
            {record.peak_memory_method for record in records if (record.device, record.runtime) == ("cpu", "torch")}
            - {None}
        )
        > 1
    ):
        found.append("Some peak memories are resident peaks from an earlier release. Compare resident_mb instead.")
    if unread := next((each for r in records if (each := r.evaluation) and each.skipped), None):
        counted = "as wrong" if unread.outputs else "neither as right nor as wrong"
        found.append(f"{unread.skipped:,} videos could not be read, and count {counted}. The report lists them.")
    if len({record.accuracy <= 1 for record in records if record.accuracy}) > 1:
        found.append("Some accuracies look like fractions, and others like percentages. Give them all on one scale.")
    if busy := sum(bool(record.busy) for record in records):
        found.append(
            f"The machine was busy with other work while {busy} of {len(records)} cases were timed, so their "
            "latencies are too high. Repeat the run when it is quiet."
        )
    if noisy := sum(bool(record.noisy) for record in records):
        found.append(
            f"{noisy} of {len(records)} cases stayed noisy: an interval is wider than the effort asks for. "
            + against_noise(records)
        )
    return list(dict.fromkeys(found))


def _describe(record: Record) -> str:
    machine = record.machine
    cpu = f"{machine.cpu} ({machine.cpu_model})" if machine.cpu_model else machine.cpu
    parts = [machine.accelerator, cpu, f"{machine.cores} cores", f"{machine.memory_gb:g} GB", machine.system]
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    return f"{', '.join(filter(None, parts))}. Versions: {versions}."


def closing(
    records: Sequence[Record], steps: Sequence[str], name: Callable[[Record], str] = cells.label
) -> list[Block]:
    trouble = _problems(records, name)
    backends = (f"Settings on {r.device}: {cells.settings(r.backend)}." for r in records if r.backend)
    efforts = (f", at {r.run.effort} effort" if r.run.effort else "" for r in records)
    runs = (f"Measured on {record.run.date}{effort}." for record, effort in zip(records, efforts, strict=True))
    tuned = (f"Tuning of {cells.name(r)}: {'; '.join(r.optimizations)}." for r in records if r.optimizations)
    exporting = method.summaries("Other runtimes") if any(record.runtime != "torch" for record in records) else []
    in_python = [r.model for r in records if r.model.startswith("python:") or ":python:" in r.model]
    warnings: list[Block] = [Heading("Problems"), Problems(trouble)] if trouble else []
    return [
        *warnings,
        Heading("Machine"),
        Bullets(list(dict.fromkeys([*map(_describe, records), *backends, *runs]))),
        Heading("Method"),
        Bullets([*steps, *exporting, *dict.fromkeys(tuned)]),
        Heading("Repeat it"),
        *map(Command, dict.fromkeys(record.run.command for record in records)),
        *([f"Objects of a Python program stood for {cells.listed(in_python)}."] if in_python else []),
    ]


def _precision(record: Record) -> str:
    if record.dtype != "float32" or "cudnn_tf32" not in record.backend:
        return record.dtype
    return f"float32 with{'' if record.backend['cudnn_tf32'] or record.backend['matmul_tf32'] else 'out'} TF32"


def conditions(records: Sequence[Record], *, name_videos: bool = True, clip: bool = True) -> str:
    """The input and the hardware, for a caption."""

    def each(template: str) -> str:
        return " or ".join(dict.fromkeys(template.format(r=record) for record in records))

    parts = []
    if clip and not any(record.own_inputs for record in records):
        parts += [each("{r.frames} frames")] if len({record.frames for record in records}) == 1 else []
        if len(frames := {record.clip_shape()[1:2] + record.sides() for record in records}) == 1:
            channels, height, width = frames.pop()
            parts += [f"{height} × {width} pixels" + ("" if channels == 3 else f" with C={channels}")]
    parts += [each("{r.video}")] if records[0].video and name_videos else []
    given = " of ".join(parts) + ", " if parts else ""
    machines = " or ".join(dict.fromkeys(hardware(record.machine) for record in records))
    ways = [f"batch {each('{r.batch}')}", " or ".join(dict.fromkeys(map(_precision, records)))]
    for name in (name for name in (*axes_of("condition"), *axes_of("way")) if AXES[name].in_captions):
        if any(getattr(record, name) != Record.model_fields[name].default for record in records):
            ways.append(f"{name} {' or '.join(dict.fromkeys(str(getattr(record, name)) for record in records))}")
    timed_with_faults = any(
        r.allocator != "keep" and r.device == "cpu" and (r.latency_ms or r.stages_ms) for r in records
    )
    ways += [f"allocator {each('{r.allocator}')}"] if timed_with_faults else []
    threads = each("{r.threads}")
    text = f"{given}{', '.join(ways)}, {threads} thread{'' if threads == '1' else 's'}, {machines}"
    return text + (", which was busy, so latencies are too high" if any(r.busy for r in records) else "")


def at_a_glance(records: Sequence[Record]) -> str:
    """The caption of a table in the terminal, which may have no room for a column of optical flow."""
    return f"At {conditions(records)}." + (
        " Times leave out optical flow." if any(map(cells.reads_flow, records)) else ""
    )


def classes(records: Sequence[Record]) -> str:
    """A part of a caption, since the classifier is a part of the counts."""
    told = " or ".join(dict.fromkeys(str(record.classes) for record in records if record.classes))
    own = ", ".join(dict.fromkeys(cells.name(record) for record in records if record.classes is None))
    return f"{told} classes{f' except in {own}' if own else ''}" if told else ""
