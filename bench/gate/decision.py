"""The decision rule. Its data are log ratios, working tree over base: one for each pair of processes, in batches
that share a pair of servers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from framecost.bench.records.gate import Finding
from framecost.bench.records.measurements import SHARED_LAYERS, WHOLE_CALLS
from framecost.bench.timing.shared_clock import agree

Batches = Sequence[Sequence[float]]
ERROR_RATE = 0.01
# One pair of servers may favour a side, so no verdict rests on one.
FIRST_LOOK_BATCHES = 2
SIDE_BY_SIDE = "side by side"
# Of the error rate, for each reading that is less noisy than whole calls, and so needs less of it.
_FINER_SHARE = 0.15


def pairs_in(batch: int) -> int:
    """The size of a batch. Later ones are larger, since every look costs some of the error rate."""
    return 4 + 3 * max(0, batch - FIRST_LOOK_BATCHES)


def judge(batches: Batches, threshold: float, cases: float) -> Finding:
    """Decide a case from its log ratios so far. Look k may miss with probability ERROR_RATE / (k (k + 1) cases). Over
    all looks and cases that is ERROR_RATE."""
    logs = np.concatenate(batches)
    look = max(1, len(batches) - FIRST_LOOK_BATCHES + 1)
    miss = ERROR_RATE / (look * (look + 1) * cases)
    mean = float(logs.mean())
    between_pairs = float(logs.var(ddof=1))
    between_batches = sum(len(batch) * (np.mean(batch) - mean) ** 2 for batch in batches) / max(1, len(batches) - 1)
    margin = float(stdtrit(len(logs) - 1, 1 - miss / 2)) * math.sqrt(max(between_pairs, between_batches) / len(logs))
    low, high, limit = mean - margin, mean + margin, math.log1p(threshold)
    return Finding(
        verdict="up" if low > 0 and mean > limit
        else "down" if high < 0 and mean < -limit
        else "unchanged" if high < limit
        else "inconclusive",
        ratio=math.exp(mean),
        interval=(math.exp(low), math.exp(min(high, 700))),
        threshold=threshold,
        log_ratios=[list(batch) for batch in batches],
    )  # fmt: skip


class TimeLogs(NamedTuple):
    """Three readings of the same pairs. Where a pair lacks one, its whole calls stand in."""

    whole_calls: list[list[float]]
    by_layers: list[list[float]]
    side_by_side: list[list[float]]


def judge_time(logs: TimeLogs, threshold: float, cases: int, *, is_in_layers: bool = False) -> tuple[Finding, Finding]:
    """The finding that decides, and that of whole calls. The readings share the error rate.

    The finer two count only while whole calls agree with them, and each has a blind spot. The layers' clock cannot see
    what slows every layer, and calls side by side understate a wait for the wall clock. So only both together clear a
    case, unless the slowdown that is sought is known to lie in a few layers.
    """
    whole = judge(logs.whole_calls, threshold, cases / (1 - 2 * _FINER_SHARE)).but(method=WHOLE_CALLS)

    def finer(batches: Batches, method: str) -> Finding:
        found = judge(batches, threshold, cases / _FINER_SHARE).but(method=method)
        agreed = agree(np.concatenate(logs.whole_calls).tolist(), np.concatenate(batches).tolist())
        return found if agreed and batches != logs.whole_calls else found.but(verdict="inconclusive")

    layers, together = finer(logs.by_layers, SHARED_LAYERS), finer(logs.side_by_side, SIDE_BY_SIDE)
    if layers.verdict == "up":
        return layers if whole.ratio > 1 else whole, whole
    if layers.verdict == "inconclusive" or whole.verdict == "up":
        return whole, whole
    cleared = next((each for each in (together, whole) if each.verdict in ("unchanged", "down")), None)
    if is_in_layers or (cleared and layers.verdict == "down" and whole.ratio < 1):
        return layers, whole
    return cleared or whole, whole
