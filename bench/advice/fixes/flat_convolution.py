"""Run a 3D convolution that reads one frame at a time as a 2D one.

An `Edit` takes the advice, the step whose line the advice points to, and a map from old steps to their replacements.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from framecost.bench.advice.fixes import Convolution, Edit, convolutions
from framecost.bench.advice.trace import Trace

# In the advice, B is the batch size, and {} is filled with ".contiguous()" or with nothing.
_ADVICE = (
    "This Conv3d has a temporal kernel of 1. Make it a Conv2d with weight[:, :, 0] and the same settings in space, and "
    "run it on the frames as a batch: conv(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (B, -1)).transpose(1, 2){}."
)
_STRIDE_HINT = " Where the layer has a temporal stride s, first take x[:, :, ::s]."


def _conv2d_on_frames(conv: Convolution, contiguous: bool, clip: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # `clip` has the axes (batch, channels, time, height, width), and `frames` has time before channels.
    frames = clip[:, :, :: conv.stride[0]].transpose(1, 2)
    spatial_settings = (conv.stride[1:], conv.padding[1:], conv.dilation[1:])
    maps = torch.conv2d(frames.flatten(0, 1), weight[:, :, 0], bias, *spatial_settings, conv.groups)
    result: Tensor = maps.unflatten(0, frames.shape[:2]).transpose(1, 2)
    return result.contiguous() if contiguous else result


def edits(trace: Trace) -> Iterator[Edit]:
    per_frame = {
        step: conv
        for step, conv in convolutions(trace)
        if step.name == "conv3d" and trace.meta[conv.weight].shape[2] == 1 and conv.padding[0] == 0
    }
    stride_hint = _STRIDE_HINT if any(conv.stride[0] > 1 for conv in per_frame.values()) else ""
    for step, conv in per_frame.items():
        # The layers that follow may be faster on the transposed view or on a contiguous copy, so both are tried.
        for contiguous in (False, True):
            what = _ADVICE.format(".contiguous()" if contiguous else "") + stride_hint
            as_2d = step.with_call(partial(_conv2d_on_frames, conv, contiguous), conv.input, conv.weight, conv.bias)
            yield Edit(what, step, {step: [as_2d]})
