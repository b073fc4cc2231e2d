"""What a sweep shows, in sentences."""

from collections.abc import Sequence
from statistics import geometric_mean

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import listed, number
from framecost.reports.data.drift import comparable, paired_ratio
from framecost.reports.data.grouping import Axes, group, value
from framecost.reports.formats.document import Table
from framecost.reports.sections.live import keeps_up
from framecost.reports.sections.scaling import SYMBOLS, position


def within_budget(budget: Table) -> list[str]:
    rows = [dict(zip(budget.headers, row, strict=True)) for row in budget.rows]
    fitting = sorted((row for row in rows if row["Largest T"].isdigit()), key=lambda row: -int(row["Largest T"]))

    def clip(row: dict[str, str]) -> str:
        unsure = ", uncertain" * ("uncertain" in row["Latency (ms)"])
        return f"{row['Model']} (T={row['Largest T']}{unsure}{', blind to order' * (row.get('Order') == 'invariant')})"

    found = [f"The longest clips within the budget: {listed(map(clip, fitting), 6)}."] if fitting else []
    for answer, sentence in (("any", "Any length fits"), ("none", "No measured clip fits")):
        names = [row["Model"] for row in rows if row["Largest T"] == answer]
        found += [f"{sentence} for {listed(names)}."] if names else []
    return found


def streams(records: Sequence[Record], axes: Axes) -> list[str]:
    found = []
    for fps, members in group((record for record in records if record.p99_ms), lambda record: record.fps).items():
        if fps:
            names = [axes.name(record, "fps") for record in members if keeps_up(record)]
            which = f": {listed(names)}" if names else ""
            found.append(f"At {fps:g} frames a second, {len(names)} of {len(members)} keep up{which}.")
        else:
            best = max(members, key=lambda record: record.sustainable_fps or 0)
            found.append(f"{axes.name(best)} sustains the most frames a second: {number(best.sustainable_fps)}.")
    return found


def growth(records: Sequence[Record], axes: Axes, along: str) -> list[str]:
    """How far the time, or else the macs, rises over the widest range that the series share."""
    is_timed = any(record.latency_ms for record in records)
    usable = [r for r in records if (r.latency_ms and "latency" not in r.all_doubts()) or not is_timed]
    usable = [record for record in usable if is_timed or (record.macs and not record.uncounted)]
    ends = {name: (each[0], each[-1]) for name, each in axes.series(usable, along).items() if len(each) > 1}
    if not ends:
        return []
    spans = {name: (position(first, along), position(last, along)) for name, (first, last) in ends.items()}
    low, high = max(spans.values(), key=lambda span: span[1] / span[0])

    def rise(name: str) -> float:
        first, last = (
            [time.middle for time in comparable(ends[name])] if is_timed else [r.macs or 1 for r in ends[name]]
        )
        return last / first

    least, *_, most = 2 * sorted((name for name in ends if spans[name] == (low, high)), key=rise)
    rises = [f"{number(rise(name), digits=2)}-fold for {name}" for name in dict.fromkeys([least, most])]
    grows = "time grows" if is_timed else "macs grow"
    symbol, between = SYMBOLS[along], f"between {' and '.join(rises)}" if least != most else rises[0]
    return [f"From {symbol}={low:g} to {high:g}, {grows} {between}."]


def overtaking(crossovers: Sequence[Table]) -> list[str]:
    """The crossings that the clock confirms, or else those of the macs."""
    rows = [dict(zip(table.headers, row, strict=True)) for table in crossovers for row in table.rows]
    for column, cheaper in (("By the clock", "faster"), ("By macs", "cheaper in macs")):
        if crossing := [row for row in rows if row[column].startswith(("between", "from"))]:
            more = f" The report has {len(crossing) - 1} more such crossings." * (len(crossing) > 1)
            row = next((row for row in crossing if row["Overtakes"].endswith("-joint")), crossing[0])
            where = row[column].removesuffix(" †").partition(";")[0]
            at = "" if row["At"] == cells.MISSING else f", at {row['At']}"
            return [f"{row['Model']} becomes {cheaper} than {row['Overtakes']} {where}{at}.{more}"]
    return []


def speedups(records: Sequence[Record], axes: Axes, way: str) -> list[str]:
    """Over the first value, among the cases that have both."""
    timed = [record for record in records if record.latency_ms and "latency" not in record.all_doubts()]
    first, gains = value(timed[0], way) if timed else None, dict[object, list[float]]()
    for members in group(timed, lambda record: axes.name(record, way)).values():
        for before in [record for record in members if value(record, way) == first][:1]:
            for after in (record for record in members if record is not before):
                (slow, fast), paired = comparable([before, after]), paired_ratio(before, after)
                gains.setdefault(value(after, way), []).append(paired[0] if paired else slow.middle / fast.middle)

    def over(each: list[float]) -> str:
        return f", in geometric mean over {len(each):,} cases ({min(each):.2f} to {max(each):.2f})" * (len(each) > 1)

    return [
        f"{way}={other} runs at {geometric_mean(each):.2f} times the speed of {way}={first}{over(each)}."
        for other, each in gains.items()
    ]


def machines(records: Sequence[Record], axes: Axes) -> list[str]:
    first, *others = columns = dict.fromkeys(record.column for record in records)
    times = {column: dict[str, float]() for column in columns}
    for record in (record for record in records if record.latency_ms):
        times[record.column][axes.name(record, "machine", "device", "threads")] = record.latency_ms or 0
    return [
        f"{other} takes {geometric_mean(ratios):.2f} times as long as {first}, in geometric mean over "
        f"{cells.cases(len(ratios))} that both have."
        for other in others
        if (ratios := [ms / times[first][name] for name, ms in times[other].items() if name in times[first]])
    ]
