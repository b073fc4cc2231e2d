"""How much faster the same case runs in another way, or on another machine.

A way is an axis that changes how a model is run and not what it computes, such as the threads or the runtime.
"""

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
    """One case, at the first value of a way (`before`) and at another value (`after`)."""

    name: str
    before: Record
    after: Record
    # The time before, over the time after. It has an interval only if the two were timed in the same round.
    gain: Comparison

    def __str__(self) -> str:
        # `CROSSES` is the dagger that marks a comparison between rounds.
        return str(self.gain) if self.gain.interval else f"{self.gain} {CROSSES}"


def speedups_along(records: Sequence[Record], axes: Axes, way: str) -> list[Speedup]:
    """Each case's speed-up over the value of `way` that the first timed record has."""
    timed = [record for record in records if record.latency_ms]
    if not timed:
        return []
    first_value = value(timed[0], way)
    speedups = []
    for name, members in group(timed, lambda record: axes.name(record, way)).items():
        before = next((record for record in members if value(record, way) == first_value), None)
        if before is None:
            continue
        for after in members:
            gain = None if after is before else compare(before, after)
            if gain is not None:
                speedups.append(Speedup(name, before, after, gain))
    return speedups


def speedups_of(records: Sequence[Record], axes: Axes) -> dict[str, list[Speedup]]:
    """The speed-ups for each way that the sweep varies."""
    by_way = {way: speedups_along(records, axes, way) for way in axes_of("way") if way in axes.swept}
    return {way: speedups for way, speedups in by_way.items() if speedups}


def speedup_findings(by_way: Mapping[str, Sequence[Speedup]]) -> list[str]:
    """A finding for each value of each way: one case's speed-up, or the mean and the range over several cases."""
    findings = []
    for way, speedups in by_way.items():
        times_the_speed = f"times the speed of {way}={value(speedups[0].before, way)}"
        for way_value in dict.fromkeys(value(speedup.after, way) for speedup in speedups):
            gains = [speedup.gain for speedup in speedups if value(speedup.after, way) == way_value]
            if len(gains) == 1:
                findings.append(f"{way}={way_value} runs at {gains[0]} {times_the_speed}.")
                continue
            ratios = [gain.ratio for gain in gains]
            least = ratio(min(ratios))
            most = ratio(max(ratios))
            spread = "" if least == most else f" The least is {least}, and the most {most}."
            findings.append(
                f"{way}={way_value} runs at {ratio(geometric_mean(ratios))} {times_the_speed}, in geometric mean over "
                f"{cases(len(ratios))}.{spread}"
            )
    return findings


def _speedup_table(way: str, speedups: Sequence[Speedup]) -> Table:
    first_value = value(speedups[0].before, way)
    columns: Columns[Speedup] = {
        "Model": lambda row: row.name + cells.caveats([row.after]),
        way: lambda row: str(value(row.after, way)),
        f"Latency at {way}={first_value} (ms)": lambda row: LATENCY(row.before),
        "Latency (ms)": lambda row: LATENCY(row.after),
        "Speed-up": str,
    }
    caption = f"The speed-up over {way}={first_value}, with its 95% interval where the two were timed in alternation."
    if not all(speedup.gain.interval for speedup in speedups):
        caption += f" {CROSSING_NOTE}"
    return table_of(f"speedup-by-{way}", speedups, columns, caption)


def speedup_section(by_way: Mapping[str, Sequence[Speedup]]) -> list[Block]:
    blocks: list[Block] = []
    for way, speedups in by_way.items():
        blocks += [Heading(f"Speed-up by {way}"), _speedup_table(way, speedups)]
    return blocks


def machine_findings(records: Sequence[Record], axes: Axes) -> list[str]:
    """Compare each machine's times with the first machine's, over the cases that both have."""
    # A record's `column` is the name of its machine.
    by_machine = group(records, lambda record: record.column)
    # If each machine ran with only one device or one number of threads, that value counts as a part of the machine.
    # Cases then match across machines although they differ in it.
    machine_axes = [
        axis for axis in ("device", "threads") if not any(varies(members, axis) for members in by_machine.values())
    ]
    cases_by_machine = {}
    for machine, members in by_machine.items():
        label = machine
        for axis in machine_axes:
            if axis in axes.shared:
                label += f" at {axes.describe(members[0], [axis])}"
        timed = [record for record in members if record.latency_ms]
        cases_by_machine[label] = {axes.name(record, "machine", *machine_axes): record for record in timed}

    (first_machine, first_cases), *others = cases_by_machine.items()
    findings = []
    for machine, machine_cases in others:
        shared_names = [name for name in machine_cases if name in first_cases]
        if ratios := [across_machines(machine_cases[name], first_cases[name]) for name in shared_names]:
            findings.append(
                f"{machine} takes {ratio(geometric_mean(ratios))} times as long as {first_machine}, in geometric mean "
                f"over {cases(len(ratios))} that both have."
            )
    return findings
