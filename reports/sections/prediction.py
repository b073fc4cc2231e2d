"""The section on how well macs predict latency."""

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
    time_of,
    wrongly_ranked,
)
from framecost.reports.data.figures import fixed, ratio
from framecost.reports.data.naming import CONDITIONS, Axes, group, row_name, value
from framecost.reports.formats.document import Block, Columns, Heading, Table, table_of

# The most rows in the table of pairs that macs rank wrongly.
_MOST_PAIRS = 20


def _correlation(first: ArrayLike, second: ArrayLike, method: str) -> float:
    return float(pd.DataFrame({"first": first, "second": second}).corr(method).iloc[0, 1])


def _correlation_row(name: str, records: Sequence[Record]) -> list[str]:
    """A row of the first table, for records that were timed under the same conditions."""
    macs = np.array([record.macs for record in records], float)
    times_ms = np.array([record.latency_ms for record in records])
    gmacs_per_s = macs / times_ms / 1e6
    rank_correlation = None
    r_squared = None
    # Two points always lie on a line, and a quantity that does not vary has no correlation.
    if len(records) > 2 and np.ptp(macs) > 0 and np.ptp(times_ms) > 0:
        rank_correlation = _correlation(macs, times_ms, "spearman")
        r_squared = _correlation(np.log(macs), np.log(times_ms), "pearson") ** 2
    return [
        name + crossing_mark(*records),
        str(len(records)),
        fixed(rank_correlation),
        fixed(r_squared),
        figures.span((gmacs_per_s.min(), gmacs_per_s.max())),
    ]


def _times_as_long(pair: tuple[Record, Record]) -> float:
    slower, faster = pair
    return time_of(slower).middle / time_of(faster).middle


def _marked_name(record: Record) -> str:
    return row_name(record) + cells.caveats([record]) + cells.slow_kernel_mark(record) + cells.other_marks(record)


def _wrong_pairs_block(groups: Sequence[Sequence[Record]]) -> Block:
    """The table of pairs within a group whose first record has fewer macs than the second, and yet is slower."""
    pairs = [pair for members in groups for pair in wrongly_ranked(members)]
    if not pairs:
        return "Macs rank no pair clearly wrongly."
    pairs.sort(key=_times_as_long, reverse=True)
    columns: Columns[tuple[Record, Record]] = {
        "Fewer macs, but slower": lambda pair: _marked_name(pair[0]),
        "Than": lambda pair: _marked_name(pair[1]),
        "× macs": lambda pair: fixed(quotient_of(*pair, MACS), 3),
        "× latency": lambda pair: ratio(_times_as_long(pair)) + crossing_mark(*pair),
    }
    caption = (
        f"Ranked wrongly by macs, beyond their intervals: {len(pairs)} found, the worst first. "
        "Every pair within a round is tried, and beyond it each case against the fastest with more macs."
    )
    return table_of("ranked-wrongly", pairs[:_MOST_PAIRS], columns, caption)


def prediction_section(records: Sequence[Record], axes: Axes) -> list[Block]:
    """Correlate macs with latency, and list the pairs that macs rank wrongly.

    Records are compared only within a group that shares its conditions, such as the machine, threads and precision.
    A dagger marks a figure whose records were timed in different rounds.
    """
    usable = [record for record in records if record.latency_ms and record.macs and not record.uncounted]
    by_conditions = group(usable, lambda record: tuple(value(record, axis) for axis in CONDITIONS))
    groups = [members for members in by_conditions.values() if len(members) > 1]
    if not groups:
        return []
    varying_conditions = [axis for axis in axes.shared if axis in CONDITIONS]
    rows = [_correlation_row(axes.describe(members[0], varying_conditions) or "all", members) for members in groups]
    note = CROSSING_NOTE if crosses_rounds(records) else ""
    correlations = Table(
        "macs-and-latency",
        ["Conditions", "Cases", "Rank correlation", "R² on log-log axes", "GMAC/s, least to most"],
        rows,
        f"If macs alone set the time, both figures would be 1 and the rate would be constant. {note}",
    )
    return [Heading("Do macs predict latency?"), correlations, _wrong_pairs_block(groups)]
