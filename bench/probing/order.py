"""Find whether a model's output depends on the order of its frames, by permuting them."""

from collections.abc import Callable

import torch
from torch import Tensor

# Rounding in float64 stays near 1e-15 of the output, and real effects of order lie above 1e-6. This lies between.
ORDER_TOLERANCE = 1e-10
# This many random orders of the frames are tried, beside the fixed ones.
_RANDOM_PERMUTATIONS = 2


def differ(first: Tensor, second: Tensor, tolerance: float = ORDER_TOLERANCE) -> bool:
    """Whether two tensors differ in shape, or anywhere by more than `tolerance` of the second's largest value."""
    return first.shape != second.shape or bool((first - second).abs().max() > tolerance * second.abs().max())


def find_order(
    output_of: Callable[[Tensor], Tensor], clip: Tensor, time_axis: int, tolerance: float = ORDER_TOLERANCE
) -> str | None:
    """Say how `output_of(clip)` depends on the order of the frames, or return None for a clip of one frame.

    It is "sensitive" if reversing a clip changes it, "reversal-blind" if only other permutations do, and "invariant" if
    none does.
    """
    frames = clip.shape[time_axis]
    if frames < 2:
        return None

    def output_in_order(permutation: Tensor) -> Tensor:
        return output_of(clip.index_select(time_axis, permutation))

    identity = torch.arange(frames)
    original = output_in_order(identity)
    if differ(output_in_order(identity.flip(0)), original, tolerance):
        return "sensitive"

    # Every permutation can be composed from a rotation and one swap. If neither changes the output, it is
    # invariant.
    rotation = identity.roll(1)
    swap = torch.cat([identity[:2].flip(0), identity[2:]])
    generator = torch.Generator().manual_seed(0)
    shuffles = [torch.randperm(frames, generator=generator) for _ in range(_RANDOM_PERMUTATIONS)]
    permutations = [rotation, swap, *shuffles]
    outputs = [output_in_order(permutation) for permutation in permutations]
    if not any(differ(output, original, tolerance) for output in outputs):
        return "invariant"

    # A saturated output can survive one reversal by chance, so each of the permuted clips is reversed too.
    for permutation, output in zip(permutations, outputs, strict=True):
        if differ(output_in_order(permutation.flip(0)), output, tolerance):
            return "sensitive"
    return "reversal-blind"
