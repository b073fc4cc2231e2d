"""What `--optimize` and `--mode` make of a plain call."""

import time
from collections.abc import Callable
from typing import cast

import torch
from torch import nn

from framecost.bench.workload.call import Call
from framecost.bench.workload.outputs import require_same_output, same_output
from framecost.bench.workload.training import training_step
from framecost.models.tuning.tune import to_channels_last


def channels_last(call: Call) -> None:
    plain = call.on_copies()()
    to_channels_last(call.module)
    require_same_output(plain, call.on_copies()(), "channels-last")


def compiled(call: Call, synchronise: Callable[[], None], *, train: bool) -> tuple[Call, float]:
    """With the seconds that its first call took."""
    fast = Call(cast(nn.Module, torch.compile(call.module)), call.args, call.kwargs)
    first = training_step(fast) if train else fast.on_copies()
    start = time.perf_counter()
    first()
    synchronise()
    seconds = time.perf_counter() - start
    with torch.set_grad_enabled(train):
        plain = call.on_copies()()
        # Dropout draws other numbers once compiled, so such a model is checked without it.
        if train and not same_output(plain, call.on_copies()()):
            call.module.eval()
            plain = call.on_copies()()
        require_same_output(plain, fast.on_copies()(), "compile")
    return fast, seconds
