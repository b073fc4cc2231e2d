"""Call oneDNN (mkldnn in torch's names) directly, for a CPU convolution that torch would run on its slow kernel.

The slow kernel is torch's generic fallback, such as Slow3d. An `Edit` takes the advice, its code, the step whose line
the advice points to, and a map from old steps to their replacements.

`replacing_layer` writes the code that the user pastes: a subclass whose forward pass runs `lines`, or acts as its base
where the condition `unsuited` holds. `with_lines` makes a step that runs the same lines in the convolution's place.
`trace.meta` has each tensor's shape, strides, dtype and device.
"""

from collections.abc import Iterator

import torch

from framecost.bench.advice.fixes import Convolution, Edit, convolutions, padding_setup, with_lines
from framecost.bench.advice.snippets import replacing_layer
from framecost.bench.advice.trace import Step, Trace

# When fixes are combined, they are applied from the lowest `ORDER` to the highest. The default is 0.
# This fix is applied after those that may replace or reshape a convolution, as the shape decides the kernel.
ORDER = 1
_ADVICE = "At this shape torch runs the convolution on its slow kernel. On the CPU, call oneDNN's in its place."
_UNSUITED = 'not x.is_cpu or x.dtype != {dtype} or torch.is_autocast_enabled("cpu")'
# Unlike conv2d and conv3d, this function takes the padding before the stride.
_LINES = "y = torch.mkldnn_convolution(x, self.weight, self.bias, padding, self.stride, self.dilation, self.groups)"


def _on_the_slow_kernel(trace: Trace) -> Iterator[tuple[Step, Convolution]]:
    if not torch.backends.mkldnn.is_available():
        return
    for step, conv in convolutions(trace):
        input_meta = trace.meta[conv.input]
        weight_meta = trace.meta[conv.weight]
        # `step.autocast` is set if the step ran under autocast, where the printed code leaves the layer as it is.
        if step.name == "conv1d" or step.autocast or input_meta.device.type != "cpu":
            continue
        features = torch.empty_strided(input_meta.shape, input_meta.strides, dtype=input_meta.dtype)
        weight = torch.empty_strided(weight_meta.shape, weight_meta.strides, dtype=weight_meta.dtype)
        transposed = False
        output_padding = (0,)
        settings = (conv.stride, conv.padding, conv.dilation, transposed, output_padding, conv.groups)
        # This asks torch which kernel it would choose. The two arguments that are None are the bias and its sizes.
        backend = torch._C._select_conv_backend(features, weight, None, *settings, None)
        if "Slow" in backend.name:
            yield step, conv


def edits(trace: Trace) -> Iterator[Edit]:
    # This is code that sets `padding` to the layer's padding, as a number for each axis.
    setup = padding_setup(trace)
    for step, conv in _on_the_slow_kernel(trace):
        layer = f"Conv{len(conv.stride)}d"
        unsuited = _UNSUITED.format(dtype=trace.meta[conv.input].dtype)
        code = replacing_layer(f"OneDnn{layer}", base=f"nn.{layer}", unsuited=unsuited, lines=_LINES, setup=setup)
        yield Edit(_ADVICE, code, step, {step: [with_lines(step, conv, _LINES)]})
