"""Speed-ups between settings and machines."""

from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from framecost.axes import axes_of
from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import LATENCY
from framecost.reports.data.comparing import CROSSES, CROSSING_NOTE, Comparison, across_machines, compare
from framecost.reports.data.figures import ratio
from framecost.reports.data.naming import Axes, group, value, varies
from framecost.reports.data.words import cases
from framecost.reports.formats.document import Block, Columns, Heading, Table, table_of


class Speedup(NamedTuple):
    name: str
    before: Record
    after: Record
    gain: Comparison

    def __str__(self) -> str:
        return str(self.gain) if self.gain.interval else f"{self.gain} {CROSSES}"


def speedups_along(records: Sequence[Record], axes: Axes, way: str) -> list[Speedup]:
    """Each case's speed-up over the value of `way` that the records name first."""
    timed = [record for record in records if record.latency_ms]
    first = value(timed[0], way) if timed else None
    found = []
    for name, members in group(timed, lambda record: axes.name(record, way)).items():
        before = next((record for record in members if value(record, way) == first), None)
        for after in members:
            if before and after is not before and (gain := compare(before, after)):
                found.append(Speedup(name, before, after, gain))
    return found


def _speedup_table(way: str, found: Sequence[Speedup]) -> Table:
    first = value(found[0].before, way)
    columns: Columns[Speedup] = {
        "Model": lambda each: each.name + cells.caveats([each.after]),
        way: lambda each: str(value(each.after, way)),
        f"Latency at {way}={first} (ms)": lambda each: LATENCY(each.before),
        "Latency (ms)": lambda each: LATENCY(each.after),
        "Speed-up": str,
    }
    caption = f"The speed-up over {way}={first}, with its 95% interval where the two were timed in alternation."
    caption += "" if all(each.gain.interval for each in found) else f" {CROSSING_NOTE}"
    return table_of(f"speedup-by-{way}", found, columns, caption)


def speedups_of(records: Sequence[Record], axes: Axes) -> dict[str, list[Speedup]]:
    ways = (way for way in axes_of("way") if way in axes.swept)
    return {way: found for way in ways if (found := speedups_along(records, axes, way))}


def speedup_findings(by_way: Mapping[str, Sequence[Speedup]]) -> list[str]:
    lines = []
    for way, found in by_way.items():
        than = f"times the speed of {way}={value(found[0].before, way)}"
        for setting in dict.fromkeys(value(each.after, way) for each in found):
            gains = [each.gain for each in found if value(each.after, way) == setting]
            ratios = [gain.ratio for gain in gains]
            mean = (
                f"{ratio(geometric_mean(ratios))} {than}, in geometric mean over {cases(len(ratios))}. "
                f"The least is {ratio(min(ratios))}, and the most {ratio(max(ratios))}."
            )
            lines.append(f"{way}={setting} runs at {mean if len(gains) > 1 else f'{gains[0]} {than}.'}")
    return lines


def speedup_section(by_way: Mapping[str, Sequence[Speedup]]) -> list[Block]:
    return [
        block for way, found in by_way.items() for block in (Heading(f"Speed-up by {way}"), _speedup_table(way, found))
    ]


def machine_findings(records: Sequence[Record], axes: Axes) -> list[str]:
    """Compare each machine with the first. A machine's own device and threads count as a part of it."""
    columns = group(records, lambda record: record.column)
    own = [axis for axis in ("device", "threads") if not any(varies(each, axis) for each in columns.values())]
    machines = {}
    for column, members in columns.items():
        at = "".join(f" at {axes.describe(members[0], [axis])}" for axis in own if axis in axes.shared)
        machines[column + at] = {axes.name(r, "machine", *own): r for r in members if r.latency_ms}
    (first, theirs), *others = machines.items()
    return [
        f"{other} takes {ratio(geometric_mean(ratios))} times as long as {first}, in geometric mean over "
        f"{cases(len(ratios))} that both have."
        for other, timed in others
        if (ratios := [across_machines(record, theirs[name]) for name, record in timed.items() if name in theirs])
    ]
