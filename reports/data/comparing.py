"""The comparisons of rows, on which every finding rests."""

import itertools
import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from framecost.bench.records.measurement import Interval
from framecost.bench.records.record import Record
from framecost.bench.records.statistics import ratio_from_logs
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import LATENCY, Metric
from framecost.reports.data.naming import group

# Two measured figures, such as peaks of memory, count as equal unless one is over 1% larger. Counts are exact.
_MEASUREMENT_TOLERANCE = 1.01
# The mark on a figure that compares times from different rounds, and the footnote that explains it.
CROSSES = "†"
CROSSING_NOTE = f"{CROSSES} crosses rounds, between which the machine's speed may have changed."


class Time(NamedTuple):
    """An estimate, usually of a time in milliseconds, with the two ends of its interval."""

    middle: float
    low: float
    high: float


def round_of(record: Record) -> tuple[str, str, int | None]:
    """A key that is equal for the records of one round: the machine's name, the results folder and the number."""
    return record.column, record.folder, record.round


def crosses_rounds(records: Sequence[Record]) -> bool:
    """Whether some machine timed these records in more than one round."""
    timed = [record for record in records if record.latency_ms]
    rounds = {round_of(record) for record in timed}
    machines = {record.column for record in timed}
    return len(rounds) > len(machines)


def crossing_mark(*records: Record) -> str:
    """The mark for a figure that is derived from these records' times. It is empty if they shared a round."""
    return f" {CROSSES}" if crosses_rounds(records) else ""


def time_of(record: Record) -> Time:
    """A timed record's latency, with the ends of its interval.

    A record from pytest-benchmark has no interval, so its quartiles are used.
    """
    latency_ms = record.latency_ms
    assert latency_ms is not None
    if record.interval_ms is not None:
        return Time(latency_ms, *record.interval_ms)
    if record.quartiles_ms is not None:
        return Time(latency_ms, *record.quartiles_ms)
    return Time(latency_ms, latency_ms, latency_ms)


def figures_by_record_id(records: Sequence[Record], metric: Metric) -> dict[int, Time]:
    """Each record's figure with its interval, under `id(record)`. Unknown figures and zeros are left out."""
    by_id: dict[int, Time] = {}
    for record in records:
        figure = metric.figure(record)
        if figure.value:
            low, high = (figure.value, figure.value) if figure.interval is None else figure.interval
            by_id[id(record)] = Time(figure.value, low, high)
    return by_id


def total_time(record: Record) -> Time:
    """A timed record's latency, plus the time to compute any optical flow that its model reads."""
    return Time(*map(record.with_flow, time_of(record)))


def _process_medians(record: Record) -> list[float]:
    """The median sample of each process that timed the record."""
    # A file from pytest's --benchmark-save keeps no samples.
    if not record.samples_ms:
        return []
    medians = []
    start = 0
    for sample_count in record.samples_per_process:
        medians.append(median(record.samples_ms[start : start + sample_count]))
        start += sample_count
    return medians


def _paired_ratio(first: Record, second: Record) -> tuple[float, Interval] | None:
    """The first record's time over the second's, with an interval from pairs of their processes.

    Within a round, the nth process of one record took turns with the nth process of the other, so the two form a
    pair. The result is None for records of different rounds, or with fewer than two pairs.
    """
    pairs = list(zip(_process_medians(first), _process_medians(second), strict=False))
    if round_of(first) != round_of(second) or len(pairs) < 2 or not (first.latency_ms and second.latency_ms):
        return None
    ratio_of_pairs, (low, high) = ratio_from_logs([math.log(first_ms / second_ms) for first_ms, second_ms in pairs])
    # A reader will divide the two latencies in the table, so their quotient is the ratio that is shown. It differs a
    # little from the ratio of the pairs, and the interval is widened on that side by the same factor.
    quotient = first.latency_ms / second.latency_ms
    shift = quotient / ratio_of_pairs
    return quotient, (low * min(1, shift), high * max(1, shift))


class Comparison(NamedTuple):
    """The first row's figure over the second's.

    `sign` is 1 if the first is clearly larger, -1 if it is clearly smaller, and 0 if the two cannot be told apart.
    Only times that were taken in alternation have an interval.
    """

    ratio: float
    sign: int
    interval: Interval | None = None

    def __str__(self) -> str:
        return figures.ratio(self.ratio, self.interval)


def _sign(low: float, high: float) -> int:
    """1 if a ratio's interval lies wholly above 1, -1 if it lies wholly below 1, and otherwise 0."""
    if low > 1:
        return 1
    if high < 1:
        return -1
    return 0


def _compare_times(first: Record, second: Record) -> Comparison:
    """Compare two latencies: by pairs of processes if there are any, and otherwise by their separate intervals."""
    paired = _paired_ratio(first, second)
    if paired is not None:
        ratio, interval = paired
        return Comparison(ratio, _sign(*interval), interval)
    first_time = time_of(first)
    second_time = time_of(second)
    ratio = first_time.middle / second_time.middle
    # A `busy` record was timed while other programs used the CPU, so its longer time does not show a slower model.
    if first_time.low > second_time.high and not first.busy:
        return Comparison(ratio, 1)
    if second_time.low > first_time.high and not second.busy:
        return Comparison(ratio, -1)
    return Comparison(ratio, 0)


def compare(first: Record, second: Record, metric: Metric = LATENCY, *, any_input: bool = False) -> Comparison | None:
    """Compare one figure of two rows.

    The result is None if either figure is unknown, zero or only a lower bound. It is also None if the rows' inputs
    differ, unless `any_input` is set.
    """
    numerator = metric.figure(first)
    denominator = metric.figure(second)
    if not (numerator.value and denominator.value) or numerator.is_lower_bound or denominator.is_lower_bound:
        return None
    if not any_input and cells.same_input(first) != cells.same_input(second):
        return None
    if metric is LATENCY:
        return _compare_times(first, second)
    ratio = numerator.value / denominator.value
    tolerance = 1 if metric.kind == "counted" else _MEASUREMENT_TOLERANCE
    return Comparison(ratio, _sign(ratio / tolerance, ratio * tolerance))


def is_slower(first: Record, second: Record, *, any_input: bool = False) -> bool:
    """Whether the first row is slower than the second by more than the noise."""
    comparison = compare(first, second, any_input=any_input)
    return comparison is not None and comparison.sign > 0


def across_machines(first: Record, second: Record) -> float:
    """The first row's total time over the second's, for rows of two machines.

    The times are not divided by each machine's control case, since that would cancel the difference between machines.
    """
    return total_time(first).middle / total_time(second).middle


def against_baseline(record: Record) -> Comparison | None:
    """A row's time over its baseline's, as it was measured in their round. None if no ratio was measured."""
    if not (record.latency_ratio and record.ratio_interval):
        return None
    return Comparison(record.latency_ratio, _sign(*record.ratio_interval), record.ratio_interval)


def macs_over_baseline(record: Record) -> float | None:
    """A row's macs over its baseline's. None if either count is unknown, or is only a lower bound."""
    if record.macs is None or record.extra_macs is None or record.uncounted or record.baseline_is_undercounted:
        return None
    baseline_macs = record.macs - record.extra_macs
    return record.macs / baseline_macs if baseline_macs else None


def quotient_of(first: Record, second: Record, metric: Metric = LATENCY) -> float | None:
    """The first row's figure over the second's, whatever their inputs. None if they cannot be compared."""
    comparison = compare(first, second, metric, any_input=True)
    return None if comparison is None else comparison.ratio


def _macs(record: Record) -> int:
    assert record.macs is not None
    return record.macs


def wrongly_ranked(members: Sequence[Record]) -> list[tuple[Record, Record]]:
    """Among timed and counted records, find the pairs whose first has fewer macs than the second, yet is slower.

    Within a round, every pair is tried. Across rounds, a record is tried only against the fastest of the records
    that have more macs.
    """
    candidates: list[tuple[Record, Record]] = []
    for same_round in group(members, round_of).values():
        candidates += itertools.permutations(same_round, 2)
    most_macs_first = sorted(members, key=_macs, reverse=True)
    fastest = most_macs_first[0]
    for same_macs in group(most_macs_first, _macs).values():
        candidates += [(record, fastest) for record in same_macs if round_of(record) != round_of(fastest)]
        fastest = min([fastest, *same_macs], key=lambda record: time_of(record).high)
    return [
        (first, second)
        for first, second in candidates
        if _macs(first) < _macs(second) and is_slower(first, second, any_input=True)
    ]
