"""Run a convolution whose windows do not overlap as a matrix product.

An `Edit` takes the advice, the step whose line the advice points to, and a map from old steps to their replacements.
"""

from collections.abc import Iterator

from torch import Tensor
from torch.nn.functional import linear

from framecost.bench.advice.fixes import Edit, convolutions, has_padding_mode
from framecost.bench.advice.trace import Trace

# When fixes are combined, they are applied from the lowest `ORDER` to the highest. The default is 0.
# This fix is applied before the one in flat_convolution.py, which turns a Conv3d into a Conv2d. Where both apply to
# a layer, this one suits the layer better.
ORDER = -0.5
_ADVICE = (
    "This convolution's stride is its kernel, so it is a matrix product. Reshape the input to (batch, patches, "
    "channels × kernel), and use F.linear(patches, conv.weight.flatten(1), conv.bias)."
)


def _as_product(clip: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    for axis, size in enumerate(weight.shape[2:], 2):
        clip = clip.unfold(axis, size, size)
    # `clip` now has the axes (batch, channels, *grid of patches, *kernel).
    # `patches` has the axes (batch, *grid of patches, channels × kernel).
    patches = clip.movedim(1, weight.dim() - 1).flatten(weight.dim() - 1)
    return linear(patches, weight.flatten(1), bias).movedim(-1, 1)


def edits(trace: Trace) -> Iterator[Edit]:
    for step, conv in convolutions(trace):
        kernel_size = tuple(trace.meta[conv.weight].shape[2:])
        is_plain = conv.groups == 1 and max(conv.dilation) == 1 and not any(conv.padding)
        cuts_patches = kernel_size == conv.stride and max(kernel_size) > 1
        # A layer with a `padding_mode` other than zeros pads in a step of its own, which `conv.padding` does not show.
        if is_plain and cuts_patches and not has_padding_mode(step, trace):
            yield Edit(_ADVICE, step, {step: [step.with_call(_as_product, conv.input, conv.weight, conv.bias)]})
