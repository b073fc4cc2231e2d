"""Run the rounds of a Python loop as one batch, where they do not depend on each other."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from framecost.bench.advice.fixes import Edit
from framecost.bench.advice.recording import place_in
from framecost.bench.advice.trace import AttentionLayer, Step, Trace, Value, substitute

# Before the others, which then see each layer once.
ORDER = -1
_WHAT = (
    "This runs {} times, on inputs that do not depend on each other. Fold the loop's axis into the batch, and run it "
    "once, as in y = layer(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (B, T)). Keep any recurrence in the loop."
)
_WITH_WEIGHTS = ("conv", "linear", "matmul", "multi_head_attention_forward")
# These treat each row of a batch alone. Under vmap, which takes all the others, they would be slower than by hand.
_ROW_BY_ROW = ("conv", "linear", "group_norm", "interpolate", "pixel_", "scaled_dot_product_attention", "batch_norm")
_ELEMENTWISE = re.compile(r"(leaky_)?relu6?|gelu|silu|mish|hard\w+|sigmoid|tanh|exp|add|sub|mul|div|dropout|layer_norm")
# The same step in each round.
Rounds = tuple[Step, ...]


def _repeated(trace: Trace) -> list[Rounds]:
    """The steps that run several times at one place, with the same weights and settings, on tensors of one shape."""

    def described(value: Value) -> Hashable:
        return id(value) if value.held is not None else trace.form[value].shape

    alike: dict[Hashable, list[Step]] = defaultdict(list)
    for step in trace.steps:
        lines = tuple(frame[:2] for frame in step.stack)
        function = step.function if isinstance(step.function, AttentionLayer) else step.name
        alike[lines, function, repr(substitute((step.args, step.kwargs), Value, described))].append(step)
    return [tuple(steps) for steps in alike.values() if len(steps) > 1]


def _in_rounds(repeated: Sequence[Rounds], count: int, trace: Trace) -> list[Rounds]:
    """The steps of a loop of `count` rounds, in their order. One line may run a step several times in each round."""
    turns = {steps: len(steps) // count for steps in repeated if len(steps) % count == 0}
    found = [steps[turn::each] for steps, each in turns.items() for turn in range(each)]
    return sorted(found, key=lambda rounds: trace.position[rounds[0]])


def _ancestors(trace: Trace, values: Sequence[Value], start: int) -> set[Step]:
    """The steps from `start` on that the values come from."""
    found, waiting = set[Step](), list(values)
    while waiting:
        step = trace.maker.get(waiting.pop())
        if step and step not in found and trace.position[step] >= start:
            found.add(step)
            waiting += step.inputs
    return found


def _for_all_rounds(step: Step, stacked: Sequence[bool], *tensors: Tensor) -> list[Tensor]:
    """Run a step once, on tensors of which the `stacked` have the rounds as their first axis."""

    def run(*given: Tensor) -> list[Tensor]:
        return step.run(dict(zip(step.inputs, given, strict=True)).__getitem__)

    ranks = [tensor.dim() - is_stacked for tensor, is_stacked in zip(tensors, stacked, strict=True)]
    if isinstance(step.function, AttentionLayer) and list(stacked) == [rank == 3 for rank in ranks]:
        axis, shape = step.function.batch_axis(), (len(tensors[0]), -1)
        # The layer takes its fused path only if queries, keys and values are one tensor.
        joined = {id(each): each.movedim(0, axis).flatten(axis, axis + 1) for each in compress(tensors, stacked)}
        tokens, *weights = run(*(joined.get(id(each), each) for each in tensors))
        return [tokens.unflatten(axis, shape).movedim(axis, 0), *(each.unflatten(0, shape) for each in weights)]
    if _ELEMENTWISE.fullmatch(step.name) and set(compress(ranks, stacked)) == {max(ranks)}:
        return run(*tensors)
    rounds, rows, *others = tensors[0].shape if stacked[0] and tensors[0].dim() > 1 else (0, 0)
    is_whole = all(stacked[:3]) if step.name == "scaled_dot_product_attention" else sum(stacked) == 1
    if others and is_whole and (step.name.startswith(_ROW_BY_ROW) or "pool" in step.name):
        folded = (
            tensor.flatten(0, 1) if is_stacked else tensor for tensor, is_stacked in zip(tensors, stacked, strict=True)
        )
        return [output.unflatten(0, (rounds, rows)) for output in run(*folded)]
    outputs: list[Tensor] = torch.vmap(run, tuple(0 if each else None for each in stacked))(*tensors)
    return outputs


class _Batch:
    """The steps that take the place of a loop's, from its `first` step with weights on."""

    def __init__(self, trace: Trace, first: Rounds, feeding: Sequence[Step]) -> None:
        self._trace, self._start, self._feeding = trace, trace.position[first[0]], set(feeding)
        self.steps, self.replaced = list(feeding), list(feeding)
        self._stacked: dict[tuple[Value, ...], Value] = {}
        for values in zip(*(step.inputs for step in first), strict=True):
            if len(set(values)) > 1:
                self._add(first[0], torch.stack, list(values), outputs=[self._stacked.setdefault(values, Value())])
        self.take(first)

    def _add(self, like: Step, function: Callable[..., Any], *args: Any, outputs: Sequence[Value]) -> None:
        self.steps.append(like.instead(function, *args, outputs=outputs).but(python_s=0))

    def _is_ready(self, values: tuple[Value, ...]) -> bool:
        maker = self._trace.maker.get(values[0])
        is_earlier = maker is None or self._trace.position[maker] < self._start or maker in self._feeding
        return values in self._stacked or (len(set(values)) == 1 and is_earlier)

    def take(self, rounds: Rounds) -> bool:
        """Batch a step, if each of its inputs is batched or is the same in every round."""
        inputs = list(zip(*(step.inputs for step in rounds), strict=True))
        stacked = [values in self._stacked for values in inputs]
        if not (any(stacked) and all(map(self._is_ready, inputs)) and rounds[0].outputs):
            return False
        outputs = {values: Value() for values in zip(*(step.outputs for step in rounds), strict=True)}
        given = (self._stacked.get(values, values[0]) for values in inputs)
        self.steps.append(
            rounds[0].instead(partial(_for_all_rounds, rounds[0], stacked), *given, outputs=[*outputs.values()])
        )
        for values, whole in outputs.items():
            self._add(rounds[0], torch.unbind, whole, outputs=values)
        self._stacked |= outputs
        self.replaced += rounds
        return True


def _loop_place(rounds: Rounds) -> str:
    """The line in the loop's body: that of the innermost function which all rounds share."""
    shared = [own for own, other in zip(rounds[0].stack, rounds[-1].stack, strict=True) if own.serial == other.serial]
    return place_in(shared)


def edits(trace: Trace) -> Iterator[Edit]:
    repeated, taken = _repeated(trace), set[Step]()
    for first in repeated:
        has_weights = first[0].name.startswith(_WITH_WEIGHTS) and any(v.held is not None for v in first[0].inputs)
        if not (has_weights or isinstance(first[0].function, AttentionLayer)) or first[0] in taken:
            continue
        feeding = _ancestors(trace, [value for step in first for value in step.inputs], trace.position[first[0]])
        if not (feeding.isdisjoint(first) and feeding.isdisjoint(taken)):
            continue
        batch = _Batch(trace, first, sorted(feeding, key=trace.position.__getitem__))
        for rounds in _in_rounds(repeated, len(first), trace):
            is_later = trace.position[rounds[0]] > trace.position[first[0]]
            if is_later and taken.isdisjoint(rounds) and feeding.isdisjoint(rounds):
                batch.take(rounds)
        taken.update(batch.replaced)
        replacements: dict[Step, list[Step]] = {step: [] for step in batch.replaced} | {first[0]: batch.steps}
        place = _loop_place(first)
        yield Edit(_WHAT.format(len(first)), first[0], replacements, key=place, place=place)
