"""Where one model becomes cheaper than another as T, the number of frames, grows.

Joint attention attends over all frames' patches at once, and divided attention over space and then over time. Which
is cheaper depends on T, so those two are always compared. Other pairs are shown only if they cross.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from numpy.polynomial import Polynomial

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import LATENCY, MACS, PEAK_MEMORY, Metric
from framecost.reports.data.comparing import (
    CROSSES,
    CROSSING_NOTE,
    compare,
    crosses_rounds,
)
from framecost.reports.data.naming import Axes, group
from framecost.reports.data.words import sentences
from framecost.reports.formats.document import MISSING, Block, Columns, section, table_of

# The number of pairs grows with the square of the models. Beyond this many, only divided and joint ones are paired.
_MOST_MODELS = 20
# The records of two models at the same T, for each T that both have, in rising order.
Pairs = Sequence[tuple[Record, Record]]

# Whether a network's code happens to keep one spare copy of its activations moves its peak memory by a few percent.
# That says nothing about its mechanism, so only a difference of over this share is a win or a loss.
MEMORY_MARGIN = 0.1


class Crossing(NamedTuple):
    """How the first of two models compares with the second in one metric, over the values of T."""

    # The values of T at which the first model clearly costs more, and those at which it clearly costs less.
    costlier: list[int]
    cheaper: list[int]
    # The values of T at which both models have the metric.
    compared: list[int]
    # For macs only: the smallest T from which the first model has fewer, if that is known or can be interpolated.
    first: int | None = None

    @property
    def is_compared(self) -> bool:
        return bool(self.compared)

    def bracket(self) -> tuple[int, int] | None:
        """The last T at which the first model costs more, and the next at which it costs less, if both exist."""
        if not self.costlier:
            return None
        last_costlier = self.costlier[-1]
        later_cheaper = [frames for frames in self.cheaper if frames > last_costlier]
        return (last_costlier, later_cheaper[0]) if later_cheaper else None

    def where(self) -> str:
        """Say at which T the models cross. Call this only if there is a bracket."""
        bracket = self.bracket()
        assert bracket is not None
        before, after = bracket
        is_exact = self.first == after == before + 1
        return f"from T={after}" if is_exact else f"between T={before} and {after}"

    def is_interpolated(self) -> bool:
        """Whether `first` comes from interpolation, because the two ends of the bracket are not neighbours."""
        return self.first is not None and self.costlier[-1] + 1 not in self.cheaper

    def __str__(self) -> str:
        if self.bracket():
            return self.where() + (f"; from {self.first} by interpolation" if self.is_interpolated() else "")
        if self.costlier:
            return f"not in this range: dearer at T={self.costlier[-1]}"
        if self.cheaper:
            return f"never dearer; cheaper at T={self.cheaper[0]}"
        return "no clear difference" if self.is_compared else MISSING


def _first_with_fewer_macs(pairs: Pairs, before: int, after: int) -> int | None:
    """Find the smallest T after `before`, up to `after`, at which the first model has fewer macs.

    The macs of most models are at most quadratic in T, so a parabola through three points gives their difference.
    """
    if after == before + 1:
        return after
    if len(pairs) < 3:
        return None

    def distance(pair: tuple[Record, Record]) -> tuple[bool, float]:
        """A sort key: the two ends of the bracket come first, and then the T nearest to their geometric mean."""
        frames = pair[0].frames
        return frames not in (before, after), abs(math.log(frames**2 / (before * after)))

    lengths = []
    differences = []
    for first, second in sorted(pairs, key=distance)[:3]:
        assert first.macs is not None and second.macs is not None
        lengths.append(first.frames)
        differences.append(float(first.macs - second.macs))
    difference_at = Polynomial.fit(lengths, differences, deg=2)
    for frames in range(before + 1, after):
        # Macs are whole numbers, so a difference of less than a half is only the fit's rounding error.
        if difference_at(frames) < -0.5:
            return frames
    return after


def crossing(pairs: Pairs, metric: Metric) -> Crossing:
    """Compare two models in one metric at each T."""
    margin = MEMORY_MARGIN if metric is PEAK_MEMORY else 0
    # A sign is 1 if the first model clearly costs more, -1 if it clearly costs less, and otherwise 0.
    signs = {}
    for first, second in pairs:
        if metric is LATENCY and not (cells.can_be_explained(first) and cells.can_be_explained(second)):
            continue
        if comparison := compare(first, second, metric):
            signs[first.frames] = comparison.sign if abs(comparison.ratio - 1) >= margin else 0
    costlier = [frames for frames, sign in signs.items() if sign == 1]
    cheaper = [frames for frames, sign in signs.items() if sign == -1]
    measured = Crossing(costlier, cheaper, compared=list(signs))
    bracket = measured.bracket()
    if bracket is None or metric is not MACS:
        return measured
    return measured._replace(first=_first_with_fewer_macs(pairs, *bracket))


class Crossover(NamedTuple):
    """Where `model` becomes cheaper than `other_model`, in each of three metrics."""

    model: str
    other_model: str
    # The values of the sweep's other axes that the two share, such as "N=196".
    context: str
    by_macs: Crossing
    by_latency: Crossing
    by_memory: Crossing
    # Whether the two were timed in different rounds at any T, so that the machine's drift may affect the comparison.
    crosses_rounds: bool
    other_is_joint_attention: bool
    pairs: Pairs

    def crosses(self) -> bool:
        return any(by_metric.bracket() for by_metric in (self.by_macs, self.by_latency, self.by_memory))


def _is_divided_and_joint(first: Record, second: Record) -> bool:
    """Whether the two are the divided and the joint attention of one network."""
    is_pair = first.model.endswith("-divided") and second.model == first.model.replace("-divided", "-joint")
    return is_pair and first.backbone == second.backbone


def _crossover(pairs: Pairs, context: str, axes: Axes) -> Crossover:
    first, second = pairs[0]
    return Crossover(
        model=axes.variant(first) + cells.caveats([first]),
        other_model=axes.variant(second) + cells.caveats([second]),
        context=context,
        by_macs=crossing(pairs, MACS),
        by_latency=crossing(pairs, LATENCY),
        by_memory=crossing(pairs, PEAK_MEMORY),
        crosses_rounds=any(map(crosses_rounds, pairs)),
        other_is_joint_attention=second.model.endswith("-joint"),
        pairs=pairs,
    )


def crossovers_of(records: Sequence[Record], axes: Axes) -> list[Crossover]:
    """Compare every two models that ran with the same settings at two or more values of T."""
    crossovers = []
    counted = [record for record in records if record.macs]
    for context, members in group(counted, lambda record: axes.context(record, "frames")).items():
        # A series is one model's records at several values of T.
        all_series = [series for series in axes.series(members, "frames").values() if len(series) > 1]
        if len(all_series) > _MOST_MODELS:
            all_series = [series for series in all_series if series[0].model.endswith(("-divided", "-joint"))]
        by_frames = [{record.frames: record for record in series} for series in all_series]
        for first, second in itertools.permutations(by_frames, 2):
            pairs = [(first[frames], second[frames]) for frames in first if frames in second]
            if len(pairs) < 2:
                continue
            crossover = _crossover(pairs, context, axes)
            if crossover.crosses() or _is_divided_and_joint(*pairs[0]):
                crossovers.append(crossover)
    return crossovers


def _finding(crossovers: Sequence[Crossover], by_metric: Callable[[Crossover], Crossing], cheaper: str) -> list[str]:
    """Describe one crossing in one metric, preferably against joint attention. `cheaper` is the comparative to use."""
    crossed = [crossover for crossover in crossovers if by_metric(crossover).bracket()]
    if not crossed:
        return []
    shown = next((crossover for crossover in crossed if crossover.other_is_joint_attention), crossed[0])
    context = f", at {shown.context}" if shown.context else ""
    finding = f"{shown.model} becomes {cheaper} than {shown.other_model} {by_metric(shown).where()}{context}."
    if len(crossed) > 1:
        finding += f" The report has {len(crossed) - 1} more such crossings."
    return [finding]


def crossover_findings(crossovers: Sequence[Crossover]) -> list[str]:
    """Describe a crossing in measured time, or else one in macs."""
    if in_time := _finding(crossovers, lambda crossover: crossover.by_latency, "faster"):
        return in_time
    return _finding(crossovers, lambda crossover: crossover.by_macs, "cheaper in macs")


def crossover_section(crossovers: Sequence[Crossover]) -> list[Block]:
    """The table of crossovers. A dagger, `CROSSES`, marks times that come from different rounds."""
    columns: Columns[Crossover] = {
        "Model": lambda row: row.model,
        "Overtakes": lambda row: row.other_model,
        "At": lambda row: row.context or MISSING,
        "By macs": lambda row: str(row.by_macs),
        "By the clock": lambda row: sentences(str(row.by_latency), CROSSES if row.crosses_rounds else ""),
        "By memory": lambda row: str(row.by_memory),
    }
    caption = sentences(
        "Where the first model becomes the cheaper one as T grows. By the clock, a model is cheaper only beyond "
        f"its 95% interval, and by peak memory only by over {MEMORY_MARGIN:.0%}.",
        CROSSING_NOTE if any(crossover.crosses_rounds for crossover in crossovers) else "",
    )
    return section("Crossovers", table_of("crossovers", crossovers, columns, caption))
