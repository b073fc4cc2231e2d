"""Build once what every call builds again from no input: a mask, a table of positions, a kernel."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from framecost.bench.advice.fixes import Edit
from framecost.bench.advice.trace import Step, Trace, Value

ORDER = -3
_WHAT = (
    "This depends on no input, and is built again in every call. Build it once: in __init__ with register_buffer, or "
    "in a cache for each shape. If it comes from weights, cache it only in eval mode."
)


def _reads_only_a_shape(step: Step) -> bool:
    return step.name.startswith("new_") or step.name.endswith("_like")


def _read(step: Step) -> list[Value]:
    """The inputs whose numbers a step reads."""
    if step.name in ("to", "type_as", "expand_as", "view_as"):
        return step.inputs[:1]
    return step.inputs[1:] if _reads_only_a_shape(step) else step.inputs


def _constant_steps(trace: Trace) -> list[Step]:
    """The steps that touch no tensor which an input ever reaches, even by a later write."""
    varying = {trace.form[value].storage for value in trace.inputs}
    # What the model holds and changes is its state.
    held = {form.storage for value, form in trace.form.items() if value.held is not None}
    varying |= held & set[int]().union(*trace.writes.values())
    while True:
        known = len(varying)
        for step in trace.steps:
            if any(trace.form[value].storage in varying for value in _read(step)):
                varying |= trace.writes[step] | {trace.form[value].storage for value in step.outputs}
        if len(varying) == known:
            break
    touched = {step: {trace.form[value].storage for value in (*_read(step), *step.outputs)} for step in trace.steps}
    return [step for step in trace.steps if varying.isdisjoint(touched[step])]


def _recalled(store: dict[Value, Tensor], values: tuple[Value, ...]) -> list[Tensor]:
    return [store[value] for value in values]


def edits(trace: Trace) -> Iterator[Edit]:
    """An edit for each function of the model's that builds such tensors."""
    constant = _constant_steps(trace)
    store = trace.values_of({value for step in constant for value in step.outputs}) if constant else {}
    by_function: dict[object, list[Step]] = defaultdict(list)
    for step in constant:
        by_function[step.stack[-1].function if step.stack else ""].append(step)
    for function, steps in by_function.items():
        own = set(steps)
        replacements: dict[Step, list[Step]] = {}
        for step in steps:
            is_needed = any(
                value in trace.outputs or not own.issuperset(trace.readers[value]) for value in step.outputs
            )
            recalled = step.instead(partial(_recalled, store, step.outputs)).but(python_s=0)
            replacements[step] = [recalled] if is_needed else []
        costs: dict[str, float] = defaultdict(float)
        for step in steps:
            costs[step.place] += trace.seconds[step] + step.python_s
        slowest = max(costs, key=costs.__getitem__)
        yield Edit(_WHAT, steps[0], replacements, key=str(function), place=slowest)
