"""An ablation: one model at several values of its own options."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import LATENCY, MACS, PARAMS, RATIO, Metric, main_metric
from framecost.reports.data.comparing import figures_by_record_id
from framecost.reports.data.figures import exact
from framecost.reports.data.naming import Axes, group, model_name, rank, value
from framecost.reports.data.words import listed, sentences
from framecost.reports.formats.document import Block, Columns, Heading, Plot, Table, table_of
from framecost.reports.formats.labels import label_lines
from framecost.reports.formats.plots import Line, draw_lines, plot_text
from framecost.reports.sections import provenance
from framecost.reports.sections.tables import pivot

_MOST_LINES, _MOST_MODELS = 16, 4


class Ablation(NamedTuple):
    """One model's records, and its options that vary among them. The first option is the one with the most values."""

    records: Sequence[Record]
    options: Sequence[str]

    def title(self) -> str:
        return f"Ablation of {model_name(self.records[0])} over {listed(self.options, 6)}"

    def metric(self) -> Metric:
        """Choose the figure to show. A ratio is finer than a latency, but needs one baseline for all rows."""
        done = [record for record in self.records if record.status == "ok"]
        one_baseline = len({(r.baseline, r.backbone, cells.shape(r), r.threads, r.runtime, r.dtype) for r in done}) == 1
        if one_baseline and all(record.latency_ratio for record in done):
            return RATIO
        return main_metric(done)


def ablations(records: Sequence[Record], axes: Axes) -> list[Ablation]:
    found = []
    for name, members in group(records, model_name).items():
        sizes = {axis: len({value(record, axis) for record in members}) for axis in axes.varied[name]}
        found += [Ablation(members, sorted(sizes, key=lambda axis: -sizes[axis]))] if sizes else []
    return found[:_MOST_MODELS]


def _draw(ablation: Ablation, series: dict[str, list[Record]], figure: Figure) -> None:
    along, metric, axes = ablation.options[0], ablation.metric(), figure.subplots()
    shown = [record for members in series.values() for record in members]
    amounts, lines = figures_by_record_id(shown, metric), []
    places = list(dict.fromkeys(str(value(r, along)) for r in sorted(shown, key=lambda r: rank(r, along))))
    for name, members in series.items():
        points = sorted((places.index(str(value(record, along))), *amounts[id(record)]) for record in members)
        lines.append(Line((name or model_name(members[0])) + cells.caveats(members), members[0], points))
    ends = draw_lines(axes, lines)
    title = f"Time over {cells.baseline(shown[0])}'s" if metric is RATIO else metric.title
    title += ", corrected for drift" if metric.timed and any(record.drift_factor for record in shown) else ""
    axes.set(xlabel=plot_text(along), ylabel=plot_text(title, 30))
    axes.set_xticks(range(len(places)), [plot_text(place, 12) for place in places])
    axes.set_ylim(bottom=None if metric is RATIO else 0)
    axes.grid(axis="y")
    label_lines(figure, axes, ends)


def paper_tables(records: Sequence[Record], axes: Axes, found: Sequence[Ablation]) -> list[Table]:
    """Make the table that a paper prints, with a row for each form. There is none if more than the options varies."""
    if axes.shared or not found:
        return []
    is_timed = any(record.latency_ms for record in records)
    columns: Columns[Record] = {"Model": model_name}
    columns |= {axis: lambda r, axis=axis: exact(value(r, axis)) for axis in axes.of_models}
    columns |= {
        "Params (M)": PARAMS,
        "GMACs": lambda r: cells.all_arithmetic(r) if is_timed or r.status == "ok" else r.status,
        "Latency (ms)": LATENCY.with_marks if is_timed else lambda r: "",
        "Added time": cells.added_time,
        "Accuracy (supplied)": cells.accuracy,
    }
    caption = sentences(*(f"{each.title()}." for each in found), f"At {provenance.conditions(records)}.")
    notes = provenance.time_notes(records) if is_timed else ""
    return [table_of("ablation", records, columns, caption, notes=notes).without_empty_columns()]


def ablation_section(found: Sequence[Ablation]) -> list[Block]:
    blocks: list[Block] = []
    for index, ablation in enumerate(found, 1):
        name, title, metric = f"ablation-{index}", ablation.title(), ablation.metric()
        own, (along, *others) = Axes(ablation.records), ablation.options
        table = pivot(name, ablation.records, own, metric, ["model", *others], [along])
        blocks += [Heading(title), replace(table, caption=f"{title}. {table.caption}")]
        series = group(filter(metric.of, ablation.records), partial(own.describe, axes=[*others, *own.shared]))
        if 0 < len(series) <= _MOST_LINES:
            caption = f"{title}{'' if metric is MACS else ', with 95% intervals'}."
            blocks.append(Plot(name, title, partial(_draw, ablation, series), caption))
    return blocks
