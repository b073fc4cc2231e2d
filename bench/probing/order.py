"""Find whether a model's output depends on the order of its frames, by permuting them."""

from collections.abc import Callable

import torch
from torch import Tensor

# In float64, rounding changes an output by about 1e-15 of its size, and a real effect of order changes it by more than
# 1e-6. This tolerance lies between the two.
ORDER_TOLERANCE = 1e-10
# This many random orders of the frames are tried, beside a reversal, a rotation and a swap.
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

    # Every permutation can be composed from rotations by one frame and swaps of the first two frames. So if neither
    # changes the output, no permutation does. That is tested on only one clip, so some random orders are tried too.
    rotation = identity.roll(1)
    swap = torch.cat([identity[:2].flip(0), identity[2:]])
    generator = torch.Generator().manual_seed(0)
    shuffles = [torch.randperm(frames, generator=generator) for _ in range(_RANDOM_PERMUTATIONS)]
    permutations = [rotation, swap, *shuffles]
    outputs = [output_in_order(permutation) for permutation in permutations]
    if not any(differ(output, original, tolerance) for output in outputs):
        return "invariant"

    # An output that is saturated, as a sigmoid's is far from 0, can stay the same under one reversal by chance. So each
    # of the permuted clips is reversed too.
    for permutation, output in zip(permutations, outputs, strict=True):
        if differ(output_in_order(permutation.flip(0)), output, tolerance):
            return "sensitive"
    return "reversal-blind"
