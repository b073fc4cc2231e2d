"""The article's comparison table, measured, and today's approaches beside it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import label
from framecost.reports.data.figures import columns_of
from framecost.reports.formats.document import Block, Heading, Report, Table, table_of
from framecost.reports.sections import claims, findings
from framecost.reports.sections.added import added_to_baseline
from framecost.reports.sections.dependence import dependence_section
from framecost.reports.sections.details import details, latency_against_macs, table_page
from framecost.reports.sections.differences import caption, csv_columns, differences, on_screen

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


def _approach(record: Record) -> str:
    return (
        label(record) if record.label else (f"{record.article_row[1]}: {label(record)}" if record.article_row else "")
    )


def article_table(records: Sequence[Record]) -> Table:
    """The article's rows in its order, with each formula beside its measurement."""
    rows = sorted((record for record in records if record.article_row), key=lambda r: r.article_row or ())

    def formula(column: int) -> Callable[[Record], str]:
        return lambda r: _FORMULAS.get(r.article_row[1] if r.article_row else "", [cells.MISSING] * 4)[column]

    columns: dict[str, Callable[[Record], str]] = {
        "Approach": _approach,
        "Extra params: formula": formula(0),
        **columns_of("extra_params"),
        "Computation: formula": formula(1),
        "GMACs": figures.all_arithmetic,
        "Latency (ms)": figures.time_with_flow,
        "Added time": cells.added_time,
        "Field: formula": formula(2),
        "Field": cells.field,
        "Order: article": formula(3),
        "Order": cells.order,
        "Claims": claims.tally,
    }
    table = table_of("comparison", rows, columns, caption(records)).without_empty_columns()
    plain = table_of("comparison", rows, {"Approach": _approach, **csv_columns(records)})
    return replace(table, notes=_SYMBOLS, plain=plain)


def _by_added_time(records: Sequence[Record]) -> list[Record]:
    """Each baseline, and then its rows from the cheapest."""
    baselines = [(record.baseline, record.runtime) for record in records]

    def place(r: Record) -> tuple[float, ...]:
        return baselines.index((r.baseline, r.runtime)), not cells.is_baseline(r), r.latency_ratio or 0, r.macs or 0

    return sorted(records, key=place)


def _findings(records: Sequence[Record]) -> list[str]:
    return [*findings.of_models(records), *findings.claims(records)]


def comparison(records: Sequence[Record]) -> Report:
    rows, article = _by_added_time(records), article_table(records)
    every = differences("variants", rows)
    body: list[Block] = [Heading("The article's table, measured"), article] if article.rows else []
    body += [Heading("What each approach adds"), *added_to_baseline(records)]
    body += [replace(every, caption="") if article.rows else every, *dependence_section(records)]
    body += [*latency_against_macs(records), *details(records)]
    main, title = article if article.rows else every, "What each way of modelling time costs"
    return table_page(title, records, _findings(records), body, main, on_screen(rows))


def modern(records: Sequence[Record]) -> Report:
    rows = _by_added_time(records)
    main, title = differences("modern", rows), "What today's ways of modelling time cost"
    body = [main, *added_to_baseline(records), *dependence_section(records), *latency_against_macs(records)]
    return table_page(title, records, _findings(records), [*body, *details(records)], main, on_screen(rows))
