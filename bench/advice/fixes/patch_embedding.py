"""Run a convolution whose windows do not overlap as a matrix product."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn.functional import linear

from framecost.bench.advice.fixes import Edit, convolutions, has_padding_mode
from framecost.bench.advice.trace import Trace

# Before `flat_convolution`, which suits some of the same layers less well.
ORDER = -0.5
_WHAT = (
    "This convolution's stride is its kernel, so it is a matrix product. Reshape the input to (batch, patches, "
    "channels × kernel), and use F.linear(patches, conv.weight.flatten(1), conv.bias)."
)


def _as_product(clip: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    for axis, size in enumerate(weight.shape[2:], 2):
        clip = clip.unfold(axis, size, size)
    patches = clip.movedim(1, weight.dim() - 1).flatten(weight.dim() - 1)
    return linear(patches, weight.flatten(1), bias).movedim(-1, 1)


def edits(trace: Trace) -> Iterator[Edit]:
    for step, given in convolutions(trace):
        window = tuple(trace.form[given.weight].shape[2:])
        is_plain = given.groups == max(given.dilation) == 1 and not any(given.padding)
        if is_plain and window == given.stride and max(window) > 1 and not has_padding_mode(step, trace):
            yield Edit(_WHAT, step, {step: [step.instead(_as_product, *given[:3])]})
