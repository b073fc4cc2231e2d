"""What a table of models shows, in sentences. A lower bound supports none of them."""

from collections import Counter
from collections.abc import Callable, Sequence

from framecost.bench.records.measurements import APPROXIMATE_WITHIN
from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import listed, number
from framecost.reports.data.comparing import against_baseline, comparable, compare, is_slower
from framecost.reports.data.figures import LATENCY, MACS, PARAMS, PEAK_MEMORY
from framecost.reports.data.grouping import CONDITIONS, group, value
from framecost.reports.sections.prediction import wrongly_ranked

Name = Callable[[Record], str]
_NEARLY_FREE = 0.05
_FEW, _CLEARLY_MORE = 3, 1.1


def _timed(records: Sequence[Record]) -> list[Record]:
    return [r for r in records if r.latency_ms and r.interval_ms]


def _counted(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.macs and not record.uncounted]


def _beside_a_baseline(records: Sequence[Record]) -> list[Record]:
    """The cheapest first."""
    found = [r for r in _timed(records) if r.latency_ratio and r.ratio_interval and not cells.is_baseline(r)]
    return sorted(found, key=lambda record: record.latency_ratio or 0)


def _ends(record: Record) -> tuple[float, float]:
    return record.ratio_interval or (0, 0)


def _sign(record: Record) -> int:
    found = against_baseline(record)
    return found.sign if found else 0


def _added(record: Record) -> str:
    return cells.change(record.latency_ratio or 1, record.ratio_interval)


def times_the_macs(record: Record) -> float | None:
    theirs = (record.macs or 0) - (record.extra_macs or 0)
    is_exact = record.extra_macs is not None and not (record.uncounted or record.baseline_is_undercounted)
    return (record.macs or 0) / theirs if theirs and is_exact else None


def _in_macs(record: Record) -> str:
    times = times_the_macs(record)
    return "" if times is None else ", with the same macs" if times == 1 else f", for {cells.change(times)} in macs"


def marked(name: Name) -> Name:
    """Names that carry what their times leave out or overstate."""
    return lambda record: name(record) + (" (without flow)" if cells.reads_flow(record) else "") + cells.kernel(record)


def cheap_order(records: Sequence[Record], name: Name) -> list[str]:
    """Among the models that read every frame as their baseline does, where that baseline is blind to order."""
    sighted = {record.model for record in records if cells.sees_order(record) == "yes" and cells.is_baseline(record)}
    seeing = [
        record
        for record in _beside_a_baseline(records)
        if cells.sees_order(record) == "yes" and record.baseline not in sighted
        if (record.extra_macs or 0) >= 0 and not cells.reads_flow(record)
    ]
    # An interval that ends below 1 is a saving. A stored ratio's own interval may leave out the shared layers.
    if free := [r for r in seeing if 1 <= (r.whole_call_interval or _ends(r))[1] < 1 + _NEARLY_FREE]:
        each = listed(f"{name(r)} {_added(r)}" for r in free)
        return [f"Seeing order can cost under {_NEARLY_FREE:.0%} of the baseline's time: {each}."]
    return []


def dearest(records: Sequence[Record], name: Name) -> list[str]:
    rows = _beside_a_baseline(records)
    if not rows or _sign(top := rows[-1]) <= 0:
        return []
    close = [record for record in reversed(rows[:-1]) if _ends(record)[1] >= _ends(top)[0]]
    tie = f" Within the noise of that: {listed(map(name, close), _FEW)}." if close else ""
    return [f"{name(top)} adds the largest share to its baseline's time: {_added(top)}{_in_macs(top)}.{tie}"]


def savers(records: Sequence[Record], name: Name) -> list[str]:
    rows = [record for record in _beside_a_baseline(records) if _sign(record) < 0 and (record.extra_macs or 0) < 0]
    if not rows:
        return []
    saved = cells.share(1 - (rows[0].latency_ratio or 1))
    return [f"Less arithmetic saves time in {listed(map(name, rows))}: {'up to ' if len(rows) > 1 else ''}{saved}."]


def moves_for_no_macs(records: Sequence[Record], name: Name) -> list[str]:
    def longer(record: Record) -> str:
        return cells.change_alone(record.latency_ratio or 1, record.ratio_interval).lstrip("+")

    return [
        f"{name(r)} adds no macs, yet takes {longer(r)} longer. It moves "
        f"{number(r.extra_bytes_moved, 1e6)} MB more data."
        for r in reversed(_beside_a_baseline(records))
        if times_the_macs(r) == 1 and _sign(r) > 0 and (r.extra_bytes_moved or 0) > 0.05 * (r.bytes_moved or 0)
    ][:1]


def flow_findings(named: Sequence[tuple[str, Record]]) -> list[str]:
    if not (flows := [(name, record.flow_ms) for name, record in named if record.flow_ms]):
        return []
    names, times = zip(*flows, strict=True)
    takes = " to ".join(dict.fromkeys(map(number, (min(times), max(times)))))
    return [
        f"{listed(names)} also need{'s' if len(set(names)) == 1 else ''} optical flow, which takes another {takes} ms."
    ]


def against_baselines(records: Sequence[Record], name: Name) -> list[str]:
    """A sentence for each of a few rows, and the main points about more."""
    rows = _beside_a_baseline(records)
    if len(rows) > _FEW:
        return [line for find in (cheap_order, dearest, moves_for_no_macs, savers) for line in find(records, name)]

    def sentence(record: Record) -> str:
        verdict = {1: "is slower than", -1: "is faster than", 0: "cannot be told from"}[_sign(record)]
        return f"{name(record)} {verdict} {cells.baseline(record)}: {_added(record)} in time{_in_macs(record)}."

    return list(map(sentence, rows))


def _most_alike(records: Sequence[Record]) -> list[Record]:
    """The most rows that share an input, since only those can be ranked."""
    return max(group(records, cells.same_input).values(), key=len, default=[])


def _among(alike: Sequence[Record], records: Sequence[Record]) -> str:
    return f" at {cells.shape(alike[0])}" if len(set(map(cells.same_input, records))) > 1 else ""


def fastest(records: Sequence[Record], name: Name) -> list[str]:
    """By the networks' times on one machine and one input."""
    timed = _most_alike(_timed(records))
    # Times from a busy spell and a quiet one cannot be ranked.
    if len({(record.column, bool(record.busy)) for record in timed}) != 1:
        return []
    ranked = [r for r, _ in sorted(zip(timed, comparable(timed), strict=True), key=lambda each: each[1].middle)]
    quick, slow = ranked[0], ranked[-1]
    takes = f"{LATENCY(quick)} ms {LATENCY.figure(quick).margin()}"
    if quick is slow:
        memory = f", in {PEAK_MEMORY(quick)} MB" if quick.peak_memory_mb else ""
        return [f"{name(quick)} takes {takes}{_among(timed, records)}{memory}."]

    gap = compare(slow, quick)
    if gap is None or gap.sign <= 0:
        return [f"{name(quick)} takes {takes}, and {name(slow)}, the slowest, cannot be told from it."]
    close = [record for record in ranked[1:] if not is_slower(record, quick)]
    tie = f", within the noise of {listed(map(name, close), _FEW)}" if close else ""
    slowest = f"{name(slow)} takes {number(gap.ratio, digits=2)} times as long."
    return [f"{name(quick)} is the fastest{_among(timed, records)}, at {takes}{tie}. {slowest}"]


def fewest_macs(records: Sequence[Record], name: Name) -> list[str]:
    ranked = sorted(_most_alike(_counted(records)), key=lambda record: record.macs or 0)
    if not ranked:
        return []
    least, most = ranked[0], ranked[-1]
    gmacs = f"{MACS(least)} GMACs"
    if least is most:
        return [f"{name(least)} takes {gmacs}{_among(ranked, records)}, and has {PARAMS(least)} million parameters."]
    if least.macs == most.macs:
        return [f"The same {gmacs} go to {listed(map(name, ranked))}."]
    more = cells.more((most.macs or 0) / (least.macs or 1))
    return [f"Arithmetic{_among(ranked, records)} runs from {gmacs} in {name(least)} to {more} in {name(most)}."]


def macs_mislead(records: Sequence[Record], name: Name) -> list[str]:
    alike = group(_counted(_timed(records)), lambda r: (cells.same_input(r), *(value(r, axis) for axis in CONDITIONS)))
    pairs = [pair for members in alike.values() for pair in wrongly_ranked(members)]
    pairs = [(slow, fast) for slow, fast in pairs if (fast.macs or 0) > _CLEARLY_MORE * (slow.macs or 0)]
    pairs = [(slow, fast) for slow, fast in pairs if not (slow.slow_kernel or cells.reads_flow(fast))]
    if not pairs:
        return []
    slow, fast = max(pairs, key=lambda pair: (pair[1].macs or 0) / (pair[0].macs or 1))
    more = cells.more((fast.macs or 0) / (slow.macs or 1), than=name(slow))
    return [f"Macs can mislead: {name(fast)} has {more}, and is faster."]


def claims(records: Sequence[Record]) -> list[str]:
    once = {(record.model, claim.says): claim for record in records for claim in record.claims}
    tally = Counter(claim.verdict for claim in once.values() if claim.verdict != "unchecked")
    if not tally:
        return []
    if tally["exact"] == tally.total():
        return [f"All {tally.total()} formulas that were checked hold exactly."]
    return [
        f"Of {tally.total()} formulas checked, {tally['exact']} hold exactly, {tally['approximate']} within "
        f"{APPROXIMATE_WITHIN:.0%}, and {tally['differs']} do{'es' if tally['differs'] == 1 else ''} not."
    ]


def of_models(records: Sequence[Record], name: Name = cells.label) -> list[str]:
    """The findings of any table with a row for each model."""
    compared = against_baselines(records, marked(name))
    says_it_all = compared and all(record.baseline for record in records)
    ranking = [] if says_it_all else fastest(records, marked(name)) or fewest_macs(records, name)
    flow = flow_findings([(name(record), record) for record in records])
    return [*ranking, *compared, *flow, *macs_mislead(records, marked(name))]
