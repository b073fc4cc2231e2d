"""How well macs predict latency."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from framecost.bench.records.record import Record
from framecost.reports.data.cells import number
from framecost.reports.data.comparing import (
    CROSSING_NOTE,
    comparable,
    compare,
    crosses_rounds,
    is_slower,
    mark,
    round_of,
)
from framecost.reports.data.grouping import CONDITIONS, Axes, caveats, group, value
from framecost.reports.formats.document import MISSING, Block, Heading, Table

_PAIRS_SHOWN = 20


def _correlation(first: ArrayLike, second: ArrayLike, method: str) -> float:
    return float(pd.DataFrame({"first": first, "second": second}).corr(method).iloc[0, 1])


def _summary(name: str, members: Sequence[Record]) -> list[str]:
    macs = np.array([record.macs for record in members], float)
    times = np.array([time.middle for time in comparable(members)])
    rates = macs / times / 1e6
    fits = len(members) > 2 and np.ptp(macs) > 0 and np.ptp(times) > 0
    return [
        name + mark(*members),
        str(len(members)),
        f"{_correlation(macs, times, 'spearman'):.2f}" if fits else MISSING,
        f"{_correlation(np.log(macs), np.log(times), 'pearson') ** 2:.2f}" if fits else MISSING,
        f"{number(rates.min())}–{number(rates.max())}",
    ]


def wrongly_ranked(members: Sequence[Record]) -> list[tuple[Record, Record]]:
    """Pairs whose first has fewer macs and is slower: all within a round, and each case's worst beyond it."""
    candidates = [pair for same in group(members, round_of).values() for pair in itertools.permutations(same, 2)]
    by_macs = sorted(zip(members, comparable(members), strict=True), key=lambda each: -(each[0].macs or 0))
    fastest = by_macs[0]
    for _, equals in itertools.groupby(by_macs, lambda each: each[0].macs):
        tied = list(equals)
        candidates += [(record, fastest[0]) for record, _ in tied if round_of(record) != round_of(fastest[0])]
        fastest = min([fastest, *tied], key=lambda each: each[1].high)
    return [(a, b) for a, b in candidates if (a.macs or 0) < (b.macs or 0) and is_slower(a, b, any_input=True)]


def _slowdown(pair: tuple[Record, Record]) -> float:
    found = compare(*pair, any_input=True)
    return found.ratio if found else 1


def prediction_section(records: Sequence[Record], axes: Axes) -> list[Block]:
    timed = (record for record in records if record.latency_ms and record.macs and not record.uncounted)
    groups = [g for g in group(timed, lambda r: tuple(value(r, axis) for axis in CONDITIONS)).values() if len(g) > 1]
    if not groups:
        return []
    conditions = [axis for axis in axes.shared if axis in CONDITIONS]
    note = CROSSING_NOTE if crosses_rounds(records) else ""
    summary = Table(
        "macs-and-latency",
        ["Conditions", "Cases", "Rank correlation", "R² on log-log axes", "GMAC/s, least to most"],
        [_summary(axes.describe(members[0], conditions) or "all", members) for members in groups],
        f"If macs alone set the time, both figures would be 1 and the rate would be constant. {note}",
    )
    wrong = sorted((pair for members in groups for pair in wrongly_ranked(members)), key=_slowdown, reverse=True)
    rows = [
        [
            axes.name(a) + caveats([a]),
            axes.name(b) + caveats([b]),
            f"{(a.macs or 0) / (b.macs or 1):.3f}",
            f"{_slowdown((a, b)):.2f}{mark(a, b)}",
        ]
        for a, b in wrong[:_PAIRS_SHOWN]
    ]
    caption = (
        f"Ranked wrongly by macs, beyond their intervals: {len(wrong)} found, the worst first. "
        "Every pair within a round is tried, and beyond it each case against the fastest with more macs."
    )
    pairs = Table("ranked-wrongly", ["Fewer macs, but slower", "Than", "× macs", "× latency"], rows, caption)
    return [Heading("Do macs predict latency?"), summary, pairs if rows else "Macs rank no pair clearly wrongly."]
