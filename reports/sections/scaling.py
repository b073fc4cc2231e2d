"""How cost grows with T, the frames in a clip, and with N, the 16 × 16 patches in a frame.

This file has the plots, the tables and the fitted exponents. Throughout, `along` names the axis that grows: "frames"
or "size". A series is a list of records that differ only in that axis, from its smallest value to its largest.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from statistics import linear_regression

from matplotlib.axes import Axes as Panel
from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import LATENCY, MACS, PEAK_MEMORY, Metric, main_metric
from framecost.reports.data.comparing import (
    CROSSING_NOTE,
    crosses_rounds,
    crossing_mark,
    figures_by_record_id,
    quotient_of,
)
from framecost.reports.data.figures import fixed, number
from framecost.reports.data.naming import Axes, group
from framecost.reports.data.words import listed, sentences
from framecost.reports.formats.document import MISSING, Block, Plot, Table, section
from framecost.reports.formats.labels import label_lines
from framecost.reports.formats.plots import GUIDE_GREY, Line, draw_lines, log_log
from framecost.reports.sections.claims import formula_author
from framecost.reports.sections.tables import pivot

SYMBOLS = {"frames": "T", "size": "N"}
AXIS_LABELS = {"frames": "Frames, T", "size": "Patches per frame, N"}
_MOST_LINES_IN_A_PLOT = 16
# The series are split into at most this many sets, each with a plot for every metric.
_MOST_PLOT_SETS = 4
# If no more values of T or N than this were measured, each of them gets a tick.
_MOST_TICKS = 8

SeriesByName = Mapping[str, Sequence[Record]]


def position(record: Record, along: str) -> float:
    """The record's T, or its N. A frame whose side is no multiple of 16 has a fractional N."""
    return record.frames if along == "frames" else record.area_in_patches()


def _growth_in_words(ends: Mapping[str, tuple[Record, Record]], metric: Metric) -> str:
    """Word the least and the most growth, as in "2.0-fold for lstm". `ends` has each series' first and last record."""
    quotients = {name: quotient_of(last, first, metric) for name, (first, last) in ends.items()}
    growth = {name: quotient for name, quotient in quotients.items() if quotient is not None}
    ranked = sorted(growth, key=growth.__getitem__)
    least = ranked[0]
    most = ranked[-1]

    def fold(name: str) -> str:
        return f"{number(growth[name], digits=2)}-fold"

    def clause(name: str) -> str:
        return f"{fold(name)} for {name}{cells.caveats(ends[name])}"

    if least == most:
        return clause(most)
    if fold(least) == fold(most) and not any(cells.caveats(pair) for pair in ends.values()):
        return f"{fold(most)} for each"
    return f"between {clause(least)} and {clause(most)}"


def growth_findings(records: Sequence[Record], axes: Axes, along: str) -> list[str]:
    """Say how far the time, or else the macs, rises over the widest range that any series covers.

    A series that covers another range cannot be compared with those, and is only named as left out.
    """
    metric = main_metric(records)
    usable = [record for record in records if metric.of(record) and not metric.figure(record).is_lower_bound]
    if metric.timed:
        usable = list(filter(cells.can_be_explained, usable))
    ends = {name: (series[0], series[-1]) for name, series in axes.series(usable, along).items() if len(series) > 1}
    if not ends:
        return []
    ranges = {name: (position(first, along), position(last, along)) for name, (first, last) in ends.items()}
    low, high = max(ranges.values(), key=lambda span: span[1] / span[0])
    widest = {name: pair for name, pair in ends.items() if ranges[name] == (low, high)}

    grows = "time grows" if metric.timed else "macs grow"
    finding = f"From {SYMBOLS[along]}={low:g} to {high:g}, {grows} {_growth_in_words(widest, metric)}."
    if left_out := [name for name in axes.series(records, along) if name not in widest]:
        finding += f" That leaves out {listed(left_out)}."
    return [finding]


def _measurement_marks(series: Sequence[Record], along: str) -> str:
    """The marks that qualify a series' times and memory, such as " (slow kernel at T=4, 8)" or " (stand-in)"."""
    slow_at = ", ".join(f"{position(record, along):g}" for record in series if record.slow_kernel)
    slow_mark = f" (slow kernel at {SYMBOLS[along]}={slow_at})" if slow_at else ""
    return slow_mark + cells.other_marks(*series)


def draw_ticks(panel: Panel, records: Iterable[Record], along: str) -> None:
    """Give each measured value of T or N a tick, if there are few."""
    ticks = sorted({position(record, along) for record in records})
    if len(ticks) <= _MOST_TICKS:
        panel.set_xticks(ticks)
        panel.set_xticks([], minor=True)


def _draw(series: SeriesByName, along: str, metric: Metric, budget_ms: float | None, figure: Figure) -> None:
    """Plot the metric on log-log axes, with a line for each series, and a dashed line at any budget of time."""
    records = [record for members in series.values() for record in members]
    values_with_intervals = figures_by_record_id(records, metric)
    panel = figure.subplots()
    lines = []
    for name, members in series.items():
        known = [record for record in members if id(record) in values_with_intervals]
        points = [(position(record, along), *values_with_intervals[id(record)]) for record in known]
        marks = "" if metric is MACS else _measurement_marks(members, along)
        lines.append(Line(name + cells.caveats(members) + marks, members[0], points))
    line_ends = draw_lines(panel, lines)
    if budget_ms and metric is LATENCY and line_ends:
        panel.axhline(budget_ms, color=GUIDE_GREY, linestyle="--")
        right_end = max(x for x, _, _ in line_ends)
        line_ends.append((right_end, budget_ms, f"Budget, {budget_ms:g} ms"))

    y_label = metric.title
    if metric.timed and any(record.drift_factor for record in records):
        y_label += ", corrected for drift"
    log_log(panel, AXIS_LABELS[along], y_label)
    draw_ticks(panel, records, along)
    label_lines(figure, panel, line_ends)


def _split_for_plots(series: SeriesByName, along: str, axes: Axes) -> list[SeriesByName]:
    """Split the series that have any figure into sets, each of which fits in one plot."""
    names = [name for name, members in series.items() if any(record.macs or record.latency_ms for record in members)]
    groups = [names]
    if len(names) > _MOST_LINES_IN_A_PLOT / 2:
        # So many lines are easier to read with a plot for each combination of the other axes, such as the threads.
        groups = list(group(names, lambda name: axes.context(series[name][0], along)).values())
    plot_sets: list[SeriesByName] = []
    for group_names in groups:
        for start in range(0, len(group_names), _MOST_LINES_IN_A_PLOT):
            plot_sets.append({name: series[name] for name in group_names[start : start + _MOST_LINES_IN_A_PLOT]})
    return plot_sets


def _plots(
    series: SeriesByName, along: str, axes: Axes, metrics: Sequence[Metric], budget_ms: float | None
) -> list[Block]:
    """A plot of each metric for each set of series, and a note if some sets are left out."""
    symbol = SYMBOLS[along]
    plot_sets = _split_for_plots(series, along, axes)
    shown = plot_sets[:_MOST_PLOT_SETS]
    blocks: list[Block] = []
    for index, plot_set in enumerate(shown, 1):
        records = [record for members in plot_set.values() for record in members]
        known_metrics = [metric for metric in metrics if any(map(metric.of, records))]
        for metric in known_metrics:
            prefix = "" if metric is known_metrics[0] else f"{metric.field}-"
            draw = partial(_draw, plot_set, along, metric, budget_ms)
            blocks.append(Plot(f"{prefix}against-{symbol}-{index}", f"{metric.title} against {symbol}", draw))
    if len(shown) < len(plot_sets):
        blocks.append(
            f"The plots show {sum(map(len, shown))} of {sum(map(len, plot_sets))} series; the tables hold all."
        )
    return blocks


def scaling_section(
    records: Sequence[Record], axes: Axes, along: str, budget_ms: float | None, *, with_plots: bool
) -> list[Block]:
    """Tables of latency, macs and peak memory against T or N, and if asked their plots."""
    metrics = [metric for metric in (LATENCY, MACS, PEAK_MEMORY) if any(map(metric.of, records))]
    symbol = SYMBOLS[along]
    plots = _plots(axes.series(records, along), along, axes, metrics, budget_ms) if with_plots else []
    tables = [
        pivot(f"{metric.field}-against-{symbol}", records, axes, metric, rows=["model"], columns=[along])
        for metric in metrics
    ]
    return section(f"Against {symbol}", *plots, *tables)


def _exponent(records: Sequence[Record], along: str, amounts: Iterable[float | None]) -> str:
    """The least-squares slope of the records' `amounts` against T or N, on log-log axes."""
    log_positions = []
    log_amounts = []
    for record, amount in zip(records, amounts, strict=True):
        if amount:
            log_positions.append(math.log(position(record, along)))
            log_amounts.append(math.log(amount))
    if len(set(log_positions)) < 2:
        return MISSING
    return fixed(linear_regression(log_positions, log_amounts).slope)


def _formula_cell(record: Record) -> str:
    """The formula that the model's cost should follow. Its author is named unless it is the article's."""
    if record.growth is None:
        return MISSING
    return f"{record.growth.says} ({formula_author(record)})" if record.formulas_by else record.growth.says


def _exponents_row(name: str, series: Sequence[Record], along: str) -> list[str]:
    timed = [record for record in series if record.latency_ms]
    noisy = " (noisy)" if any(record.noisy or record.busy for record in timed) else ""
    latency_exponent = _exponent(timed, along, (record.latency_ms for record in timed)) + noisy + crossing_mark(*timed)
    # torch leaves its slow kernel as the input grows, so a slope through such times is not the model's.
    if any(record.slow_kernel for record in timed):
        latency_exponent = cells.WITHHELD
    return [
        name + cells.caveats(series) + _measurement_marks(series, along),
        f"{SYMBOLS[along]} = {position(series[0], along):g}–{position(series[-1], along):g}",
        _formula_cell(series[0]),
        # `growth.amount` is the formula's value for the case, up to a constant factor.
        _exponent(series, along, (record.growth.amount if record.growth else None for record in series)),
        _exponent(series, along, (record.attention_macs for record in series)),
        _exponent(series, along, (record.macs for record in series)),
        latency_exponent,
        _exponent(series, along, (record.peak_memory_mb for record in series)),
    ]


def exponents_section(records: Sequence[Record], axes: Axes, swept: Sequence[str]) -> list[Block]:
    """The table of fitted exponents beside those of the formulas, for each series along each of the `swept` axes."""
    counted = [record for record in records if record.macs]
    rows = []
    sources = []
    for along in swept:
        for name, series in axes.series(counted, along).items():
            if len(series) > 1:
                rows.append(_exponents_row(name, series, along))
                sources.append(series)
    headers = ["Model", "Over", "Formula", "Its exponent", "Attention products", "Macs", "Latency", "Memory"]
    caption = (
        "Slopes on log-log axes, fitted over the range shown. "
        'The formulas are those of the article "Temporal Modeling", unless marked: '
        "T is frames, N patches per frame, c the image network's macs on one frame, and t the temporal kernel. Their "
        "exponents are derived, over the same range; for attention they describe the products alone, which are a part "
        "of the macs. The other columns are fitted to measurements."
    )
    caption = sentences(caption, CROSSING_NOTE if crosses_rounds(records) else "")
    return section("Fitted exponents", Table("exponents", headers, rows, caption, sources=sources))
