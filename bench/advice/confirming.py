"""Time the fixes again in fresh processes, since a gain varies more between processes than within one."""

import math
from collections.abc import Callable, Mapping, Sequence

from framecost.bench.advice.adviser import TOGETHER, Name, is_sure_gain
from framecost.bench.records.profiles import Advice, Advised
from framecost.bench.records.statistics import of_logs

# Times the first fixes one by one and the second all together, in a fresh process. Gives each one's ratio.
Retime = Callable[[Sequence[Name], Sequence[Name]], Mapping[Name, float]]
_WORTH_MORE_EDITS = 0.01


def _over_processes(advice: Advice, ratios: Sequence[float]) -> Advice:
    ratio, interval = of_logs([math.log(each) for each in ratios])
    return advice.but(ratio=ratio, interval=interval)


def confirmed(found: Advised, names: Sequence[Name], retime: Retime, processes: int) -> Advised:
    """The advice whose gain holds over several processes, with intervals over those. `names` follow its order."""
    first = dict(zip(names, found.advice, strict=True))
    edits = [name for name in names if first[name].where]
    combined = edits if found.advice_together else []
    again = [retime(names, combined) for _ in range(processes - 1)] if names else []
    timed = {
        name: _over_processes(advice, [advice.ratio, *(each[name] for each in again)]) for name, advice in first.items()
    }
    sure = {name: advice for name, advice in timed.items() if is_sure_gain(advice)}
    unsure = [
        f"{advice.fix.capitalize()}{f' at {advice.where}' if advice.where else ''}: no sure gain in other processes."
        for name, advice in timed.items()
        if name not in sure
    ]
    ranked = sorted(sure.values(), key=lambda advice: (not advice.where, advice.ratio))
    together, kept = found.advice_together, [name for name in edits if name in sure]
    if together and len(kept) > 1:
        if kept == edits:
            ratios = [together.ratio, *(each[TOGETHER] for each in again)]
        else:
            ratios = [retime([], kept)[TOGETHER] for _ in range(processes - 1)]
        together = _over_processes(together, ratios)
        if together.ratio > ranked[0].ratio - _WORTH_MORE_EDITS:
            together = together.but(what="That is no better than the first alone, so make only that one.")
    else:
        together = None
    return found.but(advice=ranked, advice_together=together, tried=[*found.tried, *unsure])
