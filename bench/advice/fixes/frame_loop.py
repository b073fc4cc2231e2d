"""Run the iterations of a Python loop as one batch, where they do not depend on each other.

A `Value` stands for one tensor of the trace. A tensor that is neither an input nor computed by the call, such as a
weight, is held in its value's `captured`. `trace.producer` has the step that outputs each value. A step's `python_s` is
the time of the model's Python code just before that step. An `AttentionLayer` is a whole layer of torch's, such as
nn.MultiheadAttention, that was recorded as one step. An `Edit` takes the advice, its code, the step whose line the
advice points to, and a map from old steps to their replacements. Edits with the same advice and `key` are offered as
one.

`trace.meta` has each value's shape. `trace.position` has each step's index. A step's `stack` holds the running lines of
the model's Python code. `step.argument` finds an argument by its position or its name, with a default.
`step.with_call(f, *args)` copies a step, so that it calls `f(*args)` instead.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from framecost.bench.advice.fixes import Edit
from framecost.bench.advice.recording import location_in
from framecost.bench.advice.snippets import Code, replacing_lines
from framecost.bench.advice.trace import AttentionLayer, Step, Trace, Value, substitute

# When fixes are combined, they are applied from the lowest `ORDER` to the highest. The default is 0.
# This fix is applied before those that change single layers, so that they see each layer of a loop only once.
ORDER = -1
_ADVICE = "This runs {} times, on inputs that do not depend on each other. Run it once, on all of them as one batch."
_LEGEND = (
    "Before the loop. frames lists the tensors that go into {first}, one for each iteration. body does to one of them "
    "what the loop does, from there to {last}. Keep the rest in the loop, where y[t] is the result for frames[t]."
)
_LINES = "y = body(torch.cat(frames{axis})).chunk(len(frames){axis})"
# The first operation to be batched must be an attention layer, or a function that takes a weight and whose name begins
# with one of these.
_WITH_WEIGHTS = ("conv", "linear", "matmul", "multi_head_attention_forward")
# These functions treat the samples of a batch independently, so the iterations can be folded into the batch axis.
# torch.vmap could batch these functions too, but would be slower than the edit that the user makes.
_PER_SAMPLE = ("conv", "linear", "group_norm", "interpolate", "pixel_", "scaled_dot_product_attention", "batch_norm")
# These functions accept an extra leading axis as they are.
_ELEMENTWISE = re.compile(r"(leaky_)?relu6?|gelu|silu|mish|hard\w+|sigmoid|tanh|exp|add|sub|mul|div|dropout|layer_norm")
# These functions combine the elements along their `dim`, or along all axes if they are given none.
_REDUCTIONS = re.compile(r"sum|mean|prod|std|var|a?max|a?min|median|norm|logsumexp|(log_)?softmax|cumsum")
# One operation of a loop's body, as the step that it ran in each iteration.
Repeats = tuple[Step, ...]


def _repeated_steps(trace: Trace) -> list[Repeats]:
    """Group the steps that run several times at one line, with the same weights, settings and input shapes."""

    def identity_or_shape(value: Value) -> Hashable:
        return id(value) if value.captured is not None else trace.meta[value].shape

    groups: dict[Hashable, list[Step]] = defaultdict(list)
    for step in trace.steps:
        lines = tuple((frame.file, frame.line) for frame in step.stack)
        # An attention layer's weights are not among its arguments, so the layer itself must be the same.
        function = step.function if isinstance(step.function, AttentionLayer) else step.name
        # `substitute` converts every `Value` among the nested arguments.
        arguments = repr(substitute((step.args, step.kwargs), Value, identity_or_shape))
        groups[lines, function, arguments].append(step)
    return [tuple(steps) for steps in groups.values() if len(steps) > 1]


def _loop_body(groups: Sequence[Repeats], iterations: int, trace: Trace) -> list[Repeats]:
    """The operations that may belong to a loop that runs `iterations` times, in the order in which they run.

    One line may run several steps of the same group in each iteration. Each of them is then an operation of its own.
    """
    operations = []
    for steps in groups:
        per_iteration, remainder = divmod(len(steps), iterations)
        if remainder == 0:
            operations += [steps[offset::per_iteration] for offset in range(per_iteration)]
    return sorted(operations, key=lambda repeats: trace.position[repeats[0]])


def _ancestors(trace: Trace, values: Sequence[Value], start: int) -> set[Step]:
    """The steps that compute the values, directly or not. Steps before the index `start` in the trace are left out."""
    ancestors = set[Step]()
    to_visit = list(values)
    while to_visit:
        step = trace.producer.get(to_visit.pop())
        if step and step not in ancestors and trace.position[step] >= start:
            ancestors.add(step)
            to_visit += step.inputs
    return ancestors


def _mixes_samples(step: Step, trace: Trace) -> bool:
    """Whether a step reduces over the batch axis. On a larger batch it would mix the loop's iterations."""
    # With two tensors, `max` and `min` work element by element.
    if not _REDUCTIONS.fullmatch(step.name) or len(step.inputs) > 1:
        return False
    axes = step.argument(2 if step.name == "norm" else 1, "dim")
    # A bool in that position is no axis, but the `unbiased` of `std` or `var`.
    if axes is None or isinstance(axes, bool):
        return True
    rank = len(trace.meta[step.inputs[0]].shape)
    return any(axis in (0, -rank) for axis in ([axes] if isinstance(axes, int) else axes))


def _run_batched(step: Step, is_stacked: Sequence[bool], *tensors: Tensor) -> list[Tensor]:
    """Run a step once for all iterations.

    A tensor for which `is_stacked` is true has the iterations as an extra first axis, and so has every output.
    """

    def run(*inputs: Tensor) -> list[Tensor]:
        # `step.run` takes a function that gives the tensor for each of the step's values.
        return step.run(dict(zip(step.inputs, inputs, strict=True)).__getitem__)

    # These are the ranks that the tensors have within one iteration.
    ranks = [tensor.dim() - stacked for tensor, stacked in zip(tensors, is_stacked, strict=True)]

    # An attention layer's queries, keys and values have three axes. They must be stacked, and nothing else may be.
    if isinstance(step.function, AttentionLayer) and list(is_stacked) == [rank == 3 for rank in ranks]:
        axis = step.function.batch_axis()
        iterations_by_batch = (len(tensors[0]), -1)
        # The layer uses its fused kernel only if queries, keys and values are one object. So a tensor that is
        # passed several times is looked up by its id, and stays one object after folding.
        by_id = {
            id(tensor): tensor.movedim(0, axis).flatten(axis, axis + 1) for tensor in compress(tensors, is_stacked)
        }
        tokens, *attention_weights = run(*(by_id.get(id(tensor), tensor) for tensor in tensors))
        tokens = tokens.unflatten(axis, iterations_by_batch).movedim(axis, 0)
        return [tokens, *(weights.unflatten(0, iterations_by_batch) for weights in attention_weights)]

    # Broadcasting aligns the last axes, so the iterations line up only if every stacked tensor has the highest rank.
    if _ELEMENTWISE.fullmatch(step.name) and set(compress(ranks, is_stacked)) == {max(ranks)}:
        return run(*tensors)

    is_per_sample = step.name.startswith(_PER_SAMPLE) or "pool" in step.name
    has_batch_axis = is_stacked[0] and tensors[0].dim() > 2
    # Attention has three inputs with a batch axis. The other functions have one, and the rest are weights.
    can_fold = all(is_stacked[:3]) if step.name == "scaled_dot_product_attention" else sum(is_stacked) == 1
    if is_per_sample and has_batch_axis and can_fold:
        folded = [
            tensor.flatten(0, 1) if stacked else tensor for tensor, stacked in zip(tensors, is_stacked, strict=True)
        ]
        return [output.unflatten(0, tensors[0].shape[:2]) for output in run(*folded)]

    in_dims = tuple(0 if stacked else None for stacked in is_stacked)
    outputs: list[Tensor] = torch.vmap(run, in_dims)(*tensors)
    return outputs


class _BatchedLoop:
    """Builds the `steps` that run a loop as one batch, and lists the loop's steps that are `replaced` by them.

    The batch starts at the operation `first`. `input_steps` compute the inputs of `first` for the later iterations,
    as by slicing a frame from the clip. They are moved to the front, so that those inputs can be stacked.
    """

    def __init__(self, trace: Trace, first: Repeats, input_steps: Sequence[Step]) -> None:
        self._trace = trace
        self._start = trace.position[first[0]]
        self._input_steps = set(input_steps)
        self.steps = list(input_steps)
        self.replaced = list(input_steps)
        # Each key holds one value for each iteration, and maps to the value that stacks them.
        self._stacked: dict[tuple[Value, ...], Value] = {}
        for values in zip(*(step.inputs for step in first), strict=True):
            if len(set(values)) > 1:
                stacked = self._stacked.setdefault(values, Value())
                self._add_stack_or_split(first[0], torch.stack, list(values), outputs=[stacked])
        # The last operation that is batched, as its step in the first iteration.
        self.last = first[0]
        self.try_to_batch(first)

    def _add_stack_or_split(
        self, beside: Step, function: Callable[..., Any], *args: Any, outputs: Sequence[Value]
    ) -> None:
        """Add a step that stacks or splits tensors. It has the location of `beside`, but none of its Python time."""
        self.steps.append(beside.with_call(function, *args, outputs=outputs).but(python_s=0))

    def _is_available(self, values: tuple[Value, ...]) -> bool:
        """Whether the batch can read an input: it is stacked, or is shared by all iterations and computed earlier."""
        producer = self._trace.producer.get(values[0])
        exists = producer is None or self._trace.position[producer] < self._start or producer in self._input_steps
        return values in self._stacked or (len(set(values)) == 1 and exists)

    def try_to_batch(self, repeats: Repeats) -> None:
        """Add an operation to the batch, if it reads a stacked value and all its inputs are available."""
        step = repeats[0]
        inputs = list(zip(*(repeat.inputs for repeat in repeats), strict=True))
        is_stacked = [values in self._stacked for values in inputs]
        if not (any(is_stacked) and all(map(self._is_available, inputs)) and step.outputs):
            return
        if _mixes_samples(step, self._trace):
            return
        self.last = step
        outputs = {values: Value() for values in zip(*(repeat.outputs for repeat in repeats), strict=True)}
        arguments = [self._stacked.get(values, values[0]) for values in inputs]
        run_batched = partial(_run_batched, step, is_stacked)
        self.steps.append(step.with_call(run_batched, *arguments, outputs=list(outputs.values())))
        # A step that stays in the loop needs its own iteration's value. The trace drops any split that is not read.
        for values, stacked in outputs.items():
            self._add_stack_or_split(step, torch.unbind, stacked, outputs=values)
        self._stacked |= outputs
        self.replaced += repeats


def _loop_location(repeats: Repeats) -> str:
    """Find the line of the loop's body, in the innermost function that stays running through all iterations."""
    # These are stack frames. Two of them have the same `invocation` if they belong to the same call of a function.
    frame_pairs = zip(repeats[0].stack, repeats[-1].stack, strict=True)
    # `location_in` gives the innermost FILE:LINE of a stack, and prefers the user's code to a library's.
    return location_in([first for first, last in frame_pairs if first.invocation == last.invocation])


def _can_start_a_batch(step: Step) -> bool:
    has_weights = step.name.startswith(_WITH_WEIGHTS) and any(value.captured is not None for value in step.inputs)
    return has_weights or isinstance(step.function, AttentionLayer)


def _code(first: Step, last: Step) -> Code:
    """The code that the user pastes, under a comment that explains its names."""
    legend = _LEGEND.format(first=f"the {first.name} at {first.location}", last=f"the {last.name} at {last.location}")
    batch_axis = first.function.batch_axis() if isinstance(first.function, AttentionLayer) else 0
    lines = _LINES.format(axis=f", {batch_axis}" if batch_axis else "")
    return replacing_lines(legend, lines, unedited="y = [body(frame) for frame in frames]")


def edits(trace: Trace) -> Iterator[Edit]:
    groups = _repeated_steps(trace)
    already_replaced = set[Step]()
    for first in groups:
        if not _can_start_a_batch(first[0]) or first[0] in already_replaced:
            continue
        start = trace.position[first[0]]
        input_steps = _ancestors(trace, [value for step in first for value in step.inputs], start)
        # If one iteration's input comes from another iteration's output, the loop is a recurrence.
        is_recurrent = not input_steps.isdisjoint(first)
        if is_recurrent or not input_steps.isdisjoint(already_replaced):
            continue
        batch = _BatchedLoop(trace, first, sorted(input_steps, key=trace.position.__getitem__))
        for repeats in _loop_body(groups, len(first), trace):
            is_later = trace.position[repeats[0]] > start
            if is_later and already_replaced.isdisjoint(repeats) and input_steps.isdisjoint(repeats):
                batch.try_to_batch(repeats)
        already_replaced.update(batch.replaced)
        replacements: dict[Step, list[Step]] = {step: [] for step in batch.replaced}
        replacements[first[0]] = batch.steps
        location = _loop_location(first)
        code = _code(first[0], batch.last)
        yield Edit(_ADVICE.format(len(first)), code, first[0], replacements, key=location, location=location)
