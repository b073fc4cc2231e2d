"""Names that stand beside the data of a plot."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from framecost.reports.formats.plots import GUIDE_GREY, is_narrow, make_room, plot_text

# As given, and then shuffled with these seeds.
_LABEL_ORDERS = (None, 0, 1, 2, 3)


def label_lines(figure: Figure, axes: Axes, ends: Sequence[tuple[float, float, str]]) -> None:
    """Write each line's name to the right of the axes, as near to its end as the others allow."""
    from scipy.optimize import isotonic_regression

    ends = sorted(ends, key=lambda end: end[1])
    names = [plot_text(name, 22 if is_narrow(figure) else 32) for *_, name in ends]
    # A gap sets a name of several lines off from its neighbours.
    lines = np.array([1.6 + name.count("\n") if "\n" in name else 1 for name in names])
    make_room(figure, max(19, 1.1 * lines.sum() + 5))
    leader = {
        "arrowstyle": "-",
        "color": GUIDE_GREY,
        "lw": 0.5,
        "ls": ":",
        "relpos": (0, 0.5),
        "shrinkA": 0,
        "shrinkB": 4,
    }
    place: dict[str, Any] = {"xytext": (1.05, 0.5), "textcoords": "axes fraction", "va": "center"}
    labels = [axes.annotate(name, end[:2], arrowprops=leader, **place) for name, end in zip(names, ends, strict=True)]
    _lay_out(figure)
    heights = lines * 1.25 * rcParams["font.size"] / 72 * figure.dpi / axes.bbox.height
    wanted = (axes.transData + axes.transAxes.inverted()).transform([end[:2] for end in ends])[:, 1]
    # Less the room that the labels below need, the places only have to be in order.
    below = np.cumsum(heights) - heights / 2
    places = isotonic_regression(wanted - below).x.clip(0, max(0, 1 - heights.sum())) + below
    for label, y in zip(labels, places, strict=True):
        label.set_y(y)


def _lay_out(figure: Figure) -> None:
    """Give the axes their final size, which is quicker than drawing them."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)


def label_points(
    figure: Figure, axes: Axes, points: Sequence[tuple[float, float, str]], colours: Sequence[str] = ()
) -> None:
    """Write each point's name, in a darker shade of its colour, where it covers no other. This fixes the layout."""
    import textalloc

    xs, ys, names = zip(*points, strict=True)
    lines = [line for line in axes.lines if line.get_linestyle() != "None" and np.size(line.get_xdata()) > 1]
    bars = [segment for collection in axes.collections for segment in getattr(collection, "get_segments", list)()]
    paths = [np.asarray(line.get_path().vertices) for line in lines] + bars
    inks = [to_hex(0.65 * np.array(to_rgb(colour))) for colour in colours or ["black"] * len(xs)]
    axes.autoscale(False)
    _lay_out(figure)
    figure.set_layout_engine("none")
    radius = 0.5 * rcParams["lines.markersize"] * figure.dpi / 72
    allocate = partial(
        textalloc.allocate,
        axes,
        xs,
        ys,
        [plot_text(name, 24 if is_narrow(figure) else 36) for name in names],
        x_scatter=xs,
        y_scatter=ys,
        scatter_sizes=[radius] * len(xs),
        x_lines=[path[:, 0] for path in paths] or None,
        y_lines=[path[:, 1] for path in paths] or None,
        textsize=rcParams["font.size"] - 1,
        margin=0.003,
        min_distance=0.022,
        max_distance=0.45,
        nbr_candidates=2000,
        avoid_label_lines_overlap=True,
        textcolor=inks,
        linecolor=inks,
        linewidth=0.5,
    )
    # textalloc lets a leader cross a point, and the last labels cover one. Placing them in another order may not.
    spots, tries = axes.transData.transform(np.column_stack([xs, ys])), []
    for order in _LABEL_ORDERS:
        *_, texts, leaders = allocate(priority_strategy=order)
        drawn = [artist for artist in (*texts, *leaders) if artist]
        covered = sum(text.get_window_extent().count_contains(spots) for text in texts if text)
        # A name that stands right beside a point reads as that point's.
        touched = sum(text.get_window_extent().padded(2 * radius).count_contains(spots) for text in texts if text)
        crossed = sum(_points_crossed(leader, spots, radius) for leader in leaders if leader)
        tries.append((covered + touched + crossed, drawn))
        if not tries[-1][0]:
            break
    for _, drawn in sorted(tries, key=lambda each: each[0])[1:]:
        for artist in drawn:
            artist.remove()


def _points_crossed(leader: Line2D, spots: np.ndarray[Any, Any], radius: float) -> int:
    """How many points besides its own a leader runs through, and so seems to name. All is in pixels."""
    label, own = leader.get_transform().transform(leader.get_xydata())
    others, way = spots[np.hypot(*(spots - own).T) > 1.5 * radius] - own, label - own
    nearest = np.outer(np.clip(others @ way / (way @ way or 1), 0, 1), way)
    return int((np.hypot(*(others - nearest).T) < radius).sum())
