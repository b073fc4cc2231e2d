"""How well macs predict latency."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import MACS
from framecost.reports.data.comparing import (
    CROSSING_NOTE,
    crosses_rounds,
    crossing_mark,
    quotient_of,
    wrongly_ranked,
)
from framecost.reports.data.figures import fixed, ratio
from framecost.reports.data.naming import CONDITIONS, Axes, group, row_name, value
from framecost.reports.formats.document import Block, Columns, Heading, Table, table_of

_PAIRS_SHOWN = 20


def _correlation(first: ArrayLike, second: ArrayLike, method: str) -> float:
    return float(pd.DataFrame({"first": first, "second": second}).corr(method).iloc[0, 1])


def _summary(name: str, members: Sequence[Record]) -> list[str]:
    macs = np.array([record.macs for record in members], float)
    times = np.array([record.latency_ms for record in members])
    rates = macs / times / 1e6
    fits = len(members) > 2 and np.ptp(macs) > 0 and np.ptp(times) > 0
    return [
        name + crossing_mark(*members),
        str(len(members)),
        fixed(_correlation(macs, times, "spearman") if fits else None),
        fixed(_correlation(np.log(macs), np.log(times), "pearson") ** 2 if fits else None),
        figures.span((rates.min(), rates.max())),
    ]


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
    wrong = sorted((pair for members in groups for pair in wrongly_ranked(members)), key=lambda p: -quotient_of(*p))
    columns: Columns[tuple[Record, Record]] = {
        "Fewer macs, but slower": lambda pair: row_name(pair[0]) + cells.caveats(pair[:1]),
        "Than": lambda pair: row_name(pair[1]) + cells.caveats(pair[1:]),
        "× macs": lambda pair: fixed(quotient_of(*pair, MACS), 3),
        "× latency": lambda pair: ratio(quotient_of(*pair)) + crossing_mark(*pair),
    }
    caption = (
        f"Ranked wrongly by macs, beyond their intervals: {len(wrong)} found, the worst first. "
        "Every pair within a round is tried, and beyond it each case against the fastest with more macs."
    )
    pairs = table_of("ranked-wrongly", wrong[:_PAIRS_SHOWN], columns, caption)
    return [Heading("Do macs predict latency?"), summary, pairs if wrong else "Macs rank no pair clearly wrongly."]
