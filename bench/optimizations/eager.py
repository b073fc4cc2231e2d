"""Plain torch, which --optimize calls `none`."""

from framecost.bench.optimizations import Optimization, Prepared, Purpose
from framecost.bench.workload.call import Call


class Eager(Optimization):
    def prepare(self, call: Call, purpose: Purpose) -> Prepared:
        return Prepared(call)


OPTIMIZATION = Eager()
