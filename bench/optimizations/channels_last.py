"""Plain torch, with the convolutions' weights stored channels-last. torch then stores their outputs that way too."""

from torch import nn

from framecost.bench.optimizations import Optimization, Prepared, Purpose
from framecost.bench.workload.call import Call
from framecost.bench.workload.outputs import require_same_output
from framecost.models.tuning.tune import to_channels_last


class ChannelsLast(Optimization):
    def arrange(self, module: nn.Module) -> None:
        """Change the module in place. The harness also calls this alone, before it counts the bytes moved."""
        to_channels_last(module)

    def prepare(self, call: Call, purpose: Purpose) -> Prepared:
        """Return the call to time, after checking its output. Neither step depends on the call's `purpose`."""
        # `on_copies` gives the same call on copies of its inputs, which the model may overwrite.
        plain_output = call.on_copies()()
        self.arrange(call.module)
        require_same_output(plain_output, call.on_copies()(), "channels-last")
        return Prepared(call)


# The harness finds this file's optimization under this name.
OPTIMIZATION = ChannelsLast()
