"""The pictures of a table of models: what each adds to its baseline, the frames that it sees, and time against macs."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import MACS, main_metric
from framecost.reports.data.comparing import macs_over_baseline
from framecost.reports.data.figures import change, percent, share
from framecost.reports.data.naming import group, row_name
from framecost.reports.formats.document import Plot
from framecost.reports.formats.plots import colour, is_narrow, make_room, plot_text

_MOST_BARS = 64
# Percent. The axis is logarithmic, so bars start here.
_FLOOR = 0.04
_THICKNESS = 0.74
# With so few more bytes, a difference in the time of moving them is noise.
_SAME_BYTES = 0.05
# Added macs can run several times slower than the baseline's, and still be the cause.
_ACCOUNTS_FOR = 0.25
_MOVING: dict[str, Any] = {"facecolor": "white", "hatch": "//////", "lw": 0.6}
_FLOW: dict[str, Any] = {"facecolor": "none", "lw": 0.7, "ls": ":"}


class Bar(NamedTuple):
    """Percentages of the baseline's cost. `moving` is the share of `amount` that goes to moving data, if known."""

    record: Record
    amount: float
    interval: tuple[float, float] | None
    moving: float | None
    flow: float
    text: str


def moving_share(record: Record) -> float | None:
    """The part of the added time that is spent in operators that only move data."""
    if record.extra_bytes_moved is None:
        return None
    added_ms = (record.latency_ms or 0) * (1 - 1 / (record.latency_ratio or 1))
    if added_ms <= 0 or record.extra_bytes_moved <= _SAME_BYTES * (record.bytes_moved or 0):
        return 0
    return None if record.extra_movement_ms is None else min(1, max(0, record.extra_movement_ms / added_ms))


def bars_of(records: Sequence[Record]) -> list[Bar]:
    """The bars show time, or macs if nothing was timed."""
    rows, bars = [record for record in records if not cells.is_baseline(record)], []
    if main_metric(records) is MACS:
        counted = ((r, times) for r in rows if (times := macs_over_baseline(r)) is not None)
        return [Bar(r, 100 * (times - 1), None, 0, 0, change(times)) for r, times in counted]
    for r in rows:
        if r.latency_ratio and r.ratio_interval and r.latency_ms:
            low, high = (100 * (end - 1) for end in r.ratio_interval)
            flow = 100 * (r.flow_ms or 0) * r.latency_ratio / r.latency_ms
            text = change(r.latency_ratio, r.ratio_interval, brackets=False) + cells.slow_kernel_mark(r)
            bars.append(Bar(r, 100 * (r.latency_ratio - 1), (low, high), moving_share(r), flow, text))
    return bars


def _heading(bar: Bar) -> str:
    low, high = bar.interval or (bar.amount, bar.amount)
    return "Saved on" if high < 0 else "Within the noise of" if bar.interval and low <= 0 else "Added to"


def _is_arithmetic(bar: Bar) -> bool:
    """Whether the macs changed enough to account for the part of the time that is not data movement."""
    if bar.moving is None:
        return False
    in_macs = 100 * ((macs_over_baseline(bar.record) or 1) - 1)
    return abs(bar.amount) < _FLOOR or in_macs / bar.amount >= _ACCOUNTS_FOR * (1 - bar.moving)


def _draw_bar(axes: Axes, y: float, bar: Bar, *, is_brief: bool) -> float:
    """Draw one bar with its label, and return where it ends."""
    sign, shade = -1 if bar.amount < 0 else 1, colour(bar.record)
    length = max(_FLOOR, sign * bar.amount)
    ends = sorted(max(_FLOOR, sign * end) for end in bar.interval or (bar.amount,))
    # The split goes along the bar, since on this axis the lengths of stacked parts would not be their shares.
    top, moving = y - _THICKNESS / 2, _THICKNESS * (bar.moving or 0)
    part = partial(axes.barh, width=length - _FLOOR, left=_FLOOR, align="edge", edgecolor=shade)
    part(top, height=_THICKNESS - moving, color=shade, lw=0.6, alpha=0.85 if _is_arithmetic(bar) else 0.3)
    if moving:
        part(top + _THICKNESS - moving, height=moving, **_MOVING)
    text, reach = bar.text, ends[-1]
    if bar.interval:
        axes.errorbar(length, y, xerr=[[length - ends[0]], [ends[-1] - length]], color="#777777", lw=0.9, capsize=2)
    if (bar.moving or 0) >= 0.1 and bar.interval and bar.interval[0] > 0 and not is_brief:
        text += f", {share(bar.moving)} of it movement"
    if bar.flow and sign > 0:
        axes.barh(y, bar.flow, _THICKNESS, length, edgecolor=shade, **_FLOW)
        reach = max(reach, length + bar.flow)
    text += f", flow {percent(bar.flow / 100)}" if bar.flow else ""
    axes.annotate(text, (reach, y), (4, 0), textcoords="offset points", va="center", size="small")
    return reach


def _draw_bars(bars: Sequence[Bar], quantity: str, figure: Figure) -> None:
    axes, y, reach, names = figure.subplots(), 0.0, 10.0, {}
    by_baseline = group(bars, lambda bar: cells.baseline(bar.record))
    for baseline, own in by_baseline.items():
        for words, members in sorted(group(own, _heading).items()):
            heading = f"{words} {baseline}"
            axes.annotate(
                plot_text(heading), (_FLOOR, y), (3, 0), textcoords="offset points", va="center", weight="bold"
            )
            for bar in sorted(members, key=lambda bar: -abs(bar.amount)):
                name = plot_text(row_name(bar.record), 22 if is_narrow(figure) else 36)
                room = max(1, 0.9 * (1 + name.count("\n")))
                names[y + (1 + room) / 2] = name
                reach = max(reach, _draw_bar(axes, y + (1 + room) / 2, bar, is_brief=is_narrow(figure)))
                y += room
            y += 1.3
    make_room(figure, 1.3 * y + 5, exactly=True)
    axes.set(xscale="log", xlim=(_FLOOR, 1.3 * reach), ylim=(y - 0.6, -0.7), xlabel=quantity)
    axes.xaxis.set(major_locator=LogLocator(numticks=12), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda percent, _: f"{percent:g}%"))
    axes.set_yticks(list(names), list(names.values()))
    axes.tick_params(axis="y", length=0)
    axes.tick_params(axis="x", labelsize="x-small" if is_narrow(figure) else "medium")
    axes.grid(axis="x")
    keys = [Patch(color="#777777", label="Arithmetic"), Patch(edgecolor="#777777", label="Data movement", **_MOVING)]
    keys += [Patch(edgecolor="#777777", label="Optical flow", **_FLOW)] if any(bar.flow for bar in bars) else []
    keys += [Patch(color="#777777", alpha=0.35, label="Other")] if not all(map(_is_arithmetic, bars)) else []
    if bars[0].interval:
        columns = 2 if is_narrow(figure) and len(keys) > 3 else 4
        figure.legend(handles=keys, loc="outside upper right", ncols=columns, handlelength=1.4, columnspacing=1)


def added_to_baseline(records: Sequence[Record]) -> list[Plot]:
    bars = bars_of(records)
    if not 0 < len(bars) <= _MOST_BARS:
        return []
    if bars[0].interval is None:
        draw = partial(_draw_bars, bars, "Share of the baseline's macs (counted)")
        return [Plot("added-to-baseline", "The macs that each model adds to its baseline", draw)]
    caption = (
        "Each bar is the measured time that a model adds to its baseline, or saves, with its 95% interval. The axis "
        "is logarithmic. The hatched share of a bar's thickness is data movement. The rest counts as arithmetic, with "
        "any overheads. It is pale where the macs cannot account for it, or where movement was not measured."
    )
    draw = partial(_draw_bars, bars, "Share of the baseline's time (measured)")
    return [Plot("added-to-baseline", "The time that each model adds to its baseline", draw, caption)]
