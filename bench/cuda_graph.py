"""Replay a call's kernels without Python. This has not run on real hardware."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from framecost.bench.call import Call
from framecost.bench.structures import map_tensors, tensors_in

_WARM_UP_CALLS = 3


def _signature(inputs: Any) -> Any:
    return tree_flatten(map_tensors(lambda tensor: (tensor.shape, tensor.dtype, tensor.device), inputs))


class Graphed(nn.Module):
    """Inputs unlike the example run as usual. Copying the inputs in and the outputs out is part of every call."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.model, self.call = call.module, call.on_copies()
        self.signature = _signature((call.args, call.kwargs))
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_CALLS):
                self.call()
        torch.cuda.current_stream().wait_stream(side)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output = self.call()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if _signature((args, kwargs)) != self.signature:
            return self.model(*args, **kwargs)
        for held, given in zip(tensors_in((self.call.args, self.call.kwargs)), tensors_in((args, kwargs)), strict=True):
            held.copy_(given)
        self.graph.replay()
        return map_tensors(Tensor.clone, self.output)
