"""What a table of models shows, in sentences. A lower bound supports none of them."""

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
from framecost.reports.data.naming import CONDITIONS, group, row_name, users_rows, value, without_flow
from framecost.reports.data.words import distinct, listed, within_the_noise

_NEARLY_FREE = 0.05
_FEW, _CLEARLY_MORE = 3, 1.1


def _timed(records: Sequence[Record]) -> list[Record]:
    return [r for r in records if r.latency_ms and r.interval_ms]


def _counted(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.macs and not record.uncounted]


class _Beside(NamedTuple):
    """A row beside its baseline: its time over the baseline's, and whether it is slower (1) or faster (-1)."""

    record: Record
    ratio: float
    interval: Interval
    sign: int

    def __str__(self) -> str:
        return change(self.ratio, self.interval)


def _beside_a_baseline(records: Sequence[Record]) -> list[_Beside]:
    """The rows that have a ratio to a baseline, with the cheapest first."""
    rows = [
        _Beside(record, found.ratio, found.interval, found.sign)
        for record in _timed(records)
        if (found := against_baseline(record)) and found.interval and not cells.is_baseline(record)
    ]
    return sorted(rows, key=lambda row: row.ratio)


def _in_macs(record: Record) -> str:
    times = macs_over_baseline(record)
    return "" if times is None else ", with the same macs" if times == 1 else f", for {change(times)} in macs"


def _marked(record: Record) -> str:
    """A row's name, with what its time leaves out or overstates."""
    return without_flow(record) + cells.slow_kernel_mark(record)


def cheapest_order_sensitivity(records: Sequence[Record]) -> list[str]:
    """Name the models that see order for little more time than a blind baseline, and read every frame as it does."""
    sighted = {record.model for record in records if record.order == "sensitive" and cells.is_baseline(record)}
    seeing = [r for r in records if r.order == "sensitive" and r.baseline not in sighted]
    rows = _beside_a_baseline([r for r in seeing if (r.extra_macs or 0) >= 0 and not cells.reads_flow(r)])
    # An interval that ends below 1 is a saving.
    if free := [row for row in rows if 1 <= row.interval[1] < 1 + _NEARLY_FREE]:
        each = listed(f"{_marked(row.record)} {row}" for row in free)
        return [f"Seeing order can cost under {_NEARLY_FREE:.0%} of the baseline's time: {each}."]
    if not (adding := [row for row in rows if row.sign >= 0]):
        return []
    least, *others = adding
    close = [_marked(row.record) for row in others if row.interval[0] <= least.interval[1]]
    tie = within_the_noise(close, _FEW)
    return [f"The cheapest addition that lets a baseline see order is {_marked(least.record)}: {least}.{tie}"]


def _dearest(rows: Sequence[_Beside]) -> list[str]:
    top, *others = reversed(rows)
    if top.sign <= 0:
        return []
    close = [_marked(row.record) for row in others if row.interval[1] >= top.interval[0]]
    tie = within_the_noise(close, _FEW)
    return [f"{_marked(top.record)} adds the largest share to its baseline's time: {top}{_in_macs(top.record)}.{tie}"]


def _moves_for_no_macs(rows: Sequence[_Beside]) -> list[str]:
    for r, ratio, interval, sign in reversed(rows):
        if macs_over_baseline(r) == 1 and sign > 0 and (r.extra_bytes_moved or 0) > 0.05 * (r.bytes_moved or 0):
            longer, moved = change(ratio, interval, brackets=False).lstrip("+"), number(r.extra_bytes_moved, 1e6)
            return [f"{_marked(r)} adds no macs, yet takes {longer} longer. It moves {moved} MB more data."]
    return []


def _savers(rows: Sequence[_Beside]) -> list[str]:
    if not (rows := [row for row in rows if row.sign < 0 and (row.record.extra_macs or 0) < 0]):
        return []
    names, saved = listed(_marked(row.record) for row in rows), share(1 - rows[0].ratio)
    return [f"Less arithmetic saves time in {names}: {'up to ' if len(rows) > 1 else ''}{saved}."]


def _verdict(row: _Beside) -> str:
    words = {1: "is slower than", -1: "is faster than", 0: "cannot be told from"}[row.sign]
    quantity = "its median call" if row.record.mean_ms else "time"
    return f"{_marked(row.record)} {words} {cells.baseline(row.record)}: {row} in {quantity}{_in_macs(row.record)}."


def rare_costs(records: Sequence[Record]) -> list[str]:
    """Name the row whose mean call is furthest from its median, if any has slow calls in every process."""
    uneven = [(r.mean_ms / r.latency_ms, r) for r in records if r.mean_ms and r.latency_ms]
    if not uneven:
        return []
    _, record = max(uneven, key=lambda each: max(each[0], 1 / each[0]))
    rate = f", so it serves {number(record.clips_per_s)} clips a second" if record.clips_per_s else ""
    return [
        f"{row_name(record)} has slow calls in every process. Its median call takes {number(record.latency_ms)} ms, "
        f"and its mean call {number(record.mean_ms)}{rate}."
    ]


def against_baselines(records: Sequence[Record]) -> list[str]:
    """A sentence for each of a few rows, and the main points about more."""
    rows = _beside_a_baseline(records)
    if len(rows) > _FEW:
        return [*cheapest_order_sensitivity(records), *_dearest(rows), *_moves_for_no_macs(rows), *_savers(rows)]
    return list(map(_verdict, rows))


def flow_findings(records: Sequence[Record]) -> list[str]:
    if not (times := [record.flow_ms for record in records if record.flow_ms]):
        return []
    names = {row_name(record): None for record in records if record.flow_ms}
    takes = distinct(map(number, (min(times), max(times))), " to ")
    return [f"{listed(names)} also need{'s' if len(names) == 1 else ''} optical flow, which takes another {takes} ms."]


def _most_alike(records: Sequence[Record]) -> list[Record]:
    """Find the largest group of rows that share an input, since only those can be ranked."""
    return max(group(records, cells.same_input).values(), key=len, default=[])


def _among(alike: Sequence[Record], records: Sequence[Record]) -> str:
    return f" at {cells.shape(alike[0])}" if len(set(map(cells.same_input, records))) > 1 else ""


def fastest(records: Sequence[Record]) -> list[str]:
    """Name the fastest and the slowest network, on one machine and one input."""
    timed = _most_alike(_timed(records))
    # Times from a busy spell and a quiet one cannot be ranked.
    if len({(record.column, bool(record.busy)) for record in timed}) != 1:
        return []
    ranked = sorted(timed, key=time_of)
    quick, slow = ranked[0], ranked[-1]
    takes = LATENCY.figure(quick).with_margin("ms")
    if quick is slow:
        memory = f", in {PEAK_MEMORY(quick)} MB" if quick.peak_memory_mb else ""
        return [f"{_marked(quick)} takes {takes}{_among(timed, records)}{memory}."]
    if not is_slower(slow, quick):
        return [f"{_marked(quick)} takes {takes}, and {_marked(slow)}, the slowest, cannot be told from it."]
    close = [_marked(record) for record in ranked[1:] if not is_slower(record, quick)]
    tie = f", within the noise of {listed(close, _FEW)}" if close else ""
    slowest = f"{_marked(slow)} takes {number(quotient_of(slow, quick), digits=2)} times as long."
    return [f"{_marked(quick)} is the fastest{_among(timed, records)}, at {takes}{tie}. {slowest}"]


def fewest_macs(records: Sequence[Record]) -> list[str]:
    ranked = sorted(_most_alike(_counted(records)), key=lambda record: record.macs or 0)
    if not ranked:
        return []
    least, most = ranked[0], ranked[-1]
    gmacs, among = f"{MACS(least)} GMACs", _among(ranked, records)
    if least is most:
        return [f"{row_name(least)} takes {gmacs}{among}, and has {PARAMS(least)} million parameters."]
    if least.macs == most.macs:
        return [f"The same {gmacs} go to {listed(map(row_name, ranked))}."]
    more = figures.more(quotient_of(most, least, MACS))
    return [f"Arithmetic{among} runs from {gmacs} in {row_name(least)} to {more} in {row_name(most)}."]


def macs_mislead(records: Sequence[Record]) -> list[str]:
    alike = group(_counted(_timed(records)), lambda r: (cells.same_input(r), *(value(r, axis) for axis in CONDITIONS)))
    pairs = [
        (quotient_of(fast, slow, MACS), slow, fast)
        for members in alike.values()
        for slow, fast in wrongly_ranked(members)
        if not (slow.slow_kernel or cells.has_much_elementwise(slow) or cells.reads_flow(fast))
    ]
    if not (clear := [pair for pair in pairs if pair[0] > _CLEARLY_MORE]):
        return []
    times, slow, fast = max(clear, key=lambda pair: pair[0])
    return [f"Macs can mislead: {_marked(fast)} has {figures.more(times, than=_marked(slow))}, and is faster."]


def users_model(records: Sequence[Record]) -> list[str]:
    """Say how the user's own model stands: beside its baseline, or else beside the cheapest of the other rows."""
    own = [record for record in users_rows(records) if record.status == "ok"]
    if rows := _beside_a_baseline(own):
        return [_verdict(rows[0])]
    if not own or len(own) == len(records):
        return []
    record, metric = own[0], cells.main_metric(own[:1])
    own_ids = set(map(id, own))
    rivals = [(found, r) for r in records if id(r) not in own_ids and (found := compare(record, r, metric))]
    named = [(found, r) for found, r in rivals if r.model == record.baseline]
    if not rivals:
        return fastest([record]) or fewest_macs([record])
    found, rival = max(named or rivals, key=lambda each: each[0].ratio)
    rank = "" if named or len(rivals) == 1 else f", the {'fastest' if metric.timed else 'cheapest'} of the others"
    if not metric.timed:
        return [f"{row_name(record)} takes {MACS(record)} GMACs: {change(found.ratio)} beside {row_name(rival)}{rank}."]
    beside = f"{found} times as long as" if found.sign else "which cannot be told from"
    return [f"{_marked(record)} takes {LATENCY.figure(record).with_margin('ms')}, {beside} {_marked(rival)}{rank}."]


def table_findings(records: Sequence[Record]) -> list[str]:
    """The findings of any table with a row for each model."""
    compared = against_baselines(records)
    says_it_all = compared and all(record.baseline for record in records)
    ranking = [] if says_it_all else fastest(records) or fewest_macs(records)
    return [*users_model(records), *ranking, *compared, *flow_findings(records), *macs_mislead(records)]
