"""Check that another way of running a workload gives the plain model's output."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from framecost.bench.workload.call import tensors_in
from framecost.errors import InputError

# The largest difference from the plain output, as a share of its largest value.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}
_TF32_TOLERANCE = 1e-2
_FLIPPED_SHARE = 0.01


def same_output(plain: Any, optimised: Any) -> bool:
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


def largest_error(expected: Sequence[Tensor], got: Sequence[Tensor]) -> float:
    """The largest difference in any of the tensors, over that tensor's largest value. A new NaN is infinite."""
    if [tensor.shape for tensor in expected] != [tensor.shape for tensor in got]:
        return math.inf
    errors = [0.0]
    for own, other in ((a.double(), b.double()) for a, b in zip(expected, got, strict=True) if a.numel()):
        same = (own == other) | (own.isnan() & other.isnan())
        difference = (own - other).abs().masked_fill(same, 0).nan_to_num(math.inf, math.inf).max().item()
        errors.append(difference / (own.nan_to_num(0, 0, 0).abs().max().item() or 1))
    return max(errors)


def require_same_output(plain: Any, optimised: Any, name: str) -> None:
    if not tensors_in(plain):
        raise InputError(f"The model returns no tensor, so `--optimize {name}` cannot be checked. Return its output.")
    if not same_output(plain, optimised):
        raise InputError(
            f"The {name} model's output differs from the plain model's, so it cannot be used. The model may draw "
            "random numbers in eval mode, or depend on strides or on a layer's own weights. Run it unoptimised."
        )
