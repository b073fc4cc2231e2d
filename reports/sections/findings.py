"""The findings of a table of models: the sentences at the top of its report.

Each public function returns a list of sentences, which is empty if the records do not support one. A count of macs
that leaves out some operators is only a lower bound, and supports no finding.
"""

from collections.abc import Sequence
from typing import NamedTuple

from framecost.bench.records.measurement import Interval
from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import LATENCY, MACS, PARAMS, PEAK_MEMORY
from framecost.reports.data.comparing import (
    against_baseline,
    compare,
    is_slower,
    macs_over_baseline,
    quotient_of,
    time_of,
    wrongly_ranked,
)
from framecost.reports.data.figures import change, number, share
from framecost.reports.data.naming import group, input_and_conditions, model_name, row_name, users_rows, without_flow
from framecost.reports.data.words import distinct, listed, within_the_noise

# A model sees order nearly for free if it adds less than this share to its baseline's time.
_NEARLY_FREE = 0.05
# Up to this many rows each get a sentence against their baseline. With more, the findings give the main points.
_MOST_VERDICTS = 3
# The most names in a list of rows that tie with a winner.
_MOST_TIES = 3
# Macs are said to mislead only if the faster model has more than this multiple of the slower one's.
_CLEARLY_MORE_MACS = 1.1
# A model moves clearly more data than its baseline if its extra bytes are over this share of all that it moves.
_CLEARLY_MORE_BYTES = 0.05


def _timed(records: Sequence[Record]) -> list[Record]:
    """The rows whose times a finding may rest on."""
    return [record for record in records if record.latency_ms and record.interval_ms and cells.can_be_explained(record)]


def _fully_counted(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.macs and not record.uncounted]


def _macs(record: Record) -> int:
    assert record.macs is not None
    return record.macs


def _has_fewer_macs_than_baseline(record: Record) -> bool:
    return record.extra_macs is not None and record.extra_macs < 0


class _BaselineRatio(NamedTuple):
    """A row's time over its baseline's. As text it is the percentage that the row adds, with its interval."""

    record: Record
    ratio: float
    interval: Interval
    # 1 if the whole interval says that the row is slower, -1 if it says faster, and otherwise 0.
    sign: int

    def __str__(self) -> str:
        return change(self.ratio, self.interval)


def _baseline_ratios(records: Sequence[Record]) -> list[_BaselineRatio]:
    """The ratios of the rows that were timed against a baseline, with the smallest first."""
    rows = []
    for record in _timed(records):
        comparison = against_baseline(record) if cells.ratio_can_be_explained(record) else None
        if comparison is not None and comparison.interval is not None and not cells.is_baseline(record):
            rows.append(_BaselineRatio(record, comparison.ratio, comparison.interval, comparison.sign))
    return sorted(rows, key=lambda row: row.ratio)


def _macs_clause(record: Record) -> str:
    """The end of a sentence about a row's time, which says how its macs compare with its baseline's."""
    macs_ratio = macs_over_baseline(record)
    if macs_ratio is None:
        return ""
    if macs_ratio == 1:
        return ", with the same macs"
    return f", for {change(macs_ratio)} in macs"


def _adding_order_sensitivity(records: Sequence[Record]) -> list[Record]:
    """The rows that see the order of frames where their baseline does not, and that can be fairly compared with it.

    A row with fewer macs than its baseline drops some of the baseline's work, and the time of a row with optical flow
    leaves the flow out. Either would make seeing order look cheaper than it is.
    """
    sensitive = [record for record in records if record.order == "sensitive"]
    sensitive_baselines = {record.model for record in sensitive if cells.is_baseline(record)}
    return [
        record
        for record in sensitive
        if record.baseline not in sensitive_baselines
        and not _has_fewer_macs_than_baseline(record)
        and not cells.reads_flow(record)
    ]


def cheapest_order_sensitivity(records: Sequence[Record]) -> list[str]:
    """Name the models that see the order of frames nearly for free, or else the one that adds the least time."""
    rows = _baseline_ratios(_adding_order_sensitivity(records))
    # A row whose interval ends below 1 saves time, and so is not an addition to its baseline.
    nearly_free = [row for row in rows if 1 <= row.interval[1] < 1 + _NEARLY_FREE]
    if nearly_free:
        names = listed(f"{without_flow(row.record)} {row}" for row in nearly_free)
        return [f"Seeing order can cost under {_NEARLY_FREE:.0%} of the baseline's time: {names}."]
    additions = [row for row in rows if row.sign >= 0]
    if not additions:
        return []
    cheapest, *others = additions
    tied = [without_flow(row.record) for row in others if row.interval[0] <= cheapest.interval[1]]
    finding = f"The cheapest addition that lets a baseline see order is {without_flow(cheapest.record)}: {cheapest}."
    return [finding + within_the_noise(tied, _MOST_TIES)]


def _largest_addition(rows: Sequence[_BaselineRatio]) -> list[str]:
    """Name the last of the sorted rows, if it is clearly slower than its baseline."""
    largest, *others = reversed(rows)
    if largest.sign <= 0:
        return []
    tied = [without_flow(row.record) for row in others if row.interval[1] >= largest.interval[0]]
    name = without_flow(largest.record)
    finding = f"{name} adds the largest share to its baseline's time: {largest}{_macs_clause(largest.record)}."
    return [finding + within_the_noise(tied, _MOST_TIES)]


def _moves_more_data(record: Record) -> bool:
    if record.extra_bytes_moved is None or record.bytes_moved is None:
        return False
    return record.extra_bytes_moved > _CLEARLY_MORE_BYTES * record.bytes_moved


def _slower_by_data_movement(rows: Sequence[_BaselineRatio]) -> list[str]:
    """Name the row with the largest ratio among those that have their baseline's macs, and move more data."""
    for record, ratio, interval, sign in reversed(rows):
        if sign > 0 and macs_over_baseline(record) == 1 and _moves_more_data(record):
            longer = change(ratio, interval, brackets=False).lstrip("+")
            extra_mb = number(record.extra_bytes_moved, unit=1e6)
            return [
                f"{without_flow(record)} adds no macs, yet takes {longer} longer. It moves {extra_mb} MB more data."
            ]
    return []


def _faster_by_fewer_macs(rows: Sequence[_BaselineRatio]) -> list[str]:
    """Name the rows that have fewer macs than their baseline and are clearly faster, with the largest saving."""
    faster = [row for row in rows if row.sign < 0 and _has_fewer_macs_than_baseline(row.record)]
    if not faster:
        return []
    names = listed(without_flow(row.record) for row in faster)
    up_to = "up to " if len(faster) > 1 else ""
    return [f"Less arithmetic saves time in {names}: {up_to}{share(1 - faster[0].ratio)}."]


def _verdict(row: _BaselineRatio) -> str:
    """Say whether one row is slower or faster than its baseline, and by how much."""
    record = row.record
    relation = {1: "is slower than", -1: "is faster than", 0: "cannot be told from"}[row.sign]
    # A record has `mean_ms` only if some of its calls are much slower than the median, which the ratio is based on.
    quantity = "its median call" if record.mean_ms else "time"
    return f"{without_flow(record)} {relation} {cells.baseline(record)}: {row} in {quantity}{_macs_clause(record)}."


def launch_bound(records: Sequence[Record]) -> list[str]:
    """Name the rows in which the GPU waits for Python, and which the other findings therefore leave out."""
    waiting = [record for record in records if record.launch_bound]
    if not waiting:
        return []
    return [
        f"In {listed(map(row_name, waiting))}, the GPU waits for Python in over a fifth of each call. "
        "Compare the device times, or give a larger --batch."
    ]


def slow_kernels(records: Sequence[Record]) -> list[str]:
    """Name the models that ran on torch's slow kernel, whose times there the other findings leave out."""
    names = [model_name(record) for record in records if record.slow_kernel and record.latency_ms]
    if not names:
        return []
    return [
        f"Where torch ran {listed(names)} on a slow kernel, no finding compares that time with another model's. "
        "A larger --batch or --size usually avoids the kernel."
    ]


def rare_costs(records: Sequence[Record]) -> list[str]:
    """Name the row whose mean call is furthest from its median, among those that have slow calls in every process."""
    gaps = []
    for record in records:
        # Only a record with such slow calls has `mean_ms`.
        if record.mean_ms and record.latency_ms:
            mean_over_median = record.mean_ms / record.latency_ms
            gaps.append((max(mean_over_median, 1 / mean_over_median), record))
    if not gaps:
        return []
    _, worst = max(gaps, key=lambda pair: pair[0])
    rate = f", so it serves {number(worst.clips_per_s)} clips a second" if worst.clips_per_s else ""
    return [
        f"{row_name(worst)} has slow calls in every process. Its median call takes {number(worst.latency_ms)} ms, "
        f"and its mean call {number(worst.mean_ms)}{rate}."
    ]


def against_baselines(records: Sequence[Record]) -> list[str]:
    """Compare rows with their baselines: a sentence for each of a few rows, or the main points about many."""
    rows = _baseline_ratios(records)
    if len(rows) <= _MOST_VERDICTS:
        return [_verdict(row) for row in rows]
    return [
        *cheapest_order_sensitivity(records),
        *_largest_addition(rows),
        *_slower_by_data_movement(rows),
        *_faster_by_fewer_macs(rows),
    ]


def flow_findings(records: Sequence[Record]) -> list[str]:
    """Name the rows that need optical flow, with the time that it takes on top of their latency."""
    times_ms = [record.flow_ms for record in records if record.flow_ms]
    if not times_ms:
        return []
    names = list(dict.fromkeys(row_name(record) for record in records if record.flow_ms))
    verb = "needs" if len(names) == 1 else "need"
    time_range = distinct([number(min(times_ms)), number(max(times_ms))], " to ")
    return [f"{listed(names)} also {verb} optical flow, which takes another {time_range} ms."]


def layout_findings(records: Sequence[Record]) -> list[str]:
    """Say what the copies to and from the layout of a user's block cost, which its row leaves out."""
    findings = []
    for record in records:
        if not record.layout_bytes:
            continue
        cost = f"move {number(record.layout_bytes, unit=1e6)} MB"
        if record.layout_ms and record.latency_ms and record.latency_ratio:
            of_baseline = share(record.layout_ms * record.latency_ratio / record.latency_ms)
            cost += f" in {number(record.layout_ms)} ms, or {of_baseline} of the baseline's time"
        copies = f"our backbone's copies to {record.layout or 'BCTHW'} and back"
        findings.append(f"{row_name(record)} is measured without {copies}, which {cost}.")
    return findings


def _largest_group_by_input(records: Sequence[Record]) -> list[Record]:
    """Find the largest group of rows that share an input, since only those can be ranked."""
    return max(group(records, cells.same_input).values(), key=len, default=[])


def _input_clause(ranked: Sequence[Record], records: Sequence[Record]) -> str:
    """State the input of the `ranked` rows, if some of the table's `records` have another."""
    inputs = {cells.same_input(record) for record in records}
    return f" at {cells.shape(ranked[0])}" if len(inputs) > 1 else ""


def fastest(records: Sequence[Record]) -> list[str]:
    """Name the fastest and the slowest network, on one machine and one input."""
    timed = _largest_group_by_input(_timed(records))
    # Times can be ranked only if they come from one machine (a record's `column`), which was busy for all or none.
    if len({(record.column, bool(record.busy)) for record in timed}) != 1:
        return []
    ranked = sorted(timed, key=time_of)
    best = ranked[0]
    worst = ranked[-1]
    name = without_flow(best)
    latency = LATENCY.figure(best).with_margin("ms")
    at_input = _input_clause(timed, records)
    if best is worst:
        memory = f", in {PEAK_MEMORY(best)} MB" if best.peak_memory_mb else ""
        return [f"{name} takes {latency}{at_input}{memory}."]
    if not is_slower(worst, best):
        return [f"{name} takes {latency}, and {without_flow(worst)}, the slowest, cannot be told from it."]
    tied = [without_flow(record) for record in ranked[1:] if not is_slower(record, best)]
    tie = f", within the noise of {listed(tied, _MOST_TIES)}" if tied else ""
    slowest = f"{without_flow(worst)} takes {number(quotient_of(worst, best), digits=2)} times as long."
    return [f"{name} is the fastest{at_input}, at {latency}{tie}. {slowest}"]


def fewest_macs(records: Sequence[Record]) -> list[str]:
    """Name the networks with the fewest and the most macs, on one input."""
    ranked = sorted(_largest_group_by_input(_fully_counted(records)), key=_macs)
    if not ranked:
        return []
    least = ranked[0]
    most = ranked[-1]
    gmacs = f"{MACS(least)} GMACs"
    at_input = _input_clause(ranked, records)
    if least is most:
        return [f"{row_name(least)} takes {gmacs}{at_input}, and has {PARAMS(least)} million parameters."]
    if least.macs == most.macs:
        return [f"The same {gmacs} go to {listed(map(row_name, ranked))}."]
    more = figures.more(_macs(most) / _macs(least))
    return [f"Arithmetic{at_input} runs from {gmacs} in {row_name(least)} to {more} in {row_name(most)}."]


def macs_mislead(records: Sequence[Record]) -> list[str]:
    """Name the most extreme pair of rows in which the one with more macs is the faster."""
    pairs = []
    for members in group(_fully_counted(_timed(records)), input_and_conditions).values():
        for slower, faster in wrongly_ranked(members):
            # These pairs have a known cause: arithmetic that is not macs, or a time that leaves out optical flow.
            if cells.has_much_elementwise(slower) or cells.reads_flow(faster):
                continue
            macs_ratio = quotient_of(faster, slower, MACS)
            if macs_ratio is not None and macs_ratio > _CLEARLY_MORE_MACS:
                pairs.append((macs_ratio, slower, faster))
    if not pairs:
        return []
    macs_ratio, slower, faster = max(pairs, key=lambda pair: pair[0])
    more = figures.more(macs_ratio, than=without_flow(slower))
    return [f"Macs can mislead: {without_flow(faster)} has {more}, and is faster."]


def _against_other_rows(record: Record, others: Sequence[Record]) -> list[str]:
    """Compare a row's time, or else its macs, with its baseline among the `others`, or with the cheapest of them."""
    timed_others = [other for other in others if cells.can_be_explained(other)]
    metric = cells.main_metric([record]) if timed_others and cells.can_be_explained(record) else MACS
    comparisons = []
    for other in timed_others if metric.timed else others:
        if comparison := compare(record, other, metric):
            comparisons.append((comparison, other))
    if not comparisons:
        return fastest([record]) or fewest_macs([record])
    with_baseline = [(comparison, other) for comparison, other in comparisons if other.model == record.baseline]
    # The ratio is the row's cost over the other's, so it is largest against the cheapest.
    comparison, other = max(with_baseline or comparisons, key=lambda pair: pair[0].ratio)
    rank = ""
    if not with_baseline and len(comparisons) > 1:
        rank = ", the fastest of the others" if metric.timed else ", the cheapest of the others"
    if not metric.timed:
        difference = change(comparison.ratio)
        return [f"{row_name(record)} takes {MACS(record)} GMACs: {difference} beside {row_name(other)}{rank}."]
    latency = LATENCY.figure(record).with_margin("ms")
    relation = f"{comparison} times as long as" if comparison.sign else "which cannot be told from"
    return [f"{without_flow(record)} takes {latency}, {relation} {without_flow(other)}{rank}."]


def users_model(records: Sequence[Record]) -> list[str]:
    """Say how the user's own model stands: beside its baseline, or else beside the cheapest of the other rows."""
    users = [record for record in users_rows(records) if record.status == "ok"]
    if rows := _baseline_ratios(users):
        return [_verdict(rows[0])]
    users_ids = {id(record) for record in users}
    others = [record for record in records if id(record) not in users_ids]
    if not users or not others:
        return []
    return _against_other_rows(users[0], others)


def table_findings(records: Sequence[Record]) -> list[str]:
    """The findings of any table with a row for each model."""
    compared = against_baselines(records)
    # If every row has a baseline, the comparisons with those make a ranking needless.
    if compared and all(record.baseline for record in records):
        ranking = []
    else:
        ranking = fastest(records) or fewest_macs(records)
    answers = [*users_model(records), *layout_findings(records), *ranking, *compared]
    return [*answers[:1], *slow_kernels(records), *answers[1:], *flow_findings(records), *macs_mislead(records)]
