"""Run a 3D convolution that reads one frame at a time as a 2D one.

An `Edit` takes the advice, its code, the step whose line the advice points to, and a map from old steps to their
replacements.

`replacing_layer` writes the code that the user pastes: a subclass whose forward pass runs `lines`, or acts as its base
where the condition `unsuited` holds. `with_lines` makes a step that runs the same lines in the convolution's place.
`trace.meta` has each tensor's shape.
"""

from collections.abc import Iterator

from framecost.bench.advice.fixes import Edit, convolutions, padding_setup, with_lines
from framecost.bench.advice.snippets import replacing_layer
from framecost.bench.advice.trace import Trace

_ADVICE = "This Conv3d has a temporal kernel of 1. Run it as a 2D convolution, on the frames as a batch{}."
_UNSUITED = "self.kernel_size[0] > 1 or (isinstance(self.padding, tuple) and self.padding[0] > 0)"
_LINES = """frames = x[:, :, :: self.stride[0]].transpose(1, 2)
settings = (self.stride[1:], padding[1:], self.dilation[1:], self.groups)
y = F.conv2d(frames.flatten(0, 1), self.weight[:, :, 0], self.bias, *settings)
y = y.unflatten(0, frames.shape[:2]).transpose(1, 2)"""
# The layers that follow may be faster on the transposed view or on a contiguous copy, so both are tried.
_ALTERNATIVES = {
    _ADVICE.format(""): _LINES,
    _ADVICE.format(", and make the result contiguous"): f"{_LINES}.contiguous()",
}


def edits(trace: Trace) -> Iterator[Edit]:
    # This is code that sets `padding` to the layer's padding, as a number for each axis.
    setup = padding_setup(trace)
    for step, conv in convolutions(trace):
        if step.name == "conv3d" and trace.meta[conv.weight].shape[2] == 1 and conv.padding[0] == 0:
            for advice, lines in _ALTERNATIVES.items():
                code = replacing_layer(
                    "FramewiseConv3d", base="nn.Conv3d", unsuited=_UNSUITED, lines=lines, setup=setup
                )
                yield Edit(advice, code, step, {step: [with_lines(step, conv, lines)]})
