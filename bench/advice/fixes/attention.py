"""Replace attention that is written out, as a product, a softmax and a product, with torch's fused kernel.

A `Value` stands for one tensor of the trace. `trace.producer` has the step that outputs each value. An `Edit` takes the
advice, the step whose line the advice points to, and a map from old steps to their replacements. Edits with the same
advice and `key` are offered as one. `also_affects` lists further steps whose time the edit may save.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from string import ascii_uppercase
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from framecost.bench.advice.fixes import Edit
from framecost.bench.advice.trace import Step, TensorMeta, Trace, Value

_ADVICE = (
    "This attention stores every score. Replace its two products and its softmax with "
    "F.scaled_dot_product_attention(q, k, v, attn_mask=..., scale=...), on (batch, heads, tokens, width) tensors "
    "whose last axis is contiguous. Give any mask or bias four axes too, as by bias[None]."
)
_PRODUCTS = ("matmul", "bmm", "einsum")
# In inference these functions leave the numbers as they are, apart from rounding to another dtype.
_PASS_THROUGH = ("dropout", "to", "type", "type_as", "float", "contiguous", "view", "reshape", "detach")
# These functions apply a mask or a bias to the scores.
_MASKS = ("add", "masked_fill", "where")


class _Product(NamedTuple):
    """A product of two tensors, with the einsum subscripts of each factor and of the result."""

    factors: tuple[Value, Value]
    subscripts: tuple[str, str]
    result_subscripts: str


class _Mask(NamedTuple):
    """A step that masks the scores or adds a bias to them. `scores` is the step's input that holds the scores."""

    step: Step
    scores: Value

    def other_inputs(self) -> list[Value]:
        return [value for value in self.step.inputs if value is not self.scores]


class _BeforeSoftmax(NamedTuple):
    """How the scores are computed: the product of queries and keys is scaled, and then masked."""

    product: _Product
    # The scores are multiplied by this number, which combines all the steps that scale them.
    scale: float
    masks: list[_Mask]
    # Every step from the softmax's input back to the product, which comes last.
    steps: list[Step]


class _AfterSoftmax(NamedTuple):
    """The step that multiplies the attention weights with the values."""

    step: Step
    product: _Product
    # The weights' subscripts in that product, in the order in which the softmax returned the axes.
    weight_subscripts: str
    # Which of the product's two factors holds the values.
    value_index: int


def _without_ellipsis(subscripts: str, rank: int) -> str:
    """Write a capital for each axis that "..." stands for. The last is always Z, so broadcast axes share a letter."""
    unnamed_axes = rank - (len(subscripts) - len("..."))
    return subscripts.replace("...", ascii_uppercase[len(ascii_uppercase) - unnamed_axes :])


def _as_product(step: Step | None, trace: Trace) -> _Product | None:
    # Any product of two tensors is described as an einsum, so that matmul, bmm and einsum are handled alike.
    if step is None or step.name not in _PRODUCTS or len(step.inputs) != 2:
        return None
    left, right = step.inputs
    ranks = [len(trace.meta[value].shape) for value in (left, right, step.outputs[0])]
    equation = step.args[0].replace(" ", "") if step.name == "einsum" else "...ik,...kj->...ij"
    terms = equation.replace("->", ",").split(",")
    if len(terms) != 3 or min(ranks) < 2:
        return None
    left_subscripts, right_subscripts, result_subscripts = map(_without_ellipsis, terms, ranks)
    return _Product((left, right), (left_subscripts, right_subscripts), result_subscripts)


def _scores_input(step: Step, output: Value, trace: Trace) -> Value | None:
    """Find which of a step's inputs holds the scores. `output` is the value that holds them after the step.

    A mask may have the same last two axes as the scores, so the largest floating-point input is taken.
    """
    last_axes = trace.meta[output].shape[-2:]
    matching = [value for value in step.inputs if trace.meta[value].shape[-2:] == last_axes]
    if not matching:
        return None
    return max(matching, key=lambda value: (trace.meta[value].dtype.is_floating_point, trace.meta[value].shape.numel()))


def _subtracts_row_constant(step: Step, trace: Trace) -> bool:
    """Whether a step subtracts one number from each row, such as the row's maximum. That does not change a softmax."""
    return step.name == "sub" and trace.meta[step.inputs[-1]].shape[-1:] == (1,)


def _before_softmax(scores: Value, trace: Trace) -> _BeforeSoftmax | None:
    """Follow a softmax's input back to a product. Returns None at a step that fused attention cannot do."""
    scale = 1.0
    masks: list[_Mask] = []
    steps = []
    while step := trace.producer.get(scores):
        steps.append(step)
        if product := _as_product(step, trace):
            return _BeforeSoftmax(product, scale, masks[::-1], steps)
        earlier_scores = _scores_input(step, scores, trace)
        if earlier_scores is None:
            return None
        scores = earlier_scores
        numbers = [argument for argument in step.args if isinstance(argument, int | float)]
        if step.name in ("mul", "div") and len(step.inputs) == 1 and numbers:
            scale *= numbers[0] if step.name == "mul" else 1 / numbers[0]
        elif step.name in _MASKS and scale == 1:
            # Fused attention scales before it masks, so a mask is accepted only if no scaling follows it.
            masks.append(_Mask(step, scores))
        elif step.name not in _PASS_THROUGH and not _subtracts_row_constant(step, trace):
            return None
    return None


def _swaps_last_axes(before: TensorMeta, after: TensorMeta) -> bool:
    """Whether `after` is a view of `before` with the last two axes transposed."""
    strides = before.strides[-2:]
    swapped = strides[::-1]
    return after.storage == before.storage and after.strides[-2:] == swapped and swapped != strides


def _after_softmax(weights: Value, trace: Trace) -> _AfterSoftmax | None:
    """Follow a softmax's output to a product. Returns None if the weights are changed, or have any other use."""
    is_transposed = False
    while step := trace.only_reader(weights):
        if product := _as_product(step, trace):
            weight_index = product.factors.index(weights)
            subscripts = product.subscripts[weight_index]
            if is_transposed:
                subscripts = subscripts[:-2] + subscripts[-2:][::-1]
            return _AfterSoftmax(step, product, subscripts, value_index=1 - weight_index)
        if len(step.outputs) != 1:
            return None
        before = trace.meta[weights]
        weights = step.outputs[0]
        after = trace.meta[weights]
        if _swaps_last_axes(before, after):
            is_transposed = not is_transposed
        elif step.name not in _PASS_THROUGH or after.shape[-2:] != before.shape[-2:]:
            return None
    return None


def _additive_mask(
    masks: Sequence[_Mask], mask_inputs: Sequence[Tensor], query: Tensor, scores_shape: torch.Size
) -> Tensor | None:
    """Run the model's masking steps on scores that are all zero. The result is the `attn_mask` with the same effect."""
    result = None
    remaining_inputs = iter(mask_inputs)
    for mask in masks:
        tensors = {value: next(remaining_inputs) for value in mask.other_inputs()}
        shape = torch.broadcast_shapes(scores_shape[-2:], *(tensor.shape for tensor in tensors.values()))
        if result is None:
            tensors[mask.scores] = query.new_zeros(shape)
        else:
            tensors[mask.scores] = result.expand(torch.broadcast_shapes(shape, result.shape)).clone()
        (result,) = mask.step.run(tensors.__getitem__)
    return result


def _fused_attention(
    permutations: Sequence[str], scale: float, masks: Sequence[_Mask], scores_shape: torch.Size, *tensors: Tensor
) -> Tensor:
    """Run fused attention on `tensors`: the queries, the keys, the values, and then the masks' other inputs.

    `permutations` are four einsum equations. The first three bring the queries, keys and values to the order
    (..., tokens, width), and the last brings the result to the order that the model expects.
    """
    query, key, value = map(torch.einsum, permutations[:3], tensors[:3])
    dtype = value.dtype

    def for_fused_kernel(tensor: Tensor) -> Tensor:
        """The fused kernel needs one dtype, exactly four axes, and a contiguous last axis."""
        tensor = tensor.to(dtype)[(None,) * (4 - tensor.dim())]
        if tensor.dim() > 4 or len(scores_shape) > 4:
            tensor = tensor.expand(*scores_shape[:-2], *tensor.shape[-2:]).flatten(0, -4)
        return tensor if tensor.stride(-1) == 1 else tensor.contiguous()

    mask = _additive_mask(masks, tensors[3:], query, scores_shape)
    attn_mask = None if mask is None else for_fused_kernel(mask)
    query, key, value = map(for_fused_kernel, (query, key, value))
    output = scaled_dot_product_attention(query, key, value, attn_mask, scale=scale)
    return torch.einsum(permutations[3], output.reshape(*scores_shape[:-1], -1))


def _fused_step(before: _BeforeSoftmax, after: _AfterSoftmax, trace: Trace) -> Step:
    """The step that replaces the second product, and computes the whole attention from queries, keys and values."""
    # These strings are einsum subscripts. Those of the scores and the weights end in (query token, key token).
    scores = before.product.result_subscripts
    weights = after.weight_subscripts
    query_index = 0 if scores[-2] in before.product.subscripts[0] else 1
    key_index = 1 - query_index
    queries = before.product.subscripts[query_index]
    keys = before.product.subscripts[key_index]
    values = after.product.subscripts[after.value_index]
    key_width = "".join(letter for letter in queries if letter not in scores)
    value_width = "".join(letter for letter in values if letter not in weights)
    permutations = [
        f"{queries}->{scores[:-1]}{key_width}",
        f"{keys}->{scores[:-2]}{scores[-1]}{key_width}",
        f"{values}->{weights[:-2]}{weights[-1]}{value_width}",
        f"{weights[:-1]}{value_width}->{after.product.result_subscripts}",
    ]
    inputs = [
        before.product.factors[query_index],
        before.product.factors[key_index],
        after.product.factors[after.value_index],
    ]
    for mask in before.masks:
        inputs += mask.other_inputs()
    scores_shape = trace.meta[before.steps[-1].outputs[0]].shape
    attend = partial(_fused_attention, permutations, before.scale, before.masks, scores_shape)
    return after.step.with_call(attend, *inputs)


def edits(trace: Trace) -> Iterator[Edit]:
    for softmax in trace.steps:
        if softmax.name != "softmax":
            continue
        rank = len(trace.meta[softmax.outputs[0]].shape)
        is_over_last_axis = softmax.argument(1, "dim") in (-1, rank - 1)
        before = _before_softmax(softmax.inputs[0], trace)
        after = _after_softmax(softmax.outputs[0], trace)
        if is_over_last_axis and before and after:
            # Only the second product is replaced. Nothing then needs the earlier steps, so the trace drops them.
            replacements = {after.step: [_fused_step(before, after, trace)]}
            yield Edit(_ADVICE, softmax, replacements, key=softmax.location, also_affects=[*before.steps, softmax])
