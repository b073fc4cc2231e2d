"""The tables and plots of an ablation, which is one model measured at several values of its own options."""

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

# A plot with more lines than this cannot be read, and is left out.
_MOST_LINES = 16
# Only the first so many models get a section.
_MOST_MODELS = 4


class Ablation(NamedTuple):
    """One model's records, and its options that vary among them. The first option is the one with the most values."""

    records: Sequence[Record]
    options: Sequence[str]

    def title(self) -> str:
        return f"Ablation of {model_name(self.records[0])} over {listed(self.options, 6)}"

    def metric(self) -> Metric:
        """Choose the figure to show.

        A ratio to the baseline is more precise than a latency. But ratios can be compared only if all rows have the
        same baseline, so otherwise this is the latency, or the macs if nothing was timed.
        """
        measured = [record for record in self.records if record.status == "ok"]
        baselines = {
            (record.baseline, record.backbone, cells.shape(record), record.threads, record.runtime, record.dtype)
            for record in measured
        }
        if len(baselines) == 1 and all(record.latency_ratio for record in measured):
            return RATIO
        return main_metric(measured)


def ablations(records: Sequence[Record], axes: Axes) -> list[Ablation]:
    """Find the models whose records differ in at least one of the model's own options."""
    model_ablations = []
    for name, members in group(records, model_name).items():
        value_counts = {option: len({value(record, option) for record in members}) for option in axes.varied[name]}
        if value_counts:
            options = sorted(value_counts, key=value_counts.__getitem__, reverse=True)
            model_ablations.append(Ablation(members, options))
    return model_ablations[:_MOST_MODELS]


def _draw(ablation: Ablation, series: dict[str, list[Record]], figure: Figure) -> None:
    """Plot the ablation's metric against its first option, with a line for each of the named `series`."""
    x_option = ablation.options[0]
    metric = ablation.metric()
    axes = figure.subplots()
    records = [record for members in series.values() for record in members]
    values_with_intervals = figures_by_record_id(records, metric)
    # An option's values need not be numbers, so each value gets an evenly spaced tick.
    in_order = sorted(records, key=lambda record: rank(record, x_option))
    tick_labels = list(dict.fromkeys(str(value(record, x_option)) for record in in_order))

    lines = []
    for name, members in series.items():
        points = []
        for record in members:
            x = tick_labels.index(str(value(record, x_option)))
            points.append((x, *values_with_intervals[id(record)]))
        label = (name or model_name(members[0])) + cells.caveats(members)
        lines.append(Line(label, members[0], sorted(points)))
    line_ends = draw_lines(axes, lines)

    y_label = f"Time over {cells.baseline(records[0])}'s" if metric is RATIO else metric.title
    if metric.timed and any(record.drift_factor for record in records):
        y_label += ", corrected for drift"
    axes.set(xlabel=plot_text(x_option), ylabel=plot_text(y_label, width=30))
    axes.set_xticks(range(len(tick_labels)), [plot_text(label, width=12) for label in tick_labels])
    axes.set_ylim(bottom=None if metric is RATIO else 0)
    axes.grid(axis="y")
    label_lines(figure, axes, line_ends)


def _option_cell(option: str, record: Record) -> str:
    return exact(value(record, option))


def paper_tables(records: Sequence[Record], axes: Axes, model_ablations: Sequence[Ablation]) -> list[Table]:
    """Make the table that a paper prints, with a row for each combination of options.

    The list is empty if the records also differ in an axis that all models share, such as the frames.
    """
    if axes.shared or not model_ablations:
        return []
    is_timed = any(record.latency_ms for record in records)

    def gmacs(record: Record) -> str:
        # A failed row gives its status in the column of latencies. Without that column, the status goes here.
        return cells.all_arithmetic(record) if is_timed or record.status == "ok" else record.status

    columns: Columns[Record] = {"Model": model_name}
    for option in axes.of_models:
        columns[option] = partial(_option_cell, option)
    columns["Params (M)"] = PARAMS
    columns["GMACs"] = gmacs
    if is_timed:
        columns["Latency (ms)"] = LATENCY.with_marks
    columns["Added time"] = cells.added_time
    columns["Accuracy (supplied)"] = cells.accuracy
    titles = [f"{ablation.title()}." for ablation in model_ablations]
    caption = sentences(*titles, f"At {provenance.conditions(records)}.")
    notes = provenance.time_notes(records) if is_timed else ""
    return [table_of("ablation", records, columns, caption, notes=notes).without_empty_columns()]


def ablation_section(model_ablations: Sequence[Ablation]) -> list[Block]:
    """Give each ablation a heading, a table with a column for each value of its first option, and a plot."""
    blocks: list[Block] = []
    for index, ablation in enumerate(model_ablations, 1):
        name = f"ablation-{index}"
        title = ablation.title()
        metric = ablation.metric()
        axes = Axes(ablation.records)
        first_option, *other_options = ablation.options
        table = pivot(name, ablation.records, axes, metric, rows=["model", *other_options], columns=[first_option])
        blocks += [Heading(title), replace(table, caption=f"{title}. {table.caption}")]

        with_figure = [record for record in ablation.records if metric.of(record)]
        series = group(with_figure, partial(axes.describe, axes=[*other_options, *axes.shared]))
        if 0 < len(series) <= _MOST_LINES:
            caption = f"{title}." if metric is MACS else f"{title}, with 95% intervals."
            blocks.append(Plot(name, title, partial(_draw, ablation, series), caption))
    return blocks
