"""Estimates for GPUs that a case did not run on. They stand in tables of their own, apart from any measurement."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from framecost.axes import LARGEST_BATCH, MOST_FRAMES
from framecost.bench.records.measurement import Interval
from framecost.bench.records.measurements import GpuEstimate, LimitedBy, LimitName
from framecost.bench.records.record import Record
from framecost.reports.data.cells import same_input, shape, size
from framecost.reports.data.figures import Figure, exact, share
from framecost.reports.data.naming import row_name, users_rows
from framecost.reports.data.words import listed, sentences, texts_that_apply
from framecost.reports.formats.document import Bullets, Columns, Folded, Heading, Report, Table, section, table_of
from framecost.reports.sections import provenance
from framecost.reports.sections.explanations import Method
from framecost.reports.sections.syncs import syncs_finding, syncs_table

# Only the first so many records get a table of what their peak memory is made of.
_MOST_PEAK_TABLES = 40
# The search for the largest size that fits goes in steps of up to this, so it may stop that far below its limit.
_LARGEST_SEARCH_STEP = 8
_SEARCH_ENDS = {"largest_batch": LARGEST_BATCH, "most_frames": MOST_FRAMES}
# In a sentence, these words follow a size that a larger GPU would not raise.
_OTHER_LIMITS: dict[LimitedBy | None, str] = {"context": " by its context", "model": " by its own limit"}


class _Row(NamedTuple):
    """One case on one GPU."""

    record: Record
    estimate: GpuEstimate


def _rows(records: Sequence[Record]) -> list[_Row]:
    return [_Row(record, estimate) for record in records for estimate in record.estimates]


def _gigabytes(megabytes: float | None) -> Figure:
    gigabytes = None if megabytes is None else megabytes / 1000
    return Figure(gigabytes, "estimated", digits=2)


def _time_if_it_fits(row: _Row, ms: float | None, ms_range: Interval | None) -> Figure:
    """An estimated time as a figure, which is empty if the case does not fit in the GPU's memory."""
    return Figure(ms if row.estimate.fits else None, "estimated", ms_range, digits=2)


def _latency(row: _Row) -> Figure:
    return _time_if_it_fits(row, row.estimate.latency_ms, row.estimate.latency_range)


def _token_time(row: _Row) -> Figure:
    """The time of each token that a video-language model generates after its first."""
    return _time_if_it_fits(row, row.estimate.token_ms, row.estimate.token_range)


def _size_text(estimate: GpuEstimate, name: LimitName) -> str:
    """Write the largest batch or the most frames that fit. A size at which the search ended gets a ≥."""
    size = getattr(estimate, name)
    if size == 0:
        return "none"
    limited_by = estimate.limited_by[name]
    # A record of an earlier release does not say what limits a size.
    is_near_search_end = size is not None and size > _SEARCH_ENDS[name] - _LARGEST_SEARCH_STEP
    if limited_by == "search" or (limited_by is None and is_near_search_end):
        return f"≥{exact(size)}"
    return exact(size)


def _limit_cell(estimate: GpuEstimate, name: LimitName) -> str:
    """Write a size with what limits it, as in "104 (context)"."""
    limited_by = estimate.limited_by[name]
    text = _size_text(estimate, name)
    return text if limited_by in (None, "search") else f"{text} ({limited_by})"


def _caption(rows: Sequence[_Row]) -> str:
    records = [row.record for row in rows]
    has_memory = any(map(_has_memory, records))
    has_float32 = any(record.dtype == "float32" for record in records)
    is_launch_bound = any(row.estimate.waits_for_launches and row.estimate.fits for row in rows)
    has_limits = any(any(row.estimate.limited_by.values()) for row in rows)
    notes = {
        "Memory is torch's peak, and a fit also allows for CUDA's own needs.": has_memory,
        "The largest batch is at the given frames, and the most frames at the given batch.": has_memory,
        "Brackets name what limits each: the GPU's memory, the model's context, or the model itself.": has_limits,
        "Nothing multiplies in TF32, which torch allows by default for convolutions.": has_float32 and has_memory,
        "Optical flow is left out.": any("two-stream" in record.model for record in records),
        "Time is to the first token.": any(record.tokens for record in records),
        "Some times are those of launching kernels, which a larger batch would share.": is_launch_bound,
    }
    conditions = provenance.conditions(records, with_hardware=False)
    source = "Estimated from shapes" if has_memory else "Counted by running it under CUDA's rules"
    return sentences(f"{source}, not measured, at {conditions}.", *texts_that_apply(notes))


def _csv_columns(rows: Sequence[_Row]) -> Columns[_Row]:
    """The columns for CSV, with one unrounded figure in each cell. `end(0)` and `end(1)` are a range's two ends."""
    columns: Columns[_Row] = {
        "Batch": lambda row: str(row.record.batch),
        "Frames": lambda row: str(row.record.frames),
        "Size": lambda row: str(size(row.record)),
        "Type": lambda row: row.record.dtype,
        "Mode": lambda row: row.record.mode,
        "Estimated to fit": lambda row: exact(row.estimate.fits),
        "Estimated memory (MB)": lambda row: Figure(row.estimate.memory_mb).in_full(),
        "Estimated largest batch": lambda row: Figure(row.estimate.largest_batch).in_full(),
        "Estimated most frames": lambda row: Figure(row.estimate.most_frames).in_full(),
        "Estimated limit of batch": lambda row: row.estimate.limited_by["largest_batch"] or "",
        "Estimated limit of frames": lambda row: row.estimate.limited_by["most_frames"] or "",
        "Estimated time, low (ms)": lambda row: _latency(row).end(0).in_full(),
        "Estimated time, high (ms)": lambda row: _latency(row).end(1).in_full(),
        "Estimated syncs": lambda row: Figure(row.estimate.syncs).in_full(),
        "Estimated kernels": lambda row: Figure(row.estimate.kernels).in_full(),
    }
    if any(row.estimate.token_ms for row in rows):
        columns["Estimated token, low (ms)"] = lambda row: _token_time(row).end(0).in_full()
        columns["Estimated token, high (ms)"] = lambda row: _token_time(row).end(1).in_full()
    return columns


def estimates_table(records: Sequence[Record]) -> Table:
    """The table with a row for each case on each GPU."""
    rows = _rows(records)
    name_columns: Columns[_Row] = {"Model": lambda row: row_name(row.record), "GPU": lambda row: row.estimate.gpu}
    columns = dict(name_columns)
    # The caption states the input only if all rows share it, and it is a clip and not a factory's own tensors.
    is_input_in_caption = len({same_input(row.record) for row in rows}) == 1 and not rows[0].record.own_inputs
    if not is_input_in_caption:
        columns["Input"] = lambda row: f"{shape(row.record)}, batch {row.record.batch}"
    columns |= {
        "Fits": lambda row: exact(row.estimate.fits),
        "Est. memory (GB)": lambda row: str(_gigabytes(row.estimate.memory_mb)),
        "Est. time (ms)": lambda row: str(_latency(row)),
        "Est. token (ms)": lambda row: str(_token_time(row)),
        "Syncs": lambda row: exact(row.estimate.syncs),
        "Kernels": lambda row: exact(row.estimate.kernels),
        "Largest batch": lambda row: _limit_cell(row.estimate, "largest_batch"),
        "Most frames": lambda row: _limit_cell(row.estimate, "most_frames"),
    }
    table = table_of(
        "estimates",
        rows,
        columns,
        _caption(rows),
        plain=name_columns | _csv_columns(rows),
        spare=["Kernels", "Syncs", "Est. memory (GB)"],
        setting=provenance.setting([row.record for row in rows], "Estimated and not measured", with_hardware=False),
    )
    return table.without_empty_columns()


def _has_memory(record: Record) -> bool:
    return any(estimate.memory_mb for estimate in record.estimates)


def _has_estimate(record: Record) -> bool:
    """Whether any figure is known. A model that needs values has only its syncs and its kernels."""
    return _has_memory(record) or any(estimate.kernels is not None for estimate in record.estimates)


def _syncs_by_line(record: Record) -> dict[str, int]:
    """The syncs on the first GPU that has any. They differ between GPUs only if the model asks which it has."""
    return next((estimate.syncs_by_line for estimate in record.estimates if estimate.syncs), {})


def _peak_table(name: str, record: Record) -> Table:
    """What a record's peak memory is made of: by kind of tensor, and again by layer."""
    # The peak is the same on all GPUs, except on an older one that lacks a fused kernel and so needs more.
    # So the smallest peak is the typical one.
    peaks = [(estimate.memory_mb, estimate) for estimate in record.estimates if estimate.memory_mb]
    peak_mb, estimate = min(peaks, key=lambda pair: pair[0])
    rows = []
    for breakdown, parts in (("kind", estimate.memory_by_kind), ("layer", estimate.memory_by_layer)):
        for part, part_mb in parts.items():
            rows.append([breakdown, part, str(Figure(part_mb, "estimated", digits=2)), share(part_mb / peak_mb)])
    caption = f"The estimated peak of {row_name(record)} on {estimate.gpu}, by kind and by layer."
    return Table(name, ["Peak by", "Part", "Est. MB", "Share"], rows, caption)


def estimate_tables(record: Record) -> list[Table]:
    """One model's estimates, its syncs and what its peak memory is made of, for the terminal."""
    if not _has_estimate(record):
        return []
    table = estimates_table([record])
    without_model_column = table.with_columns(range(1, len(table.headers)))
    tables = [without_model_column]
    if syncs := _syncs_by_line(record):
        tables.append(syncs_table("syncs", record, syncs))
    if _has_memory(record):
        tables.append(_peak_table("peak", record))
    *others, last = tables
    return [*(replace(other, caption="") for other in others), replace(last, caption=f"{table.setting}.")]


def _gpu_with_largest_sizes(estimate: GpuEstimate, opening: str) -> str:
    """Name the GPU with what it holds, as in "a100 (up to batch 8, or 64 frames)", where `opening` is "up to"."""
    sizes = []
    if estimate.largest_batch:
        cause = _OTHER_LIMITS.get(estimate.limited_by["largest_batch"], "")
        sizes.append(f"batch {_size_text(estimate, 'largest_batch')}{cause}")
    if estimate.most_frames:
        cause = _OTHER_LIMITS.get(estimate.limited_by["most_frames"], "")
        sizes.append(f"{_size_text(estimate, 'most_frames')} frames{cause}")
    return f"{estimate.gpu} ({opening} {', or '.join(sizes)})" if sizes else estimate.gpu


def _case_finding(record: Record) -> str:
    """Say which GPUs one case fits, and which it does not."""
    large_enough = [estimate for estimate in record.estimates if estimate.fits]
    too_small = [estimate for estimate in record.estimates if estimate.fits is False]
    clauses = []
    if large_enough:
        gpus = [_gpu_with_largest_sizes(estimate, "up to") for estimate in large_enough]
        clauses.append(f"fits {listed(gpus, 3)}")
    if too_small:
        gpus = [_gpu_with_largest_sizes(estimate, "which holds") for estimate in too_small]
        clauses.append(f"does not fit {listed(gpus, 3)}")
    finding = f"By estimate, {row_name(record)} {', and '.join(clauses)}."
    if launch_bound := [estimate.gpu for estimate in large_enough if estimate.waits_for_launches]:
        finding += f" On {listed(launch_bound, 3)} its time is that of launching kernels, not of running them."
    return finding


def _fit_findings(records: Sequence[Record]) -> list[str]:
    """Say what fits where. Of several cases, only the user's first gets a finding of its own."""
    estimated = [record for record in records if _has_memory(record)]
    if len(estimated) < 2:
        return [_case_finding(record) for record in estimated]
    findings = [_case_finding(record) for record in users_rows(estimated)[:1]]
    rows = _rows(estimated)
    too_large_by_gpu: dict[str, list[str]] = {}
    for record, estimate in rows:
        if not estimate.fits:
            too_large_by_gpu.setdefault(estimate.gpu, []).append(row_name(record))
    for gpu, names in list(too_large_by_gpu.items())[:3]:
        findings.append(f"By estimate, {gpu} is too small for {listed(names)}.")
    if not too_large_by_gpu:
        gpus = listed(row.estimate.gpu for row in rows)
        findings.append(f"By estimate, all {len(estimated)} cases fit {gpus}.")
    return findings


def estimate_findings(records: Sequence[Record]) -> list[str]:
    """Say what fits where, and where the host waits for the GPU in the first case that has syncs."""
    with_syncs = [record for record in [*users_rows(records), *records] if _syncs_by_line(record)]
    return [*_fit_findings(records), *(syncs_finding(record, _syncs_by_line(record)) for record in with_syncs[:1])]


def with_estimates(report: Report, records: Sequence[Record], *, may_lead: bool = True) -> Report:
    """Add any estimates to a report, as its first findings and its first section.

    With `may_lead`, the estimates also become the table that the command prints, provided that nothing was timed.
    """
    if not any(map(_has_estimate, records)):
        return report
    table = estimates_table(records)
    findings = [*estimate_findings(records), *report.findings]
    peaks = [
        _peak_table(f"peak-{number}", record)
        for number, record in enumerate(records[:_MOST_PEAK_TABLES], 1)
        if _has_memory(record)
    ]
    syncs = [
        syncs_table(f"syncs-{number}", record, _syncs_by_line(record))
        for number, record in enumerate(records[:_MOST_PEAK_TABLES], 1)
        if _syncs_by_line(record)
    ]
    folded = [Folded("What each peak is made of", peaks)] if peaks else []
    blocks = section("Estimates for other GPUs", table, Method.ESTIMATES, *syncs, *folded)
    # A document starts with its title and its findings. The next heading opens its first section.
    title, _, *rest = report.document
    first_section = next(index for index, block in enumerate(rest) if isinstance(block, Heading))
    document = [title, Bullets(findings), *rest[:first_section], *blocks, *rest[first_section:]]
    report = replace(report, document=document, findings=findings)
    is_timed = any(record.latency_ms for record in records)
    if may_lead and not is_timed:
        return replace(report, main=table, screen=table)
    return replace(report, estimates=table)
