"""How records were measured: the conditions in a caption, and a report's problems, machine, method and command."""

from collections.abc import Sequence

from framecost.axes import AXES, axes_of
from framecost.bench.records.measurement import Interval
from framecost.bench.records.measurements import KEEPS_PAGES, OUTSIDE_TORCH, SHARED_LAYERS, SLICES
from framecost.bench.records.record import Machine, Record
from framecost.reports.data import cells
from framecost.reports.data.comparing import crosses_rounds
from framecost.reports.data.figures import change, share
from framecost.reports.data.naming import group, is_users_model, model_name, row_name, varies
from framecost.reports.data.words import distinct, listed, sentences, settings, texts_that_apply
from framecost.reports.formats.document import Block, Bullets, Command, Problems, section
from framecost.reports.sections.explanations import Method


def hardware(machine: Machine) -> str:
    return machine.accelerator or machine.cpu


def _precision(record: Record) -> str:
    if record.dtype != "float32" or "cudnn_tf32" not in record.backend:
        return record.dtype
    return f"float32 ({'with' if record.backend['cudnn_tf32'] or record.backend['matmul_tf32'] else 'no'} TF32)"


def _clip(records: Sequence[Record]) -> list[str]:
    """The frames and their size, as far as all records share them."""
    if any(record.own_inputs for record in records):
        return []
    has_one_length = not (varies(records, "frames") or all(record.stream_method == "state" for record in records))
    parts = [f"{records[0].frames} frame{'' if records[0].frames == 1 else 's'}"] if has_one_length else []
    if len(frames := {record.clip_shape()[1:2] + record.sides() for record in records}) == 1:
        channels, height, width = frames.pop()
        parts.append(f"{height} × {width} pixels" + ("" if channels == 3 else f" with C={channels}"))
    return parts


def conditions(
    records: Sequence[Record], *, name_videos: bool = True, clip: bool = True, here: bool = True, threads: bool = True
) -> str:
    """The input, the way of running it, and with `here` the hardware."""

    def each(field: str) -> str:
        return distinct(value for record in records if (value := getattr(record, field)) is not None)

    # A case that failed has no settings of its device.
    ran = [record for record in records if record.status == "ok"]
    given = [*(_clip(records) if clip else []), *([each("video")] if records[0].video and name_videos else [])]
    parts = [" of ".join(given), f"batch {each('batch')}", distinct(map(_precision, ran or records))]
    for name in (name for name in (*axes_of("condition"), *axes_of("way")) if AXES[name].in_captions):
        if any(getattr(record, name) != Record.model_fields[name].default for record in records):
            parts.append(f"{name.replace('_', ' ')} {each(name)}")
    if not here:
        return ", ".join(filter(None, parts))
    if any(r.allocator != "keep" and r.device == "cpu" and (r.latency_ms or r.stages_ms) for r in records):
        parts.append(f"allocator {each('allocator')}")
    if any(record.device == "cpu" for record in records) and threads:
        parts.append("1 thread" if each("threads") == "1" else f"{each('threads')} threads")
    parts.append(distinct(hardware(record.machine) for record in records))
    if any(record.drift_factor for record in records):
        parts.insert(-1, "corrected for drift")
    if any(record.busy for record in records):
        parts.append("which was busy, so latencies are too high")
    return ", ".join(filter(None, parts))


def setting(records: Sequence[Record], shows: str = "", *, here: bool = True) -> str:
    """The line under a table in the terminal. `shows` says what the table holds, where its headers do not."""
    # The table of streams has a column for their threads.
    threads = not any(record.capacity for record in records)
    brief = conditions(records, name_videos=False, here=here, threads=threads).replace(" pixels", "")
    return f"{shows}, at {brief}" if shows else f"At {brief}"


def classes(records: Sequence[Record]) -> str:
    """Say how many classes the models have, since the classifier is a part of the counts."""
    told = distinct(record.classes for record in records if record.classes)
    own = distinct((model_name(record) for record in records if record.classes is None), ", ")
    return f"{told} classes{f' (or for {own} its own)' if own else ''}" if told else ""


def mark_notes(records: Sequence[Record]) -> str:
    """Explain the remarks on the records' times."""
    slow = "Slow kernel: torch chose its slow convolution kernel at this shape, which overstates the model's cost."
    mean = "Mean: some calls are slow in every process, which the median leaves out. Throughput follows the mean."
    notes = {
        slow: any(map(cells.slow_kernel_mark, records)),
        mean: any(record.mean_ms for record in records),
    }
    return sentences(*texts_that_apply(notes))


def time_notes(records: Sequence[Record]) -> str:
    """Say how to read a sweep's times, which may come from several rounds."""
    is_corrected = any(record.drift_factor for record in records)
    origin = "Times are corrected for the drift between rounds" if is_corrected else "Times are as measured"
    notes = {
        "They come from several rounds, so they also differ by the machine's drift.": (
            crosses_rounds(records) and not is_corrected
        ),
        "Those marked busy shared the machine with other work, and are too high.": any(r.busy for r in records),
    }
    return sentences(f"{origin}; ± is the 95% interval.", *texts_that_apply(notes), mark_notes(records))


def advice_on_noise(records: Sequence[Record]) -> str:
    if all(record.run.effort == "careful" for record in records):
        return "A quieter machine would narrow the intervals."
    return "Raise --effort to careful, which samples for longer."


def shared_layers_note(whole_call_ratio: float | None, interval: Interval | None) -> str:
    """The note on a stored ratio that was found by a method which framecost no longer uses."""
    note = "An earlier release found its ratio by assuming that the layers which both models share run equally fast."
    if whole_call_ratio is not None:
        note += f" Whole calls gave {change(whole_call_ratio, interval)}."
    return f"{note} Measure it again."


def _notes_on(record: Record) -> list[str]:
    notes = list(record.notes)
    if record.finished_stages is not None:
        notes.append("Its run was stopped before it was finished. The same command carries on.")
    if record.error:
        notes.append(f"{record.status}. {record.error}")
    notes += record.doubts.values()
    if record.ratio_method == SHARED_LAYERS and record.latency_ratio is not None:
        notes.append(shared_layers_note(record.whole_call_ratio, record.whole_call_interval))
    if OUTSIDE_TORCH in record.uncounted:
        works = f"spends {share(record.outside_torch_share)} of its time" if record.outside_torch_share else "works"
        notes.append(
            f"It {works} outside torch's operators. Its parameters, macs and bytes leave that out, and only "
            "its resident memory covers all of it. framecost.register_formula can supply the macs."
        )
    if unnamed := [name for name in record.uncounted if name != OUTSIDE_TORCH]:
        notes.append(f"Its macs are a lower bound: there is no formula for {', '.join(unnamed)}.")
    return notes


def _problems(records: Sequence[Record]) -> list[str]:
    found = [f"{row_name(record)}: {note}" for record in records for note in _notes_on(record)]
    rounds = {(record.folder, record.round) for record in records if record.round and record.run.kind != "sweep"}
    if len(rounds) > len({folder for folder, _ in rounds}):
        found.append(
            "The models were timed in several rounds, for lack of room or after a stop. Ratios are within a "
            "round; milliseconds from different rounds also differ by the machine's drift."
        )
    networks = group(records, lambda record: (record.column, record.model, record.weights))
    if any(len({record.code for record in members}) > 1 for members in networks.values()):
        found.append("Some models' records were made by different versions of the code. Measure again to mend that.")
    timed = [record for record in records if record.mode != "stream" and (record.latency_ms or record.stages_ms)]
    if any(record.flow for record in timed) and not flow_method(timed):
        found.append("None of the timed models reads optical flow, so --flow had no effect.")
    if any(r.allocator == "keep" and r.backend.get("allocator", KEEPS_PAGES) != KEEPS_PAGES for r in records):
        found.append("Only glibc's allocator can be told to keep its pages, so these times may include page faults.")
    if any(r.dtype == "float32" and (r.backend.get("matmul_tf32") or r.backend.get("cudnn_tf32")) for r in records):
        found.append("Some float32 cases multiplied in TF32, as the settings under Machine show, and so ran faster.")
    if len({r.peak_memory_method for r in records if (r.device, r.runtime) == ("cpu", "torch")} - {None}) > 1:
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
            + advice_on_noise(records)
        )
    return list(dict.fromkeys(found))


def _machines(records: Sequence[Record]) -> list[str]:
    def described(machine: Machine) -> str:
        cpu = f"{machine.cpu} ({machine.cpu_model})" if machine.cpu_model else machine.cpu
        parts = [machine.accelerator, cpu, f"{machine.cores} cores", f"{machine.memory_gb:g} GB", machine.system]
        versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
        return f"{', '.join(filter(None, parts))}. Versions: {versions}."

    lines = [described(record.machine) for record in records]
    lines += [f"Settings on {record.device}: {settings(record.backend)}." for record in records if record.backend]
    lines += [f"Measured on {r.run.date}{f', at {r.run.effort} effort' if r.run.effort else ''}." for r in records]
    return list(dict.fromkeys(lines))


def counting_method(records: Sequence[Record]) -> str:
    """Say how the records were counted, and with which weights."""
    notes = list(dict.fromkeys(f"{model_name(r)} has the weights {r.weights}." for r in records if r.weights))
    without_weights = [record for record in records if not record.weights and record.counted_by != "graph"]
    if without_weights:
        unless = ", unless a factory loads its own" if any(map(is_users_model, without_weights)) else ""
        notes.append(f"{'Other weights' if notes else 'Weights'} are random{unless}.")
    return sentences(Method.COUNTS, *notes)


def timing_method(records: Sequence[Record]) -> list[str]:
    """How these records were timed, if any was."""
    timed = [record for record in records if record.latency_ms]
    used = {
        Method.LATENCY: timed,
        Method.RATIOS: any(record.latency_ratio for record in timed),
        Method.ROW_TIME: any(record.levelled_by for record in timed),
        Method.RARE_COSTS: any(record.mean_ms for record in timed),
        Method.SLICES: any(record.ratio_method == SLICES for record in timed),
        Method.DATA_MOVEMENT: any(record.movement_ms is not None for record in timed),
        Method.CEILING: any(record.ceiling_share is not None for record in timed),
        Method.MEMORY: any(record.peak_memory_mb for record in timed),
    }
    return texts_that_apply(used) + flow_method(records)


def probing_method(records: Sequence[Record]) -> list[str]:
    return [Method.PROBING] if any(r.order or r.probe_frames for r in records) else []


def flow_method(records: Sequence[Record]) -> list[str]:
    used = distinct(r.flow or "farneback" for r in records if r.flow_ms or "flow" in r.stages_ms)
    return [f"{Method.OPTICAL_FLOW} Here it is {used}."] if used else []


def closing_sections(records: Sequence[Record], steps: Sequence[str]) -> list[Block]:
    """The last sections of a report. `steps` are the paragraphs of its method."""
    tuned = (f"Tuning of {model_name(r)}: {'; '.join(r.optimizations)}." for r in records if r.optimizations)
    exporting = [Method.OTHER_RUNTIMES] if any(record.runtime != "torch" for record in records) else []
    in_python = [r.model for r in records if r.model.startswith("python:") or ":python:" in r.model]
    return [
        *section("Problems", Problems(_problems(records))),
        *section("Machine", Bullets(_machines(records))),
        *section("Method", Bullets([*steps, *exporting, *dict.fromkeys(tuned)])),
        *section("Repeat it", *map(Command, dict.fromkeys(record.run.command for record in records))),
        *([f"Objects of a Python program stood for {listed(in_python)}."] if in_python else []),
    ]
