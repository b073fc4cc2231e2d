"""How cost grows with T and N: plots, fitted powers beside the article's, and where one model overtakes another."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from statistics import linear_regression
from typing import NamedTuple

from matplotlib.figure import Figure
from numpy.polynomial import Polynomial

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import LATENCY, MACS, PEAK_MEMORY, Metric, main_metric
from framecost.reports.data.comparing import (
    CROSSES,
    CROSSING_NOTE,
    compare,
    crosses_rounds,
    crossing_mark,
    figures_by_record_id,
    quotient_of,
)
from framecost.reports.data.figures import fixed, number
from framecost.reports.data.naming import Axes, group
from framecost.reports.data.words import listed, sentences
from framecost.reports.formats.document import MISSING, Block, Columns, Plot, Table, section, table_of
from framecost.reports.formats.plots import LEADER, Line, draw_lines, label_lines, log_log
from framecost.reports.sections.claims import whose
from framecost.reports.sections.tables import pivot

SYMBOLS = {"frames": "T", "size": "N"}
_LABELS = {"frames": "Frames, T", "size": "Patches per frame, N"}
_LINES_IN_A_PLOT, _MOST_PLOTS = 16, 4

Series = Mapping[str, Sequence[Record]]
# Pairs grow with the square of this. Beyond it, only divided attention is compared with joint.
_MOST_MODELS = 20
Pairs = Sequence[tuple[Record, Record]]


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
        panel.axhline(budget_ms, color=LEADER, ls="--")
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


class Crossing(NamedTuple):
    """The values of T at which the first of two models is clearly dearer, and clearly cheaper.

    `first` is the first T at which it has fewer macs, if that is known or can be interpolated.
    """

    dearer: list[int]
    cheaper: list[int]
    is_compared: bool
    first: int | None = None

    def bracket(self) -> tuple[int, int] | None:
        """The last T at which the first model is dearer, and the next at which it is cheaper."""
        later = [frames for frames in self.cheaper if self.dearer and frames > self.dearer[-1]]
        return (self.dearer[-1], later[0]) if later else None

    def where(self) -> str:
        before, after = self.bracket() or (0, 0)
        return f"from T={after}" if self.first == after == before + 1 else f"between T={before} and {after}"

    def is_interpolated(self) -> bool:
        return self.first is not None and self.dearer[-1] + 1 not in self.cheaper

    def __str__(self) -> str:
        if self.bracket():
            return self.where() + (f"; from {self.first} by interpolation" if self.is_interpolated() else "")
        if self.dearer:
            return f"not in this range: dearer at T={self.dearer[-1]}"
        if self.cheaper:
            return f"never dearer; cheaper at T={self.cheaper[0]}"
        return "no clear difference" if self.is_compared else MISSING


def _first_with_fewer_macs(pairs: Pairs, before: int, after: int) -> int | None:
    """Interpolate the T of the crossing. Macs are at most quadratic in T for most models, so three points place it."""
    if after == before + 1:
        return after
    if len(pairs) < 3:
        return None

    def distance(pair: tuple[Record, Record]) -> tuple[bool, float]:
        frames = pair[0].frames
        return frames not in (before, after), abs(math.log(frames**2 / (before * after)))

    nearest = sorted(pairs, key=distance)[:3]
    gaps = [float((a.macs or 0) - (b.macs or 0)) for a, b in nearest]
    curve = Polynomial.fit([a.frames for a, _ in nearest], gaps, deg=2)
    return next((frames for frames in range(before + 1, after) if curve(frames) < -0.5), after)


def crossing(pairs: Pairs, metric: Metric) -> Crossing:
    signs = {a.frames: found.sign for a, b in pairs if (found := compare(a, b, metric))}
    dearer, cheaper = ([frames for frames, sign in signs.items() if sign == wanted] for wanted in (1, -1))
    seen = Crossing(dearer, cheaper, bool(signs))
    bracket = seen.bracket()
    return seen._replace(first=_first_with_fewer_macs(pairs, *bracket)) if bracket and metric is MACS else seen


class Crossover(NamedTuple):
    model: str
    rival: str
    context: str
    by_macs: Crossing
    by_clock: Crossing
    by_memory: Crossing
    crosses_rounds: bool
    rival_is_joint: bool
    pairs: Pairs


def _is_divided_and_joint(first: Record, second: Record) -> bool:
    is_pair = first.model.endswith("-divided") and second.model == first.model.replace("-divided", "-joint")
    return is_pair and first.backbone == second.backbone


def crossovers_of(records: Sequence[Record], axes: Axes) -> list[Crossover]:
    found = []
    counted = (record for record in records if record.macs)
    for context, members in group(counted, lambda r: axes.context(r, "frames")).items():
        series = [{r.frames: r for r in each} for each in axes.series(members, "frames").values() if len(each) > 1]
        if len(series) > _MOST_MODELS:
            series = [each for each in series if next(iter(each.values())).model.endswith(("-divided", "-joint"))]
        for first, second in itertools.permutations(series, 2):
            pairs = [(record, second[frames]) for frames, record in first.items() if frames in second]
            if len(pairs) < 2:
                continue
            macs, clock, memory = (crossing(pairs, metric) for metric in (MACS, LATENCY, PEAK_MEMORY))
            if _is_divided_and_joint(*pairs[0]) or macs.bracket() or clock.bracket() or memory.bracket():
                model, rival = (axes.variant(record) + cells.caveats([record]) for record in pairs[0])
                is_apart, is_joint = any(map(crosses_rounds, pairs)), pairs[0][1].model.endswith("-joint")
                found.append(Crossover(model, rival, context, macs, clock, memory, is_apart, is_joint, pairs))
    return found


def crossover_findings(found: Sequence[Crossover]) -> list[str]:
    """The crossings that the clock confirms, or else those of the macs."""
    for measure, cheaper in (("by_clock", "faster"), ("by_macs", "cheaper in macs")):
        if crossed := [each for each in found if getattr(each, measure).bracket()]:
            more = f" The report has {len(crossed) - 1} more such crossings." if len(crossed) > 1 else ""
            shown = next((each for each in crossed if each.rival_is_joint), crossed[0])
            at = f", at {shown.context}" if shown.context else ""
            return [f"{shown.model} becomes {cheaper} than {shown.rival} {getattr(shown, measure).where()}{at}.{more}"]
    return []


def crossover_section(found: Sequence[Crossover]) -> list[Block]:
    columns: Columns[Crossover] = {
        "Model": lambda each: each.model,
        "Overtakes": lambda each: each.rival,
        "At": lambda each: each.context or MISSING,
        "By macs": lambda each: str(each.by_macs),
        "By the clock": lambda each: sentences(str(each.by_clock), CROSSES if each.crosses_rounds else ""),
        "By memory": lambda each: str(each.by_memory),
    }
    caption = sentences(
        "Where the first model becomes the cheaper one as T grows. By the clock, a model is cheaper only beyond "
        "its 95% interval, and by peak memory only by over 1%.",
        CROSSING_NOTE if any(each.crosses_rounds for each in found) else "",
    )
    return section("Crossovers", table_of("crossovers", found, columns, caption))
