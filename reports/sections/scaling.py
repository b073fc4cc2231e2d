"""How cost grows with T and N: plots, fitted powers beside the article's, and where one model overtakes another."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from statistics import linear_regression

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
from framecost.reports.sections.claims import whose
from framecost.reports.sections.tables import pivot

SYMBOLS = {"frames": "T", "size": "N"}
_LABELS = {"frames": "Frames, T", "size": "Patches per frame, N"}
_LINES_IN_A_PLOT, _MOST_PLOTS = 16, 4

Series = Mapping[str, Sequence[Record]]


def position(record: Record, along: str) -> float:
    """T, or N. A side that is no multiple of 16 has a fractional N."""
    return record.frames if along == "frames" else record.area_in_patches()


def growth_findings(records: Sequence[Record], axes: Axes, along: str) -> list[str]:
    """How far the time, or else the macs, rises over the widest range of any series."""
    metric = main_metric(records)
    usable = [record for record in records if metric.of(record) and not metric.figure(record).is_lower_bound]
    ends = {name: (each[0], each[-1]) for name, each in axes.series(usable, along).items() if len(each) > 1}
    if not ends:
        return []
    spans = {name: (position(first, along), position(last, along)) for name, (first, last) in ends.items()}
    low, high = max(spans.values(), key=lambda span: span[1] / span[0])

    rise = {
        name: quotient_of(last, first, metric) for name, (first, last) in ends.items() if spans[name] == (low, high)
    }
    ranked = sorted(rise, key=rise.__getitem__)
    least, most = ranked[0], ranked[-1]
    folds = {name: f"{number(rise[name], digits=2)}-fold" for name in (least, most)}
    rises = [f"{fold} for {name}{cells.caveats(ends[name])}" for name, fold in folds.items()]
    if least != most and folds[least] == folds[most] and not any(cells.caveats(pair) for pair in ends.values()):
        rises = [f"{folds[most]} for each"]
    grows = "time grows" if metric.timed else "macs grow"
    symbol, between = SYMBOLS[along], f"between {' and '.join(rises)}" if len(rises) > 1 else rises[0]
    others = [name for name in axes.series(records, along) if spans.get(name) != (low, high)]
    apart = f" That leaves out {listed(others)}." if others else ""
    return [f"From {symbol}={low:g} to {high:g}, {grows} {between}.{apart}"]


def _draw(series: Series, along: str, metric: Metric, budget_ms: float | None, figure: Figure) -> None:
    everything = [record for members in series.values() for record in members]
    amounts, panel, lines = figures_by_record_id(everything, metric), figure.subplots(), []
    for name, members in series.items():
        points = [(position(record, along), *amounts[id(record)]) for record in members if id(record) in amounts]
        lines.append(Line(name + cells.caveats(members), members[0], points))
    ends = draw_lines(panel, lines)
    if budget_ms and metric is LATENCY and ends:
        panel.axhline(budget_ms, color=GUIDE_GREY, ls="--")
        ends.append((max(x for x, *_ in ends), budget_ms, f"Budget, {budget_ms:g} ms"))
    corrected = metric.timed and any(record.drift_factor for record in everything)
    log_log(panel, _LABELS[along], metric.title + (", corrected for drift" if corrected else ""))
    ticks = sorted({position(record, along) for record in everything})
    if len(ticks) <= 8:
        panel.set_xticks(ticks)
        panel.set_xticks([], minor=True)
    label_lines(figure, panel, ends)


def _plots(series: Series, along: str, axes: Axes, metrics: Sequence[Metric], budget_ms: float | None) -> list[Block]:
    names = [name for name, members in series.items() if any(r.macs or r.latency_ms for r in members)]
    is_crowded = len(names) > _LINES_IN_A_PLOT / 2
    facets = group(names, lambda name: axes.context(series[name][0], along) if is_crowded else "")
    parts = [
        {name: series[name] for name in facet[start : start + _LINES_IN_A_PLOT]}
        for facet in facets.values()
        for start in range(0, len(facet), _LINES_IN_A_PLOT)
    ]
    symbol, shown = SYMBOLS[along], parts[:_MOST_PLOTS]
    blocks: list[Block] = []
    for index, part in enumerate(shown, 1):
        known = [m for m in metrics if any(m.of(record) for members in part.values() for record in members)]
        for metric in known:
            name = f"{'' if metric is known[0] else metric.field + '-'}against-{symbol}-{index}"
            blocks.append(
                Plot(name, f"{metric.title} against {symbol}", partial(_draw, part, along, metric, budget_ms))
            )
    if len(parts) > _MOST_PLOTS:
        blocks.append(f"The plots show {sum(map(len, shown))} of {len(names)} series; the tables hold all.")
    return blocks


def scaling_section(records: Sequence[Record], axes: Axes, along: str, budget_ms: float | None) -> list[Block]:
    metrics = [metric for metric in (LATENCY, MACS, PEAK_MEMORY) if any(metric.of(record) for record in records)]
    symbol = SYMBOLS[along]
    return section(
        f"Against {symbol}",
        *_plots(axes.series(records, along), along, axes, metrics, budget_ms),
        *(pivot(f"{metric.field}-against-{symbol}", records, axes, metric, ["model"], [along]) for metric in metrics),
    )


def _exponent(records: Sequence[Record], along: str, amounts: Iterable[float | None]) -> str:
    """The least-squares slope on log-log axes."""
    points = [(math.log(position(r, along)), math.log(y)) for r, y in zip(records, amounts, strict=True) if y]
    return fixed(linear_regression(*zip(*points, strict=True)).slope if len({x for x, _ in points}) > 1 else None)


def _exponents_row(name: str, members: Sequence[Record], along: str) -> list[str]:
    timed, growth = [record for record in members if record.latency_ms], members[0].growth
    noisy = " (noisy)" if any(record.noisy or record.busy for record in timed) else ""
    return [
        name + cells.caveats(members),
        f"{SYMBOLS[along]} = {position(members[0], along):g}–{position(members[-1], along):g}",
        growth.says + (f" ({whose(members[0])})" if members[0].formulas_by else "") if growth else MISSING,
        _exponent(members, along, (record.growth.amount if record.growth else None for record in members)),
        _exponent(members, along, (record.attention_macs for record in members)),
        _exponent(members, along, (record.macs for record in members)),
        _exponent(timed, along, (record.latency_ms for record in timed)) + noisy + crossing_mark(*timed),
        _exponent(members, along, (record.peak_memory_mb for record in members)),
    ]


def exponents_section(records: Sequence[Record], axes: Axes, swept: Sequence[str]) -> list[Block]:
    counted = [record for record in records if record.macs]
    series = [(*each, along) for along in swept for each in axes.series(counted, along).items() if len(each[1]) > 1]
    rows = list(itertools.starmap(_exponents_row, series))
    headers = ["Model", "Over", "Formula", "Its exponent", "Attention products", "Macs", "Latency", "Memory"]
    caption = (
        "Slopes on log-log axes, fitted over the range shown. "
        'The formulas are those of the article "Temporal Modeling", unless marked: '
        "T is frames, N patches per frame, c the image network's macs on one frame, and t the temporal kernel. Their "
        "exponents are derived, over the same range; for attention they describe the products alone, which are a part "
        "of the macs. The other columns are fitted to measurements."
    )
    caption = sentences(caption, CROSSING_NOTE if crosses_rounds(records) else "")
    return section("Fitted exponents", Table("exponents", headers, rows, caption, sources=series))
