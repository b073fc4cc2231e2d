"""The pages of `framecost table`: the article's comparison, today's approaches, and the efficiency table of a paper."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import LATENCY, PARAMS, PEAK_MEMORY, columns_of, plain_columns
from framecost.reports.data.figures import exact, number
from framecost.reports.data.naming import approach, published_name, row_name
from framecost.reports.data.words import sentences, texts_that_apply
from framecost.reports.formats.document import MISSING, Block, Columns, Heading, Report, Table, section, table_of
from framecost.reports.sections import accuracy, findings, provenance
from framecost.reports.sections.added_cost import added_to_baseline
from framecost.reports.sections.claims import claim_findings, tally
from framecost.reports.sections.details import table_page
from framecost.reports.sections.frames_seen import dependence_section
from framecost.reports.sections.language import parts_findings, parts_section
from framecost.reports.sections.latency_plot import latency_against_macs
from framecost.reports.sections.published_accuracy import published_section
from framecost.reports.sections.tables import baselines_caption, csv_columns, differences, on_screen

# What the article gives for extra parameters, computation, receptive field and order.
_FORMULAS = {
    "Frame pooling": ("none", "Tc", "1 frame; all at the end", "invariant"),
    "Recurrence": ("4h(d + h + 1)", "Tc + T state updates", "all earlier frames", "sensitive, causal"),
    "Early fusion": ("first layer × T", "about c", "T frames", "sensitive"),
    "1D convolution": ("kdd′ a layer", "Tc + Tkdd′", "1 + L(k − 1)", "sensitive"),
    "3D convolution": ("t × a 2D layer's", "about t × a 2D layer's", "grows with depth", "sensitive"),
    "Optical flow": ("a second network", "flow + a second network", "local", "direction of motion"),
    "Space-time attention": ("independent of T", "O(NT(N + T)D) a layer", "whole clip", "by position embeddings"),
    "Temporal shift": ("none", "Tc", "+2 a shifted block", "sensitive"),
}
_SYMBOLS = (
    "Formulas are the article's, and the rest is measured. T is frames, N patches in a frame, and c the image "
    "network's macs on one frame. d, d′ and D are widths of features and h the LSTM's; k and t are kernel sizes in "
    "time, and L is layers. Each claim is a formula checked at several settings, as listed at the end."
)


def article_table(records: Sequence[Record]) -> Table:
    """The article's rows in its order, with each formula beside its measurement."""
    rows = sorted((record for record in records if record.article_row), key=lambda r: r.article_row or ())

    def formula(column: int) -> Callable[[Record], str]:
        return lambda r: _FORMULAS.get(r.article_row[1] if r.article_row else "", [MISSING] * 4)[column]

    columns: Columns[Record] = {
        "Approach": approach,
        "Extra params: formula": formula(0),
        **columns_of("extra_params"),
        "Computation: formula": formula(1),
        "GMACs": cells.all_arithmetic,
        "Latency (ms)": cells.time_with_flow,
        "Added time": cells.added_time,
        "Field: formula": formula(2),
        "Field": cells.field,
        "Order: article": formula(3),
        "Order": cells.order,
        "Claims": tally,
    }
    plain: Columns[Record] = {"Approach": approach, **csv_columns(records)}
    table = table_of("comparison", rows, columns, baselines_caption(records), plain=plain, notes=_SYMBOLS)
    return table.without_empty_columns()


def _by_added_time(records: Sequence[Record]) -> list[Record]:
    """Sort the rows: each baseline comes first, and then its own rows from the cheapest."""
    baselines = [(record.baseline, record.runtime) for record in records]

    def place(r: Record) -> tuple[float, ...]:
        return baselines.index((r.baseline, r.runtime)), not cells.is_baseline(r), r.latency_ratio or 0, r.macs or 0

    return sorted(records, key=place)


def _page(title: str, records: Sequence[Record], body: Sequence[Block], main: Table) -> Report:
    found = [*findings.table_findings(records), *claim_findings(records)]
    body = [*body, *published_section(records), *dependence_section(records), *latency_against_macs(records)]
    return table_page(title, records, found, body, main, on_screen(_by_added_time(records)))


def comparison(records: Sequence[Record]) -> Report:
    article, every = article_table(records), differences("variants", _by_added_time(records))
    body = [*section("The article's table, measured", article), Heading("What each approach adds")]
    body += [*added_to_baseline(records), replace(every, caption="") if article.rows else every]
    return _page("What each way of modelling time costs", records, body, article if article.rows else every)


def modern(records: Sequence[Record]) -> Report:
    main = differences("modern", _by_added_time(records))
    return _page("What today's ways of modelling time cost", records, [main, *added_to_baseline(records)], main)


def _caption(records: Sequence[Record]) -> str:
    """Two sentences: one about the counts and the accuracy, and one about the times or else the input."""
    has_views, is_timed = any(r.views for r in records), any(r.latency_ms for r in records)
    classes = provenance.classes(records)
    counts = f"GMACs are 10⁹ multiply-accumulates for one {'view (of clips × crops)' if has_views else 'clip'}"
    counts += f", with {classes}" if classes else ""
    counts += "; accuracy is supplied by the author" if any(record.accuracy is not None for record in records) else ""
    if not is_timed:
        return f"{counts}. Parameters are in millions."
    batch = " of a whole batch" if any(r.batch > 1 for r in records) else " of one view" if has_views else ""
    setting = provenance.conditions(records, clip=False)
    return f"{counts}. Latency is the median{batch} with its 95% interval, and memory the peak, at {setting}."


def _notes(records: Sequence[Record]) -> str:
    notes = {
        "≥ leaves out some of the work.": any(record.uncounted for record in records),
        "† is reconstructed from the paper.": any(record.is_reconstruction() for record in records),
        "GMACs leave out optical flow.": any(record.flow_ms or "two-stream" in record.model for record in records),
    }
    return sentences(*texts_that_apply(notes), provenance.mark_notes(records))


def _backbones(records: Sequence[Record]) -> Columns[Record]:
    differ = len({record.backbone for record in records} - {None}) > 1
    return {"Backbone": lambda r: exact(r.backbone)} if differ else {}


def paper_table(records: Sequence[Record]) -> Table:
    def frames(record: Record) -> str:
        has_clip = record.own_inputs is None or any(len(dims) >= 4 for dims in record.own_inputs)
        return str(record.frames) if has_clip else MISSING

    side: Columns[Record] = {
        **_backbones(records),
        "Frames": frames,
        "Size": lambda r: str(cells.size(r)) if r.own_inputs is None else cells.shape(r),
    }
    last: Columns[Record] = {}
    if any(map(cells.has_much_elementwise, records)):
        last["Elementwise (G)"] = lambda r: number(r.elementwise_ops and r.elementwise_ops / r.batch, 1e9)
    if any(record.channels for record in records):
        last["Channels"] = lambda r: str(r.channels or 3)
    if any(record.batch > 1 for record in records):
        last["Batch"] = lambda r: str(r.batch)
    if any(record.accuracy is not None for record in records):
        last["Accuracy (supplied)"] = cells.accuracy
    with_views: Columns[Record] = {
        "GMACs × views": lambda r: f"{cells.per_view(r)} × {cells.views(r) if r.views else 1}",
        "GMACs per video": cells.per_video,
    }
    shown: Columns[Record] = {
        "Model": published_name,
        **side,
        "Params (M)": PARAMS,
        **(with_views if any(record.views for record in records) else {"GMACs": cells.per_view}),
        "Latency (ms)": LATENCY.with_marks,
        "Memory (MB)": PEAK_MEMORY,
    }
    plain: Columns[Record] = {
        "Model": row_name,
        **side,
        **plain_columns(["params"]),
        "GMACs per view": cells.per_view,
        "Clips": lambda r: str(r.views[0] if r.views else 1),
        "Crops": lambda r: str(r.views[1] if r.views else 1),
        "GMACs per video": cells.per_video,
        **plain_columns(
            ["latency_ms", *(["flow_ms"] if any(map(cells.reads_flow, records)) else []), "peak_memory_mb"]
        ),
    }
    table = table_of("efficiency", records, shown | last, _caption(records), plain=plain | last, notes=_notes(records))
    return table.without_empty_columns()


def efficiency(records: Sequence[Record]) -> Report:
    main, scored = paper_table(records), accuracy.supplied(records)
    body: list[Block] = [main, *parts_section(records), *accuracy.accuracy_section(scored)]
    body += [Heading("Beside the baseline"), *added_to_baseline(records), differences("differences", records)]
    body += [*published_section(records), *dependence_section(records), *latency_against_macs(records)]
    found = [*findings.users_model(records), *accuracy.front_findings(scored), *findings.table_findings(records)]
    found += parts_findings(records)
    more = _backbones(records) | {"Views": cells.views, "Supplied accuracy": cells.accuracy}
    screen = on_screen(records, more, ["Views", "Sees order"])
    return table_page("Efficiency", records, found, body, main, screen)
