"""Does the output change when the frames are permuted?"""

from collections.abc import Callable

import torch
from torch import Tensor

# Float64 rounding stays near 1e-15 of the output, and real effects of order lie above 1e-6.
ORDER_TOLERANCE = 1e-10
_RANDOM_PERMUTATIONS = 2


def find_order(output: Callable[[Tensor], Tensor], clip: Tensor, time_axis: int) -> str | None:
    frames = clip.shape[time_axis]
    if frames < 2:
        return None
    plain = output(clip)

    def changes(permutation: Tensor) -> bool:
        gap = (output(clip.index_select(time_axis, permutation)) - plain).abs().max()
        return bool(gap > ORDER_TOLERANCE * plain.abs().max())

    steps = torch.arange(frames)
    if changes(steps.flip(0)):
        return "sensitive"
    # A rotation and one swap generate every permutation.
    generator = torch.Generator().manual_seed(0)
    others = [steps.roll(1), torch.cat([steps[:2].flip(0), steps[2:]])]
    others += [torch.randperm(frames, generator=generator) for _ in range(_RANDOM_PERMUTATIONS)]
    return "reversal-blind" if any(map(changes, others)) else "invariant"
