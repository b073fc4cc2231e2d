"""Give oneDNN a convolution that torch would run on its own slow kernel."""

from collections.abc import Iterator

import torch

from framecost.bench.advice.fixes import Convolution, Edit, convolutions, has_padding_mode
from framecost.bench.advice.trace import Step, Trace

ORDER = 1
_WHAT = (
    "At this shape torch runs the convolution on its slow kernel. On the CPU, call oneDNN's in its place: "
    "torch.mkldnn_convolution(x, conv.weight, conv.bias, conv.padding, conv.stride, conv.dilation, conv.groups)."
)


def _on_the_slow_kernel(trace: Trace) -> Iterator[tuple[Step, Convolution]]:
    for step, given in convolutions(trace) if torch.backends.mkldnn.is_available() else ():
        forms = trace.form[given.input], trace.form[given.weight]
        if step.name == "conv1d" or step.autocast or forms[0].device.type != "cpu":
            continue
        clip, weight = (torch.empty_strided(form.shape, form.strides, dtype=form.dtype) for form in forms)
        settings = given.stride, given.padding, given.dilation, False, (0,), given.groups
        if "Slow" in torch._C._select_conv_backend(clip, weight, None, *settings, None).name:
            yield step, given


def edits(trace: Trace) -> Iterator[Edit]:
    slow, what = dict(_on_the_slow_kernel(trace)), _WHAT
    if any(isinstance(step.given(4, "padding"), str) for step in slow):
        what += ' Give a padding of "same" or "valid" as a number for each axis.'
    if any(has_padding_mode(step, trace) for step in slow):
        what += " Where the layer has a padding_mode, first pad x in that mode with F.pad, and give a padding of 0."
    for step, given in slow.items():
        direct = step.instead(torch.mkldnn_convolution, *given[:3], given.padding, given.stride, *given[5:])
        yield Edit(what, step, {step: [direct]})
