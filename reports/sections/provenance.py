"""How records were measured: the conditions in a caption, and a report's problems, machine, method and command."""

from collections.abc import Sequence

from framecost.axes import AXES, axes_of
from framecost.bench.records.measurement import Interval
from framecost.bench.records.measurements import FLEX_KERNEL, KEEPS_PAGES, OUTSIDE_TORCH, SHARED_LAYERS, SLICES
from framecost.bench.records.record import Machine, Record
from framecost.reports.data.comparing import crosses_rounds
from framecost.reports.data.figures import change, share
from framecost.reports.data.naming import group, is_users_model, model_name, row_name, varies
from framecost.reports.data.words import distinct, listed, sentences, settings, texts_that_apply
from framecost.reports.formats.document import Block, Bullets, Command, Problems, section
from framecost.reports.sections.explanations import Method


def hardware(machine: Machine) -> str:
    """The name of the machine's accelerator, or else of its processor."""
    return machine.accelerator or machine.cpu


def _precision(record: Record) -> str:
    """The record's dtype. float32 on CUDA also says whether torch could multiply in the faster, coarser TF32."""
    # `backend` holds the settings of the device that the case ran with. Only CUDA has those for TF32.
    if record.dtype != "float32" or "cudnn_tf32" not in record.backend:
        return record.dtype
    allows_tf32 = record.backend["cudnn_tf32"] or record.backend["matmul_tf32"]
    return "float32 (with TF32)" if allows_tf32 else "float32 (no TF32)"


def _clip(records: Sequence[Record]) -> list[str]:
    """The number of frames and their size, each only if all records share it."""
    # A factory that brings its own input tensors is given no clip.
    if any(record.own_inputs for record in records):
        return []
    parts = []
    # A stream that carries state takes one frame at a time, so the number of frames does not describe it.
    all_carry_state = all(record.stream_method == "state" for record in records)
    if not varies(records, "frames") and not all_carry_state:
        frames = records[0].frames
        parts.append("1 frame" if frames == 1 else f"{frames} frames")
    # A clip's shape is (B, C, T, H, W).
    frame_shapes = {(record.clip_shape()[1], *record.sides()) for record in records}
    if len(frame_shapes) == 1:
        channels, height, width = frame_shapes.pop()
        parts.append(f"{height} × {width} pixels" + ("" if channels == 3 else f" with C={channels}"))
    return parts


def _values(records: Sequence[Record], field: str) -> str:
    """The values that the records have in one field, as in "1 or 4"."""
    values = [getattr(record, field) for record in records]
    return distinct(value for value in values if value is not None)


def _changed_settings(records: Sequence[Record]) -> list[str]:
    """The settings that captions state only where they are not at their defaults, as in "mode train"."""
    parts = []
    # These two kinds of axis say how a model is run, and not which model or input it is.
    for name in (*axes_of("condition"), *axes_of("way")):
        if not AXES[name].in_captions:
            continue
        default = Record.model_fields[name].default
        if any(getattr(record, name) != default for record in records):
            parts.append(f"{name.replace('_', ' ')} {_values(records, name)}")
    return parts


def _hardware_conditions(records: Sequence[Record], *, threads: bool) -> list[str]:
    """The parts of a caption that describe the machine, and how it was used."""
    parts = []
    on_cpu = [record for record in records if record.device == "cpu"]
    # The default allocator, "keep", holds on to freed memory. Another one affects times on the CPU.
    if any(record.allocator != "keep" and (record.latency_ms or record.stages_ms) for record in on_cpu):
        parts.append(f"allocator {_values(records, 'allocator')}")
    if on_cpu and threads:
        thread_counts = _values(records, "threads")
        parts.append("1 thread" if thread_counts == "1" else f"{thread_counts} threads")
    if any(record.drift_factor for record in records):
        parts.append("corrected for drift")
    parts.append(distinct(hardware(record.machine) for record in records))
    if any(record.busy for record in records):
        parts.append("which was busy, so latencies are too high")
    return parts


def conditions(
    records: Sequence[Record],
    *,
    name_videos: bool = True,
    clip: bool = True,
    with_hardware: bool = True,
    threads: bool = True,
) -> str:
    """State the conditions for a caption, as in "8 frames of 224 × 224 pixels, batch 1, float32, 2 threads, AMD EPYC".

    Each flag can leave out one part. Figures that do not depend on this machine go without its hardware.
    """
    input_parts = _clip(records) if clip else []
    if name_videos and records[0].video:
        input_parts.append(_values(records, "video"))
    # A case that failed has no settings of its device, so its precision would read as another one.
    succeeded = [record for record in records if record.status == "ok"]
    precisions = distinct(_precision(record) for record in succeeded or records)
    parts = [" of ".join(input_parts), f"batch {_values(records, 'batch')}", precisions, *_changed_settings(records)]
    if with_hardware:
        parts += _hardware_conditions(records, threads=threads)
    return ", ".join(part for part in parts if part)


def setting(records: Sequence[Record], subject: str = "", *, with_hardware: bool = True) -> str:
    """The line under a table in the terminal. `subject` says what the table holds, where its headers do not."""
    # Records with a `capacity` are shown in the table of streams, which has a column for their threads.
    threads = not any(record.capacity for record in records)
    brief = conditions(records, name_videos=False, with_hardware=with_hardware, threads=threads).replace(" pixels", "")
    return f"{subject}, at {brief}" if subject else f"At {brief}"


def classes(records: Sequence[Record]) -> str:
    """Say how many classes the models have, since the classifier is a part of the counts."""
    class_counts = distinct(record.classes for record in records if record.classes)
    if not class_counts:
        return ""
    # A generator, which reads a latent, has no classes.
    classifiers = [record for record in records if record.latent is None]
    # A factory that takes no `classes` argument decides that number itself.
    with_own_classes = distinct((model_name(record) for record in classifiers if record.classes is None), ", ")
    if with_own_classes:
        return f"{class_counts} classes (or for {with_own_classes} its own)"
    return f"{class_counts} classes"


def _or_throttled(records: Sequence[Record]) -> str:
    return ", or its GPU was throttled," if any(record.throttled_share for record in records) else ""


def mark_notes(records: Sequence[Record]) -> str:
    """Explain the remarks in brackets that any of the records' times has."""
    notes = []
    if any(record.slow_kernel for record in records):
        notes.append(
            "Slow kernel: torch chose its slow convolution kernel at this shape, which overstates the model's cost."
        )
    if any(record.mean_ms for record in records):
        notes.append(
            "Mean: some calls are slow in every process, which the median leaves out. Throughput follows the mean."
        )
    if any(record.layout_bytes for record in records):
        notes.append("A block's figures leave out the backbone's copies to its layout and back.")
    if any(record.launch_bound for record in records):
        notes.append("Launch-bound: the GPU waits for Python in over a fifth of the call.")
    kernels = [record.stands_in_for for record in records if record.stands_in_for and record.latency_ms]
    if of_ours := distinct(kernel for kernel in kernels if kernel != FLEX_KERNEL):
        notes.append(f"Stand-in: the time is that of our plain torch code in the place of {of_ours}.")
    if FLEX_KERNEL in kernels:
        notes.append("Stand-in: the time is that of flex_attention without its compiled kernel.")
    return sentences(*notes)


def time_notes(records: Sequence[Record]) -> str:
    """Say how to read a sweep's times, which may come from several rounds."""
    is_corrected = any(record.drift_factor for record in records)
    origin = "Times are corrected for the drift between rounds" if is_corrected else "Times are as measured"
    notes = [f"{origin}; ± is the 95% interval."]
    if crosses_rounds(records) and not is_corrected:
        notes.append("They come from several rounds, so they also differ by the machine's drift.")
    if any(record.busy for record in records):
        notes.append("Those marked busy shared the machine with other work, and are too high.")
    return sentences(*notes, mark_notes(records))


def advice_on_noise(records: Sequence[Record]) -> str:
    """Say how the user can get narrower intervals. "careful" is the highest effort."""
    if all(record.run.effort == "careful" for record in records):
        return "A quieter machine would narrow the intervals."
    return "Raise --effort to careful, which samples for longer."


def shared_layers_note(whole_call_ratio: float | None, interval: Interval | None) -> str:
    """The note on a stored ratio that was found by a method which framecost no longer uses."""
    note = "An earlier release found its ratio by assuming that the layers which both models share run equally fast."
    if whole_call_ratio is not None:
        note += f" Whole calls gave {change(whole_call_ratio, interval)}."
    return f"{note} Measure it again."


def _problems_of_row(record: Record) -> list[str]:
    """What went wrong with one record, and what its figures leave out."""
    notes = list(record.notes)
    # Only a draft has `finished_stages`.
    if record.finished_stages is not None:
        notes.append("Its run was stopped before it was finished. The same command carries on.")
    if record.error:
        notes.append(f"{record.status}. {record.error}")
    notes += record.doubts.values()
    if record.ratio_method == SHARED_LAYERS and record.latency_ratio is not None:
        notes.append(shared_layers_note(record.whole_call_ratio, record.whole_call_interval))
    if record.stands_in_for == FLEX_KERNEL:
        notes.append(
            "It calls flex_attention uncompiled, which computes and stores every score. Its macs and any GPU estimate "
            "are those of the compiled kernel. To run that, call torch.compile(flex_attention)."
        )
    # `uncounted` lists the operators that have no formula for their macs, and OUTSIDE_TORCH for another library's work.
    if OUTSIDE_TORCH in record.uncounted:
        works = f"spends {share(record.outside_torch_share)} of its time" if record.outside_torch_share else "works"
        notes.append(
            f"It {works} outside torch's operators. Its parameters, macs and bytes leave that out, and only "
            "its resident memory covers all of it. framecost.register_formula can supply the macs."
        )
    if operators := [name for name in record.uncounted if name != OUTSIDE_TORCH]:
        notes.append(f"Its macs are a lower bound: there is no formula for {', '.join(operators)}.")
    return notes


def _problems_of_origin(records: Sequence[Record]) -> list[str]:
    """Warn of rows that come from different rounds, or from different code."""
    problems = []
    # A sweep is expected to have several rounds. Any other run has one in its results folder, if all goes well.
    rounds = {(record.folder, record.round) for record in records if record.round and record.run.kind != "sweep"}
    folders = {folder for folder, _ in rounds}
    if len(rounds) > len(folders):
        problems.append(
            "The models were timed in several rounds, for lack of room or after a stop. Ratios are within a "
            "round; milliseconds from different rounds also differ by the machine's drift."
        )
    # A record's `column` is the name of its machine, and its `code` is a digest of the code that made it.
    networks = group(records, lambda record: (record.column, record.model, record.weights))
    if any(len({record.code for record in members}) > 1 for members in networks.values()):
        problems.append("Some models' records were made by different versions of the code. Measure again to mend that.")
    return problems


def _could_not_keep_pages(record: Record) -> bool:
    """Whether the case asked for an allocator that keeps freed memory, and ran with another."""
    return record.allocator == "keep" and record.backend.get("allocator", KEEPS_PAGES) != KEEPS_PAGES


def _float32_ran_in_tf32(record: Record) -> bool:
    return record.dtype == "float32" and bool(record.backend.get("matmul_tf32") or record.backend.get("cudnn_tf32"))


def _problems_of_settings(records: Sequence[Record]) -> list[str]:
    """Warn of settings that had no effect, or that make figures mean something else than they seem to."""
    problems = []
    timed = [record for record in records if record.mode != "stream" and (record.latency_ms or record.stages_ms)]
    if any(record.flow for record in timed) and not any(map(_has_timed_flow, timed)):
        problems.append("None of the timed models reads optical flow, so --flow had no effect.")
    if any(map(_could_not_keep_pages, records)):
        problems.append("Only glibc's allocator can be told to keep its pages, so these times may include page faults.")
    if any(map(_float32_ran_in_tf32, records)):
        problems.append("Some float32 cases multiplied in TF32, as the settings under Machine show, and so ran faster.")
    torch_on_cpu = [record for record in records if record.device == "cpu" and record.runtime == "torch"]
    memory_methods = {record.peak_memory_method for record in torch_on_cpu} - {None}
    if len(memory_methods) > 1:
        problems.append("Some peak memories are resident peaks from an earlier release. Compare resident_mb instead.")
    return problems


def _problems_of_accuracy(records: Sequence[Record]) -> list[str]:
    """Warn of videos that an evaluation skipped, and of supplied accuracies on different scales."""
    problems = []
    with_skipped = [record.evaluation for record in records if record.evaluation and record.evaluation.skipped]
    if with_skipped:
        evaluation = with_skipped[0]
        # An evaluation that has `outputs` divides by all of the videos. One without divides by those that it read.
        counted = "as wrong" if evaluation.outputs else "neither as right nor as wrong"
        problems.append(f"{evaluation.skipped:,} videos could not be read, and count {counted}. The report lists them.")
    accuracies = [record.accuracy for record in records if record.accuracy]
    if accuracies and min(accuracies) <= 1 < max(accuracies):
        problems.append("Some accuracies look like fractions, and others like percentages. Give them all on one scale.")
    return problems


def _problems_of_noise(records: Sequence[Record]) -> list[str]:
    problems = []
    if busy := [record for record in records if record.busy]:
        problems.append(
            f"The machine was busy with other work{_or_throttled(busy)} while {len(busy)} of {len(records)} cases "
            "were timed, so their latencies are too high. Repeat the run when it is quiet."
        )
    if noisy := [record for record in records if record.noisy]:
        problems.append(
            f"{len(noisy)} of {len(records)} cases stayed noisy: an interval is wider than the effort asks for. "
            + advice_on_noise(records)
        )
    return problems


def _problems(records: Sequence[Record]) -> list[str]:
    """The items under "Problems", each once: those of single rows, and then those of the whole table."""
    problems = [f"{row_name(record)}: {note}" for record in records for note in _problems_of_row(record)]
    problems += _problems_of_origin(records)
    problems += _problems_of_settings(records)
    problems += _problems_of_accuracy(records)
    problems += _problems_of_noise(records)
    return list(dict.fromkeys(problems))


def _describe_machine(machine: Machine) -> str:
    cpu = f"{machine.cpu} ({machine.cpu_model})" if machine.cpu_model else machine.cpu
    parts = [machine.accelerator, cpu, f"{machine.cores} cores", f"{machine.memory_gb:g} GB", machine.system]
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    return f"{', '.join(part for part in parts if part)}. Versions: {versions}."


def _machines(records: Sequence[Record]) -> list[str]:
    """The items under "Machine", each once: the machines, their devices' settings, and the dates of the runs."""
    lines = [_describe_machine(record.machine) for record in records]
    lines += [f"Settings on {record.device}: {settings(record.backend)}." for record in records if record.backend]
    for record in records:
        effort = f", at {record.run.effort} effort" if record.run.effort else ""
        lines.append(f"Measured on {record.run.date}{effort}.")
    return list(dict.fromkeys(lines))


def counting_method(records: Sequence[Record]) -> str:
    """The paragraph on how the records were counted, and with which weights."""
    loaded = [f"{model_name(record)} has the weights {record.weights}." for record in records if record.weights]
    notes = list(dict.fromkeys(loaded))
    # A model that was counted from its graph is an ONNX file, which holds its own weights.
    without_weights = [record for record in records if not record.weights and record.counted_by != "graph"]
    if without_weights:
        subject = "Other weights" if loaded else "Weights"
        unless = ", unless a factory loads its own" if any(map(is_users_model, without_weights)) else ""
        notes.append(f"{subject} are random{unless}.")
    return sentences(Method.COUNTS, *notes)


def timing_method(records: Sequence[Record]) -> list[str]:
    """The paragraphs on how these records were timed. Each one is there only if some record has its kind of figure."""
    timed = [record for record in records if record.latency_ms]
    is_used = {
        Method.LATENCY: bool(timed),
        Method.RATIOS: any(record.latency_ratio for record in timed),
        # `layout_bytes` is known, if only as 0, for each block that was measured without the backbone's copies.
        Method.EMPTY_BLOCK: any(record.layout_bytes is not None and record.latency_ratio for record in timed),
        # `levelled_by` is the factor that made a row's time equal its baseline's time multiplied by its ratio.
        Method.ROW_TIME: any(record.levelled_by for record in timed),
        Method.RARE_COSTS: any(record.mean_ms for record in timed),
        Method.DEVICE_TIME: any(record.device_ms for record in timed),
        Method.SLICES: any(record.ratio_method == SLICES for record in timed),
        Method.DATA_MOVEMENT: any(record.movement_ms is not None for record in timed),
        Method.CEILING: any(record.ceiling_share is not None for record in timed),
        Method.MEMORY: any(record.peak_memory_mb for record in timed),
    }
    return texts_that_apply(is_used) + flow_method(records)


def probing_method(records: Sequence[Record]) -> list[str]:
    """The paragraph on how order, causality and the receptive field were found, if they were."""
    return [Method.PROBING] if any(record.order or record.probe_frames for record in records) else []


def _has_timed_flow(record: Record) -> bool:
    """Whether optical flow was timed, either beside the network or as a step in reading a video."""
    return bool(record.flow_ms) or "flow" in record.stages_ms


def flow_method(records: Sequence[Record]) -> list[str]:
    """The paragraph on optical flow, with the estimators that were timed. Without --flow, that is farneback."""
    estimators = distinct(record.flow or "farneback" for record in records if _has_timed_flow(record))
    return [f"{Method.OPTICAL_FLOW} Here it is {estimators}."] if estimators else []


def closing_sections(records: Sequence[Record], method: Sequence[str]) -> list[Block]:
    """The last sections of a report: its problems, machine, method and commands. `method` has the page's paragraphs."""
    paragraphs = list(method)
    if any(record.runtime != "torch" for record in records):
        paragraphs.append(Method.OTHER_RUNTIMES)
    tuned = [record for record in records if record.optimizations]
    tunings = [f"Tuning of {model_name(record)}: {'; '.join(record.optimizations)}." for record in tuned]
    paragraphs += dict.fromkeys(tunings)
    commands = dict.fromkeys(record.run.command for record in records)
    blocks = [
        *section("Problems", Problems(_problems(records))),
        *section("Machine", Bullets(_machines(records))),
        *section("Method", Bullets(paragraphs)),
        *section("Repeat it", *map(Command, commands)),
    ]
    # A module or a temporal block that was passed as an object in Python has "python:" in its name. The commands above
    # cannot build it.
    from_python = [
        record.model for record in records if record.model.startswith("python:") or ":python:" in record.model
    ]
    if from_python:
        blocks.append(f"Objects of a Python program stood for {listed(from_python)}.")
    return blocks
