"""Accuracy against the cost of a video, with its Pareto front. The accuracies are measured, or supplied."""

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
    record: Record
    accuracy: float
    interval: Interval | None = None


def video_ms(record: Record) -> float | None:
    if "flow" in record.doubts:
        return None
    return record.latency_ms and record.with_flow(record.latency_ms) * cells.views_per_video(record) / record.batch


def video_gmacs(record: Record) -> float | None:
    return record.macs and (record.macs + (record.flow_macs or 0)) * cells.views_per_video(record) / record.batch / 1e9


class Cost(NamedTuple):
    plot: str
    noun: str
    title: str
    of: Callable[[Record], float | None]

    def is_bound(self, record: Record) -> bool:
        return self.of is video_gmacs and bool(record.uncounted)


_COSTS = (
    Cost("accuracy-against-cost", "macs", "GMACs per video", video_gmacs),
    Cost("accuracy-against-time", "median time", "Time per video, ms", video_ms),
)


def pareto_front(points: Sequence[tuple[float, float]]) -> list[int]:
    """The positions of the (cost, accuracy) points that no other beats in one and equals in the other, by cost."""
    front: list[int] = []
    for at in sorted(range(len(points)), key=lambda at: (points[at][0], -points[at][1])):
        if not front or points[at][1] > points[front[-1]][1] or points[at] == points[front[-1]]:
            front.append(at)
    return front


def _front(scored: Sequence[Scored], cost: Cost) -> list[Scored]:
    sure = [each for each in scored if cost.of(each.record) and not cost.is_bound(each.record)]
    return [sure[at] for at in pareto_front([(cost.of(each.record) or 0, each.accuracy) for each in sure])]


def _draw(scored: Sequence[Scored], cost: Cost, title: str, figure: Figure) -> None:
    make_room(figure, 16 + 0.9 * len(scored))
    axes, front, points = figure.subplots(), _front(scored, cost), []
    for each in scored:
        x, shade = cost.of(each.record) or 0, colour(each.record)
        if each.interval:
            axes.vlines(x, *each.interval, shade, lw=0.7, alpha=0.5)
        axes.plot(x, each.accuracy, "o", color=shade, mfc=None if each in front else "white", zorder=3)
        points.append((x, each.accuracy, row_name(each.record) + (" (≥)" if cost.is_bound(each.record) else "")))
    if len(front) > 1:
        xs, ys = [cost.of(each.record) or 0 for each in front], [each.accuracy for each in front]
        axes.plot(xs, ys, drawstyle="steps-post", color=GUIDE_GREY, ls="--")
    axes.set_title("Filled points are on the Pareto front", size="small", loc="left")
    axes.margins(x=0.25, y=0.15)
    log_x(axes, f"{cost.title} (derived)", title)
    axes.grid()
    label_points(figure, axes, points, [colour(each.record) for each in scored])


def accuracy_plots(scored: Sequence[Scored], title: str) -> list[Plot]:
    costed = {cost: [each for each in scored if cost.of(each.record)] for cost in _COSTS}
    return [
        Plot(cost.plot, f"{title} against {cost.noun}, with the Pareto front", partial(_draw, shown, cost, title))
        for cost, shown in costed.items()
        if shown
    ]


def front_findings(scored: Sequence[Scored]) -> list[str]:
    fronts = {cost.noun: [row_name(each.record) for each in _front(scored, cost)] for cost in _COSTS}
    by_macs, by_time = (names and listed(names, 5) for names in fronts.values())
    if len(scored) < 2 or not (by_macs or by_time):
        return []
    if not (by_macs and by_time) or set(fronts["macs"]) == set(fronts["median time"]):
        costs = " and ".join(noun for noun, names in fronts.items() if names)
        return [f"On the Pareto front of accuracy against {costs}: {by_macs or by_time}."]
    return [f"On the Pareto front of accuracy against macs: {by_macs}. Against median time: {by_time}."]


def supplied(records: Sequence[Record]) -> list[Scored]:
    return [Scored(record, record.accuracy) for record in records if record.accuracy is not None]


def accuracy_section(scored: Sequence[Scored]) -> list[Block]:
    plots = accuracy_plots(scored, "Accuracy (supplied)")
    note = "The accuracies were supplied, and not measured. A video's cost is one view's times the views."
    return [Heading("Accuracy against cost"), note, *plots] if plots else []
