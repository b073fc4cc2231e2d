"""One pair's ratio, with the layers that did not change as the clock.

As in a table, each call is divided by the time of its own unchanged stretches. Here both sides may run the same
operators at different speeds, so the unchanged ones are those that keep step with the rest. Each pair chooses them
for itself and treats both sides alike, so for equal code its log ratio is as often below zero as above.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from framecost.bench.timing.shared_clock import LEAST_SHARE, shared_stretches

# A stretch keeps step if it is this near the middle, or within a few times the usual distance.
_NEAR, _USUAL_DISTANCES = 0.02, 3


class Calls(NamedTuple):
    """One process's calls: the time of each, which includes any wait, and the time of its stretches."""

    signatures: tuple[str, ...]
    whole_ms: Sequence[float]
    stretches_ms: Sequence[Sequence[float]]


def middle(values: NDArray[np.float64], lengths: NDArray[np.float64]) -> float:
    """A median in which a long stretch counts for more, as it is less noisy, but cannot outvote all others."""
    order = np.argsort(values)
    weights = np.sqrt(lengths[order])
    return float(np.interp(weights.sum() / 2, weights.cumsum() - weights / 2, values[order]))


def log_ratio_by_layers(base: Calls, now: Calls) -> float | None:
    """None if too little of a call is unchanged."""
    sides = (base, now)
    shared = shared_stretches(base.signatures, now.signatures)
    if not shared or not all(side.stretches_ms for side in sides):
        return None
    times = [np.array(side.stretches_ms)[:, at] + 1e-6 for side, at in zip(sides, np.array(shared).T, strict=True)]
    before, after = (np.median(each / each.sum(axis=1, keepdims=True), axis=0) for each in times)
    logs, lengths = np.log(after / before), np.sqrt(before * after)
    distances = np.abs(logs - middle(logs, lengths))
    in_step = distances <= max(_NEAR, _USUAL_DISTANCES * middle(distances, lengths))
    shares = [np.median(each[:, in_step].sum(axis=1) / side.whole_ms) for each, side in zip(times, sides, strict=True)]
    return math.log(shares[0] / shares[1]) if max(shares) >= LEAST_SHARE else None
