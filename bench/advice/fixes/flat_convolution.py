"""Run a 3D convolution that reads one frame at a time as a 2D one."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from framecost.bench.advice.fixes import Convolution, Edit, convolutions
from framecost.bench.advice.trace import Trace

_WHAT = (
    "This Conv3d has a temporal kernel of 1. Make it a Conv2d with weight[:, :, 0] and the same settings in space, and "
    "run it on the frames as a batch: conv(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (B, -1)).transpose(1, 2){}."
)
_STRIDED = " Where the layer has a temporal stride s, first take x[:, :, ::s]."


def _on_frames(given: Convolution, copies: bool, clip: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    frames = clip[:, :, :: given.stride[0]].transpose(1, 2)
    settings = given.stride[1:], given.padding[1:], given.dilation[1:], given.groups
    maps = torch.conv2d(frames.flatten(0, 1), weight[:, :, 0], bias, *settings)
    result: Tensor = maps.unflatten(0, frames.shape[:2]).transpose(1, 2)
    return result.contiguous() if copies else result


def edits(trace: Trace) -> Iterator[Edit]:
    flat = {
        step: given
        for step, given in convolutions(trace)
        if step.name == "conv3d" and trace.form[given.weight].shape[2] == 1 and given.padding[0] == 0
    }
    strided = _STRIDED if any(given.stride[0] > 1 for given in flat.values()) else ""
    for step, given in flat.items():
        # The layers that follow may be faster on either layout.
        for copies, ending in ((False, ""), (True, ".contiguous()")):
            on_frames = step.instead(partial(_on_frames, given, copies), *given[:3])
            yield Edit(_WHAT.format(ending) + strided, step, {step: [on_frames]})
