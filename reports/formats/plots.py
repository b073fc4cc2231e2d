"""Plots of records."""

from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

_MARKERS = "osD^vP*X<>"


def plain(text: str) -> str:
    """Escape a label: Matplotlib reads dollar signs as mathematics, and hides legend labels that start with _."""
    return ("\u200b" if text.startswith("_") else "") + text.replace("$", r"\$")


def style(index: int) -> dict[str, Any]:
    return {"color": colormaps["tab10"](index % 10), "marker": _MARKERS[(index + index // 10 * 3) % 10]}


def log_axis(axis: Axis, low: float, high: float) -> None:
    steps = (1,) if high / low > 300 else (1, 2, 5) if high / low > 6 else range(1, 10)
    axis.set_major_locator(LogLocator(subs=tuple(steps)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())


def log_log(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xscale="log", yscale="log", xlabel=x_label, ylabel=y_label)
    log_axis(axes.xaxis, *axes.get_xlim())
    log_axis(axes.yaxis, *axes.get_ylim())
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
