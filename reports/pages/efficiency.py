"""The efficiency table of a paper."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import label, number
from framecost.reports.data.metrics import plain_columns
from framecost.reports.formats.document import Block, Heading, Table, table_of
from framecost.reports.pages import comparison
from framecost.reports.sections import provenance
from framecost.reports.sections.details import details, latency_against_macs
from framecost.reports.sections.video_language import stage_section, stage_tables


def _caption(records: Sequence[Record]) -> str:
    caption = (
        "GMACs are 10⁹ multiply-accumulates of convolutions and matrix products for one view, counted by framecost; "
        "views are clips × crops. Latency is the median forward pass for one view, with its 95% interval, "
        f"timed in alternation, and memory is its peak with the weights: {provenance.conditions(records)}."
    )
    if classes := provenance.classes(records):
        caption += f" {classes}"
    if pairs := [f"{r.baseline} for {r.model}" for r in records if r.baseline not in (None, r.model)]:
        caption += f" The baseline is {', '.join(dict.fromkeys(pairs))}."
    if any(record.batch > 1 for record in records):
        caption += " Where the batch is larger than 1, latency and memory are for all of it."
    if any(record.accuracy is not None for record in records):
        caption += " Accuracies were supplied by the author and not measured."
    if any(map(cells.has_much_elementwise, records)):
        caption += " Elementwise operations are the other arithmetic of one view."
    if any(record.uncounted for record in records):
        caption += " ≥ marks a count that leaves out some of the work."
    if any(record.flow_ms for record in records):
        caption += " GMACs leave out optical flow."
    if reconstructed := [r.model for r in records if r.is_reconstruction()]:
        caption += f" Reconstructed from the paper: {', '.join(dict.fromkeys(reconstructed))}."
    return caption + cells.legend(records, ratios=False)


def _paper_table(records: Sequence[Record]) -> Table:
    def views(record: Record) -> tuple[int, int]:
        return record.views or (1, 1)

    side: dict[str, Callable[[Record], str]] = {
        "Model": label,
        "Frames": lambda r: str(r.frames) + cells.doubt(r, "input") if cells.has_clip(r) else cells.MISSING,
        "Size": lambda r: str(cells.size(r)) if r.own_inputs is None else cells.shape(r),
    }
    shown: dict[str, Callable[[Record], str]] = {
        "Params (M)": cells.params,
        "GMACs × views": lambda r: f"{cells.per_video(r, (1, 1))} × {cells.views(r.views) if r.views else 1}",
        "GMACs per video": lambda r: cells.per_video(r, views(r)),
        "Latency (ms)": cells.latency_with_margin,
        "Memory (MB)": cells.peak_memory,
    }
    plain = plain_columns(["params"]) | {
        "GMACs per view": lambda r: cells.per_video(r, (1, 1)),
        "Clips": lambda r: str(views(r)[0]),
        "Crops": lambda r: str(views(r)[1]),
        "GMACs per video": shown["GMACs per video"],
    }
    plain |= plain_columns(["latency_ms", *(["flow_ms"] if any(r.flow_ms for r in records) else []), "peak_memory_mb"])
    last: dict[str, Callable[[Record], str]] = {}
    if any(map(cells.has_much_elementwise, records)):
        last["Elementwise (G)"] = lambda r: number(r.elementwise_ops and r.elementwise_ops / r.batch, 1e9)
    if any(record.channels for record in records):
        last["Channels"] = lambda r: str(r.channels or 3)
    if any(record.batch > 1 for record in records):
        last["Batch"] = lambda r: str(r.batch)
    if decimals := [len(str(r.accuracy).partition(".")[2]) for r in records if r.accuracy is not None]:
        last["Accuracy (supplied)"] = lambda r: (
            cells.MISSING if r.accuracy is None else f"{r.accuracy:.{max(decimals)}f}"
        )
    table = table_of("efficiency", records, side | shown | last, _caption(records))
    return replace(table, plain=table_of("efficiency", records, side | plain | last))


def overview(records: Sequence[Record]) -> list[Table]:
    return [_paper_table(records), comparison.differences("differences", records), *stage_tables(records)]


def efficiency(records: Sequence[Record]) -> list[Block]:
    paper, differences, *_ = overview(records)
    return [
        Heading("Efficiency", 1),
        paper,
        *stage_section(records),
        *latency_against_macs(records),
        Heading("Beside the baseline"),
        differences,
        *details(records),
    ]
