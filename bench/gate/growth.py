"""Find the layers and operators whose time or counts grew from the gate's base revision to the working tree.

A part is a layer or an operator, named as in "layer blocks.0" or "operator mm". A pass times every part once on the
base and once in the working tree, which is called `now`. A `GrownPart` holds a part's amount on both sides, of one
`quantity`: "ms", or a count such as "macs".
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framecost.bench.gate.pairs import Pair, PairedTimings
from framecost.bench.gate.side import Side
from framecost.bench.records.case import Case
from framecost.bench.records.gate import GrownPart
from framecost.bench.workers.terms import CaseFailure

# The number of passes is as many of the base's calls as fit in the budget, kept between the fewest and the most.
_MOST_PASSES = 7
_FEWEST_PASSES = 3
_BUDGET_FOR_PASSES_MS = 3000
# The most layers, and the most operators, that are reported for one quantity.
_PARTS_SHOWN = 4
# A part's time is reported only if it explains more than this share of the whole slowdown.
_LEAST_SHARE = 0.1
# Amounts by name: each part's milliseconds, or each of a layer's counts.
_Amounts = Mapping[str, float]


def _largest(grown: Sequence[GrownPart]) -> list[GrownPart]:
    """The parts that grew the most, the largest growth first."""
    return sorted(grown, key=lambda part: part.base - part.now)[:_PARTS_SHOWN]


def slower_parts(passes: Sequence[Sequence[_Amounts]], extra_ms: float) -> list[GrownPart]:
    """The parts that took longer in nearly every pass, and that explain a fair share of the slowdown `extra_ms`.

    Each pass is a pair: the base's times, and the working tree's.
    """
    grown = []
    _, first_pass_now = passes[0]
    for part in first_pass_now:
        # A part that is absent from a call took no time in it.
        base_ms = np.array([base.get(part, 0.0) for base, _ in passes])
        now_ms = np.array([now.get(part, 0.0) for _, now in passes])
        # If the 15th percentile of the differences is positive, the part was slower in nearly every pass.
        low_rise_ms, median_rise_ms = np.percentile(now_ms - base_ms, [15, 50])
        if low_rise_ms > 0 and median_rise_ms > _LEAST_SHARE * extra_ms:
            before_ms = float(np.median(base_ms))
            grown.append(GrownPart(part=part, quantity="ms", base=before_ms, now=before_ms + median_rise_ms))
    layers = [growth for growth in grown if growth.part.startswith("layer")]
    operators = [growth for growth in grown if growth.part.startswith("operator")]
    return _largest(layers) + _largest(operators)


def _weighted_median(values: NDArray[np.float64], times_ms: NDArray[np.float64]) -> float:
    """The median of the parts' `values`, weighted by the square roots of their times in `times_ms`.

    A long part counts for more because it is less noisy. Its weight is capped, so that it cannot outvote all others.
    """
    weights = np.sqrt(times_ms)
    if len(values) <= 2:
        # Of two parts, the median is always the longer one. A real slowdown of that part would then be taken for a
        # change in the machine's speed.
        return float(np.average(values, weights=weights))
    capped = np.minimum(weights, (weights.sum() - weights) / 2)
    return float(np.quantile(values, 0.5, weights=capped, method="inverted_cdf"))


def _at_the_bases_speed(base: _Amounts, now: _Amounts) -> list[_Amounts]:
    """Return a pass with the working tree's times scaled to the speed that the machine had when it timed the base.

    The machine's speed may drift between the two sides' calls. Most parts have not changed, so their median ratio is
    taken as that drift. If all parts slow down alike, none stands out.
    """
    scaled: dict[str, float] = {}
    # Layers and operators are timed in separate calls, so each kind has its own drift.
    for kind in ("layer", "operator"):
        parts = {part: ms for part, ms in now.items() if part.startswith(kind)}
        on_both_sides = [part for part, ms in parts.items() if base.get(part) and ms]
        drift = 1.0
        if on_both_sides:
            base_ms = np.array([base[part] for part in on_both_sides])
            now_ms = np.array([now[part] for part in on_both_sides])
            drift = _weighted_median(now_ms / base_ms, base_ms)
        scaled |= {part: ms / drift for part, ms in parts.items()}
    return [base, scaled]


def timed_growth(sides: Sequence[Side], timings: PairedTimings) -> list[GrownPart]:
    """The parts that explain a case's slowdown. If timing them fails, there are none, and the verdict still holds."""
    # `timings` is the gate's comparison of whole calls. Its verdict on the time is "up" if the case is slower.
    if timings.failures or timings.time is None or timings.time.verdict != "up":
        return []
    # The first item of `samples_ms` holds the base's samples, in one list for each process.
    base_ms = float(np.median(np.concatenate(timings.samples_ms[0])))
    count = max(_FEWEST_PASSES, min(_MOST_PASSES, int(_BUDGET_FOR_PASSES_MS / base_ms)))
    try:
        # This builds and warms up the case in a new worker on each side. Empty timings are passed, so that a failure
        # here is not noted in the real ones.
        Pair(sides, PairedTimings(timings.case)).build()
        passes = []
        for _ in range(1 + count):
            # The job "time_parts" returns the milliseconds of each part.
            base, now = (side.call("time_parts") for side in sides)
            passes.append(_at_the_bases_speed(base, now))
    except CaseFailure:
        return []
    # The first pass only warms up. `ratio` is the working tree's time over the base's.
    return slower_parts(passes[1:], extra_ms=base_ms * (timings.time.ratio - 1))


def count_layers(side: Side, case: Case) -> Any:
    """Each layer's counts, or None if counting them fails."""
    # This runs the job of that name in a fresh worker on the device.
    return side.call_or_none(case.device, "count_layers", case.model_dump())


def counted_growths(base: Any, now: Any, quantities: Sequence[str]) -> list[GrownPart]:
    """The layers that grew in any of these counts. `base` and `now` are results of `count_layers`."""
    if not (base and now):
        return []
    return [part for quantity in quantities for part in counted_growth(base, now, quantity)]


def counted_growth(base: Mapping[str, _Amounts], now: Mapping[str, _Amounts], quantity: str) -> list[GrownPart]:
    """The layers that grew in one count, and by more than their children together did.

    `base` and `now` hold each layer's counts, which include those of its children. The whole model has the name "".
    """
    growth = {name: amounts[quantity] - base.get(name, {}).get(quantity, 0) for name, amounts in now.items()}
    outside_children = dict(growth)
    for name in growth:
        if name:
            parent = name.rpartition(".")[0]
            outside_children[parent] -= growth[name]
    grown = []
    for name in now:
        if outside_children[name] > 0 and growth[name] > 0:
            part = f"layer {name or '(top level)'}"
            total = now[name][quantity]
            grown.append(GrownPart(part=part, quantity=quantity, base=total - growth[name], now=total))
    return _largest(grown)
