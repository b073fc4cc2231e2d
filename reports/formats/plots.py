"""What all plots share: their sizes, style, colours and axes."""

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

# Okabe and Ito's palette for colour-blind readers. Its yellow is faint, so the wine of Paul Tol's palette replaces it.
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
# Each family of approaches, with its colour and a regular expression for its models' names. The first match counts.
# Going by the name means that neither a stored result nor a new approach has to state its family.
FAMILIES = {
    "optical flow": ("wine", "two-stream|flow"),
    "temporal shift": ("pink", "shift|tsm"),
    "recurrence": ("green", "lstm|gru|lrcn|state-space|mamba"),
    "attention": ("vermilion", "attention|former|vit|swin|videomae|jepa|non-local|token|wan-1|cogvideo"),
    "fusion": ("orange", "fusion|karpathy"),
    "3D convolution": ("blue", "3d|2plus1d|slowfast|wan-vae"),
    "1D convolution": ("sky", "1d|adapter"),
    "pooling": ("grey", "pool|tsn"),
}
# matplotlib's codes for the shapes of markers, in the order in which they are used.
MARKERS = "osD^vP<X>*"
# The colour of lines that are not data, such as a budget or the line from a name to its curve.
GUIDE_GREY = "#999999"
# Widths are in inches, and font sizes in points. A vector figure is drawn at the width of a paper's column. So the
# paper need not scale it, and prints its text at this size.
COLUMN_WIDTH = 3.25
_COLUMN_FONT_SIZE = 7
_SCREEN_WIDTH = 7.2
_SCREEN_FONT_SIZE = 9.5
POINTS_PER_INCH = 72
# The height of a line of text, as a multiple of the font size.
LINE_SPACING = 1.25
_STYLE: dict[str, Any] = {
    # Type 42 embeds TrueType fonts. Many publishers reject the default, Type 3.
    "pdf.fonttype": 42,
    "svg.fonttype": "path",
    # Without a fixed salt, the ids in an SVG file are random.
    "svg.hashsalt": "framecost",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
# This metadata keeps the date out of each format's file, so that the same results give the same bytes.
_NO_DATE: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


def picture(plot: Plot, suffix: str) -> bytes:
    """Draw the plot, and return the bytes of its file. `suffix` is png for a screen, and pdf or svg for a paper."""
    width = _SCREEN_WIDTH if suffix == "png" else COLUMN_WIDTH
    font_size = _SCREEN_FONT_SIZE if suffix == "png" else _COLUMN_FONT_SIZE
    # The style starts from matplotlib's defaults, so that the user's own settings cannot change a report.
    style: Any = {key: rcParamsDefault[key] for key in rcParamsDefault if key != "backend"} | _STYLE
    style |= {"font.size": font_size, "lines.markersize": 0.62 * font_size, "lines.linewidth": font_size / 7}
    with rc_context(style), warnings.catch_warnings(), BytesIO() as file:
        # matplotlib draws a box for each letter that the font lacks. The tables show such a name in full, so the
        # warning about it is not needed.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width, 0.62 * width), dpi=125, layout="constrained")
        plot.draw(figure)
        figure.savefig(file, format=suffix, metadata=_NO_DATE[suffix])
        return file.getvalue()


def is_narrow(figure: Figure) -> bool:
    """Whether the figure is for a paper's column, and not for a screen."""
    return figure.get_figwidth() <= COLUMN_WIDTH


def make_room(figure: Figure, lines: float, *, exactly: bool = False) -> None:
    """Make the figure at least so many lines of text high, or with `exactly` just that high."""
    height = lines * LINE_SPACING * rcParams["font.size"] / POINTS_PER_INCH
    figure.set_figheight(height if exactly else max(height, figure.get_figheight()))


def plot_text(text: str, width: int = 0) -> str:
    """Escape text so that matplotlib shows it as it is. With a `width`, also wrap it to that many characters."""
    if width:
        text = textwrap.fill(text, width, max_lines=4, placeholder="…")
    # A legend hides a label that starts with an underscore, so a zero-width space goes first.
    if text.startswith("_"):
        text = "\u200b" + text
    # matplotlib reads what stands between two dollar signs as mathematics.
    return text.replace("$", r"\$")


def family(record: Record) -> str | None:
    """The family that gives a model its colour. A model from outside has none, since its name is the user's choice."""
    if record.is_outside():
        return None
    for name, (_, pattern) in FAMILIES.items():
        if re.search(pattern, record.model):
            return name
    return None


def colour(record: Record) -> str:
    """The colour of the model's family, or black if it has none."""
    name = family(record)
    if name is None:
        return COLOURS["black"]
    colour_name, _ = FAMILIES[name]
    return COLOURS[colour_name]


def nth_colour(index: int) -> str:
    """A colour for something that is not a model. The palette repeats after its last colour."""
    return list(COLOURS.values())[index % len(COLOURS)]


def signed_percent_ticks(axis: Axis) -> None:
    """Write the ticks of an axis of changes with their signs, as in +50% and -50%."""
    axis.set_major_formatter(FuncFormatter(lambda tick, _: f"{tick:+g}%" if tick else "0"))


def log_x(axes: Axes, x_label: str, y_label: str) -> None:
    """Label both axes, and make x logarithmic. Call this after drawing the data, whose range decides the ticks."""
    axes.set(xscale="log", xlabel=x_label, ylabel=y_label)
    _log_ticks(axes.xaxis, *axes.get_xlim())


def log_log(axes: Axes, x_label: str, y_label: str) -> None:
    """Like `log_x`, but y is logarithmic too, and there is a grid."""
    axes.set(yscale="log")
    log_x(axes, x_label, y_label)
    _log_ticks(axes.yaxis, *axes.get_ylim())
    axes.grid()


def _log_ticks(axis: Axis, low: float, high: float) -> None:
    """Give a logarithmic axis ticks with plain numbers. The shorter its range, the more ticks each decade gets."""
    multiples: tuple[float, ...]
    if high / low > 300:
        multiples = (1,)
    elif high / low > 6:
        multiples = (1, 2, 5)
    else:
        multiples = (1, 1.5, 2, 3, 4, 5, 7)
    axis.set_major_locator(LogLocator(subs=multiples))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())


class Line(NamedTuple):
    """A line in the colour of `record`. Each point is x, y, and the two ends of y's interval."""

    name: str
    record: Record
    points: Sequence[tuple[float, float, float, float]]


def draw_lines(axes: Axes, lines: Sequence[Line]) -> list[tuple[float, float, str]]:
    """Draw the lines, and return the last x and y of each, with its name. Lines of one colour get different markers."""
    lines_by_colour: Counter[str] = Counter()
    ends = []
    for name, record, points in lines:
        line_colour = colour(record)
        marker = MARKERS[lines_by_colour[line_colour] % len(MARKERS)]
        lines_by_colour[line_colour] += 1
        if not points:
            continue
        x, y, low, high = np.transpose(points)
        errors = [y - low, high - y] if (high > low).any() else None
        axes.errorbar(
            x, y, errors, capsize=2, fillstyle="none", color=line_colour, marker=marker, label=plot_text(name)
        )
        last_x, last_y, _, _ = points[-1]
        ends.append((last_x, last_y, name))
    return ends
