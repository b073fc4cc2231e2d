"""Plain torch, which --optimize calls `none`."""

from framecost.bench.optimizations import Optimization, Prepared, Purpose
from framecost.bench.workload.call import Call


class Eager(Optimization):
    def prepare(self, call: Call, purpose: Purpose) -> Prepared:
        """Return the call to time. It is the model's own call, unchanged, whatever `purpose` it will be used for."""
        return Prepared(call)


# The harness finds this file's optimization under this name.
OPTIMIZATION = Eager()
