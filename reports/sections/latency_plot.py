"""The scatter plot of latency against macs."""

from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.reports.data import cells, naming
from framecost.reports.data.comparing import total_time
from framecost.reports.data.naming import group, row_name, with_names
from framecost.reports.formats.document import Block, Heading, Plot
from framecost.reports.formats.labels import label_points
from framecost.reports.formats.plots import colour, log_log, make_room

# With more points than this the names do not fit, and the section is left out.
_MOST_POINTS = 40


def _point_name(record: Record) -> str:
    """The row's name, with remarks on its two figures. A ≥ means that the macs leave out some operators."""
    name = row_name(record)
    if cells.reads_flow(record):
        name += " + flow"
    if record.uncounted:
        name += " (≥)"
    return name + cells.latency_marks(record)


def _draw_points(records: Sequence[Record], figure: Figure) -> None:
    """Draw a named point for each record, with its 95% interval. The time includes any optical flow."""
    make_room(figure, lines=16 + 0.9 * len(records))
    axes = figure.subplots()
    labels = []
    for record in records:
        assert record.macs is not None
        gmacs = record.macs / 1e9
        time = total_time(record)
        axes.vlines(gmacs, time.low, time.high, colour(record), linewidth=0.8)
        axes.plot(gmacs, time.middle, "o", color=colour(record), zorder=3, markeredgecolor="white", markeredgewidth=0.4)
        labels.append((gmacs, time.middle, _point_name(record)))
    axes.margins(x=0.22, y=0.12)
    runtime = records[0].runtime
    axes.set_title("" if runtime == "torch" else f"On {runtime}", loc="left")
    log_log(axes, "GMACs (counted)", "Latency, ms (measured, with 95% interval)")
    label_points(figure, axes, labels, [colour(record) for record in records])


def latency_against_macs(records: Sequence[Record]) -> list[Block]:
    """The section with a plot for each runtime.

    A model has the same macs on every runtime, so in a single plot its points would crowd into one column.
    """
    shown = [record for record in records if record.macs and record.latency_ms and record.interval_ms]
    if not 0 < len(shown) <= _MOST_POINTS:
        return []
    by_runtime = group(shown, lambda record: record.runtime)
    blocks: list[Block] = [Heading("Time against arithmetic")]
    for index, (runtime, members) in enumerate(by_runtime.items()):
        name = "latency-against-macs" if index == 0 else f"latency-against-macs-{runtime}"
        caption = ""
        if len(by_runtime) > 1:
            # The caption states the runtime, so the rows are named again, by only what varies within this plot.
            members = with_names(members, naming.Axes(members).name)
            caption = f"On {runtime}."
        blocks.append(Plot(name, "Latency against macs", partial(_draw_points, members), caption))
    return blocks
