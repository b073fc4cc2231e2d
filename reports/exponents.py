"""Fitted powers of T and N, beside those that the article's formulas give."""

import math
from collections.abc import Sequence
from statistics import linear_regression

from framecost.bench.records import Record
from framecost.reports.axes import Axes, caveats
from framecost.reports.cells import MISSING
from framecost.reports.document import Block, Heading, Table
from framecost.reports.drift import CROSSING_NOTE, comparable, crosses_rounds, mark
from framecost.reports.scaling import SYMBOLS, position


def exponent(xs: Sequence[float], ys: Sequence[float | None]) -> float | None:
    """The least-squares slope on log-log axes."""
    points = [(math.log(x), math.log(y)) for x, y in zip(xs, ys, strict=True) if y]
    return linear_regression(*zip(*points, strict=True)).slope if len(points) > 1 else None


def _text(slope: float | None) -> str:
    return MISSING if slope is None else f"{round(slope, 2) + 0:.2f}"


def _row(name: str, members: Sequence[Record], along: str) -> list[str]:
    xs = [position(record, along) for record in members]
    timed = [record for record in members if record.latency_ms]
    latency = exponent([position(record, along) for record in timed], [time.middle for time in comparable(timed)])
    growth = members[0].growth
    return [
        name + caveats(members),
        f"{SYMBOLS[along]} = {xs[0]:g}–{xs[-1]:g}",
        growth.says if growth else MISSING,
        _text(exponent(xs, [record.growth.amount if record.growth else None for record in members])),
        _text(exponent(xs, [record.attention_macs for record in members])),
        _text(exponent(xs, [record.macs for record in members])),
        _text(latency) + ("!" if any(record.noisy or record.busy for record in timed) else "") + mark(*timed),
        _text(exponent(xs, [record.peak_memory_mb for record in members])),
    ]


def exponents_section(records: Sequence[Record], axes: Axes, swept: Sequence[str]) -> list[Block]:
    counted = [record for record in records if record.macs]
    rows = [
        _row(name, members, along)
        for along in swept
        for name, members in axes.series(counted, along).items()
        if len(members) > 1
    ]
    headers = ["Model", "Over", "Article's formula", "Its exponent", "Attention products", "Macs", "Latency", "Memory"]
    notes = [
        "Slopes on log-log axes, fitted over the range shown. "
        'The formulas are those of the article "Temporal Modeling": '
        "T is frames, N patches per frame, c the image network's macs on one frame, and t the temporal kernel. Their "
        "exponents are derived, over the same range; for attention they describe the products alone, which are a part "
        "of the macs. The other columns are fitted to measurements."
    ]
    notes += (
        ["! rests on a time that stayed noisy, or on a busy machine."] if any("!" in row[6] for row in rows) else []
    )
    caption = " ".join([*notes, CROSSING_NOTE] if crosses_rounds(records) else notes)
    return [Heading("Fitted exponents"), Table("exponents", headers, rows, caption)] if rows else []
