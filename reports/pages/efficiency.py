"""The efficiency table of a paper."""

from collections.abc import Sequence
from dataclasses import replace

from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import number
from framecost.reports.data.figures import LATENCY, PARAMS, PEAK_MEMORY, plain_columns
from framecost.reports.formats.document import Block, Heading, Report, Table, table_of
from framecost.reports.sections import accuracy, findings, provenance
from framecost.reports.sections.added import added_to_baseline
from framecost.reports.sections.dependence import dependence_section
from framecost.reports.sections.details import details, latency_against_macs, table_page
from framecost.reports.sections.differences import Columns, differences, on_screen
from framecost.reports.sections.video_language import stage_findings, stage_section


def _caption(records: Sequence[Record]) -> str:
    """Two sentences: one about the counts and the accuracy, and one about the times or else the input."""
    has_views, is_timed = any(r.views for r in records), any(r.latency_ms for r in records)
    classes = provenance.classes(records)
    counts = f"GMACs are 10⁹ multiply-accumulates for one {'view (of clips × crops)' if has_views else 'clip'}"
    counts += f", with {classes}" if classes else ""
    counts += "; accuracy is supplied by the author" if any(record.accuracy is not None for record in records) else ""
    if not is_timed:
        return f"{counts}. Parameters are in millions."
    batch = " of a whole batch" if any(record.batch > 1 for record in records) else ""
    setting = provenance.conditions(records, clip=False)
    return f"{counts}. Latency is the median{batch} with its 95% interval, and memory the peak, at {setting}."


def _notes(records: Sequence[Record]) -> str:
    notes = {
        "≥ leaves out some of the work.": any(record.uncounted for record in records),
        "† is reconstructed from the paper.": any(record.is_reconstruction() for record in records),
        "GMACs leave out optical flow.": any(record.flow_ms or "two-stream" in record.model for record in records),
    }
    return (" ".join(note for note, is_due in notes.items() if is_due) + cells.legend(records, ratios=False)).strip()


def paper_table(records: Sequence[Record]) -> Table:
    def views(record: Record) -> tuple[int, int]:
        return record.views or (1, 1)

    def per_view(record: Record) -> str:
        return figures.per_video(record)

    side: Columns = {
        "Model": cells.published_label,
        **({"Backbone": lambda r: cells.exact(r.backbone)} if cells.backbones_differ(records) else {}),
        "Frames": lambda r: str(r.frames) if cells.has_clip(r) else cells.MISSING,
        "Size": lambda r: str(cells.size(r)) if r.own_inputs is None else cells.shape(r),
    }
    per_video: Columns = {"GMACs per video": lambda r: figures.per_video(r, views(r))}
    with_views: Columns = {"GMACs × views": lambda r: f"{per_view(r)} × {cells.views(r.views) if r.views else 1}"}
    shown: Columns = {
        "Params (M)": PARAMS,
        **(with_views | per_video if any(record.views for record in records) else {"GMACs": per_view}),
        "Latency (ms)": LATENCY.with_marks,
        "Memory (MB)": PEAK_MEMORY,
    }
    plain = plain_columns(["params"]) | {"GMACs per view": per_view}
    plain |= {"Clips": lambda r: str(views(r)[0]), "Crops": lambda r: str(views(r)[1]), **per_video}
    plain |= plain_columns(
        ["latency_ms", *(["flow_ms"] if any(map(cells.reads_flow, records)) else []), "peak_memory_mb"]
    )
    last: Columns = {}
    if any(map(figures.has_much_elementwise, records)):
        last["Elementwise (G)"] = lambda r: number(r.elementwise_ops and r.elementwise_ops / r.batch, 1e9)
    if any(record.channels for record in records):
        last["Channels"] = lambda r: str(r.channels or 3)
    if any(record.batch > 1 for record in records):
        last["Batch"] = lambda r: str(r.batch)
    if any(record.accuracy is not None for record in records):
        last["Accuracy (supplied)"] = cells.accuracy
    table = table_of("efficiency", records, side | shown | last, _caption(records)).without_empty_columns()
    plain = side | {"Model": cells.label} | plain | last
    return replace(table, notes=_notes(records), plain=table_of("efficiency", records, plain))


def efficiency(records: Sequence[Record]) -> Report:
    main, scored = paper_table(records), accuracy.supplied(records)
    body: list[Block] = [main, *stage_section(records), *accuracy.accuracy_section(scored)]
    body += [Heading("Beside the baseline"), *added_to_baseline(records), differences("differences", records)]
    body += [*dependence_section(records), *latency_against_macs(records), *details(records)]
    found = [*accuracy.front_findings(scored), *findings.of_models(records), *stage_findings(records)]
    more: Columns = {
        "Backbone": lambda r: cells.exact(r.backbone) if cells.backbones_differ(records) else "",
        "Views": lambda r: cells.views(r.views),
        "Accuracy": cells.accuracy,
    }
    screen = on_screen(records, more, ["Views", "Sees order"])
    if scored:
        screen = replace(screen, caption=f"{screen.caption} Accuracy is as supplied.")
    return table_page("Efficiency", records, found, body, main, screen)
