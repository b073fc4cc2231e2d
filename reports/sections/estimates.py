"""Estimates for GPUs that a case did not run on. They stand in tables of their own, apart from any measurement."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from framecost.axes import LARGEST_BATCH, MOST_FRAMES
from framecost.bench.records.measurement import Interval
from framecost.bench.records.measurements import GpuEstimate
from framecost.bench.records.record import Record
from framecost.reports.data.cells import same_input, shape, size
from framecost.reports.data.figures import Figure, exact, share
from framecost.reports.data.naming import row_name, users_rows
from framecost.reports.data.words import listed, sentences, texts_that_apply
from framecost.reports.formats.document import Bullets, Columns, Folded, Heading, Report, Table, section, table_of
from framecost.reports.sections import provenance
from framecost.reports.sections.explanations import Method

_MOST_PEAKS = 40


class _Row(NamedTuple):
    record: Record
    on: GpuEstimate


def _rows(records: Sequence[Record]) -> list[_Row]:
    return [_Row(record, estimate) for record in records for estimate in record.estimates]


def _gigabytes(megabytes: float | None) -> Figure:
    return Figure(megabytes and megabytes / 1000, "estimated", digits=2)


def _time(row: _Row, ms: float | None, span: Interval | None) -> Figure:
    """A case that does not fit has no time."""
    return Figure(ms if row.on.fits else None, "estimated", span, digits=2)


def _latency(row: _Row) -> Figure:
    return _time(row, row.on.latency_ms, row.on.latency_range)


def _token_time(row: _Row) -> Figure:
    return _time(row, row.on.token_ms, row.on.token_range)


def _most(count: int | None, limit: int) -> str:
    """The search stops at the largest size that a case may have."""
    return "none" if count == 0 else f"≥{exact(count)}" if count and count > limit - 8 else exact(count)


def _caption(rows: Sequence[_Row]) -> str:
    waiting = any(row.on.waits_for_launches and row.on.fits for row in rows)
    notes = {
        "Memory is torch's peak, and a fit also allows for CUDA's own needs.": True,
        "The largest batch is at the given frames, and the most frames at the given batch.": True,
        "Nothing multiplies in TF32, which torch allows by default for convolutions.": any(
            r.dtype == "float32" for r, _ in rows
        ),
        "Optical flow is left out.": any("two-stream" in record.model for record, _ in rows),
        "Time is to the first token.": any(row.record.tokens for row in rows),
        "Some times are those of launching kernels, which a larger batch would share.": waiting,
    }
    setting = provenance.conditions([row.record for row in rows], here=False)
    return sentences(f"Estimated from shapes, not measured, at {setting}.", *texts_that_apply(notes))


def estimates_table(records: Sequence[Record]) -> Table:
    rows = _rows(records)
    side: Columns[_Row] = {"Model": lambda row: row_name(row.record), "GPU": lambda row: row.on.gpu}
    # The caption states only what all rows share.
    is_stated = len({same_input(record) for record, _ in rows}) == 1 and not rows[0].record.own_inputs
    inputs: Columns[_Row] = {"Input": lambda row: f"{shape(row.record)}, batch {row.record.batch}"}
    shown: Columns[_Row] = {
        "Fits": lambda row: exact(row.on.fits),
        "Est. memory (GB)": lambda row: str(_gigabytes(row.on.memory_mb)),
        "Est. time (ms)": lambda row: str(_latency(row)),
        "Est. token (ms)": lambda row: str(_token_time(row)),
        "Largest batch": lambda row: _most(row.on.largest_batch, LARGEST_BATCH),
        "Most frames": lambda row: _most(row.on.most_frames, MOST_FRAMES),
    }
    plain: Columns[_Row] = {
        "Batch": lambda row: str(row.record.batch),
        "Frames": lambda row: str(row.record.frames),
        "Size": lambda row: str(size(row.record)),
        "Type": lambda row: row.record.dtype,
        "Mode": lambda row: row.record.mode,
        "Estimated to fit": shown["Fits"],
        "Estimated memory (MB)": lambda row: Figure(row.on.memory_mb).in_full(),
        "Estimated largest batch": lambda row: Figure(row.on.largest_batch).in_full(),
        "Estimated most frames": lambda row: Figure(row.on.most_frames).in_full(),
        "Estimated time, low (ms)": lambda row: _latency(row).end(0).in_full(),
        "Estimated time, high (ms)": lambda row: _latency(row).end(1).in_full(),
    }
    if any(row.on.token_ms for row in rows):
        plain["Estimated token, low (ms)"] = lambda row: _token_time(row).end(0).in_full()
        plain["Estimated token, high (ms)"] = lambda row: _token_time(row).end(1).in_full()
    table = table_of(
        "estimates",
        rows,
        side | ({} if is_stated else inputs) | shown,
        _caption(rows),
        plain=side | plain,
        spare=["Est. memory (GB)"],
        setting=provenance.setting([row.record for row in rows], "Estimated and not measured", here=False),
    )
    return table.without_empty_columns()


def _peak_table(name: str, record: Record) -> list[Table]:
    """What the peak is made of: by kind, and again by layer."""
    if not (on := _typical(record)):
        return []
    rows = [
        [by, part, str(Figure(mb, "estimated", digits=2)), share(mb / (on.memory_mb or 1))]
        for by, sizes in (("kind", on.memory_by_kind), ("layer", on.memory_by_layer))
        for part, mb in sizes.items()
    ]
    caption = f"The estimated peak of {row_name(record)} on {on.gpu}, by kind and by layer."
    return [Table(name, ["Peak by", "Part", "Est. MB", "Share"], rows, caption)]


def _typical(record: Record) -> GpuEstimate | None:
    """GPUs differ in memory only if an older one lacks a fused kernel."""
    return min((on for on in record.estimates if on.memory_mb), key=lambda on: on.memory_mb or 0, default=None)


def estimate_tables(record: Record) -> list[Table]:
    """One model's estimates and its peak, for the terminal."""
    if not _typical(record):
        return []
    table = estimates_table([record])
    peaks = [replace(peak, caption=f"{table.setting}.") for peak in _peak_table("peak", record)]
    return [replace(table.with_columns(range(1, len(table.headers))), caption=""), *peaks]


def _room(on: GpuEstimate, wording: str) -> str:
    """The GPU, with the largest batch and the most frames that it holds."""
    batch, frames = _most(on.largest_batch, LARGEST_BATCH), _most(on.most_frames, MOST_FRAMES)
    ways = texts_that_apply({f"batch {batch}": on.largest_batch, f"{frames} frames": on.most_frames})
    return f"{on.gpu} ({wording.format(', or '.join(ways))})" if ways else on.gpu


def _of_one(record: Record) -> str:
    fitting = [_room(on, "up to {}") for on in record.estimates if on.fits]
    too_small = [_room(on, "which holds {}") for on in record.estimates if on.fits is False]
    parts = [f"fits {listed(fitting, 3)}"] if fitting else []
    parts += [f"does not fit {listed(too_small, 3)}"] if too_small else []
    waiting = [on.gpu for on in record.estimates if on.fits and on.waits_for_launches]
    why = f" On {listed(waiting, 3)} its time is that of launching kernels, not of running them." if waiting else ""
    return f"By estimate, {row_name(record)} {', and '.join(parts)}.{why}"


def estimate_findings(records: Sequence[Record]) -> list[str]:
    known = [record for record in records if _typical(record)]
    if len(known) < 2:
        return list(map(_of_one, known))
    too_large: dict[str, list[str]] = {}
    for record, on in _rows(known):
        if not on.fits:
            too_large.setdefault(on.gpu, []).append(row_name(record))
    own = list(map(_of_one, users_rows(known)[:1]))
    found = [f"By estimate, {gpu} is too small for {listed(names)}." for gpu, names in too_large.items()]
    gpus = listed(on.gpu for _, on in _rows(known))
    return own + (found[:3] or [f"By estimate, all {len(known)} cases fit {gpus}."])


def with_estimates(report: Report, records: Sequence[Record], *, may_lead: bool = True) -> Report:
    """Add any estimates to a report. If nothing was timed, and they `may_lead`, they are its main table."""
    if not any(map(_typical, records)):
        return report
    table, findings = estimates_table(records), [*estimate_findings(records), *report.findings]
    peaks = [each for number, r in enumerate(records[:_MOST_PEAKS], 1) for each in _peak_table(f"peak-{number}", r)]
    title = "Estimates for other GPUs"
    blocks = section(title, table, Method.ESTIMATES, Folded("What each peak is made of", peaks))
    document = [report.document[0], Bullets(findings), *report.document[2:]]
    at = next(at for at, block in enumerate(document) if at and isinstance(block, Heading))
    report = replace(report, document=[*document[:at], *blocks, *document[at:]], findings=findings)
    is_timed = any(record.latency_ms for record in records)
    if may_lead and not is_timed:
        return replace(report, main=table, screen=table)
    return replace(report, estimates=table)
