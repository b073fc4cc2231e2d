"""Move only the shifted channels, where a temporal shift copies the whole tensor.

A `Value` stands for one tensor of the trace. A tensor that is neither an input nor computed by the call, such as a
weight, is held in its value's `captured`. `trace.producer` has the step that outputs each value. `trace.meta` has each
value's shape, strides and `storage`, which is a number that a tensor shares with its views. An `Edit` takes the advice,
its code, the step whose line the advice points to, and a map from old steps to their replacements. Edits with the same
advice and `key` are offered as one.

One line of a model often shifts tensors of several sizes, and one piece of code must then serve all those calls.

`trace.readers` has the steps that take each value as an input. `trace.used_outside` has the values that the model keeps
after the call, or hands to NumPy. `step.with_call(f, *args)` copies a step, so that it calls `f(*args)` instead.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from framecost.bench.advice.fixes import Edit, by_line
from framecost.bench.advice.indexing import index_code
from framecost.bench.advice.snippets import replacing_lines, run_lines
from framecost.bench.advice.trace import Step, TensorMeta, Trace, Value

_ADVICE_TO_SHIFT_IN_PLACE = (
    "This shift copies the channels that stay, and nothing reads its input afterwards. Shift in place, unless a "
    "gradient is needed."
)
_ADVICE_TO_SKIP_FILLING = (
    "This shift fills a whole tensor and then overwrites it. Start from torch.empty_like, and zero only the channels "
    "that move."
)
# The backward pass of the layer before the shift may need its own output, as that of a ReLU does.
_IN_PLACE = "y = x.clone() if torch.is_grad_enabled() else x"


class _ShiftIntoZeros(NamedTuple):
    """A shift that is written as `result = zeros_like(source)`, and then `result[target] = source[origin]`."""

    source: Value
    assignments: list[Step]
    # An (origin, target) pair of indices for each assignment.
    moves: list[tuple[Any, Any]]


class _ShiftByCat(NamedTuple):
    """A shift that concatenates the moved channels with a slice of the source that stays where it was."""

    source: Value
    # The index that each of the moved parts has in the result.
    moved: dict[Value, tuple[slice, ...]]


def _can_overwrite(trace: Trace, step: Step, value: Value) -> bool:
    """Whether `value` may be overwritten at this step: the call computed it, and nothing reads it later."""
    storage = trace.meta[value].storage
    held = [other for other in trace.meta if other.captured is not None or other in trace.inputs]
    held += [other for other in trace.used_outside if other in trace.meta]
    return not trace.is_read_after(step, storage) and storage not in trace.storages_of(held)


def _run(lines: str, source: Tensor, *parts: Tensor) -> Tensor:
    """Run the code that the advice prints, and return its `y`."""
    return run_lines(lines, x=source, parts=parts)


def _shift_into_zeros(trace: Trace, zeros: Step) -> _ShiftIntoZeros | None:
    result = zeros.outputs[0]
    # A "setitem" step has the arguments (tensor, index, new values), and a "getitem" step (tensor, index).
    assignments = [step for step in trace.readers[result] if step.name == "setitem" and step.args[0] is result]
    sources = set()
    moves = []
    for assignment in assignments:
        slicing = trace.producer.get(assignment.inputs[-1])
        if slicing is None or slicing.name != "getitem":
            return None
        # With plain slices, as in a shift, the slicing takes one tensor and the assignment two. Any further tensor
        # would be an index.
        if len(slicing.inputs) != 1 or len(assignment.inputs) != 2:
            return None
        sources.add(slicing.args[0])
        moves.append((slicing.args[1], assignment.args[1]))
    if len(sources) != 1:
        return None
    (source,) = sources
    if trace.meta[source].shape != trace.meta[result].shape:
        return None
    # The edit writes only to the origins and the targets. Any other element would lose its zero.
    is_written = torch.zeros(trace.meta[source].shape, dtype=torch.bool)
    for origin, target in moves:
        is_written[origin] = True
        is_written[target] = True
    return _ShiftIntoZeros(source, assignments, moves) if is_written.all() else None


def _lines_without_filling(moves: Sequence[tuple[str, str]], *, in_place: bool) -> str:
    """Write a shift. `moves` has the code of an origin and a target for each slice, including those that stay."""
    moving = [(origin, target) for origin, target in moves if origin != target]
    zeroing = [f"y[{origin}] = 0" for origin, _ in moving]
    if not in_place:
        copying = [f"y[{target}] = x[{origin}]" for origin, target in moves]
        return "\n".join(["y = torch.empty_like(x)", *zeroing, *copying])
    saving = f"parts = [{', '.join(f'x[{origin}].clone()' for origin, _ in moving)}]"
    writing = [f"y[{target}] = parts[{number}]" for number, (_, target) in enumerate(moving)]
    return "\n".join([saving, _IN_PLACE, *zeroing, *writing])


def _edits_of_zeros(trace: Trace, calls: Sequence[Step]) -> Iterator[Edit]:
    """Edit the `calls` of one line that makes zeros, if they all start a shift of the same form."""
    shifts = [shift for zeros in calls if (shift := _shift_into_zeros(trace, zeros))]
    if len(shifts) < len(calls) or len({len(shift.moves) for shift in shifts}) > 1:
        return
    shapes = [trace.meta[shift.source].shape for shift in shifts]
    moves = []
    for move_in_each_call in zip(*(shift.moves for shift in shifts), strict=True):
        # `index_code` writes one index, such as `:, 1:`, that suits every call. It gives None if there is none.
        origin, target = (index_code(indices, shapes) for indices in zip(*move_in_each_call, strict=True))
        if origin is None or target is None:
            return
        moves.append((origin, target))
    in_place = all(_can_overwrite(trace, shift.assignments[-1], shift.source) for shift in shifts)
    lines = _lines_without_filling(moves, in_place=in_place)
    code = replacing_lines("In place of the zeros and the assignments to them. x is the tensor to shift.", lines)
    advice = _ADVICE_TO_SHIFT_IN_PLACE if in_place else _ADVICE_TO_SKIP_FILLING
    for zeros, shift in zip(calls, shifts, strict=True):
        last = shift.assignments[-1]
        replacements: dict[Step, list[Step]] = {step: [] for step in (zeros, *shift.assignments)}
        replacements[last] = [last.with_call(partial(_run, lines), shift.source, outputs=zeros.outputs)]
        yield Edit(advice, code, zeros, replacements, key=zeros.location)


def _is_view_at(part: TensorMeta, whole: TensorMeta, index: Any) -> bool:
    """Whether `part` is the view `whole[index]`."""
    # `whole` is rebuilt as a view of a buffer, so that torch can index it. A tensor on torch's "meta" device takes no
    # memory, so the buffer is simply made much larger than the view needs.
    buffer = torch.empty(whole.offset + 2 * whole.bytes(), device="meta")
    view = buffer.as_strided(whole.shape, whole.strides, whole.offset)[index]
    has_same_layout = (part.shape, part.strides, part.offset) == (view.shape, view.stride(), view.storage_offset())
    return part.storage == whole.storage and has_same_layout


def _indices_in_result(trace: Trace, cat: Step) -> dict[Value, tuple[slice, ...]]:
    """The index that each input of a concatenation has in the result."""
    axis = cat.argument(1, "dim", default=0) % len(trace.meta[cat.outputs[0]].shape)
    earlier_axes = (slice(None),) * axis
    indices = {}
    start = 0
    for part in cat.inputs:
        end = start + trace.meta[part].shape[axis]
        indices[part] = (*earlier_axes, slice(start, end))
        start = end
    return indices


def _shift_by_cat(trace: Trace, cat: Step) -> _ShiftByCat | None:
    """Read a concatenation as a shift that could be made in place."""
    indices = _indices_in_result(trace, cat)
    for part, index in indices.items():
        producer = trace.producer.get(part)
        if producer is None or not producer.inputs:
            continue
        source = producer.inputs[0]
        has_result_shape = trace.meta[source].shape == trace.meta[cat.outputs[0]].shape
        if not (has_result_shape and _is_view_at(trace.meta[part], trace.meta[source], index)):
            continue
        moved = {other: indices[other] for other in indices if other is not part}
        # A moved part that is a view of the source could be overwritten before it is read.
        are_copies = trace.meta[source].storage not in trace.storages_of(moved)
        return _ShiftByCat(source, moved) if are_copies and _can_overwrite(trace, cat, source) else None
    return None


def _edits_of_cat(trace: Trace, calls: Sequence[Step]) -> Iterator[Edit]:
    """Edit the `calls` of one line that concatenates, if they are all shifts of the same form."""
    shifts = [shift for cat in calls if (shift := _shift_by_cat(trace, cat))]
    if len(shifts) < len(calls) or len({len(shift.moved) for shift in shifts}) > 1:
        return
    shapes = [trace.meta[shift.source].shape for shift in shifts]
    targets = [index_code(indices, shapes) for indices in zip(*(shift.moved.values() for shift in shifts), strict=True)]
    if None in targets:
        return
    lines = "\n".join([_IN_PLACE, *(f"y[{target}] = parts[{number}]" for number, target in enumerate(targets))])
    legend = "In place of torch.cat. x is the tensor to shift, and parts lists the moved pieces in their order."
    code = replacing_lines(legend, lines)
    for cat, shift in zip(calls, shifts, strict=True):
        in_place = cat.with_call(partial(_run, lines), shift.source, *shift.moved)
        yield Edit(_ADVICE_TO_SHIFT_IN_PLACE, code, cat, {cat: [in_place]}, key=cat.location)


def edits(trace: Trace) -> Iterator[Edit]:
    for calls in by_line(step for step in trace.steps if step.name in ("zeros_like", "zeros", "new_zeros")).values():
        yield from _edits_of_zeros(trace, calls)
    for calls in by_line(step for step in trace.steps if step.name in ("cat", "concat")).values():
        yield from _edits_of_cat(trace, calls)
