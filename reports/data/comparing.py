"""The one comparison of two rows, on which every finding rests. Times from different rounds allow for drift."""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from framecost.bench.records.measurements import Interval
from framecost.bench.records.record import Record
from framecost.bench.records.statistics import of_logs
from framecost.reports.data import cells
from framecost.reports.data.figures import LATENCY, Metric
from framecost.reports.data.grouping import group
from framecost.reports.formats.document import Block, Heading, table_of

_SAME_MEASUREMENT = 1.01
CROSSES = "†"
CROSSING_NOTE = f"{CROSSES} crosses rounds, and is corrected for drift where the rounds share a control case."


class Time(NamedTuple):
    middle: float
    low: float
    high: float


def round_of(record: Record) -> tuple[str, str, int | None]:
    return record.column, record.folder, record.round


def crosses_rounds(records: Sequence[Record]) -> bool:
    timed = [record for record in records if record.latency_ms]
    return len({round_of(record) for record in timed}) > len({record.column for record in timed})


def comparable(records: Sequence[Record]) -> list[Time]:
    """The times of timed records from one machine: as measured within a round, and else at the typical speed.

    Across rounds each is its ratio to the control case, with that ratio's interval, times the typical control.
    """
    controls = [record.reference_ms for record in records if record.reference_ms]
    if len({round_of(record) for record in records}) < 2 or len(controls) < len(records):
        return [Time(r.latency_ms or 0, *(r.interval_ms or (0, 0))) for r in records]
    typical = median(controls)
    return [
        Time(*(typical * part for part in (r.reference_ratio or 0, *(r.reference_interval or (0, 0))))) for r in records
    ]


def _process_medians(record: Record) -> list[float]:
    sizes = record.samples_per_process
    return [median(record.samples_ms[end - size : end]) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _paired_ratio(first: Record, second: Record) -> tuple[float, Interval] | None:
    """The first's time over the second's, if they shared a round. Their nth processes then took turns, as a pair."""
    logs = [math.log(a / b) for a, b in zip(_process_medians(first), _process_medians(second), strict=False)]
    if round_of(first) != round_of(second) or len(logs) < 2 or not (first.latency_ms and second.latency_ms):
        return None
    (paired, (low, high)), quotient = of_logs(logs), first.latency_ms / second.latency_ms
    # The figure must agree with the two times beside it, and the interval with the pairs too.
    return quotient, (low * min(1, quotient / paired), high * max(1, quotient / paired))


class Comparison(NamedTuple):
    """The first row's figure over the second's. `sign` is 1 if it is larger beyond doubt, -1 if smaller, and else 0.

    Only times that were taken in alternation have an interval.
    """

    ratio: float
    sign: int
    interval: Interval | None = None

    def __str__(self) -> str:
        return cells.with_interval(self.ratio, self.interval) if self.interval else f"{self.ratio:.2f}"


def _sign(low: float, high: float) -> int:
    return 1 if low > 1 else -1 if high < 1 else 0


def against_baseline(record: Record) -> Comparison | None:
    if not (record.latency_ratio and record.ratio_interval):
        return None
    return Comparison(record.latency_ratio, _sign(*record.ratio_interval), record.ratio_interval)


def compare(first: Record, second: Record, metric: Metric = LATENCY, *, any_input: bool = False) -> Comparison | None:
    """None if either lacks the figure or has only a bound, or if their inputs differ and that is not the question."""
    own, other = metric.figure(first), metric.figure(second)
    if not (own.value and other.value) or own.is_lower_bound or other.is_lower_bound:
        return None
    if not any_input and cells.same_input(first) != cells.same_input(second):
        return None
    if metric is not LATENCY:
        ratio, slack = own.value / other.value, 1 if metric.kind == "counted" else _SAME_MEASUREMENT
        return Comparison(ratio, _sign(ratio / slack, ratio * slack))
    if paired := _paired_ratio(first, second):
        return Comparison(paired[0], _sign(*paired[1]), paired[1])
    a, b = comparable([first, second])
    # Other work may have slowed the slower one.
    sign = 1 if a.low > b.high and not first.busy else -1 if b.low > a.high and not second.busy else 0
    return Comparison(a.middle / b.middle, sign)


def is_slower(first: Record, second: Record, *, any_input: bool = False) -> bool:
    found = compare(first, second, any_input=any_input)
    return found is not None and found.sign > 0


def mark(*records: Record) -> str:
    return f" {CROSSES}" if crosses_rounds(records) else ""


def legend(records: Sequence[Record], *, ratios: bool = False) -> str:
    notes = ["Times are as measured; ± is the 95% interval."]
    if crosses_rounds(records):
        notes.append("They come from several rounds, so they also differ by the machine's drift.")
    if any(record.busy for record in records):
        notes.append("Those marked busy shared the machine with other work, and are too high.")
    return " ".join(notes) + cells.legend(records, ratios=ratios)


def rounds_section(records: Sequence[Record]) -> list[Block]:
    if not crosses_rounds(records):
        return []
    rounds = list(group((record for record in records if record.reference_ms), round_of).values())
    table = table_of(
        "rounds",
        rounds,
        {
            "Round": lambda members: str(members[0].round),
            "Machine": lambda members: members[0].column,
            "Cases": lambda members: str(len(members)),
            "Control (ms)": lambda members: cells.number(members[0].reference_ms),
        },
        "The control case is ResNet-18 on two frames of 112 × 112, timed in every round. Its changes are the drift.",
    )
    return [Heading("Rounds"), table]
