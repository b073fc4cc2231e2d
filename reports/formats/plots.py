"""What all plots share: their sizes, colours and axes, and labels that stand beside the data."""

import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Sequence
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context, rcParams, rcParamsDefault
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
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
GUIDE_GREY = "#999999"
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


def plot_text(text: str, width: int = 0) -> str:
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
