"""How much faster each model is in one way of running it than in another."""

from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from framecost.axes import axes_of
from framecost.bench.records.record import Record
from framecost.reports.data.comparing import CROSSES, CROSSING_NOTE, Comparison, compare
from framecost.reports.data.figures import LATENCY
from framecost.reports.data.grouping import Axes, caveats, group, value
from framecost.reports.formats.document import Block, Heading, Table, table_of


class Speedup(NamedTuple):
    name: str
    before: Record
    after: Record
    gain: Comparison

    def __str__(self) -> str:
        return str(self.gain) if self.gain.interval else f"{self.gain} {CROSSES}"


def speedups_along(records: Sequence[Record], axes: Axes, way: str) -> list[Speedup]:
    """Over the value of `way` that the records name first, for the cases that have it."""
    timed = [record for record in records if record.latency_ms]
    first = value(timed[0], way) if timed else None
    found = []
    for name, members in group(timed, lambda record: axes.name(record, way)).items():
        before = next((record for record in members if value(record, way) == first), None)
        for after in members:
            if before and after is not before and (gain := compare(before, after)):
                found.append(Speedup(name, before, after, gain))
    return found


def _table(way: str, found: Sequence[Speedup]) -> Table:
    first = value(found[0].before, way)
    columns: dict[str, Callable[[Speedup], str]] = {
        "Model": lambda each: each.name + caveats([each.after]),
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
    def sentence(way: str, found: Sequence[Speedup]) -> str:
        gains, own = [each.gain.ratio for each in found], f"{way}={value(found[0].after, way)}"
        than = f"times the speed of {way}={value(found[0].before, way)}"
        if len(gains) == 1:
            return f"{own} runs at {found[0].gain} {than}."
        return (
            f"{own} runs at {geometric_mean(gains):.2f} {than}, in geometric mean over {len(gains):,} cases. "
            f"The least is {min(gains):.2f}, and the most {max(gains):.2f}."
        )

    return [
        sentence(way, members)
        for way, found in by_way.items()
        for members in group(found, lambda each, way=way: value(each.after, way)).values()  # type: ignore[misc]
    ]


def speedup_section(by_way: Mapping[str, Sequence[Speedup]]) -> list[Block]:
    return [block for way, found in by_way.items() for block in (Heading(f"Speed-up by {way}"), _table(way, found))]
