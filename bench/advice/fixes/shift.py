"""Move only the shifted channels, where a temporal shift copies the whole tensor."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from framecost.bench.advice.fixes import Edit
from framecost.bench.advice.trace import Form, Step, Trace, Value

_IN_PLACE = (
    "This shift copies the channels that stay, and nothing reads its input afterwards. Shift in place: clone only the "
    "slices that move, write them back into the input, and zero the frames that they leave."
)
_WITHOUT_FILLING = (
    "This shift fills a whole tensor and then overwrites it. Start from torch.empty_like, and zero only the frames "
    "that the moved channels leave."
)


def _in_place_of(part: Form, whole: Form, index: Any) -> bool:
    """Whether a view is the part of a tensor that an index picks."""
    picked = torch.empty(whole.offset + 2 * whole.bytes(), device="meta").as_strided(*whole[:3])[index]
    return part.storage == whole.storage and part[:3] == (picked.shape, picked.stride(), picked.storage_offset())


def _moved(moves: Sequence[tuple[Any, Any]], stays: Sequence[Any], in_place: bool, source: Tensor) -> Tensor:
    parts = [source[origin].clone() if in_place else source[origin] for origin, _ in moves]
    result = source if in_place else torch.empty_like(source)
    for index in () if in_place else stays:
        result[index] = source[index]
    for (origin, target), part in zip(moves, parts, strict=True):
        result[origin] = 0
        result[target] = part
    return result


def _filled(trace: Trace, zeros: Step) -> Iterator[Edit]:
    """A tensor of zeros that is filled with slices of another."""
    result = zeros.outputs[0]
    writes = [step for step in trace.readers[result] if step.name == "setitem" and step.args[0] is result]
    slices = [trace.maker.get(step.inputs[-1]) for step in writes]
    sources = {each.args[0] if each and each.name == "getitem" and len(each.inputs) == 1 else None for each in slices}
    source = sources.pop() if len(sources) == 1 else None
    if (
        source is None
        or trace.form[source].shape != trace.form[result].shape
        or any(len(w.inputs) != 2 for w in writes)
    ):
        return
    pairs = [(each.args[1], write.args[1]) for each, write in zip(slices, writes, strict=True) if each]
    moves, stays = [pair for pair in pairs if pair[0] != pair[1]], [index for index, same in pairs if index == same]
    in_place = _is_spare(trace, writes[-1], source)
    shifted = writes[-1].instead(partial(_moved, moves, stays, in_place), source, outputs=[result])
    replacements: dict[Step, list[Step]] = {step: [] for step in (zeros, *writes)} | {writes[-1]: [shifted]}
    yield Edit(_IN_PLACE if in_place else _WITHOUT_FILLING, zeros, replacements, key=f"{zeros.place} {in_place}")


def _is_spare(trace: Trace, step: Step, value: Value) -> bool:
    """Whether a tensor may be overwritten at this step: the call made it, and nothing reads it later."""
    storage = trace.form[value].storage
    outside = (each for each in trace.form if each.held is not None or each in trace.inputs)
    return not trace.is_read_after(step, storage) and all(trace.form[each].storage != storage for each in outside)


def _written_back(indices: Sequence[Any], source: Tensor, *parts: Tensor) -> Tensor:
    for index, part in zip(indices, parts, strict=True):
        source[index] = part
    return source


def _joined(trace: Trace, cat: Step) -> Iterator[Edit]:
    """A concatenation of moved channels with a slice that stays where it was."""
    shape = trace.form[cat.outputs[0]].shape
    axis, start, indices = cat.given(1, "dim", 0) % len(shape), 0, {}
    for part in cat.inputs:
        indices[part] = (*[slice(None)] * axis, slice(start, start := start + trace.form[part].shape[axis]))
    for part, index in indices.items():
        source = maker.inputs[0] if (maker := trace.maker.get(part)) and maker.inputs else None
        if source and trace.form[source].shape == shape and _in_place_of(trace.form[part], trace.form[source], index):
            moved = {each: at for each, at in indices.items() if each is not part}
            are_copies = all(trace.form[each].storage != trace.form[source].storage for each in moved)
            if are_copies and _is_spare(trace, cat, source):
                written = cat.instead(partial(_written_back, list(moved.values())), source, *moved)
                yield Edit(_IN_PLACE, cat, {cat: [written]}, key=cat.place)
            return


def edits(trace: Trace) -> Iterator[Edit]:
    for step in trace.steps:
        if step.name in ("zeros_like", "zeros", "new_zeros"):
            yield from _filled(trace, step)
        elif step.name in ("cat", "concat"):
            yield from _joined(trace, step)
