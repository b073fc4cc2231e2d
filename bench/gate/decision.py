"""The decision rule. Its data are log ratios, working tree over base: one for each pair of processes, in batches
that share a pair of servers."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from framecost.bench.records.gate import Finding

Batches = Sequence[Sequence[float]]
ERROR_RATE = 0.01
# One pair of servers may favour a side, so no verdict rests on one.
FIRST_LOOK_BATCHES = 2


def pairs_in(batch: int) -> int:
    """The size of a batch. Later ones are larger, since every look costs some of the error rate."""
    return 4 + 3 * max(0, batch - FIRST_LOOK_BATCHES)


def judge(batches: Batches, threshold: float, cases: int) -> Finding:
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
