"""What a sweep shows, in sentences."""

import re
from collections.abc import Sequence
from statistics import geometric_mean

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import listed, number
from framecost.reports.data.drift import comparable, paired_ratio
from framecost.reports.data.grouping import Axes, caveats, group, value
from framecost.reports.formats.document import Table
from framecost.reports.sections.live import keeps_up
from framecost.reports.sections.scaling import SYMBOLS, position
from framecost.reports.sections.speedups import speedup


def within_budget(budget: Table) -> list[str]:
    rows = [dict(zip(budget.headers, row, strict=True)) for row in budget.rows]
    fitting = sorted((row for row in rows if row["Largest T"].isdigit()), key=lambda row: -int(row["Largest T"]))

    blind = {"invariant": "blind to order", "reversal-blind": "blind to reversal"}

    def named(row: dict[str, str]) -> str:
        order = "" if row["Largest T"] == "none" else row.get("Order", "")
        notes = [f"T={row['Largest T']}" * row["Largest T"].isdigit(), blind.get(order)]
        said = ", ".join(filter(None, [*notes, "uncertain" * ("uncertain" in row["Latency (ms)"])]))
        return row["Model"] + f" ({said})" * bool(said)

    answers = {
        "The longest clips within the budget: {}.": list(map(named, fitting)),
        "Any length fits for {}.": [named(row) for row in rows if row["Largest T"] == "any"],
        # A case that failed says nothing about the budget.
        "No measured clip fits for {}.": [
            named(row) for row in rows if row["Largest T"] == "none" and re.search(" (ms|MB)", row["Next"])
        ],
    }
    return [sentence.format(listed(names, 6)) for sentence, names in answers.items() if names]


def streams(records: Sequence[Record], axes: Axes) -> list[str]:
    found = []
    for fps, members in group((record for record in records if record.p99_ms), lambda record: record.fps).items():
        if fps:
            names = [axes.name(record, "fps") for record in members if keeps_up(record)]
            which = f": {listed(names)}" if names else ""
            found.append(f"At {fps:g} frames a second, {len(names)} of {len(members)} keep up{which}.")
        else:
            best = max(members, key=lambda record: record.sustainable_fps or 0)
            name = axes.name(best)
            found.append(f"{name} sustains the most frames a second: {number(best.sustainable_fps)}.")
    return found


def growth(records: Sequence[Record], axes: Axes, along: str) -> list[str]:
    """How far the time, or else the macs, rises over the widest range of any series."""
    is_timed = any(record.latency_ms for record in records)
    usable = [record for record in records if record.latency_ms or not is_timed]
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
    folds = {name: f"{number(rise(name), digits=2)}-fold" for name in (least, most)}
    rises = [f"{fold} for {name}{caveats(ends[name])}" for name, fold in folds.items()]
    if least != most and folds[least] == folds[most] and not any(caveats(pair) for pair in ends.values()):
        rises = [f"{folds[most]} for each"]
    grows = "time grows" if is_timed else "macs grow"
    symbol, between = SYMBOLS[along], f"between {' and '.join(rises)}" if len(rises) > 1 else rises[0]
    others = [name for name in axes.series(records, along) if spans.get(name) != (low, high)]
    apart = f" That leaves out {listed(others)}." if others else ""
    return [f"From {symbol}={low:g} to {high:g}, {grows} {between}.{apart}"]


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
    timed = [record for record in records if record.latency_ms]
    first, pairs = value(timed[0], way) if timed else None, dict[object, list[tuple[Record, Record]]]()
    for members in group(timed, lambda record: axes.name(record, way)).values():
        for before in [record for record in members if value(record, way) == first][:1]:
            for after in (record for record in members if record is not before):
                pairs.setdefault(value(after, way), []).append((before, after))

    def gain(before: Record, after: Record) -> float:
        (slow, fast), paired = comparable([before, after]), paired_ratio(before, after)
        return paired[0] if paired else slow.middle / fast.middle

    def sentence(other: object) -> str:
        gains, than = [gain(*pair) for pair in pairs[other]], f"times the speed of {way}={first}"
        if len(gains) == 1:
            return f"{way}={other} runs at {speedup(*pairs[other][0]).removesuffix(' †')} {than}."
        return (
            f"{way}={other} runs at {geometric_mean(gains):.2f} {than}, in geometric mean over {len(gains):,} cases. "
            f"The least is {min(gains):.2f}, and the most {max(gains):.2f}."
        )

    return list(map(sentence, pairs))


def machines(records: Sequence[Record], axes: Axes) -> list[str]:
    """Each machine against the first. A machine's own device and threads count as a part of it."""
    columns = group(records, lambda record: record.column)
    own = [a for a in ("device", "threads") if all(len({value(r, a) for r in each}) == 1 for each in columns.values())]
    times = {
        column + "".join(f" at {axes.describe(each[0], [axis])}" for axis in own if axis in axes.shared): {
            axes.name(record, "machine", *own): record.with_flow(record.latency_ms)
            for record in each
            if record.latency_ms
        }
        for column, each in columns.items()
    }
    first, *others = times
    return [
        f"{other} takes {geometric_mean(ratios):.2f} times as long as {first}, in geometric mean over "
        f"{cells.cases(len(ratios))} that both have."
        for other in others
        if (ratios := [ms / times[first][name] for name, ms in times[other].items() if name in times[first]])
    ]
