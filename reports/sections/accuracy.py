"""Accuracy against the cost of a video, with its Pareto front. The accuracies are measured, or supplied by the user."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

from framecost.bench.records.measurement import Interval
from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.naming import row_name
from framecost.reports.data.words import listed
from framecost.reports.formats.document import Block, Heading, Plot
from framecost.reports.formats.labels import label_points
from framecost.reports.formats.plots import GUIDE_GREY, colour, log_x, make_room


class Scored(NamedTuple):
    """A record with its accuracy. Only a measured accuracy has an interval."""

    record: Record
    accuracy: float
    interval: Interval | None = None


def video_ms(record: Record) -> float | None:
    """The time for all the views (clips × crops) of one video, with any optical flow. None if a part is unknown."""
    if record.latency_ms is None or "flow" in record.doubts:
        return None
    return record.with_flow(record.latency_ms) * cells.views_per_video(record) / record.batch


def video_gmacs(record: Record) -> float | None:
    """The GMACs for all the views of one video, with any that were counted for optical flow."""
    if record.macs is None or record.macs == 0:
        return record.macs
    macs = record.macs if record.flow_macs is None else record.macs + record.flow_macs
    return macs * cells.views_per_video(record) / record.batch / 1e9


class Cost(NamedTuple):
    """A measure of a video's cost. `noun` names it in a sentence, and `of` reads it from a record."""

    plot_name: str
    noun: str
    axis_label: str
    of: Callable[[Record], float | None]

    def is_lower_bound(self, record: Record) -> bool:
        """Whether the cost is in macs, and the count leaves out some of the record's operators."""
        return self.of is video_gmacs and bool(record.uncounted)


_MACS = Cost("accuracy-against-cost", "macs", "GMACs per video", video_gmacs)
_TIME = Cost("accuracy-against-time", "median time", "Time per video, ms", video_ms)


class _Point(NamedTuple):
    cost: float
    scored: Scored


def pareto_front(points: Sequence[tuple[float, float]]) -> list[int]:
    """The indices of the (cost, accuracy) points on the Pareto front, from the cheapest on.

    A point is off the front if another point is better in one of the two, and no worse in the other.
    """
    front: list[int] = []
    cheapest_first = sorted(range(len(points)), key=lambda index: (points[index][0], -points[index][1]))
    for index in cheapest_first:
        if not front or points[index][1] > points[front[-1]][1] or points[index] == points[front[-1]]:
            front.append(index)
    return front


def _points(rows: Sequence[Scored], cost: Cost) -> list[_Point]:
    """Pair each row with its cost. A row whose cost is unknown or zero is left out."""
    points = []
    for row in rows:
        if amount := cost.of(row.record):
            points.append(_Point(amount, row))
    return points


def _front(rows: Sequence[Scored], cost: Cost) -> list[_Point]:
    """The Pareto front among the rows whose cost is known in full."""
    points = [point for point in _points(rows, cost) if not cost.is_lower_bound(point.scored.record)]
    indices = pareto_front([(point.cost, point.scored.accuracy) for point in points])
    return [points[index] for index in indices]


def _draw(rows: Sequence[Scored], cost: Cost, y_label: str, figure: Figure) -> None:
    make_room(figure, lines=16 + 0.9 * len(rows))
    axes = figure.subplots()
    front = _front(rows, cost)
    labels = []
    for point in _points(rows, cost):
        record, accuracy, interval = point.scored
        model_colour = colour(record)
        if interval:
            axes.vlines(point.cost, *interval, model_colour, linewidth=0.7, alpha=0.5)
        fill = None if point in front else "white"
        axes.plot(point.cost, accuracy, "o", color=model_colour, markerfacecolor=fill, zorder=3)
        name = row_name(record) + (" (≥)" if cost.is_lower_bound(record) else "")
        labels.append((point.cost, accuracy, name))
    if len(front) > 1:
        costs = [point.cost for point in front]
        accuracies = [point.scored.accuracy for point in front]
        axes.plot(costs, accuracies, drawstyle="steps-post", color=GUIDE_GREY, linestyle="--")
    axes.set_title("Filled points are on the Pareto front", size="small", loc="left")
    axes.margins(x=0.25, y=0.15)
    log_x(axes, f"{cost.axis_label} (derived)", y_label)
    axes.grid()
    label_points(figure, axes, labels, [colour(row.record) for row in rows])


def accuracy_plots(rows: Sequence[Scored], y_label: str) -> list[Plot]:
    """Plot accuracy against macs and against time, where at least one row has that cost."""
    plots = []
    for cost in (_MACS, _TIME):
        if with_cost := [row for row in rows if cost.of(row.record)]:
            description = f"{y_label} against {cost.noun}, with the Pareto front"
            plots.append(Plot(cost.plot_name, description, partial(_draw, with_cost, cost, y_label)))
    return plots


def front_findings(rows: Sequence[Scored]) -> list[str]:
    """Name the rows on the Pareto front against macs, and on the front against time if that has other rows."""
    if len(rows) < 2:
        return []
    by_macs = [row_name(point.scored.record) for point in _front(rows, _MACS)]
    by_time = []
    # One time that is not its model's own, as on a slow kernel, can change which of the other rows are on the front.
    if all(cells.can_be_explained(row.record) for row in rows):
        by_time = [row_name(point.scored.record) for point in _front(rows, _TIME)]
    opening = "On the Pareto front of accuracy against"
    if by_macs and by_time:
        if set(by_macs) == set(by_time):
            return [f"{opening} {_MACS.noun} and {_TIME.noun}: {listed(by_macs, 5)}."]
        return [f"{opening} {_MACS.noun}: {listed(by_macs, 5)}. Against {_TIME.noun}: {listed(by_time, 5)}."]
    if by_macs:
        return [f"{opening} {_MACS.noun}: {listed(by_macs, 5)}."]
    if by_time:
        return [f"{opening} {_TIME.noun}: {listed(by_time, 5)}."]
    return []


def supplied(records: Sequence[Record]) -> list[Scored]:
    """The records for which the user supplied an accuracy."""
    return [Scored(record, record.accuracy) for record in records if record.accuracy is not None]


def accuracy_section(rows: Sequence[Scored]) -> list[Block]:
    """The section that plots supplied accuracies against cost."""
    plots = accuracy_plots(rows, "Accuracy (supplied)")
    note = "The accuracies were supplied, and not measured. A video's cost is one view's times the views."
    return [Heading("Accuracy against cost"), note, *plots] if plots else []
