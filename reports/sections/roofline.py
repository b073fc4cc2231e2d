"""Layers under the machine's ceilings."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from framecost.bench.records.measurements import Ceilings
from framecost.bench.records.record import Record
from framecost.reports.formats.document import Plot
from framecost.reports.formats.plots import log_log, plain, style

_NAMED = 5


def roofline(record: Record, ceilings: Ceilings, layers: Sequence[tuple[str, float, float, float]]) -> list[Plot]:
    """Plot layers against the ceilings. Each is its name, macs a byte, macs and milliseconds, the slowest first."""

    def draw(figure: Figure) -> None:
        axes, peak = figure.subplots(), ceilings.gmacs_per_s[record.dtype]
        names, *columns = zip(*layers, strict=True)
        intensity, macs, ms = map(np.array, columns)
        rate, area = macs / ms / 1e6, 12 + 250 * ms / ms.max()
        ridge = peak / ceilings.cached_gb_per_s
        span = np.geomspace(
            min(intensity.min(), ridge) / 2, max(intensity.max(), peak / ceilings.memory_gb_per_s) * 2, 400
        )
        for bandwidth, name, line in (
            (ceilings.cached_gb_per_s, "in cache", "-"),
            (ceilings.memory_gb_per_s, "out of cache", "--"),
        ):
            axes.plot(span, np.minimum(peak, span * bandwidth), line, color="black", lw=1.2, label=f"Ceiling, {name}")
        if len(names) > _NAMED:
            rest = slice(_NAMED, None)
            axes.scatter(intensity[rest], rate[rest], area[rest], "grey", alpha=0.4, lw=0, label="Other layers")
        for index, name in enumerate(names[:_NAMED]):
            label = f"{plain(name[-40:])}, {ms[index]:.3g} ms"
            axes.scatter(
                intensity[index], rate[index], area[index], color=style(index)["color"], alpha=0.8, label=label
            )
        log_log(axes, "Macs for each byte read or written (counted)", "GMAC/s (measured)")
        axes.set_title("Layers that have macs. A point's area shows its time.", fontsize=10)
        figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9, markerscale=0.6)

    return [Plot("roofline", "Roofline of the layers", draw)] if layers else []
