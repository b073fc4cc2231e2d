"""The pages of `framecost table`: the article's comparison, today's approaches, and the efficiency table of a paper."""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import LATENCY, PARAMS, PEAK_MEMORY, columns_of, plain_columns
from framecost.reports.data.figures import exact, number
from framecost.reports.data.naming import approach, published_name, row_name, value
from framecost.reports.data.words import distinct, sentences, texts_that_apply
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


class _Formulas(NamedTuple):
    """What the article's table gives for one approach. `_SYMBOLS` explains the letters."""

    extra_params: str
    computation: str
    receptive_field: str
    order: str


_FORMULAS = {
    "Frame pooling": _Formulas("none", "Tc", "1 frame; all at the end", "invariant"),
    "Recurrence": _Formulas("4h(d + h + 1)", "Tc + T state updates", "all earlier frames", "sensitive, causal"),
    "Early fusion": _Formulas("first layer × T", "about c", "T frames", "sensitive"),
    "1D convolution": _Formulas("kdd′ a layer", "Tc + Tkdd′", "1 + L(k − 1)", "sensitive"),
    "3D convolution": _Formulas("t × a 2D layer's", "about t × a 2D layer's", "grows with depth", "sensitive"),
    "Optical flow": _Formulas("a second network", "flow + a second network", "local", "direction of motion"),
    "Space-time attention": _Formulas(
        "independent of T", "O(NT(N + T)D) a layer", "whole clip", "by position embeddings"
    ),
    "Temporal shift": _Formulas("none", "Tc", "+2 a shifted block", "sensitive"),
}
_SYMBOLS = (
    "Formulas are the article's, and the rest is measured. T is frames, N patches in a frame, and c the image "
    "network's macs on one frame. d, d′ and D are widths of features and h the LSTM's; k and t are kernel sizes in "
    "time, and L is layers. Each claim is a formula checked at several settings, as listed at the end."
)


def _formulas(record: Record) -> _Formulas:
    """The article's formulas for a row of its table."""
    assert record.article_row is not None
    _, approach_name = record.article_row
    return _FORMULAS.get(approach_name, _Formulas(MISSING, MISSING, MISSING, MISSING))


def article_table(records: Sequence[Record]) -> Table:
    """The article's rows in its order, with each formula beside its measurement."""
    rows = sorted((record for record in records if record.article_row), key=attrgetter("article_row"))
    columns: Columns[Record] = {
        "Approach": approach,
        "Extra params: formula": lambda record: _formulas(record).extra_params,
        **columns_of("extra_params"),
        "Computation: formula": lambda record: _formulas(record).computation,
        "GMACs": cells.all_arithmetic,
        "Latency (ms)": cells.time_with_flow,
        "Added time": cells.added_time,
        "Field: formula": lambda record: _formulas(record).receptive_field,
        "Field": cells.field,
        "Order: article": lambda record: _formulas(record).order,
        "Order": cells.order,
        "Claims": tally,
    }
    for_csv: Columns[Record] = {"Approach": approach, **csv_columns(records)}
    table = table_of("comparison", rows, columns, baselines_caption(records), plain=for_csv, notes=_SYMBOLS)
    return table.without_empty_columns()


def _by_added_time(records: Sequence[Record]) -> list[Record]:
    """Sort the rows: each baseline is followed by the rows that are compared with it, from the cheapest."""
    baselines = [(record.baseline, record.runtime) for record in records]

    def sort_key(record: Record) -> tuple[float, ...]:
        baseline_position = baselines.index((record.baseline, record.runtime))
        # Rows without a ratio come before those with one, and are sorted by their macs.
        ratio = -math.inf if record.latency_ratio is None else record.latency_ratio
        macs = -math.inf if record.macs is None else record.macs
        return baseline_position, not cells.is_baseline(record), ratio, macs

    return sorted(records, key=sort_key)


def _approaches_page(title: str, records: Sequence[Record], body: Sequence[Block], main: Table) -> Report:
    """Add the findings and the last sections that `comparison` and `modern` share."""
    lines = [*findings.table_findings(records), *claim_findings(records)]
    body = [*body, *published_section(records), *dependence_section(records), *latency_against_macs(records)]
    return table_page(title, records, lines, body, main, on_screen(_by_added_time(records)))


def comparison(records: Sequence[Record]) -> Report:
    """The default page: the article's table as measured, and then every row against its baseline."""
    article = article_table(records)
    all_rows = differences("variants", _by_added_time(records))
    if article.rows:
        main = article
        # The caption of the article's table already names the baselines.
        all_rows = replace(all_rows, caption="")
    else:
        main = all_rows
    body = [
        *section("The article's table, measured", article),
        Heading("What each approach adds"),
        *added_to_baseline(records),
        all_rows,
    ]
    return _approaches_page("What each way of modelling time costs", records, body, main)


def modern(records: Sequence[Record]) -> Report:
    """The page of `--preset modern`: the approaches that came after the article."""
    main = differences("modern", _by_added_time(records))
    body: list[Block] = [main, *added_to_baseline(records)]
    return _approaches_page("What today's ways of modelling time cost", records, body, main)


def _paper_caption(records: Sequence[Record]) -> str:
    """Two sentences: one about the counts and the accuracy, and one about the times or else the parameters."""
    has_views = any(record.views for record in records)
    counted_input = "view (of clips × crops)" if has_views else "clip"
    counts = f"GMACs are 10⁹ multiply-accumulates for one {counted_input}"
    classes = provenance.classes(records)
    if classes:
        counts += f", with {classes}"
    if any(record.accuracy is not None for record in records):
        counts += "; accuracy is supplied by the author"
    if not any(record.latency_ms for record in records):
        return f"{counts}. Parameters are in millions."
    median = "the median"
    if any(record.batch > 1 for record in records):
        median += " of a whole batch"
    elif has_views:
        median += " of one view"
    conditions = provenance.conditions(records, clip=False)
    return f"{counts}. Latency is {median} with its 95% interval, and memory the peak, at {conditions}."


def _paper_notes(records: Sequence[Record]) -> str:
    """The footnotes that explain the symbols and marks in a paper's table."""
    baselines = distinct(cells.baseline(record) for record in records if record.latency_ratio)
    without_flow = "GMACs and added time" if baselines else "GMACs"
    backbone, *other_backbones = {record.backbone for record in records}
    notes = {
        # The table has a column for the backbone only if its rows differ in that.
        f"The backbone is {backbone}.": backbone is not None and not other_backbones,
        f"Added time is over {baselines} on the same input, with its 95% interval.": baselines,
        "≥ leaves out some of the work.": any(record.uncounted for record in records),
        "A video generator's row is one call on the latent of such a clip, not all its steps.": any(
            record.latent for record in records
        ),
        "† is reconstructed from the paper.": any(record.is_reconstruction() for record in records),
        f"{without_flow} leave out optical flow.": any(
            record.flow_ms or "two-stream" in record.model for record in records
        ),
    }
    return sentences(*texts_that_apply(notes), provenance.mark_notes(records))


def _backbone_column(records: Sequence[Record]) -> Columns[Record]:
    """A column for the backbone, if the records have more than one."""
    backbones = {record.backbone for record in records} - {None}
    return {"Backbone": lambda record: exact(record.backbone)} if len(backbones) > 1 else {}


def _frames_cell(record: Record) -> str:
    """The number of frames. It is left out if the user's factory made inputs with too few dimensions to be clips."""
    has_clip = record.own_inputs is None or any(len(shape) >= 4 for shape in record.own_inputs)
    return str(record.frames) if has_clip else MISSING


def _size_cell(record: Record) -> str:
    return str(cells.size(record)) if record.own_inputs is None else cells.shape(record)


def _elementwise_per_clip(record: Record) -> str:
    if record.elementwise_ops is None:
        return MISSING
    return number(record.elementwise_ops / record.batch, 1e9)


def _macs_and_views(record: Record) -> str:
    """The cost as papers print it: GMACs for one view, times the clips and crops."""
    views = cells.views(record) if record.views else "1"
    return f"{cells.per_view(record)} × {views}"


def _optional_columns(records: Sequence[Record]) -> Columns[Record]:
    """The last columns of a paper's table, each of which appears only if some row needs it."""
    columns: Columns[Record] = {}
    if any(map(cells.has_much_elementwise, records)):
        columns["Elementwise (G)"] = _elementwise_per_clip
    if any(record.channels for record in records):
        columns["Channels"] = lambda record: str(value(record, "channels"))
    if any(record.batch > 1 for record in records):
        columns["Batch"] = lambda record: str(record.batch)
    if any(record.accuracy is not None for record in records):
        columns["Accuracy (supplied)"] = cells.accuracy
    return columns


def paper_table(records: Sequence[Record]) -> Table:
    """The efficiency table that a paper prints: each model's input, parameters, macs, times and memory."""
    setup: Columns[Record] = {**_backbone_column(records), "Frames": _frames_cell, "Size": _size_cell}
    optional = _optional_columns(records)

    columns: Columns[Record] = {"Model": published_name, **setup, "Params (M)": PARAMS}
    if any(record.views for record in records):
        columns |= {"GMACs × views": _macs_and_views, "GMACs per video": cells.per_video}
    else:
        columns["GMACs"] = cells.per_view
    columns |= {
        "Latency (ms)": LATENCY.with_marks,
        "Added time": cells.added_time,
        "Memory (MB)": PEAK_MEMORY,
        **optional,
    }

    times = ["latency_ms", "flow_ms"] if any(map(cells.reads_flow, records)) else ["latency_ms"]
    for_csv: Columns[Record] = {
        "Model": row_name,
        **setup,
        **plain_columns(["params"]),
        "GMACs per view": cells.per_view,
        "Clips": lambda record: str(record.views[0] if record.views else 1),
        "Crops": lambda record: str(record.views[1] if record.views else 1),
        "GMACs per video": cells.per_video,
        **plain_columns([*times, "peak_memory_mb"]),
        **optional,
        **plain_columns(["latency_ratio"] if any(record.latency_ratio for record in records) else []),
    }
    caption = _paper_caption(records)
    table = table_of("efficiency", records, columns, caption, plain=for_csv, notes=_paper_notes(records))
    return table.without_empty_columns()


def efficiency(records: Sequence[Record]) -> Report:
    """The page around a paper's table, with any accuracies that the user supplied set against the costs."""
    main = paper_table(records)
    with_accuracy = accuracy.supplied(records)
    body: list[Block] = [
        main,
        *parts_section(records),
        *accuracy.accuracy_section(with_accuracy),
        Heading("Beside the baseline"),
        *added_to_baseline(records),
        differences("differences", records),
        *published_section(records),
        *dependence_section(records),
        *latency_against_macs(records),
    ]
    lines = [
        *findings.users_model(records),
        *accuracy.front_findings(with_accuracy),
        *findings.table_findings(records),
        *parts_findings(records),
    ]
    extra_columns = _backbone_column(records) | {"Views": cells.views, "Supplied accuracy": cells.accuracy}
    screen = on_screen(records, extra_columns, ["Views", "Sees order"])
    return table_page("Efficiency", records, lines, body, main, screen)
