"""Plots of records."""

from collections.abc import Sequence

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from framecost.bench.records import Record
from framecost.reports import cells
from framecost.reports.document import Plot

_MARKERS = "osD^vP*X<>"


def plain(text: str) -> str:
    """Matplotlib reads dollar signs as mathematics, and hides legend labels that start with _."""
    return ("\u200b" if text.startswith("_") else "") + text.replace("$", r"\$")


def style(index: int) -> dict[str, object]:
    return {"color": colormaps["tab10"](index % 10), "marker": _MARKERS[(index + index // 10 * 3) % 10]}


def log_axis(axis: Axis, low: float, high: float) -> None:
    steps = (1,) if high / low > 300 else (1, 2, 5) if high / low > 6 else range(1, 10)
    axis.set_major_locator(LogLocator(subs=tuple(steps)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def log_log(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xscale="log", yscale="log", xlabel=x_label, ylabel=y_label)
    log_axis(axes.xaxis, *axes.get_xlim())
    log_axis(axes.yaxis, *axes.get_ylim())
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def latency_against_macs(records: Sequence[Record]) -> list[Plot]:
    points = [
        (r, r.macs / 1e9, r.latency_ms, r.interval_ms) for r in records if r.macs and r.latency_ms and r.interval_ms
    ]

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        for index, (record, gmacs, time, (low, high)) in enumerate(points):
            look = style(index) | {"linestyle": "none", "markersize": 7, "alpha": 0.85}
            name = plain(cells.published_label(record))
            axes.errorbar(gmacs, time, [[time - low], [high - time]], label=name, capsize=2, **look)  # type: ignore[arg-type]
            if record.flow_ms:
                axes.errorbar(gmacs, time + record.flow_ms, label=f"{name} + flow", fillstyle="none", **look)  # type: ignore[arg-type]
        log_log(axes, "GMACs (counted)", "Latency, ms (measured, with 95% interval)")
        figure.legend(loc="outside right upper", frameon=False, fontsize=9 if len(points) < 20 else 7.5)

    return [Plot("latency-against-macs", "Latency against macs", draw)] if points else []
