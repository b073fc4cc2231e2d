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
        """Rearrange the module of `call`, which is a module with its arguments, and check that its output is the same.

        `purpose` says which case the call is for and whether it will be profiled, which makes no difference here.
        """
        # `on_copies` gives the same call on copies of its inputs, which the model may overwrite.
        plain_output = call.on_copies()()
        self.arrange(call.module)
        require_same_output(plain_output, call.on_copies()(), name="channels-last")
        # `Prepared` holds the call to time. It is the same call, since its module was changed in place.
        return Prepared(call)


# The harness finds this file's optimization under this name.
OPTIMIZATION = ChannelsLast()
