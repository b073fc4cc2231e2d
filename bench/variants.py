"""What `--optimize` and `--mode` make of a plain call."""

import time
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from framecost.bench.call import Call
from framecost.bench.structures import tensors_in
from framecost.errors import InputError, UnsupportedError
from framecost.models.tuning.tune import to_channels_last

# The largest difference from the plain output, as a share of its largest value.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}
_TF32_TOLERANCE = 1e-2
_FLIPPED_SHARE = 0.01
# Small enough that many steps leave the weights, and so the timing, much as they were.
_LEARNING_RATE = 1e-6


def _same_output(plain: Any, optimised: Any) -> bool:
    expected_tensors, got_tensors = tensors_in(plain), tensors_in(optimised)
    if [tensor.shape for tensor in expected_tensors] != [tensor.shape for tensor in got_tensors]:
        return False
    for expected, got in zip(expected_tensors, got_tensors, strict=True):
        if not expected.is_floating_point() or not expected.numel():
            # Classes and indices may flip on a near tie, but not many of them.
            if expected.numel() and (expected != got).float().mean() > _FLIPPED_SHARE:
                return False
            continue
        tolerance = max(_TOLERANCES.get(expected.dtype, 1e-3), _TF32_TOLERANCE if expected.is_cuda else 0)
        scale = expected.nan_to_num(0, 0, 0).abs().max().item()
        if not torch.allclose(got, expected, 0, tolerance * scale, equal_nan=True):
            return False
    return True


def require_same_output(plain: Any, optimised: Any, name: str) -> None:
    if not tensors_in(plain):
        raise InputError(f"The model returns no tensor, so --optimize {name} cannot be checked. Return its output.")
    if not _same_output(plain, optimised):
        raise InputError(
            f"The {name} model's output differs from the plain model's, so it cannot be used. The model may draw "
            "random numbers in eval mode, or depend on strides or on a layer's own weights. Run it unoptimised."
        )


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
        if train and not _same_output(plain, call.on_copies()()):
            call.module.eval()
            plain = call.on_copies()()
        require_same_output(plain, fast.on_copies()(), "compile")
    return fast, seconds


def loss_of(output: Any) -> Tensor:
    """The mean square of the outputs: it suits any model, and costs next to nothing."""
    terms = [tensor.float().square().mean() for tensor in tensors_in(output) if tensor.requires_grad]
    if not terms:
        raise UnsupportedError("No output has a gradient, so there is nothing to train. Use --mode inference.")
    return sum(terms[1:], terms[0])


def training_step(call: Call) -> Callable[[], None]:
    """Forward, backward, and a step of SGD with momentum."""
    call.module.train()
    optimiser = torch.optim.SGD(call.module.parameters(), _LEARNING_RATE, momentum=0.9)

    def step() -> None:
        with torch.enable_grad():
            loss_of(call()).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step
