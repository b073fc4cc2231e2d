"""Plain torch, which --optimize calls `none`."""

from framecost.bench.runtimes import Prepared, Purpose, Runtime
from framecost.bench.workload.call import Call


class Eager(Runtime):
    def prepare(self, call: Call, purpose: Purpose) -> Prepared:
        return Prepared(call)


RUNTIME = Eager()
