"""Give oneDNN a convolution that torch would run on its own slow kernel."""

from collections.abc import Iterator

import torch

from framecost.bench.advice.fixes import Edit, convolutions
from framecost.bench.advice.trace import Trace

ORDER = 1
_WHAT = (
    "At this shape torch runs the convolution on its slow kernel. On the CPU, call oneDNN's in its place: "
    "torch.mkldnn_convolution(x, conv.weight, conv.bias, conv.padding, conv.stride, conv.dilation, conv.groups)."
)


def edits(trace: Trace) -> Iterator[Edit]:
    for step, given in convolutions(trace) if torch.backends.mkldnn.is_available() else ():
        forms = trace.form[given.input], trace.form[given.weight]
        if step.name == "conv1d" or step.autocast or forms[0].device.type != "cpu":
            continue
        clip, weight = (torch.empty_strided(form.shape, form.strides, dtype=form.dtype) for form in forms)
        settings = given.stride, given.padding, given.dilation, False, (0,), given.groups
        if "Slow" in torch._C._select_conv_backend(clip, weight, None, *settings, None).name:
            direct = step.instead(torch.mkldnn_convolution, *given[:3], given.padding, given.stride, *given[5:])
            yield Edit(_WHAT, step, {step: [direct]})
