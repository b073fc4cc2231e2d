"""The layers and operators that grew."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framecost.bench.gate.pairs import Pair, PairsTaken
from framecost.bench.gate.side import Side
from framecost.bench.records.case import Case
from framecost.bench.records.gate import Grown
from framecost.bench.workers.terms import CaseFailure

_PASSES, _FEWEST_PASSES, _PASSES_MS = 7, 3, 3000
_SHOWN = 4
_LEAST_SHARE = 0.1
_Parts = Mapping[str, float]


def _largest(grown: Sequence[Grown]) -> list[Grown]:
    return sorted(grown, key=lambda part: part.base - part.now)[:_SHOWN]


def slower_parts(passes: Sequence[Sequence[_Parts]], extra_ms: float) -> list[Grown]:
    """The parts that took longer in nearly every pass, and that explain a fair share of `extra_ms`."""
    grown = []
    for part in passes[0][1]:
        base, now = (np.array([each[side].get(part, 0.0) for each in passes]) for side in (0, 1))
        least, usual = np.percentile(now - base, [15, 50])
        if least > 0 and usual > _LEAST_SHARE * extra_ms:
            before = float(np.median(base))
            grown.append(Grown(part=part, quantity="ms", base=before, now=before + usual))
    return [part for kind in ("layer", "operator") for part in _largest([g for g in grown if g.part.startswith(kind)])]


def _weighted_median(values: NDArray[np.float64], lengths: NDArray[np.float64]) -> float:
    """A median in which a long part counts for more, as it is less noisy, but cannot outvote all others."""
    weights = np.sqrt(lengths)
    if len(values) <= 2:
        # The median of two parts would be the longer one, and its own slowdown would then pass for drift.
        return float(np.average(values, weights=weights))
    capped = np.minimum(weights, (weights.sum() - weights) / 2)
    return float(np.quantile(values, 0.5, weights=capped, method="inverted_cdf"))


def _at_the_bases_speed(base: _Parts, now: _Parts) -> list[_Parts]:
    """Take the machine's drift out of a pass. A slowdown of all parts goes with it, and then none stands out."""
    scaled: dict[str, float] = {}
    # Each kind is timed in a call of its own.
    for kind in ("layer", "operator"):
        own = {part: ms for part, ms in now.items() if part.startswith(kind)}
        shared = np.array([(base[part], ms) for part, ms in own.items() if base.get(part) and ms])
        speed = _weighted_median(shared[:, 1] / shared[:, 0], shared[:, 0]) if len(shared) else 1
        scaled |= {part: ms / speed for part, ms in own.items()}
    return [base, scaled]


def timed_growth(sides: Sequence[Side], timed: PairsTaken) -> list[Grown]:
    """The parts that explain a slowdown. There are none if timing them fails, and the verdict stands all the same."""
    if timed.failures or timed.time is None or timed.time.verdict != "up":
        return []
    base_ms = float(np.median(np.concatenate(timed.samples_ms[0])))
    count = max(_FEWEST_PASSES, min(_PASSES, int(_PASSES_MS / base_ms)))
    try:
        Pair(sides, PairsTaken(timed.case)).build()
        _, *passes = (_at_the_bases_speed(*(side.call("time_parts") for side in sides)) for _ in range(1 + count))
    except CaseFailure:
        return []
    return slower_parts(passes, base_ms * (timed.time.ratio - 1))


def count_layers(side: Side, case: Case) -> Any:
    """Each layer's counts, or None if counting them fails."""
    return side.ask(case.device, "count_layers", case.model_dump())


def counted_growths(base: Any, now: Any, quantities: Sequence[str]) -> list[Grown]:
    return [part for name in quantities if base and now for part in counted_growth(base, now, name)]


def counted_growth(base: Mapping[str, _Parts], now: Mapping[str, _Parts], quantity: str) -> list[Grown]:
    """The layers whose growth is not all in their children, from totals that include the children."""
    growth = {name: amounts[quantity] - base.get(name, {}).get(quantity, 0) for name, amounts in now.items()}
    own = dict(growth)
    for name in filter(None, growth):
        own[name.rpartition(".")[0]] -= growth[name]
    grown = []
    for name in (name for name in now if own[name] > 0 and growth[name] > 0):
        part, total = f"layer {name or '(top level)'}", now[name][quantity]
        grown.append(Grown(part=part, quantity=quantity, base=total - growth[name], now=total))
    return _largest(grown)
