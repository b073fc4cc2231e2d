"""Let a convolution pad for itself, where the model copies its input to pad it with zeros."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from framecost.bench.advice.fixes import Edit, convolutions
from framecost.bench.advice.trace import Step, Trace, Value

ORDER = -0.7
_WHAT = (
    "This copies the whole tensor to pad it. Give the convolution that padding instead, on both sides. If it was on "
    "one side only, keep as many outputs along that axis as before: the first for padding in front, as in "
    "conv(x)[:, :, :T], and the last for padding behind, as in conv(x)[:, :, -T:]."
)
_ZEROS = ("zeros", "zeros_like", "new_zeros")


def _padding_by(step: Step, trace: Trace) -> tuple[Value, dict[int, tuple[int, int]]] | None:
    """The tensor that a step pads with zeros, and the amounts before and after it on each axis."""
    rank = len(trace.form[step.outputs[0]].shape)
    if step.name == "pad" and step.given(2, "mode", "constant") == "constant" and not step.given(3, "value"):
        amounts = step.given(1, "pad")
        return step.inputs[0], {rank - 1 - at // 2: tuple(amounts[at : at + 2]) for at in range(0, len(amounts), 2)}
    if step.name in ("cat", "concat") and len(step.inputs) == 2:
        axis = step.given(1, "dim", 0) % rank
        for at, zeros in enumerate(step.inputs):
            if (maker := trace.maker.get(zeros)) and maker.name in _ZEROS and trace.only_reader(zeros):
                length = trace.form[zeros].shape[axis]
                return step.inputs[1 - at], {axis: (0, length) if at else (length, 0)}
    return None


def _convolved_and_cut(step: Step, kept: tuple[slice, ...], *args: Any) -> Tensor:
    result: Tensor = step.function(*args)[kept]
    return result


def edits(trace: Trace) -> Iterator[Edit]:
    for step, given in convolutions(trace):
        copy = trace.maker.get(given.input)
        if not (copy and trace.only_reader(given.input) and (found := _padding_by(copy, trace))):
            continue
        source, amounts = found
        shape = trace.form[step.outputs[0]].shape
        ends = [amounts.get(axis, (0, 0)) for axis in range(len(shape))]
        padding = [own + max(pair) for own, pair in zip(given.padding, ends[2:], strict=True)]
        # The outputs that the extra padding in front adds must be whole ones.
        skipped = [divmod(max(pair) - pair[0], stride) for pair, stride in zip(ends[2:], given.stride, strict=True)]
        if any(map(any, ends[:2])) or min(map(min, ends)) < 0 or any(rest for _, rest in skipped):
            continue
        kept = (..., *(slice(start, start + length) for (start, _), length in zip(skipped, shape[2:], strict=True)))
        arguments = given._replace(input=source, padding=tuple(padding))
        direct = step.instead(partial(_convolved_and_cut, step, kept), *arguments)  # type: ignore[arg-type]
        yield Edit(_WHAT, copy, {step: [direct]}, key=copy.place, about=[copy])
