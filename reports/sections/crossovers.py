"""Where one model becomes cheaper than another as T, the number of frames, grows."""

import itertools
import math
from collections.abc import Sequence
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

# Pairs grow with the square of this. Beyond it, only divided attention is compared with joint.
_MOST_MODELS = 20
Pairs = Sequence[tuple[Record, Record]]


class Crossing(NamedTuple):
    """The values of T at which the first of two models is clearly dearer, and clearly cheaper.

    `first` is the first T at which it has fewer macs, if that is known or can be interpolated.
    """

    costlier: list[int]
    cheaper: list[int]
    is_compared: bool
    first: int | None = None

    def bracket(self) -> tuple[int, int] | None:
        """The last T at which the first model is dearer, and the next at which it is cheaper."""
        later = [frames for frames in self.cheaper if self.costlier and frames > self.costlier[-1]]
        return (self.costlier[-1], later[0]) if later else None

    def where(self) -> str:
        before, after = self.bracket() or (0, 0)
        return f"from T={after}" if self.first == after == before + 1 else f"between T={before} and {after}"

    def is_interpolated(self) -> bool:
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
    """Interpolate the T of the crossing. Macs are at most quadratic in T for most models, so three points place it."""
    if after == before + 1:
        return after
    if len(pairs) < 3:
        return None

    def distance(pair: tuple[Record, Record]) -> tuple[bool, float]:
        frames = pair[0].frames
        return frames not in (before, after), abs(math.log(frames**2 / (before * after)))

    nearest = sorted(pairs, key=distance)[:3]
    gaps = [float((a.macs or 0) - (b.macs or 0)) for a, b in nearest]
    curve = Polynomial.fit([a.frames for a, _ in nearest], gaps, deg=2)
    return next((frames for frames in range(before + 1, after) if curve(frames) < -0.5), after)


def crossing(pairs: Pairs, metric: Metric) -> Crossing:
    signs = {a.frames: found.sign for a, b in pairs if (found := compare(a, b, metric))}
    dearer, cheaper = ([frames for frames, sign in signs.items() if sign == wanted] for wanted in (1, -1))
    seen = Crossing(dearer, cheaper, bool(signs))
    bracket = seen.bracket()
    return seen._replace(first=_first_with_fewer_macs(pairs, *bracket)) if bracket and metric is MACS else seen


class Crossover(NamedTuple):
    model: str
    rival: str
    context: str
    by_macs: Crossing
    by_clock: Crossing
    by_memory: Crossing
    crosses_rounds: bool
    rival_is_joint: bool
    pairs: Pairs


def _is_divided_and_joint(first: Record, second: Record) -> bool:
    is_pair = first.model.endswith("-divided") and second.model == first.model.replace("-divided", "-joint")
    return is_pair and first.backbone == second.backbone


def crossovers_of(records: Sequence[Record], axes: Axes) -> list[Crossover]:
    found = []
    counted = (record for record in records if record.macs)
    for context, members in group(counted, lambda r: axes.context(r, "frames")).items():
        series = [{r.frames: r for r in each} for each in axes.series(members, "frames").values() if len(each) > 1]
        if len(series) > _MOST_MODELS:
            series = [each for each in series if next(iter(each.values())).model.endswith(("-divided", "-joint"))]
        for first, second in itertools.permutations(series, 2):
            pairs = [(record, second[frames]) for frames, record in first.items() if frames in second]
            if len(pairs) < 2:
                continue
            macs, clock, memory = (crossing(pairs, metric) for metric in (MACS, LATENCY, PEAK_MEMORY))
            if _is_divided_and_joint(*pairs[0]) or macs.bracket() or clock.bracket() or memory.bracket():
                model, rival = (axes.variant(record) + cells.caveats([record]) for record in pairs[0])
                is_apart, is_joint = any(map(crosses_rounds, pairs)), pairs[0][1].model.endswith("-joint")
                found.append(Crossover(model, rival, context, macs, clock, memory, is_apart, is_joint, pairs))
    return found


def crossover_findings(found: Sequence[Crossover]) -> list[str]:
    """The crossings that the clock confirms, or else those of the macs."""
    for measure, cheaper in (("by_clock", "faster"), ("by_macs", "cheaper in macs")):
        if crossed := [each for each in found if getattr(each, measure).bracket()]:
            more = f" The report has {len(crossed) - 1} more such crossings." if len(crossed) > 1 else ""
            shown = next((each for each in crossed if each.rival_is_joint), crossed[0])
            at = f", at {shown.context}" if shown.context else ""
            return [f"{shown.model} becomes {cheaper} than {shown.rival} {getattr(shown, measure).where()}{at}.{more}"]
    return []


def crossover_section(found: Sequence[Crossover]) -> list[Block]:
    columns: Columns[Crossover] = {
        "Model": lambda each: each.model,
        "Overtakes": lambda each: each.rival,
        "At": lambda each: each.context or MISSING,
        "By macs": lambda each: str(each.by_macs),
        "By the clock": lambda each: sentences(str(each.by_clock), CROSSES if each.crosses_rounds else ""),
        "By memory": lambda each: str(each.by_memory),
    }
    caption = sentences(
        "Where the first model becomes the cheaper one as T grows. By the clock, a model is cheaper only beyond "
        "its 95% interval, and by peak memory only by over 1%.",
        CROSSING_NOTE if any(each.crosses_rounds for each in found) else "",
    )
    return section("Crossovers", table_of("crossovers", found, columns, caption))
