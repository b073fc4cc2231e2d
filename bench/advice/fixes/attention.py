"""Replace attention that is written out, as a product, a softmax and a product, with torch's fused kernel.

A `Value` stands for one tensor of the trace. `trace.producer` has the step that outputs each value. An `Edit` takes the
advice, its code, the step whose line the advice points to, and a map from old steps to their replacements. Edits with
the same advice and `key` are offered as one. `also_affects` lists further steps whose time the edit may save.

`trace.meta` has each value's shape, strides and `storage`, which is a number that a tensor shares with its views.
`trace.only_reader` gives the step that reads a value, or None if the value has any other use. `step.argument` finds an
argument by its position or its name, with a default. `step.with_call(f, *args)` copies a step, so that it calls
`f(*args)` instead. An `Operand` is the queries, the keys or the values, with their einsum subscripts in the model and
those that the kernel wants. A `Mask` is a step that masks the scores or adds a bias to them.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from string import ascii_uppercase
from types import SimpleNamespace
from typing import NamedTuple

from torch import Tensor

from framecost.bench.advice.attention_code import Mask, Operand, call_lines, mask_lines, mask_names, operand_code
from framecost.bench.advice.fixes import Edit, by_line
from framecost.bench.advice.snippets import replacing_lines, run_lines, shared_literal
from framecost.bench.advice.trace import Step, TensorMeta, Trace, Value

_ADVICE = "This attention stores every score. Replace its two products and its softmax with fused attention."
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


class _BeforeSoftmax(NamedTuple):
    """How the scores are computed: the product of queries and keys is scaled, and then masked."""

    product: _Product
    # The scores are multiplied by this number, which combines all the steps that scale them.
    scale: float
    masks: list[Mask]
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
    # The rate of the dropout on the weights.
    dropout_p: float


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


def _scale_of(step: Step) -> float | None:
    """The number by which a step multiplies its one tensor, if that is what the step does."""
    numbers = [argument for argument in step.args if isinstance(argument, int | float)]
    if step.name not in ("mul", "div") or len(step.inputs) != 1 or not numbers:
        return None
    return numbers[0] if step.name == "mul" else 1 / numbers[0]


def _before_softmax(scores: Value, trace: Trace) -> _BeforeSoftmax | None:
    """Follow a softmax's input back to a product. Returns None at a step that fused attention cannot do."""
    scale = 1.0
    masks: list[Mask] = []
    steps = []
    while step := trace.producer.get(scores):
        steps.append(step)
        if product := _as_product(step, trace):
            return _BeforeSoftmax(product, scale, masks[::-1], steps)
        earlier_scores = _scores_input(step, scores, trace)
        if earlier_scores is None:
            return None
        scores = earlier_scores
        if (factor := _scale_of(step)) is not None:
            scale *= factor
        elif step.name in _MASKS and scale == 1:
            # Fused attention scales before it masks, so a mask is accepted only if no scaling follows it.
            masks.append(Mask(step, scores=scores))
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
    dropout_p = 0.0
    while step := trace.only_reader(weights):
        if product := _as_product(step, trace):
            weight_index = product.factors.index(weights)
            subscripts = product.subscripts[weight_index]
            if is_transposed:
                subscripts = subscripts[:-2] + subscripts[-2:][::-1]
            return _AfterSoftmax(step, product, subscripts, 1 - weight_index, dropout_p)
        if len(step.outputs) != 1:
            return None
        if step.name == "dropout":
            dropout_p = step.argument(1, "p")
        before = trace.meta[weights]
        weights = step.outputs[0]
        after = trace.meta[weights]
        if _swaps_last_axes(before, after):
            is_transposed = not is_transposed
        elif step.name not in _PASS_THROUGH or after.shape[-2:] != before.shape[-2:]:
            return None
    return None


class _Attention(NamedTuple):
    """One call of an attention that the model writes out."""

    softmax: Step
    before: _BeforeSoftmax
    after: _AfterSoftmax
    # The queries, the keys and the values.
    operands: tuple[Operand, Operand, Operand]
    # This combines the scaling of the scores with any of the queries or the keys on the first product's line.
    scale: float
    # The subscripts of the kernel's result.
    result_subscripts: str


def _at_start_of_line(operand: Operand, product: Step, trace: Trace) -> tuple[Operand, float]:
    """Follow a factor back through the scaling and transposing on its product's line, as in `q * scale @ k.mT`.

    The user replaces that whole line, and so has the tensor only as it was before. Also returns the scale.
    """
    scale = 1.0
    # Two steps with the same `stack` of running lines come from the same line of the model.
    while (step := trace.producer.get(operand.value)) and step.stack == product.stack and len(step.inputs) == 1:
        (earlier,) = step.inputs
        before = trace.meta[earlier]
        after = trace.meta[operand.value]
        subscripts = operand.subscripts
        # `trace.writes` has what each step changes in place, so only a scaling that makes a new tensor is passed.
        if (factor := _scale_of(step)) is not None and not trace.writes[step]:
            scale *= factor
            skipped = "scaling"
        elif _swaps_last_axes(before, after) and after.shape == (*before.shape[:-2], *before.shape[:-3:-1]):
            subscripts = subscripts[:-2] + subscripts[-2:][::-1]
            skipped = "transpose"
        else:
            break
        # `taken_before` names the skipped steps, so that the legend can tell the user which tensor to take.
        operand = operand._replace(value=earlier, subscripts=subscripts, taken_before=(skipped, *operand.taken_before))
    return operand, scale


def _attention_at(softmax: Step, trace: Trace) -> _Attention | None:
    """Read the attention around a softmax. Returns None if fused attention cannot do it."""
    rank = len(trace.meta[softmax.outputs[0]].shape)
    before = _before_softmax(softmax.inputs[0], trace)
    after = _after_softmax(softmax.outputs[0], trace)
    if softmax.argument(1, "dim") not in (-1, rank - 1) or before is None or after is None:
        return None
    # These strings are einsum subscripts. Those of the scores and the weights end in (query token, key token).
    scores = before.product.result_subscripts
    weights = after.weight_subscripts
    query_index = 0 if scores[-2] in before.product.subscripts[0] else 1
    # A width is the axis of a token's features. Each of these strings should be that axis's one letter.
    key_width = "".join(letter for letter in before.product.subscripts[query_index] if letter not in scores)
    value_width = "".join(letter for letter in after.product.subscripts[after.value_index] if letter not in weights)

    def operand(name: str, product: _Product, index: int, wanted_subscripts: str) -> Operand:
        return Operand(name, product.factors[index], product.subscripts[index], wanted_subscripts)

    query = operand("q", before.product, query_index, scores[:-1] + key_width)
    key = operand("k", before.product, 1 - query_index, scores[:-2] + scores[-1] + key_width)
    value = operand("v", after.product, after.value_index, weights[:-2] + weights[-1] + value_width)
    has_all_axes = all(sorted(each.subscripts) == sorted(each.wanted_subscripts) for each in (query, key, value))
    if not has_all_axes or len(key_width) != 1 or len(value_width) != 1:
        return None
    query, query_scale = _at_start_of_line(query, before.steps[-1], trace)
    key, key_scale = _at_start_of_line(key, before.steps[-1], trace)
    value, value_scale = _at_start_of_line(value, after.step, trace)
    if value_scale != 1:
        return None
    scale = before.scale * query_scale * key_scale
    return _Attention(softmax, before, after, (query, key, value), scale, weights[:-1] + value_width)


def _lines(attention: _Attention, scale: str, dropout_p: str | None, trace: Trace) -> str:
    """Write the fused attention. `scale` and `dropout_p` are code, and `dropout_p` is None if there is no dropout."""
    query, _, value = attention.operands
    masks = attention.before.masks
    dtype = trace.meta[value.value].dtype
    arguments = [operand_code(operand, trace.meta[operand.value], dtype) for operand in attention.operands]
    if masks:
        arguments.append("attn_mask.to(v.dtype)")
    if dropout_p is not None:
        arguments.append(f"dropout_p={dropout_p} if self.training else 0.0")
    arguments.append(f"scale={scale}")
    # These lines call the kernel, and bring its result's axes into the order of the model's second product.
    call = call_lines(arguments, value, attention.result_subscripts, attention.after.product.result_subscripts)
    return "\n".join([*mask_lines(masks, query), *call] if masks else call)


def _legend(attention: _Attention, own_settings: Sequence[str]) -> str:
    """Explain the code's names. `own_settings` are the names of the numbers that differ between the line's calls."""
    sentences = [
        "In place of the two products and the steps between them. "
        "q, k and v are the queries, keys and values that the products multiply."
    ]
    for operand in attention.operands:
        if operand.taken_before:
            sentences.append(f"Take {operand.name} before its {' and '.join(operand.taken_before)}.")
    names = mask_names(attention.before.masks)
    for mask in attention.before.masks:
        use = "is added to the scores" if mask.step.name == "add" else f"you give to {mask.step.name}"
        sentences += [f"{names[value]} is what {use}." for value in mask.other_inputs()]
    sentences += [f"Give each layer its own {name}." for name in own_settings]
    return " ".join(sentences)


def _run(lines: str, names: Sequence[str], settings: dict[str, object], *tensors: Tensor) -> Tensor:
    return run_lines(lines, **dict(zip(names, tensors, strict=True)), **settings)


def _edits_of_line(calls: Sequence[_Attention], trace: Trace) -> Iterator[Edit]:
    """Edit all the calls of one line. A number is written out only if they all share it."""
    # `shared_literal` gives the number as code if all the calls agree, and otherwise the given name.
    scale = shared_literal([call.scale for call in calls], "scale")
    dropout_p = shared_literal([call.after.dropout_p for call in calls], "dropout_p")
    own_settings = [name for name in ("scale", "dropout_p") if name in (scale, dropout_p)]
    has_dropout = any(call.after.dropout_p for call in calls)
    for call in calls:
        lines = _lines(call, scale, dropout_p if has_dropout else None, trace)
        inputs = {operand.name: operand.value for operand in call.operands}
        inputs |= {name: value for value, name in mask_names(call.before.masks).items()}
        assert trace.model is not None
        # The printed code reads `self.training`, so it gets a stand-in for the layer.
        layer = SimpleNamespace(training=trace.model.training)
        settings = {"scale": call.scale, "dropout_p": call.after.dropout_p, "self": layer}
        # Only the second product is replaced. Nothing then needs the earlier steps, so the trace drops them.
        fused = call.after.step.with_call(partial(_run, lines, list(inputs), settings), *inputs.values())
        yield Edit(
            _ADVICE,
            replacing_lines(_legend(call, own_settings), lines),
            call.softmax,
            {call.after.step: [fused]},
            key=call.softmax.location,
            also_affects=[*call.before.steps, call.softmax],
        )


def edits(trace: Trace) -> Iterator[Edit]:
    for softmaxes in by_line(step for step in trace.steps if step.name == "softmax").values():
        calls = [attention for softmax in softmaxes if (attention := _attention_at(softmax, trace))]
        # The user's edit reaches every call of the line, so it must suit them all.
        if len(calls) == len(softmaxes):
            yield from _edits_of_line(calls, trace)
