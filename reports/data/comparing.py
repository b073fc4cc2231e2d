"""The comparisons of rows, on which every finding rests."""

import itertools
import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from framecost.bench.records.measurement import Interval
from framecost.bench.records.record import Record
from framecost.bench.records.statistics import of_logs
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import LATENCY, Metric
from framecost.reports.data.naming import group

_SAME_MEASUREMENT = 1.01
CROSSES = "†"
CROSSING_NOTE = f"{CROSSES} crosses rounds, between which the machine's speed may have changed."


class Time(NamedTuple):
    middle: float
    low: float
    high: float


def round_of(record: Record) -> tuple[str, str, int | None]:
    return record.column, record.folder, record.round


def crosses_rounds(records: Sequence[Record]) -> bool:
    timed = [record for record in records if record.latency_ms]
    return len({round_of(record) for record in timed}) > len({record.column for record in timed})


def crossing_mark(*records: Record) -> str:
    return f" {CROSSES}" if crosses_rounds(records) else ""


def time_of(record: Record) -> Time:
    """A timed record's latency, with the ends of its interval. A record of pytest's has no interval."""
    assert record.latency_ms is not None
    return Time(record.latency_ms, *(record.interval_ms or record.quartiles_ms or (record.latency_ms,) * 2))


def figures_by_record_id(records: Sequence[Record], metric: Metric) -> dict[int, Time]:
    """Each known figure with its interval, by its record's id."""
    found: dict[int, Time] = {}
    for record in records:
        figure = metric.figure(record)
        if figure.value:
            found[id(record)] = Time(figure.value, *(figure.interval or (figure.value, figure.value)))
    return found


def total_time(record: Record) -> Time:
    """A timed record's latency, with any optical flow."""
    return Time(*map(record.with_flow, time_of(record)))


def _process_medians(record: Record) -> list[float]:
    """The median of each process. A file from --benchmark-save keeps no samples, and so has none."""
    sizes = record.samples_per_process if record.samples_ms else []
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
        return figures.ratio(self.ratio, self.interval)


def _sign(low: float, high: float) -> int:
    return 1 if low > 1 else -1 if high < 1 else 0


def compare(first: Record, second: Record, metric: Metric = LATENCY, *, any_input: bool = False) -> Comparison | None:
    """Compare a figure of two rows. None if either has no exact one, or their inputs differ without `any_input`."""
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
    a, b = time_of(first), time_of(second)
    # Other work may have slowed the slower one.
    sign = 1 if a.low > b.high and not first.busy else -1 if b.low > a.high and not second.busy else 0
    return Comparison(a.middle / b.middle, sign)


def is_slower(first: Record, second: Record, *, any_input: bool = False) -> bool:
    found = compare(first, second, any_input=any_input)
    return found is not None and found.sign > 0


def across_machines(first: Record, second: Record) -> float:
    """The first's total time over the second's. A control case would cancel the difference that is asked about."""
    return total_time(first).middle / total_time(second).middle


def against_baseline(record: Record) -> Comparison | None:
    if not (record.latency_ratio and record.ratio_interval):
        return None
    return Comparison(record.latency_ratio, _sign(*record.ratio_interval), record.ratio_interval)


def macs_over_baseline(record: Record) -> float | None:
    """A row's macs over its baseline's. None if either count is only a lower bound."""
    theirs = (record.macs or 0) - (record.extra_macs or 0)
    is_exact = record.extra_macs is not None and not (record.uncounted or record.baseline_is_undercounted)
    return (record.macs or 0) / theirs if theirs and is_exact else None


def quotient_of(first: Record, second: Record, metric: Metric = LATENCY) -> float:
    """The first's figure over the second's, whatever their inputs. It is 1 if they cannot be compared."""
    found = compare(first, second, metric, any_input=True)
    return found.ratio if found else 1


def wrongly_ranked(members: Sequence[Record]) -> list[tuple[Record, Record]]:
    """Find pairs whose first has fewer macs, yet is slower. Across rounds, each case gets only its worst pair."""
    candidates = [pair for same in group(members, round_of).values() for pair in itertools.permutations(same, 2)]
    by_macs = sorted(zip(members, map(time_of, members), strict=True), key=lambda each: -(each[0].macs or 0))
    fastest = by_macs[0]
    for _, equals in itertools.groupby(by_macs, lambda each: each[0].macs):
        tied = list(equals)
        candidates += [(record, fastest[0]) for record, _ in tied if round_of(record) != round_of(fastest[0])]
        fastest = min([fastest, *tied], key=lambda each: each[1].high)
    return [(a, b) for a, b in candidates if (a.macs or 0) < (b.macs or 0) and is_slower(a, b, any_input=True)]
