"""Write names beside the lines or the points of a plot, in place of a legend, so that they do not overlap.

A leader is the thin line that joins a name to its data.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from framecost.reports.formats.plots import GUIDE_GREY, LINE_SPACING, POINTS_PER_INCH, is_narrow, make_room, plot_text

# The orders in which textalloc tries to place the names. None is the order as given, and a number seeds a shuffle.
_PLACEMENT_ORDERS = (None, 0, 1, 2, 3)
# A point's name has the point's colour multiplied by this, because light colours are hard to read as text.
_TEXT_BRIGHTNESS = 0.65
# A dotted leader without an arrowhead. It starts at the middle of the name's left edge, and stops short of the data.
_LINE_LEADER = {
    "arrowstyle": "-",
    "color": GUIDE_GREY,
    "linewidth": 0.5,
    "linestyle": ":",
    "relpos": (0, 0.5),
    "shrinkA": 0,
    "shrinkB": 4,
}

Array = np.ndarray[Any, Any]


def _lay_out(figure: Figure) -> None:
    """Give the axes their final size. Running only the layout engine is quicker than drawing the figure."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)


def _without_overlap(wanted_centres: Array, heights: Array) -> Array:
    """Move a stack of labels as little as possible so that none overlap. All values are fractions of the axes' height.

    The labels are given from the bottom up.
    """
    from scipy.optimize import isotonic_regression

    # These would be the centres if the labels were stacked from 0 with no gaps. The labels do not overlap as long as
    # each one is lifted from there by at least as much as the label below it. Isotonic regression finds the rising
    # lifts that are nearest to the wanted ones.
    stacked_centres = np.cumsum(heights) - heights / 2
    lifts = isotonic_regression(wanted_centres - stacked_centres).x
    free_height = max(0, 1 - heights.sum())
    centres: Array = stacked_centres + lifts.clip(0, free_height)
    return centres


def label_lines(figure: Figure, axes: Axes, ends: Sequence[tuple[float, float, str]]) -> None:
    """Write each line's name to the right of the axes, as near to the line's end as the other names allow.

    Each of the `ends` is the x and y of a line's last point, and its name.
    """
    ends = sorted(ends, key=lambda end: end[1])
    end_points = [(x, y) for x, y, _ in ends]
    names = [plot_text(name, width=22 if is_narrow(figure) else 32) for _, _, name in ends]
    # A name that wraps gets 0.6 lines more than it needs, to set it off from its neighbours.
    text_lines = np.array([1.6 + name.count("\n") if "\n" in name else 1 for name in names])
    make_room(figure, lines=max(19, 1.1 * text_lines.sum() + 5))
    # The names' widths decide the size of the axes. So the names are written first, and moved up or down afterwards.
    labels = [
        axes.annotate(name, point, xytext=(1.05, 0.5), textcoords="axes fraction", va="center", arrowprops=_LINE_LEADER)
        for name, point in zip(names, end_points, strict=True)
    ]
    _lay_out(figure)
    heights_in_pixels = text_lines * LINE_SPACING * rcParams["font.size"] / POINTS_PER_INCH * figure.dpi
    data_to_axes_fraction = axes.transData + axes.transAxes.inverted()
    wanted_centres = data_to_axes_fraction.transform(end_points)[:, 1]
    centres = _without_overlap(wanted_centres, heights_in_pixels / axes.bbox.height)
    for label, y in zip(labels, centres, strict=True):
        label.set_y(y)


def _drawn_paths(axes: Axes) -> list[Array]:
    """The x and y of the vertices of each line on the axes, including the vertical lines that show intervals."""
    paths = []
    for line in axes.lines:
        if line.get_linestyle() != "None" and np.size(line.get_xdata()) > 1:
            paths.append(np.asarray(line.get_path().vertices))
    for collection in axes.collections:
        if isinstance(collection, LineCollection):
            paths += collection.get_segments()
    return paths


def _points_crossed(leader: Line2D, centres: Array, radius: float) -> int:
    """Count the points besides its own that a leader runs through. The points' centres and radius are in pixels."""
    label_end, point_end = leader.get_transform().transform(leader.get_xydata())
    # From here on, positions are relative to the leader's own point.
    direction = label_end - point_end
    offsets = centres - point_end
    other_points = offsets[np.hypot(*offsets.T) > 1.5 * radius]
    squared_length = direction @ direction
    if squared_length == 0:
        return 0
    # Projecting a point onto the leader gives the spot on the leader that is nearest to it.
    fractions_along = np.clip(other_points @ direction / squared_length, 0, 1)
    nearest_spots = np.outer(fractions_along, direction)
    distances = np.hypot(*(other_points - nearest_spots).T)
    return int((distances < radius).sum())


def _collisions(texts: Sequence[Text], leaders: Sequence[Line2D], centres: Array, radius: float) -> int:
    """Score one placement of the names, where 0 is perfect. The points' centres and radius are in pixels."""
    boxes = [text.get_window_extent() for text in texts]
    covered = sum(box.count_contains(centres) for box in boxes)
    # A name that stands right beside a point reads as that point's name. So does one whose leader crosses the point.
    touched = sum(box.padded(2 * radius).count_contains(centres) for box in boxes)
    crossed = sum(_points_crossed(leader, centres, radius) for leader in leaders)
    return covered + touched + crossed


def label_points(
    figure: Figure, axes: Axes, points: Sequence[tuple[float, float, str]], colours: Sequence[str] = ()
) -> None:
    """Write each point's name where it covers no other point or name. Each of the `points` is an x, a y and a name.

    This freezes the figure's layout and limits, so call it last.
    """
    import textalloc

    xs, ys, names = zip(*points, strict=True)
    paths = _drawn_paths(axes)
    if not colours:
        colours = ["black"] * len(points)
    text_colours = [to_hex(_TEXT_BRIGHTNESS * np.array(to_rgb(colour))) for colour in colours]
    axes.autoscale(False)
    _lay_out(figure)
    figure.set_layout_engine("none")
    marker_radius = 0.5 * rcParams["lines.markersize"] * figure.dpi / POINTS_PER_INCH
    # textalloc keeps the names off the given scatter points and lines. Its distances are fractions of the axes.
    place_names = partial(
        textalloc.allocate,
        axes,
        xs,
        ys,
        [plot_text(name, width=24 if is_narrow(figure) else 36) for name in names],
        x_scatter=xs,
        y_scatter=ys,
        scatter_sizes=[marker_radius] * len(xs),
        x_lines=[path[:, 0] for path in paths] if paths else None,
        y_lines=[path[:, 1] for path in paths] if paths else None,
        textsize=rcParams["font.size"] - 1,
        margin=0.003,
        min_distance=0.022,
        max_distance=0.45,
        nbr_candidates=2000,
        avoid_label_lines_overlap=True,
        textcolor=text_colours,
        linecolor=text_colours,
        linewidth=0.5,
    )

    # textalloc may let a leader cross a point, and may put the last names on top of one. Another order of the names
    # can avoid that, so several orders are drawn, and all but the best are then removed.
    centres = axes.transData.transform(np.column_stack([xs, ys]))
    placements = []
    for order in _PLACEMENT_ORDERS:
        *_, texts, leaders = place_names(priority_strategy=order)
        texts = [text for text in texts if text is not None]
        leaders = [leader for leader in leaders if leader is not None]
        collisions = _collisions(texts, leaders, centres, marker_radius)
        placements.append((collisions, [*texts, *leaders]))
        if collisions == 0:
            break
    _, *rejected = sorted(placements, key=lambda placement: placement[0])
    for _, artists in rejected:
        for artist in artists:
            artist.remove()
