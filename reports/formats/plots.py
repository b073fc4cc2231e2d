"""What all plots share: their sizes, colours and axes, and labels that stand beside the data."""

import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import partial
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context, rcParams, rcParamsDefault
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from framecost.bench.records.record import Record
from framecost.reports.formats.document import Plot

# Okabe and Ito's palette, with Tol's wine in place of its faint yellow.
COLOURS = {
    "blue": "#0072B2",
    "orange": "#E69F00",
    "green": "#009E73",
    "vermilion": "#D55E00",
    "sky": "#56B4E9",
    "pink": "#CC79A7",
    "wine": "#882255",
    "grey": "#BBBBBB",
    "black": "#000000",
}
# By words in a registered name, so that stored results and new approaches need no more. The first match counts.
FAMILIES = {
    "optical flow": ("wine", "two-stream|flow"),
    "temporal shift": ("pink", "shift|tsm"),
    "recurrence": ("green", "lstm|gru|lrcn|state-space|mamba"),
    "attention": ("vermilion", "attention|former|vit|swin|videomae|jepa|non-local|token"),
    "fusion": ("orange", "fusion|karpathy"),
    "3D convolution": ("blue", "3d|2plus1d|slowfast"),
    "1D convolution": ("sky", "1d|adapter"),
    "pooling": ("grey", "pool|tsn"),
}
MARKERS = "osD^vP<X>*"
LEADER = "#999999"
# As given, and then shuffled with these seeds.
_LABEL_ORDERS = (None, 0, 1, 2, 3)
# Inches and points. A vector figure is drawn at the width of a paper's column, so its text is printed at this size.
COLUMN_WIDTH, _COLUMN_FONT = 3.25, 7
_SCREEN_WIDTH, _SCREEN_FONT = 7.2, 9.5
_STYLE: dict[str, Any] = {
    "pdf.fonttype": 42,
    "svg.fonttype": "path",
    "svg.hashsalt": "framecost",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
# Without a date, the same results give the same file.
_UNDATED: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


def picture(plot: Plot, suffix: str) -> bytes:
    """The plot as a file: png for a screen, and pdf or svg for a paper. The user's own style has no say."""
    width, font = (_SCREEN_WIDTH, _SCREEN_FONT) if suffix == "png" else (COLUMN_WIDTH, _COLUMN_FONT)
    style: Any = {key: rcParamsDefault[key] for key in rcParamsDefault if key != "backend"} | _STYLE
    style |= {"font.size": font, "lines.markersize": 0.62 * font, "lines.linewidth": font / 7}
    with rc_context(style), warnings.catch_warnings(), BytesIO() as file:
        # A name in a script that the font lacks is drawn as boxes, and the tables have it whole.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width, 0.62 * width), dpi=125, layout="constrained")
        plot.draw(figure)
        figure.savefig(file, format=suffix, metadata=_UNDATED[suffix])
        return file.getvalue()


def is_narrow(figure: Figure) -> bool:
    return figure.get_figwidth() <= COLUMN_WIDTH


def make_room(figure: Figure, lines: float, *, exactly: bool = False) -> None:
    """Make the figure at least so many lines of text high."""
    height = lines * 1.25 * rcParams["font.size"] / 72
    figure.set_figheight(height if exactly else max(height, figure.get_figheight()))


def plain(text: str, width: int = 0) -> str:
    """Wrap a label to `width`, and escape it: matplotlib reads $ as mathematics, and hides a leading _ from legends."""
    text = textwrap.fill(text, width, max_lines=4, placeholder="…") if width else text
    return ("\u200b" if text.startswith("_") else "") + text.replace("$", r"\$")


def family(record: Record) -> str | None:
    """The family that gives a model its colour. One from outside has none, since its name is the user's choice."""
    if record.is_outside():
        return None
    return next((name for name, (_, words) in FAMILIES.items() if re.search(words, record.model)), None)


def colour(record: Record) -> str:
    name = family(record)
    return COLOURS[FAMILIES[name][0] if name else "black"]


def nth_colour(index: int) -> str:
    """A colour for something that is no model."""
    return list(COLOURS.values())[index % len(COLOURS)]


def log_x(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xscale="log", xlabel=x_label, ylabel=y_label)
    _log_ticks(axes.xaxis, *axes.get_xlim())


def log_log(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(yscale="log")
    log_x(axes, x_label, y_label)
    _log_ticks(axes.yaxis, *axes.get_ylim())
    axes.grid()


def _log_ticks(axis: Axis, low: float, high: float) -> None:
    steps = (1,) if high / low > 300 else (1, 2, 5) if high / low > 6 else (1, 1.5, 2, 3, 4, 5, 7)
    axis.set_major_locator(LogLocator(subs=tuple(steps)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())


class Line(NamedTuple):
    """A line in the colour of `record`. Each point is x, y, and the two ends of y's interval."""

    name: str
    record: Record
    points: Sequence[tuple[float, float, float, float]]


def draw_lines(axes: Axes, lines: Sequence[Line]) -> list[tuple[float, float, str]]:
    """Draw the lines, with markers that tell those of one family apart. Returns their ends, for `label_lines`."""
    seen: Counter[str] = Counter()
    for _, record, points in lines:
        shade = colour(record)
        marker = MARKERS[seen[shade] % len(MARKERS)]
        seen[shade] += 1
        if points:
            x, y, low, high = np.transpose(points)
            errors = [y - low, high - y] if (high > low).any() else None
            axes.errorbar(x, y, errors, capsize=2, fillstyle="none", color=shade, marker=marker)
    return [(*points[-1][:2], name) for name, _, points in lines if points]


def label_lines(figure: Figure, axes: Axes, ends: Sequence[tuple[float, float, str]]) -> None:
    """Write each line's name to the right of the axes, as near to its end as the others allow."""
    from scipy.optimize import isotonic_regression

    ends = sorted(ends, key=lambda end: end[1])
    names = [plain(name, 22 if is_narrow(figure) else 32) for *_, name in ends]
    # A gap sets a name of several lines off from its neighbours.
    lines = np.array([1.6 + name.count("\n") if "\n" in name else 1 for name in names])
    make_room(figure, max(19, 1.1 * lines.sum() + 5))
    leader = {"arrowstyle": "-", "color": LEADER, "lw": 0.5, "ls": ":", "relpos": (0, 0.5), "shrinkA": 0, "shrinkB": 4}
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
        [plain(name, 24 if is_narrow(figure) else 36) for name in names],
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
