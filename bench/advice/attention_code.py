"""Write the call of F.scaled_dot_product_attention that does what a model's own attention does.

The fused kernel needs tensors of one dtype, with exactly four axes, of which the last is contiguous. The order of a
tensor's axes is given by einsum subscripts.

A `Value` stands for one tensor of the trace, and a `TensorMeta` has a tensor's shape, strides and dtype. In the code
that is written, `v` is the attention's values and `y` is the result.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from framecost.bench.advice.snippets import indented, literal
from framecost.bench.advice.trace import Step, TensorMeta, Value

_KERNEL_RANK = 4


class Operand(NamedTuple):
    """The queries, the keys or the values, with their subscripts in the model and in the order (..., tokens, width)."""

    name: str
    value: Value
    subscripts: str
    wanted_subscripts: str
    # What the model does to `value` on its way into the product, such as "transpose". The fused call does that too.
    taken_before: tuple[str, ...] = ()


class Mask(NamedTuple):
    """A step that masks the scores or adds a bias to them. `scores` is the step's input that holds the scores."""

    step: Step
    scores: Value

    def other_inputs(self) -> list[Value]:
        return [value for value in self.step.inputs if value is not self.scores]


def _permuted(code: str, subscripts: str, wanted: str) -> str:
    """Extend a tensor's code, so that its axes go from the order `subscripts` to the order `wanted`."""
    order = tuple(map(subscripts.index, wanted))
    if subscripts == wanted:
        return code
    return f"{code}.mT" if wanted == subscripts[:-2] + subscripts[:-3:-1] else f"{code}.permute{order}"


def _leading_axes(operand: Operand) -> str:
    """Code for the lengths of an operand's axes before its tokens."""
    return f"{_permuted(operand.name, operand.subscripts, operand.wanted_subscripts)}.shape[:-2]"


def operand_code(operand: Operand, meta: TensorMeta, dtype: torch.dtype) -> str:
    """Code that gives an operand in the form which the kernel needs. `dtype` is that of the values."""
    code = _permuted(operand.name, operand.subscripts, operand.wanted_subscripts)
    rank = len(operand.subscripts)
    if rank < _KERNEL_RANK:
        code += f"[{', '.join(['None'] * (_KERNEL_RANK - rank))}]"
    elif rank > _KERNEL_RANK:
        code += ".flatten(0, -4)"
    if meta.dtype != dtype:
        code += ".to(v.dtype)"
    if meta.strides[operand.subscripts.index(operand.wanted_subscripts[-1])] != 1:
        code += ".contiguous()"
    return code


def mask_names(masks: Sequence[Mask]) -> dict[Value, str]:
    """Name the tensors that the masking steps take: "bias" for one that is added, and "mask" for any other."""
    names: dict[Value, str] = {}
    for mask in masks:
        stem = "bias" if mask.step.name == "add" else "mask"
        for value in mask.other_inputs():
            earlier = sum(name.startswith(stem) for name in names.values())
            names.setdefault(value, f"{stem}{earlier + 1}" if earlier else stem)
    return names


def _masking_code(mask: Mask, names: dict[Value, str]) -> str:
    """Repeat one of the model's masking steps, with `attn_mask` in the place of the scores."""

    def written(argument: object) -> str:
        if isinstance(argument, Value):
            return "attn_mask" if argument is mask.scores else names[argument]
        return literal(argument)

    step = mask.step
    first, *others = [*map(written, step.args), *(f"{key}={written(value)}" for key, value in step.kwargs.items())]
    if step.function is torch.where:
        return f"torch.where({', '.join([first, *others])})"
    if step.name == "add" and len(others) == 1 and not step.kwargs:
        return f"{first} + {others[0]}"
    return f"{first}.{step.name}({', '.join(others)})"


def mask_lines(masks: Sequence[Mask], query: Operand) -> list[str]:
    """Lines that apply the model's masking steps to scores of zero, which gives the `attn_mask` with their effect.

    A boolean mask is never passed on as it is: True blocks a score in masked_fill, and allows it in `attn_mask`.
    """
    rank = max(_KERNEL_RANK, len(query.subscripts))
    names = mask_names(masks)
    lines = [f"attn_mask = v.new_zeros{(1,) * rank}"]
    lines += [f"attn_mask = {_masking_code(mask, names)}" for mask in masks]
    if rank > _KERNEL_RANK:
        lines.append(f"attn_mask = attn_mask.expand(*{_leading_axes(query)}, -1, -1).flatten(0, -4)")
    return lines


def call_lines(arguments: Sequence[str], values: Operand, subscripts: str, wanted_subscripts: str) -> list[str]:
    """Lines that call the kernel, and bring its result from the order `subscripts` to the one that the model needs."""
    rank = len(subscripts)
    result = "y"
    if rank < _KERNEL_RANK:
        result += f"[{', '.join(['0'] * (_KERNEL_RANK - rank))}]"
    elif rank > _KERNEL_RANK:
        result += f".unflatten(0, {_leading_axes(values)}[:-1])"
    result = _permuted(result, subscripts, wanted_subscripts)
    lines = ["y = F.scaled_dot_product_attention(", indented(", ".join(arguments)), ")"]
    return lines if result == "y" else [*lines, f"y = {result}"]
