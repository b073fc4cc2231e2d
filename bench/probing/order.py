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

    def permuted(permutation: Tensor) -> Tensor:
        return output(clip.index_select(time_axis, permutation))

    steps = torch.arange(frames)
    plain = permuted(steps)
    if _differ(permuted(steps.flip(0)), plain):
        return "sensitive"
    # A rotation and one swap generate every permutation.
    generator = torch.Generator().manual_seed(0)
    others = [steps.roll(1), torch.cat([steps[:2].flip(0), steps[2:]])]
    others += [torch.randperm(frames, generator=generator) for _ in range(_RANDOM_PERMUTATIONS)]
    results = [permuted(permutation) for permutation in others]
    if not any(_differ(result, plain) for result in results):
        return "invariant"
    # A saturated output can survive one reversal by chance.
    reversals = (_differ(permuted(p.flip(0)), result) for p, result in zip(others, results, strict=True))
    return "sensitive" if any(reversals) else "reversal-blind"


def _differ(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() > ORDER_TOLERANCE * second.abs().max())
