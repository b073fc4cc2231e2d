"""Plain torch, with the convolutions' weights and so their outputs stored channels-last."""

from torch import nn

from framecost.bench.optimizations import Optimization, Prepared, Purpose
from framecost.bench.workload.call import Call
from framecost.bench.workload.outputs import require_same_output
from framecost.models.tuning.tune import to_channels_last


class ChannelsLast(Optimization):
    def arrange(self, module: nn.Module) -> None:
        to_channels_last(module)

    def prepare(self, call: Call, purpose: Purpose) -> Prepared:
        plain_output = call.on_copies()()
        self.arrange(call.module)
        require_same_output(plain_output, call.on_copies()(), "channels-last")
        return Prepared(call)


OPTIMIZATION = ChannelsLast()
