"""Time the fixes again in fresh processes, since a gain varies more between processes than within one.

An `Advised` holds a case's `advice` for each fix, its `advice_together` for all edits made at once, and in `tried` a
note on each rejected fix. A piece of advice says `what` to change and `where`. Its `ratio` is the call's time with the
fix over its time without.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from framecost.bench.advice.selection import TOGETHER, AdviceId, keep_sure_gains
from framecost.bench.records.profiles import Advice, Advised
from framecost.bench.records.statistics import ratio_from_logs

# A `Retime` starts a fresh process, which times the fixes in its first argument one by one, and those in its second
# all at once. It returns each fix's time over the unedited call's, with the combined ratio under the key `TOGETHER`.
Retime = Callable[[Sequence[AdviceId], Sequence[AdviceId]], Mapping[AdviceId, float]]
# Making all the edits is advised only if that beats the best single edit by at least this share of the call's time.
_MIN_EXTRA_GAIN = 0.01


def _averaged(advice: Advice, ratios: Sequence[float]) -> Advice:
    """The advice with the mean and the interval of `ratios`, which holds one ratio for each process."""
    # This gives a geometric mean, with its confidence interval.
    mean, interval = ratio_from_logs([math.log(ratio) for ratio in ratios])
    return advice.but(ratio=mean, interval=interval)


def confirmed(first_result: Advised, ids: Sequence[AdviceId], retime: Retime, processes: int) -> Advised:
    """Keep the advice whose gain holds over several processes, and give it an interval over those processes.

    `first_result` comes from the process that found the fixes, and `ids` has an id for each piece of its advice.
    """
    first_advice = dict(zip(ids, first_result.advice, strict=True))
    first_together = first_result.advice_together
    # An edit has a line in `where`. The advice to use another runtime has none, and is never combined with edits.
    edits = [advice_id for advice_id in ids if first_advice[advice_id].where]
    combined = edits if first_together else []
    repeats = [retime(ids, combined) for _ in range(processes - 1)] if ids else []

    timed = {}
    for advice_id, advice in first_advice.items():
        later_ratios = [repeat[advice_id] for repeat in repeats]
        timed[advice_id] = _averaged(advice, [advice.ratio, *later_ratios])
    kept, notes = keep_sure_gains(timed)
    # The edits are ranked by their gain, and the advice to use another runtime comes after them all.
    ranked = sorted(kept.values(), key=lambda advice: (not advice.where, advice.ratio))

    together = None
    kept_edits = [advice_id for advice_id in edits if advice_id in kept]
    if first_together and len(kept_edits) > 1:
        if kept_edits == edits:
            ratios = [first_together.ratio, *(repeat[TOGETHER] for repeat in repeats)]
        else:
            # The combined times so far include an edit that is now dropped, so the remaining edits are timed anew.
            ratios = [retime([], kept_edits)[TOGETHER] for _ in range(processes - 1)]
        together = _averaged(first_together, ratios)
        if together.ratio > ranked[0].ratio - _MIN_EXTRA_GAIN:
            together = together.but(what="That is no better than the first alone, so make only that one.")
    return first_result.but(advice=ranked, advice_together=together, tried=[*first_result.tried, *notes])
