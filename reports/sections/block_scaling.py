"""What a temporal block and its rivals add to their baselines, as T and N grow.

T is the frames in a clip, and N the patches in a frame. `along` names one of those axes: "frames" or "size".
"""

import textwrap
from collections.abc import Sequence
from dataclasses import replace

from matplotlib.artist import Artist
from matplotlib.axes import Axes as Panel
from matplotlib.figure import Figure as Canvas

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import Metric
from framecost.reports.data.comparing import macs_over_baseline
from framecost.reports.data.figures import Figure, change
from framecost.reports.data.naming import Axes, group
from framecost.reports.data.words import distinct, sentences
from framecost.reports.formats.document import Block, Plot, Table, section
from framecost.reports.formats.plots import (
    COLOURS,
    GUIDE_GREY,
    Line,
    draw_lines,
    is_narrow,
    log_x,
    make_room,
    signed_percent_ticks,
)
from framecost.reports.sections import provenance
from framecost.reports.sections.scaling import AXIS_LABELS, SYMBOLS, draw_ticks, position
from framecost.reports.sections.tables import pivot

# A figure with more lines than this shows the first of them, and blocks come first.
_MOST_LINES = 16
# Up to this many blocks each get a finding.
_MOST_FINDINGS = 3
# The width of the piece of line that stands before each name in the legend, with its gaps.
_HANDLE_CHARACTERS = 8


class _Added(Metric):
    """What a row adds to its baseline's time or macs, in percent."""

    def _ratio(self, record: Record) -> float | None:
        return record.latency_ratio if self.timed else macs_over_baseline(record)

    def figure(self, record: Record, *, with_cause: bool = False) -> Figure:
        ratio = self._ratio(record)
        if ratio is None:
            return Figure(None, absence=self._cause_of_absence(record) if with_cause else "")
        interval = None
        if self.timed and record.ratio_interval is not None:
            low, high = record.ratio_interval
            interval = (100 * (low - 1), 100 * (high - 1))
        return Figure(100 * (ratio - 1), self.kind, interval)

    def with_marks(self, record: Record, *, with_cause: bool = True) -> str:
        ratio = self._ratio(record)
        if ratio is None:
            return str(self.figure(record, with_cause=with_cause))
        return cells.added_time(record) + cells.latency_marks(record) if self.timed else change(ratio)


_ADDED_TIME = _Added("latency_ratio", "Added time", "timed")
_ADDED_MACS = _Added("extra_macs", "Added macs", "counted")


def _known(records: Sequence[Record], metric: Metric) -> list[Record]:
    return [record for record in records if metric.of(record) is not None]


def _point(record: Record, along: str, metric: Metric) -> tuple[float, float, float, float]:
    """A row's T or N, what it adds, and the two ends of that amount's interval."""
    added = metric.figure(record)
    assert added.value is not None
    low, high = (added.value, added.value) if added.interval is None else added.interval
    return position(record, along), added.value, low, high


class BlockScaling:
    """The figure, the tables and the findings of a sweep that has a temporal block, and varies T or N.

    `metrics` is empty for any other sweep, and all the parts are then empty too.
    """

    def __init__(self, records: Sequence[Record], axes: Axes, swept: Sequence[str]) -> None:
        self._axes = axes
        self._swept = swept
        compared = [record for record in records if record.baseline and not cells.is_baseline(record)]
        self._rows = sorted(compared, key=lambda record: not record.is_block())
        self._baselines = distinct(map(cells.baseline, self._rows))
        self.metrics: list[Metric] = []
        if swept and any(record.is_block() for record in compared):
            self.metrics = [metric for metric in (_ADDED_TIME, _ADDED_MACS) if _known(compared, metric)]

    def _line_name(self, record: Record) -> str:
        """A row's name without its T and N. It also names the baseline, unless all the rows have the same."""
        name = self._axes.name(record, *self._swept)
        return name if cells.baseline(record) == self._baselines else f"{name}, over {cells.baseline(record)}"

    def _rows_along(self, along: str) -> list[Record]:
        """The rows to draw against one axis, in its order. If the other axis was swept too, it is held at one value.

        That value is the largest at which a block was measured, where a difference is least lost in overheads.
        """
        rows = self._rows
        for other in self._swept:
            if other != along:
                measured = _known(rows, self.metrics[0])
                blocks = [record for record in measured if record.is_block()]
                largest = max(position(record, other) for record in blocks or measured)
                rows = [record for record in rows if position(record, other) == largest]
        return sorted(rows, key=lambda record: position(record, along))

    def _held(self, along: str) -> str:
        """The value at which the other axis is held, as in "N=196". It is empty if only one axis was swept."""
        return self._axes.describe(self._rows_along(along)[0], [axis for axis in self._swept if axis != along])

    def _draw_panel(self, panel: Panel, along: str, metric: Metric) -> None:
        rows_by_name = group(_known(self._rows_along(along), metric), self._line_name)
        # Every panel gets the same lines in the same order, even empty ones, so that they share their markers.
        lines = []
        for name, members in list(group(self._rows, self._line_name).items())[:_MOST_LINES]:
            shown = rows_by_name.get(name, [])
            points = [_point(record, along, metric) for record in shown]
            lines.append(Line(name + cells.caveats(members) + cells.other_marks(*members), members[0], points))
            slow = [_point(record, along, metric) for record in shown if metric.timed and record.slow_kernel]
            for x, y, _, _ in slow:
                panel.plot(x, y, "x", color=COLOURS["vermilion"], markersize=8, zorder=3, label="On a slow kernel")
        panel.axhline(0, color=GUIDE_GREY, linewidth=0.8)
        draw_lines(panel, lines)
        signed_percent_ticks(panel.yaxis)
        panel.grid()
        log_x(panel, AXIS_LABELS[along], f"{metric.title} ({'measured' if metric.timed else 'counted'})")
        draw_ticks(panel, self._rows, along)

    def _draw(self, canvas: Canvas) -> None:
        """Draw a row of panels for time and one for macs, with a column for T and one for N, over one legend."""
        panels = canvas.subplots(len(self.metrics), len(self._swept), sharex="col", sharey="row", squeeze=False)
        legend: dict[str, Artist] = {}
        for row, metric in enumerate(self.metrics):
            for column, along in enumerate(self._swept):
                panel = panels[row, column]
                self._draw_panel(panel, along, metric)
                panel.label_outer()
                handles, labels = panel.get_legend_handles_labels()
                legend.update(zip(labels, handles, strict=True))
        for panel, along in zip(panels[0], self._swept, strict=True):
            if held := self._held(along):
                panel.set_title(f"At {held}")
        characters_in_a_line = 56 if is_narrow(canvas) else 96
        names = [textwrap.fill(name, characters_in_a_line - _HANDLE_CHARACTERS) for name in legend]
        columns = max(1, characters_in_a_line // (max(map(len, names), default=0) + _HANDLE_CHARACTERS))
        legend_lines = sum(1 + name.count("\n") for name in names) / columns
        make_room(canvas, lines=6 + 11 * len(self.metrics) + 1.2 * legend_lines, exactly=True)
        canvas.legend(legend.values(), names, loc="outside lower center", ncols=columns)

    def tables(self) -> list[Table]:
        """A table of added time and one of added macs, with a column for each T, or else for each N."""
        tables = []
        for metric in self.metrics:
            name = "added-time" if metric.timed else "added-macs"
            table = pivot(name, self._rows, self._axes, metric, rows=["model"], columns=self._swept[:1])
            caption = f"{metric.title} over {self._baselines} on the same input"
            notes = ""
            if metric.timed:
                caption += f", with its 95% interval, at {provenance.conditions(self._rows)}"
                flow_note = "Added time leaves out optical flow." if any(map(cells.reads_flow, self._rows)) else ""
                notes = sentences(flow_note, provenance.mark_notes(self._rows))
            tables.append(replace(table, caption=f"{caption}.", notes=notes))
        return tables

    def section(self) -> list[Block]:
        if not self.metrics:
            return []
        line_count = len(group(self._rows, self._line_name))
        caption = sentences(
            f"What each model adds to {self._baselines} on the same input. A point below zero is a saving.",
            "Bars are 95% intervals." if self.metrics[0].timed else "",
            f"The figure shows {_MOST_LINES} of {line_count} lines." if line_count > _MOST_LINES else "",
        )
        plot = Plot("added-by-block", "What the block and its rivals add to their baselines", self._draw, caption)
        return section("What the block adds", plot, *self.tables())

    def findings(self) -> list[str]:
        """Say what each block adds at the two ends of the first swept axis: in time, or else in macs."""
        if not self.metrics:
            return []
        along = self._swept[0]
        blocks = [record for record in self._rows_along(along) if record.is_block()]
        held = self._held(along)
        opening = f"At {held}, " if held else ""
        lines = []
        for series in group(blocks, self._line_name).values():
            timed = list(filter(cells.ratio_can_be_explained, _known(series, _ADDED_TIME)))
            metric = _ADDED_TIME if timed else _ADDED_MACS
            usable = timed or _known(series, _ADDED_MACS)
            if not usable:
                continue
            first = usable[0]
            amounts = [
                f"{metric.with_marks(record)} at {SYMBOLS[along]}={position(record, along):g}"
                for record in (first, usable[-1])
            ]
            name = self._axes.name(first, *self._swept)
            quantity = "time" if timed else "macs"
            lines.append(
                f"{opening}{name} changes the {quantity} of {cells.baseline(first)} by {distinct(amounts, ', and ')}."
            )
        return lines[:_MOST_FINDINGS]
