"""Let a convolution pad for itself, where the model copies its input to pad it with zeros.

A `Value` stands for one tensor of the trace. `trace.producer` has the step that outputs each value. An `Edit` takes the
advice, its code, the step whose line the advice points to, and a map from old steps to their replacements. Edits with
the same advice and `key` are offered as one. `also_affects` lists further steps whose time the edit may save.

`trace.meta` has each value's shape. `trace.only_reader` gives the step that reads a value, or None if the value has any
other use. `step.argument` finds an argument by its position or its name, with a default. `with_lines` makes a step that
runs the printed code in a convolution's place.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from framecost.bench.advice.fixes import Convolution, Edit, convolutions, with_lines
from framecost.bench.advice.snippets import replacing_lines, shared_literal
from framecost.bench.advice.trace import Step, Trace, Value

# When fixes are combined, they are applied from the lowest `ORDER` to the highest. The default is 0.
# This fix is applied before those that replace convolutions with other functions, which it would not recognise.
ORDER = -0.7
_ADVICE = "This copies the whole tensor to pad it. Let the convolution pad both sides, and crop its extra outputs."
_LEGEND = (
    "In place of the padding and the convolution. x is the tensor before padding, and conv is the layer. amounts has "
    "the zeros (in front, behind) for each axis after the channels."
)
# A convolution pads both ends of an axis alike. So it takes the larger amount, and the extra outputs are cropped.
_LINES = """padding = [own + max(amount) for own, amount in zip(conv.padding, amounts)]
y = F.{function}(x, conv.weight, conv.bias, conv.stride, padding, conv.dilation, conv.groups)
for axis, (front, back) in enumerate(amounts):
    padded = x.shape[2 + axis] + front + back + 2 * conv.padding[axis]
    length = (padded - conv.dilation[axis] * (conv.kernel_size[axis] - 1) - 1) // conv.stride[axis] + 1
    y = y.narrow(2 + axis, (max(front, back) - front) // conv.stride[axis], length)"""
_ZEROS = ("zeros", "zeros_like", "new_zeros")


class _PaddedConvolution(NamedTuple):
    pad_step: Step
    conv_step: Step
    # The convolution's arguments, with the tensor before padding as its input.
    conv: Convolution
    # The zeros (in front, behind) for each convolved axis.
    amounts: list[tuple[int, int]]


def _zero_padding_in(step: Step, trace: Trace) -> tuple[Value, dict[int, tuple[int, int]]] | None:
    """If a step pads a tensor with zeros, return that tensor, and for each padded axis the (front, back) amounts."""
    rank = len(trace.meta[step.outputs[0]].shape)
    if step.name == "pad" and step.argument(2, "mode", "constant") == "constant" and not step.argument(3, "value"):
        # F.pad lists a front and a back amount for each axis, starting from the last axis.
        amounts = step.argument(1, "pad")
        by_axis = {}
        for index in range(len(amounts) // 2):
            by_axis[rank - 1 - index] = (amounts[2 * index], amounts[2 * index + 1])
        return step.inputs[0], by_axis
    if step.name in ("cat", "concat") and len(step.inputs) == 2:
        axis = step.argument(1, "dim", 0) % rank
        for index, part in enumerate(step.inputs):
            producer = trace.producer.get(part)
            if producer and producer.name in _ZEROS and trace.only_reader(part):
                length = trace.meta[part].shape[axis]
                front_and_back = (length, 0) if index == 0 else (0, length)
                return step.inputs[1 - index], {axis: front_and_back}
    return None


def _amounts_for(conv: Convolution, by_axis: dict[int, tuple[int, int]]) -> list[tuple[int, int]] | None:
    """The padding of each convolved axis, if the convolution can add all the padding itself."""
    # A convolution can pad neither the batch axis nor the channel axis.
    if any(by_axis.get(axis, (0, 0)) != (0, 0) for axis in (0, 1)):
        return None
    amounts = [by_axis.get(2 + axis, (0, 0)) for axis in range(len(conv.stride))]
    for (front, back), stride in zip(amounts, conv.stride, strict=True):
        # A convolution cannot pad by a negative amount. And if the extra padding in front is no multiple of the stride,
        # every position at which the kernel is applied would move.
        if min(front, back) < 0 or (max(front, back) - front) % stride:
            return None
    return amounts


def _padded_convolutions(trace: Trace) -> Iterator[_PaddedConvolution]:
    for step, conv in convolutions(trace):
        pad_step = trace.producer.get(conv.input)
        # The printed code adds to the layer's padding, which must therefore be numbers and not "same" or "valid".
        if pad_step is None or trace.only_reader(conv.input) is None or isinstance(step.argument(4, "padding"), str):
            continue
        zero_padding = _zero_padding_in(pad_step, trace)
        if zero_padding is None:
            continue
        unpadded, by_axis = zero_padding
        if amounts := _amounts_for(conv, by_axis):
            yield _PaddedConvolution(pad_step, step, conv._replace(input=unpadded), amounts)


def edits(trace: Trace) -> Iterator[Edit]:
    by_location = defaultdict(list)
    for padded in _padded_convolutions(trace):
        by_location[padded.pad_step.location].append(padded)
    for location, calls in by_location.items():
        # The amounts are written out if all the line's calls share them.
        amounts = shared_literal(
            [call.amounts for call in calls], otherwise="...  # Give your own, which differ between calls."
        )
        for call in calls:
            lines = _LINES.format(function=call.conv_step.name)
            code = replacing_lines(_LEGEND, f"amounts = {amounts}\n{lines}")
            replacements = {call.conv_step: [with_lines(call.conv_step, call.conv, lines, amounts=call.amounts)]}
            yield Edit(_ADVICE, code, call.pad_step, replacements, key=location, also_affects=[call.pad_step])
