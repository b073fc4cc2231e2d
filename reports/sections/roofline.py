"""Layers under the machine's ceilings."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from framecost.bench.records.measurements import Ceilings
from framecost.bench.records.record import Record
from framecost.reports.formats.document import Plot
from framecost.reports.formats.plots import COLOURS, is_narrow, label_points, log_log, make_room

_NAMED = 5


def roofline(record: Record, ceilings: Ceilings, layers: Sequence[tuple[str, float, float, float]]) -> list[Plot]:
    """Plot layers against the ceilings. Each is its name, macs a byte, macs and milliseconds, the slowest first."""

    def draw(figure: Figure) -> None:
        make_room(figure, 24)
        axes, peak = figure.subplots(), ceilings.gmacs_per_s[record.dtype]
        names, *columns = zip(*layers, strict=True)
        intensity, macs, ms = map(np.array, columns)
        rate, area = macs / ms / 1e6, (12 + 150 * ms / ms.max()) / (2 if is_narrow(figure) else 1)
        ridge = peak / ceilings.cached_gb_per_s
        ridges = [ridge, peak / ceilings.memory_gb_per_s]
        span = np.unique([min(intensity.min(), *ridges) / 2, *ridges, max(intensity.max(), *ridges) * 2])
        ceilings_at = {"in cache": (ceilings.cached_gb_per_s, "-"), "out of cache": (ceilings.memory_gb_per_s, "--")}
        for name, (bandwidth, line) in ceilings_at.items():
            axes.plot(span, np.minimum(peak, span * bandwidth), line, color="black", lw=1, label=f"Ceiling, {name}")
        shades = [COLOURS["blue" if index < _NAMED else "grey"] for index in range(len(names))]
        axes.scatter(intensity[::-1], rate[::-1], area[::-1], shades[::-1], alpha=0.7, lw=0)
        log_log(axes, "Macs for each byte read or written (counted)", "GMAC/s (measured)")
        figure.legend(loc="outside upper center", ncols=2)
        slowest = range(min(_NAMED, len(names)))
        label_points(figure, axes, [(intensity[n], rate[n], ".".join(names[n].split(".")[-3:])) for n in slowest])

    caption = "Each point is a layer that has macs, and its area shows its time. The slowest are named."
    return [Plot("roofline", "Roofline of the layers", draw, caption)] if layers else []
