"""Leave out `contiguous` and `clone`, where the layers that follow take the tensor as it is."""

from collections.abc import Iterator

from torch import Tensor

from framecost.bench.advice.fixes import Edit, unchanged
from framecost.bench.advice.trace import Step, Trace

_WHAT = "Remove the copy by contiguous() or clone() {}. If a view() then fails, make it a reshape()."
_MOST_LINES = 3


def _is_a_copy(step: Step, trace: Trace, written: set[int]) -> bool:
    if step.name not in ("contiguous", "clone"):
        return False
    storages = {trace.form[value].storage for value in (step.inputs[0], step.outputs[0])}
    # Without the copy, a later write to either tensor would change the other.
    later = (trace.writes[each] for each in trace.steps[trace.position[step] :] if not written.isdisjoint(storages))
    return len(storages) == 2 and all(storages.isdisjoint(each) for each in later)


def _without(step: Step, trace: Trace) -> dict[Step, list[Step]]:
    views = (each for each in trace.readers[step.outputs[0]] if each.name == "view" and not each.kwargs)
    reshapes = {view: [view.instead(Tensor.reshape, *view.args)] for view in views}
    return reshapes | {step: [step.instead(unchanged, step.inputs[0])]}


def edits(trace: Trace) -> Iterator[Edit]:
    """Try all such copies at once, as two may undo each other, and the slowest lines one by one."""
    written = set[int]().union(*trace.writes.values())
    copies = [step for step in trace.steps if _is_a_copy(step, trace, written)]
    lines = {step.place: sum(trace.seconds[each] for each in copies if each.place == step.place) for step in copies}
    slowest = sorted(lines, key=lines.__getitem__, reverse=True)[:_MOST_LINES]
    for step in copies:
        if len(lines) > 1:
            yield Edit(_WHAT.format("on each of these lines"), step, _without(step, trace))
        if step.place in slowest:
            yield Edit(_WHAT.format(f"at {step.place}"), step, _without(step, trace))
