"""Check that another way of running a workload gives the plain model's output.

The "plain" model is the module in eager torch, with no optimization.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from framecost.bench.workload.call import tensors_in
from framecost.errors import InputError

# The largest allowed difference from the plain output, as a share of that output's largest magnitude.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}
# A CUDA GPU may compute float32 convolutions in TF32, which is less precise.
_TF32_TOLERANCE = 1e-2
# An output of whole numbers, such as classes or indices, may change where two scores nearly tie. At most this share of
# its elements may differ.
_MOST_CHANGED_INDICES = 0.01


def _largest_finite_magnitude(tensor: Tensor) -> float:
    return tensor.nan_to_num(nan=0, posinf=0, neginf=0).abs().max().item()


def _is_close(expected: Tensor, actual: Tensor) -> bool:
    if expected.numel() == 0:
        return True
    if not expected.is_floating_point():
        return bool((expected != actual).float().mean() <= _MOST_CHANGED_INDICES)
    tolerance = _TOLERANCES.get(expected.dtype, _TOLERANCES[torch.float32])
    if expected.is_cuda:
        tolerance = max(tolerance, _TF32_TOLERANCE)
    scale = _largest_finite_magnitude(expected)
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def same_output(plain: Any, optimised: Any) -> bool:
    """Whether two outputs hold tensors of the same shapes, whose values agree apart from rounding."""
    expected = tensors_in(plain)
    actual = tensors_in(optimised)
    if [tensor.shape for tensor in expected] != [tensor.shape for tensor in actual]:
        return False
    return all(map(_is_close, expected, actual))


def _relative_error(expected: Tensor, actual: Tensor) -> float:
    agrees = (expected == actual) | (expected.isnan() & actual.isnan())
    differences = (expected - actual).abs().masked_fill(agrees, 0)
    largest = differences.nan_to_num(nan=math.inf, posinf=math.inf).max().item()
    scale = _largest_finite_magnitude(expected)
    # An expected tensor of zeros has no scale, so its error is the absolute one.
    return largest / scale if scale > 0 else largest


def largest_error(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> float:
    """Find the largest difference in any tensor, as a share of the expected tensor's largest magnitude.

    The error is infinite if the shapes differ, or if a NaN is on only one side.
    """
    if [tensor.shape for tensor in expected] != [tensor.shape for tensor in actual]:
        return math.inf
    errors = [0.0]
    for expected_tensor, actual_tensor in zip(expected, actual, strict=True):
        if expected_tensor.numel():
            errors.append(_relative_error(expected_tensor.double(), actual_tensor.double()))
    return max(errors)


def require_same_output(plain: Any, optimised: Any, name: str) -> None:
    """Refuse the optimization of that `name` unless it gives the plain model's output."""
    if not tensors_in(plain):
        raise InputError(f"The model returns no tensor, so `--optimize {name}` cannot be checked. Return its output.")
    if not same_output(plain, optimised):
        raise InputError(
            f"The {name} model's output differs from the plain model's, so it cannot be used. The model may draw "
            "random numbers in eval mode, or depend on strides or on a layer's own weights. Run it unoptimised."
        )
