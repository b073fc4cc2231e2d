"""Move only the shifted channels, where a temporal shift copies the whole tensor.

A `Value` stands for one tensor of the trace. A tensor that is neither an input nor computed by the call, such as a
weight, is held in its value's `captured`. `trace.producer` has the step that outputs each value. `trace.meta` has each
value's shape, strides and `storage`, which is a number that a tensor shares with its views. An `Edit` takes the advice,
the step whose line the advice points to, and a map from old steps to their replacements. Edits with the same advice and
`key` are offered as one.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from framecost.bench.advice.fixes import Edit
from framecost.bench.advice.trace import Step, TensorMeta, Trace, Value

_ADVICE_TO_SHIFT_IN_PLACE = (
    "This shift copies the channels that stay, and nothing reads its input afterwards. Shift in place: clone only the "
    "slices that move, write them back into the input, and zero the frames that they leave."
)
_ADVICE_TO_SKIP_FILLING = (
    "This shift fills a whole tensor and then overwrites it. Start from torch.empty_like, and zero only the frames "
    "that the moved channels leave."
)


def _can_overwrite(trace: Trace, step: Step, value: Value) -> bool:
    """Whether `value` may be overwritten at this step: the call computed it, and nothing reads it later."""
    storage = trace.meta[value].storage
    inputs_and_captured = [other for other in trace.meta if other.captured is not None or other in trace.inputs]
    return not trace.is_read_after(step, storage) and storage not in trace.storages_of(inputs_and_captured)


def _shift(moves: Sequence[tuple[Any, Any]], unmoved: Sequence[Any], in_place: bool, source: Tensor) -> Tensor:
    """Shift without filling a whole tensor with zeros.

    `moves` has a (from, to) pair of indices for each slice that moves, and `unmoved` an index for each other slice.
    """
    if in_place:
        parts = [source[origin].clone() for origin, _ in moves]
        result = source
    else:
        parts = [source[origin] for origin, _ in moves]
        result = torch.empty_like(source)
        for index in unmoved:
            result[index] = source[index]
    for (origin, target), part in zip(moves, parts, strict=True):
        result[origin] = 0
        result[target] = part
    return result


def _shift_into_zeros(trace: Trace, zeros: Step) -> Iterator[Edit]:
    """Edit a shift that is written as `result = zeros_like(source)`, and then `result[target] = source[origin]`."""
    result = zeros.outputs[0]
    assignments = [step for step in trace.readers[result] if step.name == "setitem" and step.args[0] is result]
    sources = set()
    moves = []
    unmoved = []
    for assignment in assignments:
        slicing = trace.producer.get(assignment.inputs[-1])
        if slicing is None or slicing.name != "getitem":
            return
        # With plain slices, as in a shift, the slicing takes one tensor and the assignment two. Any further tensor
        # would be an index.
        if len(slicing.inputs) != 1 or len(assignment.inputs) != 2:
            return
        sources.add(slicing.args[0])
        origin = slicing.args[1]
        target = assignment.args[1]
        if origin == target:
            unmoved.append(origin)
        else:
            moves.append((origin, target))
    if len(sources) != 1:
        return
    (source,) = sources
    if trace.meta[source].shape != trace.meta[result].shape:
        return
    last = assignments[-1]
    in_place = _can_overwrite(trace, last, source)
    replacements: dict[Step, list[Step]] = {step: [] for step in (zeros, *assignments)}
    replacements[last] = [last.with_call(partial(_shift, moves, unmoved, in_place), source, outputs=[result])]
    advice = _ADVICE_TO_SHIFT_IN_PLACE if in_place else _ADVICE_TO_SKIP_FILLING
    yield Edit(advice, zeros, replacements, key=f"{zeros.location} {in_place}")


def _is_view_at(part: TensorMeta, whole: TensorMeta, index: Any) -> bool:
    """Whether `part` is the view `whole[index]`."""
    # `whole` is rebuilt as a view of a buffer, so that torch can index it. A tensor on torch's "meta" device takes no
    # memory, so the buffer is simply made much larger than the view needs.
    buffer = torch.empty(whole.offset + 2 * whole.bytes(), device="meta")
    view = buffer.as_strided(whole.shape, whole.strides, whole.offset)[index]
    has_same_layout = (part.shape, part.strides, part.offset) == (view.shape, view.stride(), view.storage_offset())
    return part.storage == whole.storage and has_same_layout


def _write_back(indices: Sequence[Any], source: Tensor, *parts: Tensor) -> Tensor:
    for index, part in zip(indices, parts, strict=True):
        source[index] = part
    return source


def _indices_in_result(trace: Trace, cat: Step) -> dict[Value, tuple[slice, ...]]:
    """The index that each input of a concatenation has in the result."""
    axis = cat.argument(1, "dim", 0) % len(trace.meta[cat.outputs[0]].shape)
    earlier_axes = (slice(None),) * axis
    indices = {}
    start = 0
    for part in cat.inputs:
        end = start + trace.meta[part].shape[axis]
        indices[part] = (*earlier_axes, slice(start, end))
        start = end
    return indices


def _shift_by_cat(trace: Trace, cat: Step) -> Iterator[Edit]:
    """Edit a shift that concatenates the moved channels with a slice of the source that stays where it was."""
    indices = _indices_in_result(trace, cat)
    for part, index in indices.items():
        producer = trace.producer.get(part)
        if producer is None or not producer.inputs:
            continue
        source = producer.inputs[0]
        has_result_shape = trace.meta[source].shape == trace.meta[cat.outputs[0]].shape
        if not (has_result_shape and _is_view_at(trace.meta[part], trace.meta[source], index)):
            continue
        moved = [other for other in indices if other is not part]
        # A moved part that is a view of the source could be overwritten before it is read.
        are_copies = trace.meta[source].storage not in trace.storages_of(moved)
        if are_copies and _can_overwrite(trace, cat, source):
            write_back = partial(_write_back, [indices[other] for other in moved])
            yield Edit(
                _ADVICE_TO_SHIFT_IN_PLACE, cat, {cat: [cat.with_call(write_back, source, *moved)]}, key=cat.location
            )
        return


def edits(trace: Trace) -> Iterator[Edit]:
    for step in trace.steps:
        if step.name in ("zeros_like", "zeros", "new_zeros"):
            yield from _shift_into_zeros(trace, step)
        elif step.name in ("cat", "concat"):
            yield from _shift_by_cat(trace, step)
