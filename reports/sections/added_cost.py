"""The bar chart of the time that each model adds to its baseline, or of the macs if nothing was timed."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import MACS, main_metric
from framecost.reports.data.comparing import macs_over_baseline
from framecost.reports.data.figures import change, percent, share
from framecost.reports.data.naming import group, row_name
from framecost.reports.formats.document import Plot
from framecost.reports.formats.plots import colour, is_narrow, make_room, plot_text, signed_percent_ticks

# A chart with more bars than this is left out.
_MOST_BARS = 64
# The axis reaches at least this percentage, so that a negligible cost does not fill the chart.
_SHORTEST_AXIS = 10
# Optical flow that is over this many times the longest bar is not drawn, as the other bars would become slivers.
_LONGEST_FLOW = 2
# A bar's thickness, where the rows are 1 apart.
_THICKNESS = 0.74
# If the extra bytes that a model moves are at most this share of all that it moves, their measured time is noise.
_NEGLIGIBLE_EXTRA_BYTES = 0.05
# Added macs can run several times slower than the baseline's. So they count as the cause of the added time if their
# percentage is at least this share of the time's percentage.
_LEAST_MACS_PER_TIME = 0.25
# A bar is solid if its macs account for it, and otherwise pale.
_SOLID_ALPHA = 0.85
_PALE_ALPHA = 0.3
_GREY = "#777777"
_INTERVAL_GREY = "#444444"
_MOVEMENT_STYLE: dict[str, Any] = {"facecolor": "white", "hatch": "//////", "linewidth": 0.6}
_FLOW_STYLE: dict[str, Any] = {"facecolor": "none", "linewidth": 0.7, "linestyle": ":"}


class Bar(NamedTuple):
    """One model's bar. `amount`, `interval` and `flow` are percentages of the baseline's cost."""

    record: Record
    # What the model adds. It is negative for a saving.
    amount: float
    # The 95% interval of `amount`. A bar of macs has none.
    interval: tuple[float, float] | None
    # The part of `amount`, from 0 to 1, that goes to moving data. None if it was not measured.
    movement_share: float | None
    # The time of optical flow, which comes on top of `amount`.
    flow: float
    # Whether the flow is drawn. Its time is always in the label.
    shows_flow: bool = False


def _movement_share(record: Record, added_ms: float) -> float | None:
    """The part of the added time that is spent in operators that only move data."""
    if record.extra_bytes_moved is None:
        return None
    if added_ms <= 0 or record.extra_bytes_moved <= 0:
        return 0
    if record.bytes_moved is not None and record.extra_bytes_moved <= _NEGLIGIBLE_EXTRA_BYTES * record.bytes_moved:
        return 0
    if record.extra_movement_ms is None:
        return None
    return min(1, max(0, record.extra_movement_ms / added_ms))


def _macs_bar(record: Record) -> Bar | None:
    ratio = macs_over_baseline(record)
    if ratio is None:
        return None
    return Bar(record, 100 * (ratio - 1), interval=None, movement_share=0, flow=0)


def _time_bar(record: Record) -> Bar | None:
    ratio = record.latency_ratio
    if not (ratio and record.ratio_interval and record.latency_ms):
        return None
    low, high = (100 * (end - 1) for end in record.ratio_interval)
    # The baseline's time is latency_ms / ratio.
    added_ms = record.latency_ms * (1 - 1 / ratio)
    flow = 0 if record.flow_ms is None else 100 * record.flow_ms * ratio / record.latency_ms
    return Bar(record, 100 * (ratio - 1), (low, high), _movement_share(record, added_ms), flow)


def bars_of(records: Sequence[Record]) -> list[Bar]:
    """Make a bar for each row that was compared with a baseline. The bars show time, or macs if nothing was timed."""
    make_bar = _macs_bar if main_metric(records) is MACS else _time_bar
    bars = [make_bar(record) for record in records if not cells.is_baseline(record)]
    known = [bar for bar in bars if bar is not None]
    longest = max([_SHORTEST_AXIS, *(abs(bar.amount) for bar in known)])
    return [bar._replace(shows_flow=0 < bar.flow <= _LONGEST_FLOW * longest) for bar in known]


def _is_arithmetic(bar: Bar) -> bool:
    """Whether the macs changed enough to account for the part of the time that is not data movement."""
    if bar.movement_share is None:
        return False
    if bar.amount == 0:
        return True
    macs_ratio = macs_over_baseline(bar.record)
    # Macs that are unknown, or that are zero, account for none of the time.
    macs_percent = 100 * (macs_ratio - 1) if macs_ratio else 0
    return macs_percent / bar.amount >= _LEAST_MACS_PER_TIME * (1 - bar.movement_share)


def _label(bar: Bar, *, is_brief: bool) -> str:
    """The bar's percentage, with its interval, its optical flow, and its data movement if that is a tenth or more.

    A brief label has no data movement, and has the interval only if that includes zero.
    """
    record = bar.record
    ratio = 1 + bar.amount / 100
    if bar.interval is None:
        return change(ratio)
    low, high = bar.interval
    label = change(ratio, record.ratio_interval, brackets=not is_brief or low <= 0 <= high)
    label += cells.slow_kernel_mark(record) + cells.other_marks(record)
    if low > 0 and not is_brief and bar.movement_share is not None and bar.movement_share >= 0.1:
        label += f", {share(bar.movement_share)} of it movement"
    if bar.flow:
        label += f", flow {percent(bar.flow / 100)}"
    return label


def _extent(bar: Bar) -> tuple[float, float]:
    """The least and the greatest x that a bar reaches from zero, with its interval and its optical flow."""
    ends = [0, bar.amount, *(bar.interval or ())]
    if bar.shows_flow:
        ends.append(bar.amount + bar.flow)
    return min(ends), max(ends)


def _draw_bar(axes: Axes, y: float, bar: Bar, *, is_brief: bool) -> None:
    """Draw one bar from zero, to the right for a cost and to the left for a saving. Its label stands to its right."""
    bar_colour = colour(bar.record)
    movement = 0 if bar.movement_share is None else bar.amount * bar.movement_share
    draw_part = partial(axes.barh, y, height=_THICKNESS, edgecolor=bar_colour)
    alpha = _SOLID_ALPHA if _is_arithmetic(bar) else _PALE_ALPHA
    draw_part(bar.amount - movement, color=bar_colour, linewidth=0.6, alpha=alpha)
    if movement:
        draw_part(movement, left=bar.amount - movement, **_MOVEMENT_STYLE)
    if bar.shows_flow:
        draw_part(bar.flow, left=bar.amount, **_FLOW_STYLE)
    if bar.interval:
        axes.plot(bar.interval, [y, y], color=_INTERVAL_GREY, linewidth=0.9, marker="|", markersize=4)
    _, right_end = _extent(bar)
    label = _label(bar, is_brief=is_brief)
    axes.annotate(label, (right_end, y), xytext=(4, 0), textcoords="offset points", va="center", size="small")


def _draw_legend(bars: Sequence[Bar], figure: Figure) -> None:
    # A user's model is drawn in black. In any other grey, the legend's two shades would match neither of its own.
    handles = [
        Patch(color="black", alpha=_SOLID_ALPHA, label="Arithmetic"),
        Patch(edgecolor=_GREY, label="Data movement", **_MOVEMENT_STYLE),
    ]
    if any(bar.shows_flow for bar in bars):
        handles.append(Patch(edgecolor=_GREY, label="Optical flow", **_FLOW_STYLE))
    if not all(map(_is_arithmetic, bars)):
        handles.append(Patch(color="black", alpha=_PALE_ALPHA, label="Other"))
    columns = 2 if is_narrow(figure) and len(handles) > 3 else 4
    figure.legend(handles=handles, loc="outside upper right", ncols=columns, handlelength=1.4, columnspacing=1)


def _draw_bars(bars: Sequence[Bar], x_label: str, figure: Figure) -> None:
    """Draw the bars from the top down, under a heading for each baseline, with the costliest first."""
    axes = figure.subplots()
    y = 0.0
    names_by_y = {}
    for baseline, members in group(bars, lambda bar: cells.baseline(bar.record)).items():
        heading = plot_text(f"Over {baseline}")
        axes.annotate(heading, (0, y), (4, 0), textcoords="offset points", va="center", weight="bold")
        for bar in sorted(members, key=lambda bar: -bar.amount):
            name = plot_text(row_name(bar.record), width=22 if is_narrow(figure) else 36)
            # A name that wraps needs a higher row.
            row_height = max(1, 0.9 * (1 + name.count("\n")))
            centre = y + (1 + row_height) / 2
            names_by_y[centre] = name
            _draw_bar(axes, centre, bar, is_brief=is_narrow(figure))
            y += row_height
        # This leaves room for the next heading.
        y += 1.3

    make_room(figure, lines=1.3 * y + 5, exactly=True)
    left_ends, right_ends = zip(*map(_extent, bars), strict=True)
    left = min(left_ends)
    # The labels stand to the right of zero, so the axis reaches at least as far there as it does to the left.
    right = max(*right_ends, -left, _SHORTEST_AXIS)
    margin = 0.03 * (right - left)
    axes.set(xlim=(left - margin, right + margin), ylim=(y - 0.6, -0.7), xlabel=x_label)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(4 if is_narrow(figure) else 6, steps=[1, 2, 2.5, 5, 10]))
    signed_percent_ticks(axes.xaxis)
    axes.set_yticks(list(names_by_y), list(names_by_y.values()))
    axes.tick_params(axis="y", length=0)
    axes.tick_params(axis="x", labelsize="x-small" if is_narrow(figure) else "medium")
    axes.grid(axis="x")
    shows_time = bars[0].interval is not None
    if shows_time:
        _draw_legend(bars, figure)


def added_to_baseline(records: Sequence[Record]) -> list[Plot]:
    """The chart, or an empty list if there are no bars or too many."""
    bars = bars_of(records)
    if not 0 < len(bars) <= _MOST_BARS:
        return []
    shows_macs = bars[0].interval is None
    if shows_macs:
        draw = partial(_draw_bars, bars, "Change in macs (counted)")
        return [Plot("added-to-baseline", "The macs that each model adds to its baseline", draw)]
    caption = (
        "Each bar is the measured time that a model adds to its baseline, with its 95% interval. A saving points to "
        "the left. The hatched part is data movement. The rest counts as arithmetic, with any overheads. It is pale "
        "where the macs cannot account for it, or where movement was not measured."
    )
    draw = partial(_draw_bars, bars, "Change in time (measured)")
    return [Plot("added-to-baseline", "The time that each model adds to its baseline", draw, caption)]
