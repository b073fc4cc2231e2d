"""Replace attention that is written out, as a product, a softmax and a product, with torch's fused kernel."""

from collections.abc import Iterator, Sequence
from functools import partial
from string import ascii_uppercase
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from framecost.bench.advice.fixes import Edit
from framecost.bench.advice.trace import Step, Trace, Value

_WHAT = (
    "This attention stores every score. Replace its two products and its softmax with "
    "F.scaled_dot_product_attention(q, k, v, attn_mask=..., scale=...), on (batch, heads, tokens, width) tensors "
    "whose last axis is contiguous. Give any mask or bias four axes too, as by bias[None]."
)
_PRODUCTS = ("matmul", "bmm", "einsum")
_NO_CHANGE = ("dropout", "to", "type", "type_as", "float", "contiguous", "view", "reshape", "detach")
_MASKS = ("add", "masked_fill", "where")


class _Product(NamedTuple):
    """A product of two tensors in einsum's letters."""

    factors: tuple[Value, Value]
    letters: tuple[str, str]
    result: str


def _product(step: Step | None, trace: Trace) -> _Product | None:
    if step is None or step.name not in _PRODUCTS or len(step.inputs) != 2:
        return None
    left, right = step.inputs
    ranks = [len(trace.form[value].shape) for value in (left, right, step.outputs[0])]
    equation = step.args[0].replace(" ", "") if step.name == "einsum" else "...ik,...kj->...ij"
    terms = equation.replace("->", ",").split(",")
    if len(terms) != 3 or min(ranks) < 2:
        return None
    spelled = [t.replace("...", ascii_uppercase[26 - (n - len(t) + 3) :]) for t, n in zip(terms, ranks, strict=True)]
    return _Product((left, right), (spelled[0], spelled[1]), spelled[2])


def _scores(value: Value, trace: Trace) -> tuple[_Product, float, list[tuple[Step, Value]], list[Step]] | None:
    """Follow a softmax's input back to its product. Returns that, the scale, the steps that mask, and all steps."""
    scale, masks, steps = 1.0, list[tuple[Step, Value]](), list[Step]()
    while step := trace.maker.get(value):
        steps.append(step)
        if product := _product(step, trace):
            return product, scale, masks[::-1], steps
        numbers = [each for each in step.args if isinstance(each, int | float)]
        same = [each for each in step.inputs if trace.form[each].shape[-2:] == trace.form[value].shape[-2:]]
        if not same:
            return None
        value = max(same, key=lambda each: (trace.form[each].dtype.is_floating_point, trace.form[each].shape.numel()))
        if step.name in ("mul", "div") and len(step.inputs) == 1 and numbers:
            scale *= numbers[0] if step.name == "mul" else 1 / numbers[0]
        elif step.name in _MASKS and scale == 1:
            masks.append((step, value))
        # Taking off each row's largest score does not change a softmax.
        elif step.name not in _NO_CHANGE and not (
            step.name == "sub" and trace.form[step.inputs[-1]].shape[-1:] == (1,)
        ):
            return None
    return None


def _weighting(value: Value, trace: Trace) -> tuple[Step, _Product, str, int] | None:
    """Follow a softmax's output to its product. Returns that, the weights' letters, and which factor they are."""
    is_turned = False
    while step := trace.only_reader(value):
        if product := _product(step, trace):
            letters = product.letters[side := product.factors.index(value)]
            return step, product, letters[:-2] + letters[:-3:-1] if is_turned else letters, side
        if len(step.outputs) != 1:
            return None
        before, after = trace.form[value], trace.form[value := step.outputs[0]]
        if after.storage == before.storage and after.strides[-2:] == before.strides[:-3:-1] != before.strides[-2:]:
            is_turned = not is_turned
        elif step.name not in _NO_CHANGE or after.shape[-2:] != before.shape[-2:]:
            return None
    return None


def _fused(
    layouts: Sequence[str], scale: float, masks: Sequence[tuple[Step, Value]], like: torch.Size, *tensors: Tensor
) -> Tensor:
    """`layouts` bring the queries, keys and values to (..., tokens, width), and the result to the model's order."""
    query, key, value = (torch.einsum(layout, each) for layout, each in zip(layouts, tensors[:3], strict=False))
    mask, others = None, iter(tensors[3:])
    for step, scores in masks:
        # A mask is what the model's own steps make of scores that are all zero.
        parts = {each: next(others) for each in step.inputs if each is not scores}
        shape = torch.broadcast_shapes(
            like[-2:], *(part.shape for part in parts.values()), () if mask is None else mask.shape
        )
        parts[scores] = query.new_zeros(shape) if mask is None else mask.expand(shape).clone()
        (mask,) = step.run(parts.__getitem__)

    def in_four_axes(tensor: Tensor) -> Tensor:
        tensor = tensor[(None,) * (4 - tensor.dim())]
        if tensor.dim() > 4 or len(like) > 4:
            tensor = tensor.expand(*like[:-2], *tensor.shape[-2:]).flatten(0, -4)
        return tensor if tensor.stride(-1) == 1 else tensor.contiguous()

    bias = None if mask is None else in_four_axes(mask.to(value.dtype))
    query, key, value = (in_four_axes(each.to(value.dtype)) for each in (query, key, value))
    mixed = scaled_dot_product_attention(query, key, value, bias, scale=scale)
    return torch.einsum(layouts[3], mixed.reshape(*like[:-1], -1))


def edits(trace: Trace) -> Iterator[Edit]:
    for softmax in (step for step in trace.steps if step.name == "softmax"):
        shape = trace.form[softmax.outputs[0]].shape
        before, after = _scores(softmax.inputs[0], trace), _weighting(softmax.outputs[0], trace)
        if softmax.given(1, "dim") not in (-1, len(shape) - 1) or not (before and after):
            continue
        (first, scale, masks, steps), (last, second, weights, side) = before, after
        asks = 0 if first.result[-2] in first.letters[0] else 1
        width = "".join(letter for letter in first.letters[asks] if letter not in first.result)
        values = second.letters[1 - side]
        mixed_width = "".join(letter for letter in values if letter not in weights)
        layouts = [
            f"{first.letters[asks]}->{first.result[:-1]}{width}",
            f"{first.letters[1 - asks]}->{first.result[:-2]}{first.result[-1]}{width}",
            f"{values}->{weights[:-2]}{weights[-1]}{mixed_width}",
            f"{weights[:-1]}{mixed_width}->{second.result}",
        ]
        tensors = [first.factors[asks], first.factors[1 - asks], second.factors[1 - side]]
        tensors += [each for step, scores in masks for each in step.inputs if each is not scores]
        scores_shape = trace.form[steps[-1].outputs[0]].shape
        fused = last.instead(partial(_fused, layouts, scale, masks, scores_shape), *tensors)
        yield Edit(_WHAT, softmax, {last: [fused]}, key=softmax.place, about=[*steps, softmax])
