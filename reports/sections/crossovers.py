"""The T at which one model becomes cheaper than another."""

import itertools
import math
from collections.abc import Sequence

from numpy.polynomial import Polynomial

from framecost.bench.records.record import Record
from framecost.reports.data.cells import MISSING
from framecost.reports.data.drift import CROSSING_NOTE, mark, paired_ratio, slower
from framecost.reports.data.grouping import Axes, caveats, group
from framecost.reports.formats.document import Block, Heading, Table

# Pairs grow with the square of this. Beyond it, only divided attention is compared with joint.
_MOST_MODELS = 20
_SAME_MEMORY = 1.01

Pairs = Sequence[tuple[Record, Record]]


def _overtaking(signs: Sequence[tuple[int, int]]) -> tuple[int, int] | None:
    """The last T at which the first costs more and the next at which less, from (T, sign of first minus second)."""
    decided = [(frames, sign) for frames, sign in signs if sign]
    dearer = [index for index, (_, sign) in enumerate(decided) if sign > 0]
    if not dearer or dearer[-1] == len(decided) - 1:
        return None
    return decided[dearer[-1]][0], decided[dearer[-1] + 1][0]


def _mac_gaps(pairs: Pairs) -> list[tuple[int, int]]:
    return [(a.frames, (a.macs or 0) - (b.macs or 0)) for a, b in pairs]


def _clock_signs(pairs: Pairs) -> list[tuple[int, int]]:
    def sign(a: Record, b: Record) -> int:
        if paired := paired_ratio(a, b):
            return (paired[1][0] > 1) - (paired[1][1] < 1)
        return slower(a, b) - slower(b, a)

    return [(a.frames, sign(a, b)) for a, b in pairs if a.latency_ms and b.latency_ms]


def _memory_signs(pairs: Pairs) -> list[tuple[int, int]]:
    known = [(a.frames, a.peak_memory_mb / b.peak_memory_mb) for a, b in pairs if a.peak_memory_mb and b.peak_memory_mb]
    return [(frames, (times > _SAME_MEMORY) - (times < 1 / _SAME_MEMORY)) for frames, times in known]


def _no_crossing(signs: Sequence[tuple[int, int]]) -> str:
    cheaper, dearer = ([frames for frames, sign in signs if sign * wanted > 0] for wanted in (-1, 1))
    if dearer:
        return f"not in this range: dearer at T={dearer[-1]}"
    return f"never dearer; cheaper at T={cheaper[0]}" if cheaper else "no clear difference"


def by_macs(pairs: Pairs) -> str:
    gaps = _mac_gaps(pairs)
    bracket = _overtaking(gaps)
    if bracket is None:
        return _no_crossing(gaps)
    before, after = bracket
    if after == before + 1:
        return f"from T={after}"
    # Macs are at most quadratic in T for most models, so three points place the crossing.
    nearest = sorted(gaps, key=lambda gap: (gap[0] not in bracket, abs(math.log(gap[0] ** 2 / (before * after)))))[:3]
    if len(nearest) < 3:
        return f"between T={before} and {after}"
    curve = Polynomial.fit([frames for frames, _ in nearest], [float(gap) for _, gap in nearest], deg=2)
    first = next((frames for frames in range(before + 1, after) if curve(frames) < -0.5), after)
    return f"between T={before} and {after}; from {first} by interpolation"


def _crossing(signs: Sequence[tuple[int, int]]) -> str:
    if bracket := _overtaking(signs):
        return "between T={} and {}".format(*bracket)
    return _no_crossing(signs) if signs else MISSING


def by_clock(pairs: Pairs) -> str:
    return _crossing(_clock_signs(pairs)) + next(filter(None, (mark(a, b) for a, b in pairs)), "")


def by_memory(pairs: Pairs) -> str:
    return _crossing(_memory_signs(pairs))


def _is_divided_and_joint(first: Record, second: Record) -> bool:
    return first.model.endswith("-divided") and second.model == first.model.replace("-divided", "-joint")


def crossover_section(records: Sequence[Record], axes: Axes) -> list[Block]:
    rows = []
    counted = (record for record in records if record.macs)
    for context, members in group(counted, lambda r: axes.context(r, "frames")).items():
        series = [{r.frames: r for r in each} for each in axes.series(members, "frames").values() if len(each) > 1]
        if len(series) > _MOST_MODELS:
            series = [each for each in series if next(iter(each.values())).model.endswith(("-divided", "-joint"))]
        for first, second in itertools.permutations(series, 2):
            pairs = [(record, second[frames]) for frames, record in first.items() if frames in second]
            if len(pairs) < 2:
                continue
            a, b = pairs[0]
            expected = _is_divided_and_joint(a, b) and a.backbone == b.backbone
            if expected or any(_overtaking(signs(pairs)) for signs in (_mac_gaps, _clock_signs, _memory_signs)):
                names = [axes.variant(record) + caveats([record]) for record in (a, b)]
                rows.append([*names, context or MISSING, by_macs(pairs), by_clock(pairs), by_memory(pairs)])
    caption = (
        "Where the first model becomes the cheaper one as T grows. By the clock, a model is cheaper only beyond "
        "its 95% interval, and by peak memory only by over 1%. "
        f"{CROSSING_NOTE if any(row[-2].endswith(CROSSING_NOTE[0]) for row in rows) else ''}"
    )
    table = Table("crossovers", ["Model", "Overtakes", "At", "By macs", "By the clock", "By memory"], rows, caption)
    return [Heading("Crossovers"), table] if rows else []
