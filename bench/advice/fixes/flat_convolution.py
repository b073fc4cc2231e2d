"""Run a 3D convolution that reads one frame at a time as a 2D one."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from framecost.bench.advice.fixes import Convolution, Edit, convolutions
from framecost.bench.advice.trace import Trace

_WHAT = (
    "This Conv3d has a temporal kernel of 1. Make it a Conv2d with weight[:, :, 0], and run it on the frames as a "
    "batch: conv(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (B, T)).transpose(1, 2){}."
)


def _on_frames(given: Convolution, copies: bool, clip: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    frames = clip[:, :, :: given.stride[0]].transpose(1, 2)
    settings = given.stride[1:], given.padding[1:], given.dilation[1:], given.groups
    maps = torch.conv2d(frames.flatten(0, 1), weight[:, :, 0], bias, *settings)
    result: Tensor = maps.unflatten(0, frames.shape[:2]).transpose(1, 2)
    return result.contiguous() if copies else result


def edits(trace: Trace) -> Iterator[Edit]:
    for step, given in convolutions(trace):
        if step.name == "conv3d" and trace.form[given.weight].shape[2] == 1 and given.padding[0] == 0:
            # The layers that follow may be faster on either layout.
            for copies, ending in ((False, ""), (True, ".contiguous()")):
                flat = step.instead(partial(_on_frames, given, copies), *given[:3])
                yield Edit(_WHAT.format(ending), step, {step: [flat]})
