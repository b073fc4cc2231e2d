"""Leave out `contiguous` and `clone`, where the layers that follow take the tensor as it is.

A storage is the memory that a tensor shares with its views, and `trace.writes` has the storages that each step changes
in place. An `Edit` takes the advice, its code, the step whose line the advice points to, and a map from old steps to
their replacements. Edits with the same advice are tried together.

`trace.readers` has the steps that read each tensor, `trace.position` each step's index, and `trace.seconds` each step's
time. `step.with_call(f, *args)` copies a step, so that it calls `f(*args)` instead.
"""

from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor

from framecost.bench.advice.fixes import Edit
from framecost.bench.advice.snippets import replacing_lines
from framecost.bench.advice.trace import Step, Trace

_ADVICE = "The layers that follow do not need this copy. Remove the contiguous() or clone() {}."
# This is the code that the user pastes, with its legend as a comment above it.
_CODE = replacing_lines(
    legend="In place of x.contiguous() or x.clone(). Also make any later view() a reshape().", lines="y = x"
)
# This many lines of the model's code, those with the slowest copies, are also tried one by one.
_MAX_SINGLE_LINES = 3


def _is_removable_copy(step: Step, trace: Trace, written_storages: set[int]) -> bool:
    """Whether a step copies a tensor, and neither the original nor the copy is changed in place afterwards."""
    if step.name not in ("contiguous", "clone"):
        return False
    storages = trace.storages_of([step.inputs[0], step.outputs[0]])
    if len(storages) == 1:
        # contiguous() returned its input, which was contiguous already.
        return False
    if written_storages.isdisjoint(storages):
        return True
    # Without the copy, a later write to either tensor would change the other.
    return all(storages.isdisjoint(trace.writes[later]) for later in trace.steps[trace.position[step] :])


def _identity(tensor: Tensor) -> Tensor:
    return tensor


def _without_copy(copy: Step, trace: Trace) -> dict[Step, list[Step]]:
    """The replacements that remove a copy. A view() of the copy may need contiguous input, so it becomes reshape()."""
    replacements = {}
    for reader in trace.readers[copy.outputs[0]]:
        if reader.name == "view" and not reader.kwargs:
            replacements[reader] = [reader.with_call(Tensor.reshape, *reader.args)]
    replacements[copy] = [copy.with_call(_identity, copy.inputs[0])]
    return replacements


def edits(trace: Trace) -> Iterator[Edit]:
    """Yield edits that remove all the needless copies at once, and edits that remove those of one slow line.

    Removing them all is tried because one copy may undo the memory layout that another made.
    """
    written_storages = trace.written_storages()
    copies = [step for step in trace.steps if _is_removable_copy(step, trace, written_storages)]
    seconds_by_line: dict[str, float] = defaultdict(float)
    for copy in copies:
        seconds_by_line[copy.location] += trace.seconds[copy]
    slowest_lines = sorted(seconds_by_line, key=seconds_by_line.__getitem__, reverse=True)[:_MAX_SINGLE_LINES]
    for copy in copies:
        if len(seconds_by_line) > 1:
            yield Edit(_ADVICE.format("on each of these lines"), _CODE, copy, _without_copy(copy, trace))
        if copy.location in slowest_lines:
            yield Edit(_ADVICE.format(f"at {copy.location}"), _CODE, copy, _without_copy(copy, trace))
