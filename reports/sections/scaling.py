"""Latency, macs and memory against T and N, with fitted powers beside those of the article's formulas."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import linear_regression

from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.reports.data.comparing import CROSSING_NOTE, comparable, crosses_rounds, mark
from framecost.reports.data.families import looks
from framecost.reports.data.figures import METRICS, Metric
from framecost.reports.data.grouping import Axes, caveats, group
from framecost.reports.formats.document import MISSING, Block, Heading, Plot, Table
from framecost.reports.formats.plots import LEADER, label_lines, log_log
from framecost.reports.sections.claims import whose
from framecost.reports.sections.pivot import pivot

SYMBOLS = {"frames": "T", "size": "N"}
_LABELS = {"frames": "Frames, T", "size": "Patches per frame, N"}
_SHOWN = [METRICS[name] for name in ("latency_ms", "macs", "peak_memory_mb")]
_LINES_IN_A_PLOT, _MOST_PLOTS = 16, 4

Series = Mapping[str, Sequence[Record]]


def position(record: Record, along: str) -> float:
    """T, or N. A side that is no multiple of 16 has a fractional N."""
    return record.frames if along == "frames" else record.area_in_patches()


def _draw(series: Series, along: str, metric: Metric, budget_ms: float | None, figure: Figure) -> None:
    everything = [record for members in series.values() for record in members]
    timed = [record for record in everything if record.latency_ms]
    times = {
        id(record): time
        for members in group(timed, lambda record: (record.column, record.device)).values()
        for record, time in zip(members, comparable(members), strict=True)
    }
    panel, ends = figure.subplots(), []
    for (name, members), look in zip(series.items(), looks([each[0] for each in series.values()]), strict=True):
        known = [record for record in members if metric.of(record)]
        xs, ys, errors = [position(record, along) for record in known], [metric.of(r) or 0 for r in known], None
        if metric.field == "latency_ms":
            spans = [times[id(record)] for record in known]
            ys = [time.middle for time in spans]
            errors = [[time.middle - time.low for time in spans], [time.high - time.middle for time in spans]]
        if known:
            panel.errorbar(xs, ys, errors, capsize=2, fillstyle="none", **look)
            ends.append((xs[-1], ys[-1], name + caveats(members)))
    if budget_ms and metric.field == "latency_ms" and ends:
        panel.axhline(budget_ms, color=LEADER, ls="--")
        ends.append((max(x for x, *_ in ends), budget_ms, f"Budget, {budget_ms:g} ms"))
    corrected = metric.timed and crosses_rounds(timed)
    log_log(panel, _LABELS[along], metric.title + (", corrected for drift" if corrected else ""))
    ticks = sorted({position(record, along) for record in everything})
    if len(ticks) <= 8:
        panel.set_xticks(ticks)
        panel.set_xticks([], minor=True)
    label_lines(figure, panel, ends)


def _plots(series: Series, along: str, axes: Axes, metrics: Sequence[Metric], budget_ms: float | None) -> list[Block]:
    lines = [(name, members) for name, members in series.items() if any(r.macs or r.latency_ms for r in members)]
    facets: dict[str, list[tuple[str, Sequence[Record]]]] = {}
    for name, members in lines:
        context = axes.context(members[0], along) if len(lines) > _LINES_IN_A_PLOT / 2 else ""
        facets.setdefault(context, []).append((name, members))
    parts = [
        dict(facet[start : start + _LINES_IN_A_PLOT])
        for facet in facets.values()
        for start in range(0, len(facet), _LINES_IN_A_PLOT)
    ]
    symbol = SYMBOLS[along]
    blocks: list[Block] = []
    for number, part in enumerate(parts[:_MOST_PLOTS], 1):
        known = [m for m in metrics if any(m.of(record) for members in part.values() for record in members)]
        for metric in known:
            name = f"{'' if metric is known[0] else metric.field + '-'}against-{symbol}-{number}"
            draw = partial(_draw, part, along, metric, budget_ms)
            blocks.append(Plot(name, f"{metric.title} against {symbol}", draw))
    if len(parts) > _MOST_PLOTS:
        blocks.append(
            f"The plots show {sum(map(len, parts[:_MOST_PLOTS]))} of {len(lines)} series; the tables hold all."
        )
    return blocks


def scaling_section(records: Sequence[Record], axes: Axes, along: str, budget_ms: float | None) -> list[Block]:
    metrics = [metric for metric in _SHOWN if any(metric.of(record) for record in records)]
    if not metrics:
        return []
    symbol = SYMBOLS[along]
    return [
        Heading(f"Against {symbol}"),
        *_plots(axes.series(records, along), along, axes, metrics, budget_ms),
        *(pivot(f"{metric.field}-against-{symbol}", records, axes, metric, ["model"], [along]) for metric in metrics),
    ]


def exponent(xs: Sequence[float], ys: Sequence[float | None]) -> float | None:
    """The least-squares slope on log-log axes."""
    points = [(math.log(x), math.log(y)) for x, y in zip(xs, ys, strict=True) if y]
    return linear_regression(*zip(*points, strict=True)).slope if len({x for x, _ in points}) > 1 else None


def _text(slope: float | None) -> str:
    return MISSING if slope is None else f"{round(slope, 2) + 0:.2f}"


def _exponents_row(name: str, members: Sequence[Record], along: str) -> list[str]:
    xs = [position(record, along) for record in members]
    timed = [record for record in members if record.latency_ms]
    latency = exponent([position(record, along) for record in timed], [time.middle for time in comparable(timed)])
    growth = members[0].growth
    return [
        name + caveats(members),
        f"{SYMBOLS[along]} = {xs[0]:g}–{xs[-1]:g}",
        growth.says + (f" ({whose(members[0])})" if members[0].formulas_by else "") if growth else MISSING,
        _text(exponent(xs, [record.growth.amount if record.growth else None for record in members])),
        _text(exponent(xs, [record.attention_macs for record in members])),
        _text(exponent(xs, [record.macs for record in members])),
        _text(latency) + (" (noisy)" if any(record.noisy or record.busy for record in timed) else "") + mark(*timed),
        _text(exponent(xs, [record.peak_memory_mb for record in members])),
    ]


def exponents_section(records: Sequence[Record], axes: Axes, swept: Sequence[str]) -> list[Block]:
    counted = [record for record in records if record.macs]
    rows = [
        _exponents_row(name, members, along)
        for along in swept
        for name, members in axes.series(counted, along).items()
        if len(members) > 1
    ]
    headers = ["Model", "Over", "Formula", "Its exponent", "Attention products", "Macs", "Latency", "Memory"]
    notes = [
        "Slopes on log-log axes, fitted over the range shown. "
        'The formulas are those of the article "Temporal Modeling", unless marked: '
        "T is frames, N patches per frame, c the image network's macs on one frame, and t the temporal kernel. Their "
        "exponents are derived, over the same range; for attention they describe the products alone, which are a part "
        "of the macs. The other columns are fitted to measurements."
    ]
    caption = " ".join([*notes, CROSSING_NOTE] if crosses_rounds(records) else notes)
    return [Heading("Fitted exponents"), Table("exponents", headers, rows, caption)] if rows else []
