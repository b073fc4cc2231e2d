"""Time several ways to make a call, each in pairs with the way that it is compared with, in one process."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from framecost.bench.records.measurement import Interval
from framecost.bench.records.statistics import half_width, of_logs
from framecost.bench.timing.effort import Effort
from framecost.bench.workload.call import Call
from framecost.bench.workload.clips import Variations

Way = Callable[[Call], object]
_PRECISION, _NO_GAIN = 0.015, 0.985
_MOST_PAIRS = 200


@dataclass
class Racer:
    """A way to make the call, with the log of its time over `other`'s in each pair."""

    own: Way
    other: Way
    logs: list[float] = field(default_factory=list)

    def ratio(self) -> tuple[float, Interval]:
        return of_logs(self.logs)


class Race:
    """`rest` is called after each call, for a way whose threads would go on spinning."""

    def __init__(
        self, call: Call, synchronise: Callable[[], None], effort: Effort, rest: Callable[[], None] = lambda: None
    ) -> None:
        self._clips, self._synchronise, self._rest = Variations(call), synchronise, rest
        self._fewest_pairs = effort.min_processes + 1

    def now(self) -> float:
        self._synchronise()
        return time.perf_counter()

    def _seconds(self, way: Way) -> float:
        call = self._clips()
        start = self.now()
        way(call)
        seconds = self.now() - start
        self._rest()
        return seconds

    def enter(self, own: Way, other: Way) -> Racer:
        self._seconds(own)
        return Racer(own, other)

    def _is_settled(self, racer: Racer) -> bool:
        interval = racer.ratio()[1]
        return half_width(interval) < _PRECISION or interval[0] > 1 / _NO_GAIN or len(racer.logs) >= _MOST_PAIRS

    def run(self, racers: Sequence[Racer], deadline: float) -> None:
        """Take pairs until each ratio is precise or surely no gain, or until the deadline. Each gets a few anyway."""
        while due := [
            racer
            for racer in racers
            if len(racer.logs) < self._fewest_pairs or (time.monotonic() < deadline and not self._is_settled(racer))
        ]:
            for racer in due:
                # Each goes first in every other pair.
                order = (racer.own, racer.other)[:: -1 if len(racer.logs) % 2 else 1]
                seconds = {way: self._seconds(way) for way in order}
                racer.logs.append(math.log(seconds[racer.own] / seconds[racer.other]))
