"""An ablation: one model at several values of its own options."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.comparing import Time, comparable, crosses_rounds, legend
from framecost.reports.data.families import looks
from framecost.reports.data.figures import LATENCY, METRICS, PARAMS, RATIO, Metric
from framecost.reports.data.grouping import Axes, caveats, group, rank, value
from framecost.reports.formats.document import Block, Heading, Plot, Table, table_of
from framecost.reports.formats.plots import label_lines, plain
from framecost.reports.sections import provenance
from framecost.reports.sections.pivot import pivot

_MOST_LINES, _MOST_MODELS = 16, 4


class Ablation(NamedTuple):
    """One model's records, and its options that vary among them. The first option is the one with the most values."""

    records: Sequence[Record]
    options: Sequence[str]

    def title(self) -> str:
        return f"Ablation of {cells.name(self.records[0])} over {cells.listed(self.options, 6)}"

    def metric(self) -> Metric:
        """The ratio to a baseline is finer than the latency, if all rows share that baseline."""
        done = [record for record in self.records if record.status == "ok"]
        one_baseline = len({(r.baseline, r.backbone, cells.shape(r), r.threads, r.runtime, r.dtype) for r in done}) == 1
        if one_baseline and all(record.latency_ratio for record in done):
            return RATIO
        return METRICS["latency_ms" if any(record.latency_ms for record in done) else "macs"]


def ablations(records: Sequence[Record], axes: Axes) -> list[Ablation]:
    found = []
    for members in group(records, cells.name).values():
        sizes = {axis: len({value(record, axis) for record in members}) for axis in axes.varied(members[0])}
        found += [Ablation(members, sorted(sizes, key=lambda axis: -sizes[axis]))] if sizes else []
    return found[:_MOST_MODELS]


def _amounts(records: Sequence[Record], metric: Metric) -> list[Time]:
    if metric.field == "latency_ratio":
        return [Time(r.latency_ratio or 0, *(r.ratio_interval or (0, 0))) for r in records]
    if metric.field == "latency_ms":
        times = {
            id(record): time
            for members in group(records, lambda record: (record.column, record.device)).values()
            for record, time in zip(members, comparable(members), strict=True)
        }
        return [times[id(record)] for record in records]
    return [Time(*[metric.of(record) or 0] * 3) for record in records]


def _draw(ablation: Ablation, lines: dict[str, list[Record]], figure: Figure) -> None:
    along, metric, axes = ablation.options[0], ablation.metric(), figure.subplots()
    shown = [record for members in lines.values() for record in members]
    amounts = dict(zip(map(id, shown), _amounts(shown, metric), strict=True))
    places = list(dict.fromkeys(str(value(r, along)) for r in sorted(shown, key=lambda r: rank(r, along))))
    ends = []
    for (name, members), look in zip(lines.items(), looks([first for first, *_ in lines.values()]), strict=True):
        points = sorted((places.index(str(value(record, along))), *amounts[id(record)]) for record in members)
        xs, ys = [x for x, *_ in points], [y for _, y, *_ in points]
        errors = [[y - low for _, y, low, _ in points], [high - y for _, y, _, high in points]]
        axes.errorbar(xs, ys, None if metric.field == "macs" else errors, capsize=2, mfc="white", **look)
        ends.append((xs[-1], ys[-1], (name or cells.name(members[0])) + caveats(members)))
    title = f"Time over {cells.baseline(shown[0])}'s" if metric.field == "latency_ratio" else metric.title
    title += ", corrected for drift" if metric.timed and crosses_rounds(shown) else ""
    axes.set(xlabel=plain(along), ylabel=plain(title, 30))
    axes.set_xticks(range(len(places)), [plain(place, 12) for place in places])
    axes.set_ylim(bottom=None if metric.field == "latency_ratio" else 0)
    axes.grid(axis="y")
    label_lines(figure, axes, ends)


def ablation_table(ablation: Ablation, number: int) -> Table:
    along, *others = ablation.options
    own = Axes(ablation.records)
    table = pivot(f"ablation-{number}", ablation.records, own, ablation.metric(), ["model", *others], [along])
    return replace(table, caption=f"{ablation.title()}. {table.caption}")


def paper_tables(records: Sequence[Record], axes: Axes, found: Sequence[Ablation]) -> list[Table]:
    """A row for each form and the few columns that a paper prints, if nothing but the models' options varies."""
    if axes.shared or not found:
        return []
    is_timed = any(record.latency_ms for record in records)
    columns: dict[str, Callable[[Record], str]] = {"Model": lambda r: cells.name(r)}
    columns |= {axis: lambda r, axis=axis: cells.exact(value(r, axis)) for axis in axes.own}
    columns |= {
        "Params (M)": PARAMS,
        "GMACs": lambda r: figures.all_arithmetic(r) if is_timed or r.status == "ok" else r.status,
        "Latency (ms)": LATENCY.with_marks if is_timed else lambda r: "",
        "Added time": cells.added_time,
        "Accuracy (supplied)": cells.accuracy,
    }
    caption = [*(f"{each.title()}." for each in found), f"At {provenance.conditions(records)}."]
    table = table_of("ablation", records, columns, " ".join(caption)).without_empty_columns()
    return [replace(table, notes=legend(records, ratios=True) if is_timed else "")]


def ablation_section(found: Sequence[Ablation]) -> list[Block]:
    blocks: list[Block] = []
    for number, ablation in enumerate(found, 1):
        known, own = [r for r in ablation.records if ablation.metric().of(r)], Axes(ablation.records)
        lines = group(known, partial(own.describe, axes=[*ablation.options[1:], *own.shared]))
        blocks += [Heading(ablation.title()), ablation_table(ablation, number)]
        if 0 < len(lines) <= _MOST_LINES:
            caption = f"{ablation.title()}{'' if ablation.metric().field == 'macs' else ', with 95% intervals'}."
            blocks.append(Plot(f"ablation-{number}", ablation.title(), partial(_draw, ablation, lines), caption))
    return blocks
