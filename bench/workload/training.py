"""A training step of a workload."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from framecost.bench.workload.call import Call, tensors_in
from framecost.errors import UnsupportedError
from framecost.models.streaming import set_training

# Small enough that many steps leave the weights, and so the timing, much as they were.
_LEARNING_RATE = 1e-6


def loss_of(output: Any) -> Tensor:
    """The mean square of the outputs: it suits any model, and costs next to nothing."""
    terms = [tensor.float().square().mean() for tensor in tensors_in(output) if tensor.requires_grad]
    if not terms:
        raise UnsupportedError("No output has a gradient, so there is nothing to train. Use --mode inference.")
    return sum(terms[1:], terms[0])


def training_step(call: Call) -> Callable[[], None]:
    """Make a function that runs the call forward and backward, and takes a step of SGD with momentum."""
    set_training(call.module, True)
    optimiser = torch.optim.SGD(call.module.parameters(), _LEARNING_RATE, momentum=0.9)

    def step() -> None:
        with torch.enable_grad():
            loss_of(call()).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step
