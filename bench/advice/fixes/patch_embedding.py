"""Run a convolution whose windows do not overlap as a matrix product.

An `Edit` takes the advice, its code, the step whose line the advice points to, and a map from old steps to their
replacements.

`replacing_layer` writes the code that the user pastes: a subclass whose forward pass runs `lines`, or acts as its base
where the condition `unsuited` holds. `with_lines` makes a step that runs the same lines in the convolution's place.
`trace.meta` has each tensor's shape.
"""

from collections.abc import Iterator

from framecost.bench.advice.fixes import Edit, convolutions, has_padding_mode, with_lines
from framecost.bench.advice.snippets import replacing_layer
from framecost.bench.advice.trace import Trace

# When fixes are combined, they are applied from the lowest `ORDER` to the highest. The default is 0.
# This fix is applied before the one in flat_convolution.py, which turns a Conv3d into a Conv2d. Where both apply to
# a layer, this one suits the layer better.
ORDER = -0.5
_ADVICE = "This convolution's stride is its kernel, so it is a matrix product. Cut the patches, and use F.linear."
_UNSUITED = """(
    self.stride != self.kernel_size
    or max(self.kernel_size) == 1
    or max(self.groups, *self.dilation) > 1
    or (self.padding != "valid" and any(self.padding))
)"""
# After the loop, `x` has the axes (batch, channels, *grid of patches, *kernel).
# `patches` has the axes (batch, *grid of patches, channels × kernel).
_LINES = """for axis, size in enumerate(self.kernel_size, 2):
    x = x.unfold(axis, size, size)
patches = x.movedim(1, {channel_axis}).flatten({channel_axis})
y = F.linear(patches, self.weight.flatten(1), self.bias).movedim(-1, 1)"""


def edits(trace: Trace) -> Iterator[Edit]:
    for step, conv in convolutions(trace):
        kernel_size = tuple(trace.meta[conv.weight].shape[2:])
        is_plain = conv.groups == 1 and max(conv.dilation) == 1 and not any(conv.padding)
        cuts_patches = kernel_size == conv.stride and max(kernel_size) > 1
        # A layer with a `padding_mode` other than zeros pads in a step of its own, which `conv.padding` does not show.
        if is_plain and cuts_patches and not has_padding_mode(step, trace):
            axes = len(kernel_size)
            lines = _LINES.format(channel_axis=axes + 1)
            code = replacing_layer(name=f"PatchConv{axes}d", base=f"nn.Conv{axes}d", unsuited=_UNSUITED, lines=lines)
            yield Edit(_ADVICE, code, step, {step: [with_lines(step, conv, lines)]})
