"""The plot of latency against macs."""

from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.reports.data import cells, naming
from framecost.reports.data.comparing import total_time
from framecost.reports.data.naming import group, row_name, with_names
from framecost.reports.data.words import texts_that_apply
from framecost.reports.formats.document import Block, Heading, Plot
from framecost.reports.formats.labels import label_points
from framecost.reports.formats.plots import colour, log_log, make_room

_MOST_POINTS = 40


def _draw_points(records: Sequence[Record], figure: Figure) -> None:
    make_room(figure, 16 + 0.9 * len(records))
    axes, points = figure.subplots(), []
    for record in records:
        gmacs, time = (record.macs or 0) / 1e9, total_time(record)
        axes.vlines(gmacs, time.low, time.high, colour(record), lw=0.8)
        axes.plot(gmacs, time.middle, "o", color=colour(record), zorder=3, mec="white", mew=0.4)
        marks = "".join(texts_that_apply({" + flow": cells.reads_flow(record), " (≥)": record.uncounted}))
        points.append((gmacs, time.middle, row_name(record) + marks + cells.latency_marks(record)))
    axes.margins(x=0.22, y=0.12)
    axes.set_title("" if records[0].runtime == "torch" else f"On {records[0].runtime}", loc="left")
    log_log(axes, "GMACs (counted)", "Latency, ms (measured, with 95% interval)")
    label_points(figure, axes, points, list(map(colour, records)))


def latency_against_macs(records: Sequence[Record]) -> list[Block]:
    shown = [record for record in records if record.macs and record.latency_ms and record.interval_ms]
    runtimes, plots = group(shown, lambda record: record.runtime), list[Block]()
    # A model has the same macs on every runtime, so in one plot its points would crowd into a column.
    for runtime, own in runtimes.items():
        name, title = "latency-against-macs" + (f"-{runtime}" if plots else ""), "Latency against macs"
        if len(runtimes) > 1:
            plots += [
                Plot(name, title, partial(_draw_points, with_names(own, naming.Axes(own).name)), f"On {runtime}.")
            ]
        else:
            plots += [Plot(name, title, partial(_draw_points, own))]
    return [Heading("Time against arithmetic"), *plots] if 0 < len(shown) <= _MOST_POINTS else []
