"""Cache the tensors that depend on no input but are built in every call, such as a mask or a table of positions.

A `Value` stands for one tensor of the trace. A tensor that is neither an input nor computed by the call, such as a
weight, is held in its value's `captured`. A storage is the memory that a tensor shares with its views, and
`trace.writes` has the storages that each step changes in place. A step's `python_s` is the time of the model's Python
code just before that step. An `Edit` takes the advice, the step whose line the advice points to, and a map from old
steps to their replacements. Edits with the same advice and `key` are offered as one.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from framecost.bench.advice.fixes import Edit
from framecost.bench.advice.trace import Step, Trace, Value

# When fixes are combined, they are applied from the lowest `ORDER` to the highest. The default is 0.
# This fix is applied first, so that the other fixes do not edit steps which this one removes.
ORDER = -3
_ADVICE = (
    "This depends on no input, and is built again in every call. Build it once: in __init__ with register_buffer, or "
    "in a cache for each shape. If it comes from weights, cache it only in eval mode."
)


def _data_inputs(step: Step) -> list[Value]:
    """The inputs whose numbers a step reads. From its other inputs it takes only a shape, a dtype or a device."""
    if step.name in ("to", "type_as", "expand_as", "view_as"):
        return step.inputs[:1]
    if step.name.startswith("new_") or step.name.endswith("_like"):
        return step.inputs[1:]
    return step.inputs


def _varying_storages(trace: Trace) -> set[int]:
    """The storages whose numbers may differ between calls, since the call's inputs or the model's state reach them."""
    captured = trace.storages_of([value for value in trace.meta if value.captured is not None])
    # A tensor that the model keeps between calls and changes in place is its state.
    state = captured & trace.written_storages()
    varying = trace.storages_of(trace.inputs) | state
    # An in-place write can change a storage that earlier steps have read. So this repeats until `varying` is stable.
    while True:
        count_before = len(varying)
        for step in trace.steps:
            if not varying.isdisjoint(trace.storages_of(_data_inputs(step))):
                varying |= trace.writes[step] | trace.storages_of(step.outputs)
        if len(varying) == count_before:
            return varying


def _constant_steps(trace: Trace) -> list[Step]:
    """The steps that neither read nor return a tensor which may differ between calls."""
    varying = _varying_storages(trace)
    return [step for step in trace.steps if varying.isdisjoint(trace.storages_of([*_data_inputs(step), *step.outputs]))]


def _read_cache(cache: dict[Value, Tensor], values: tuple[Value, ...]) -> list[Tensor]:
    return [cache[value] for value in values]


def _cached(steps: list[Step], cache: dict[Value, Tensor], trace: Trace) -> dict[Step, list[Step]]:
    """Replace a step with a read of the cache if its output is used outside `steps`, and remove the other steps."""
    step_set = set(steps)
    replacements: dict[Step, list[Step]] = {}
    for step in steps:
        is_returned = any(value in trace.outputs for value in step.outputs)
        is_read_outside = any(not step_set.issuperset(trace.readers[value]) for value in step.outputs)
        if is_returned or is_read_outside:
            replacements[step] = [step.with_call(partial(_read_cache, cache, step.outputs)).but(python_s=0)]
        else:
            replacements[step] = []
    return replacements


def edits(trace: Trace) -> Iterator[Edit]:
    """Yield an edit for each of the model's Python functions that builds tensors which depend on no input."""
    constant_steps = _constant_steps(trace)
    if not constant_steps:
        return
    cache = trace.tensors_of({value for step in constant_steps for value in step.outputs})
    by_function: dict[str, list[Step]] = defaultdict(list)
    for step in constant_steps:
        by_function[step.stack[-1].function if step.stack else ""].append(step)
    for function, steps in by_function.items():
        seconds_by_line: dict[str, float] = defaultdict(float)
        for step in steps:
            seconds_by_line[step.location] += trace.seconds[step] + step.python_s
        slowest_line = max(seconds_by_line, key=seconds_by_line.__getitem__)
        yield Edit(_ADVICE, steps[0], _cached(steps, cache, trace), key=function, location=slowest_line)
