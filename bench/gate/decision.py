"""The decision rule. Its data are log ratios, working tree over base: one for each pair of processes, in batches
that share a pair of servers."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from framecost.bench.records.gate import Finding
from framecost.bench.records.measurements import SHARED_LAYERS, WHOLE_CALLS
from framecost.bench.timing.shared_clock import agree

Batches = Sequence[Sequence[float]]
ERROR_RATE = 0.01
# One pair of servers may favour a side, so no verdict rests on one.
FIRST_LOOK_BATCHES = 2
# The layers' share of the error rate. They are far less noisy than whole calls, and need less of it.
_FOR_LAYERS = 0.2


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


def judge_time(
    whole_calls: Batches, by_layers: Batches, threshold: float, cases: int, *, is_in_layers: bool = False
) -> tuple[Finding, Finding]:
    """The finding that decides, and that of whole calls. The two tests share the error rate.

    The layers' clock cannot see what slows every layer. So it counts only while whole calls agree with it, and it
    clears a case only if the slowdown that is sought is known to lie in a few layers.
    """
    whole = judge(whole_calls, threshold, cases / (1 - _FOR_LAYERS)).but(method=WHOLE_CALLS)
    if by_layers == whole_calls:
        return whole, whole
    layers = judge(by_layers, threshold, cases / _FOR_LAYERS).but(method=SHARED_LAYERS)
    decides = {
        "up": whole.ratio > 1,
        "down": is_in_layers or (whole.ratio < 1 and whole.verdict != "inconclusive"),
        "unchanged": is_in_layers,
        "inconclusive": False,
    }[layers.verdict]
    agreed = agree(np.concatenate(whole_calls).tolist(), np.concatenate(by_layers).tolist())
    return layers if decides and agreed else whole, whole
