"""A timer for the adviser that gives set ratios, so that no test of advice depends on a time."""

import math

from framecost.bench.advice.paired_timing import Comparison, PairedTimer
from framecost.bench.timing.effort import EFFORTS


class Scripted(PairedTimer):
    """The first comparison is the model against its trace. Each gets its ratio, give or take 1%."""

    def __init__(self, call, *ratios):
        super().__init__(call, lambda: None, EFFORTS["quick"])
        self.ratios = iter(ratios)

    def new_comparison(self, candidate, baseline):
        ratio = next(self.ratios)
        return Comparison(candidate, baseline, [math.log(ratio) + noise for noise in (-0.01, 0.01) * 4])

    def run(self, comparisons, deadline):
        pass
