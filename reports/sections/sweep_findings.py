"""What a sweep shows, in sentences."""

from collections.abc import Sequence
from statistics import geometric_mean

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import listed, number
from framecost.reports.data.comparing import compare
from framecost.reports.data.figures import LATENCY, MACS, METRICS
from framecost.reports.data.grouping import Axes, caveats, group, value
from framecost.reports.sections.live import keeps_up
from framecost.reports.sections.scaling import SYMBOLS, position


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
            found.append(f"{name} sustains the most frames a second: {METRICS['sustainable_fps'](best)}.")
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
        first, last = ends[name]
        found = compare(last, first, LATENCY if is_timed else MACS, any_input=True)
        return found.ratio if found else 1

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
