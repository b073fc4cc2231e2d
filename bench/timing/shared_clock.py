"""The ratio to a baseline, with the layers that both models run as the clock.

Each call's time is divided by the time of its own shared stretches, so drift in the machine's speed cancels within
the call. That assumes that the shared stretches run equally fast in both models, which whole calls have to confirm.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from framecost.bench.records import statistics
from framecost.bench.records.measurements import Interval

# A shorter clock would be noisier than whole calls.
LEAST_SHARE = 0.25
# A stretch that differs by this factor in every process holds more than its operators, such as a wait.
_UNLIKE = math.log(1.2)
_AGREEMENT_LEVEL = 0.99
# Whole calls that are this far off confirm nothing, however noisy they are.
_LARGEST_GAP = math.log(1.1)


@dataclass(frozen=True)
class Stretches:
    """A case's signatures, and for each of its processes the times in ms, by call and by stretch."""

    signatures: tuple[str, ...]
    processes: Sequence[NDArray[np.float64]]
    reading_ms: float = 0


@dataclass(frozen=True)
class SharedRatio:
    """A ratio by the shared layers: its log in each pair of processes, and the `share` of a call that was the clock."""

    ratio: float
    interval: Interval
    logs: list[float]
    share: float

    def agrees_with(self, whole_call_logs: Sequence[float]) -> bool:
        return agree(whole_call_logs, self.logs)


def agree(whole_call_logs: Sequence[float], shared_logs: Sequence[float]) -> bool:
    """Whether whole calls confirm the shared layers' log ratios, pair by pair."""
    gap, (low, high) = statistics.of_logs(np.subtract(whole_call_logs, shared_logs).tolist(), _AGREEMENT_LEVEL)
    # Without noise the interval is a point, and a gap within the ratio's own rounding is none.
    return low < 1.001 and high > 0.999 and abs(math.log(gap)) < _LARGEST_GAP


@lru_cache(maxsize=64)
def shared_stretches(own: tuple[str, ...], theirs: tuple[str, ...]) -> list[tuple[int, int]]:
    """The positions, in both calls, of the stretches that run the same work in the same order."""
    ours, others = ([position for position, work in enumerate(each) if work] for each in (own, theirs))
    matcher = SequenceMatcher(None, [own[i] for i in ours], [theirs[i] for i in others], autojunk=False)
    return [(ours[a + step], others[b + step]) for a, b, size in matcher.get_matching_blocks() for step in range(size)]


def _alike(own: list[NDArray[np.float64]], theirs: list[NDArray[np.float64]]) -> NDArray[np.bool_]:
    """Which shared stretches take about as long in both models, once the machine's speed is taken out."""
    typical = [np.array([np.median(calls, axis=0) for calls in each]) + 1e-6 for each in (own, theirs)]
    logs, lengths = np.log(typical[0] / typical[1]), typical[1].mean(axis=0)
    logs -= np.median(logs[:, lengths >= np.quantile(lengths, 0.75)], axis=1, keepdims=True)
    alike: NDArray[np.bool_] = (logs.min(axis=0) < _UNLIKE) & (logs.max(axis=0) > -_UNLIKE)
    return alike


def shared_ratio(own: Stretches, baseline: Stretches) -> SharedRatio | None:
    """The ratio of the first case's time to the baseline's, or None if they share too little."""
    pairs = shared_stretches(own.signatures, baseline.signatures)
    sides = [each.processes[: min(len(own.processes), len(baseline.processes))] for each in (own, baseline)]
    if not pairs or not sides[0]:
        return None
    positions = np.array(pairs).T
    positions = positions[
        :, _alike(*([calls[:, at] for calls in side] for side, at in zip(sides, positions, strict=True)))
    ]
    own_shares, baseline_shares = (
        np.array([np.median(calls[:, at].sum(axis=1) / calls.sum(axis=1)) for calls in side])
        for side, at in zip(sides, positions, strict=True)
    )
    if min(own_shares.min(), baseline_shares.min()) < LEAST_SHARE:
        return None
    logs = np.log(baseline_shares / own_shares).tolist()
    ratio, (low, high) = statistics.of_logs(logs)
    # The readings' cost was subtracted, and may be off by as much again. It cancels for those that both calls take.
    unmatched_ms = abs(len(own.signatures) - len(baseline.signatures)) * own.reading_ms
    doubt = 1 + unmatched_ms / float(np.median(sides[0][0].sum(axis=1)))
    return SharedRatio(ratio, (low / doubt, high * doubt), logs, float(np.median(own_shares)))
