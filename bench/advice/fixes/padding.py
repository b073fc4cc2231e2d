"""Let a convolution pad for itself, where the model copies its input to pad it with zeros.

A `Value` stands for one tensor of the trace. `trace.producer` has the step that outputs each value. An `Edit` takes the
advice, the step whose line the advice points to, and a map from old steps to their replacements. Edits with the same
advice and `key` are offered as one. `also_affects` lists further steps whose time the edit may save.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from types import EllipsisType
from typing import Any

from torch import Tensor

from framecost.bench.advice.fixes import Convolution, Edit, convolutions
from framecost.bench.advice.trace import Step, Trace, Value

# When fixes are combined, they are applied from the lowest `ORDER` to the highest. The default is 0.
# This fix is applied before those that replace convolutions with other functions, which it would not recognise.
ORDER = -0.7
_ADVICE = (
    "This copies the whole tensor to pad it. Give the convolution that padding instead, on both sides. If it was on "
    "one side only, keep as many outputs along that axis as before: the first for padding in front, as in "
    "conv(x)[:, :, :T], and the last for padding behind, as in conv(x)[:, :, -T:]."
)
_ZEROS = ("zeros", "zeros_like", "new_zeros")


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


def _padding_and_crop(
    conv: Convolution, amounts: dict[int, tuple[int, int]], output_shape: Sequence[int]
) -> tuple[tuple[int, ...], tuple[slice, ...]] | None:
    """Find the padding with which a convolution can add `amounts` itself, and the slices of its output to keep.

    A convolution pads both ends of an axis alike. So it takes the larger amount, and the extra outputs are cropped.
    """
    # A convolution can pad neither the batch axis nor the channel axis.
    if any(amounts.get(axis, (0, 0)) != (0, 0) for axis in (0, 1)):
        return None
    padding = []
    crop = []
    for axis, (conv_padding, stride) in enumerate(zip(conv.padding, conv.stride, strict=True), 2):
        front, back = amounts.get(axis, (0, 0))
        extra_outputs, misalignment = divmod(max(front, back) - front, stride)
        # A convolution cannot pad by a negative amount. And if the extra padding in front is no multiple of the stride,
        # every position at which the kernel is applied would move.
        if min(front, back) < 0 or misalignment:
            return None
        padding.append(conv_padding + max(front, back))
        crop.append(slice(extra_outputs, extra_outputs + output_shape[axis]))
    return tuple(padding), tuple(crop)


def _convolve_and_crop(step: Step, index: tuple[EllipsisType | slice, ...], *args: Any) -> Tensor:
    result: Tensor = step.function(*args)[index]
    return result


def edits(trace: Trace) -> Iterator[Edit]:
    for step, conv in convolutions(trace):
        pad_step = trace.producer.get(conv.input)
        if pad_step is None or trace.only_reader(conv.input) is None:
            continue
        zero_padding = _zero_padding_in(pad_step, trace)
        if zero_padding is None:
            continue
        unpadded, amounts = zero_padding
        padding_and_crop = _padding_and_crop(conv, amounts, trace.meta[step.outputs[0]].shape)
        if padding_and_crop is None:
            continue
        padding, crop = padding_and_crop
        arguments = conv._replace(input=unpadded, padding=padding)
        new_step = step.with_call(partial(_convolve_and_crop, step, (..., *crop)), *arguments)
        yield Edit(_ADVICE, pad_step, {step: [new_step]}, key=pad_step.location, also_affects=[pad_step])
