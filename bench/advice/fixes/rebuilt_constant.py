"""Cache the tensors that depend on no input but are built in every call, such as a mask or a table of positions.

A `Value` stands for one tensor of the trace. A tensor that is neither an input nor computed by the call, such as a
weight, is held in its value's `captured`. A storage is the memory that a tensor shares with its views, and
`trace.writes` has the storages that each step changes in place. A step's `python_s` is the time of the model's Python
code just before that step. An `Edit` takes the advice, its code, the step whose line the advice points to, and a map
from old steps to their replacements. Edits with the same advice and `key` are offered as one.

`trace.meta` has the values as its keys. `trace.readers` has the steps that take each value as an input. A step's
`python_lines` divides its `python_s` by FILE:LINE. `step.with_call(f, *args)` copies a step, so that it calls
`f(*args)` instead.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import partial

from torch import Tensor

from framecost.bench.advice.fixes import Edit, by_line
from framecost.bench.advice.snippets import MAY_BE_TRAINING, Code, comment, indented
from framecost.bench.advice.trace import Step, Trace, Value

# When fixes are combined, they are applied from the lowest `ORDER` to the highest. The default is 0.
# This fix is applied first, so that the other fixes do not edit steps which this one removes.
ORDER = -3
_ADVICE = "This depends on no input, and is built again in every call. Build it once, and keep it for later calls."
_LEGEND = (
    "In place of the code that builds the tensor. build() stands for that code, and x for the tensor whose shape it "
    "follows. Add to the key any other setting that it uses."
)
# These steps make a tensor of numbers that Python or NumPy has computed.
# The last name is the recorder's own, for a tensor that was built without a torch function that it could see.
_TAKING_PYTHONS_NUMBERS = ("tensor", "as_tensor", "new_tensor", "from_numpy", "built_outside_torch")
# A tensor that was made in inference mode cannot take part in training, so that mode is in the key.
_CACHE = """cache = vars(self).setdefault("_constants", {{}})
key = ({name}, x.shape, x.dtype, x.device, torch.is_inference_mode_enabled())"""
_LOOK_UP = """if key not in cache:
    cache[key] = build()
y = cache[key]"""


def _code(locations: Collection[str], *, reads_weights: bool) -> Code:
    """The code of a cache, for the tensors that are finished at some `locations`.

    Training changes the weights, so it empties the cache of whatever comes from them.
    """
    legend = _LEGEND
    if len(locations) == 1:
        cache = _CACHE.format(name=repr(*locations))
    else:
        cache = _CACHE.format(name="name")
        legend += " Do so for each of the tensors, with a different string as its name."
    if reads_weights:
        legend += " Empty the cache when you load other weights."
    # The form `always` acts in training too. The form `inference_only` leaves training as it was.
    guarded = f"if {MAY_BE_TRAINING}:\n    cache.clear()\n    y = build()\nelse:\n{indented(_LOOK_UP)}"
    always = None if reads_weights else f"{comment(legend)}\n{cache}\n{_LOOK_UP}"
    return Code(always=always, inference_only=f"{comment(legend)}\n{cache}\n{guarded}")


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


def _function_of(step: Step) -> str:
    """The name of the model's Python function that ran a step."""
    return step.stack[-1].function if step.stack else ""


def _read_cache(cache: dict[Value, Tensor], values: tuple[Value, ...]) -> list[Tensor]:
    return [cache[value] for value in values]


def _unrelated_python_s(steps: list[Step], trace: Trace) -> float:
    """The Python time before the constant `steps` of one function that a cache would not save.

    A function that only builds constants is skipped whole. In any other, the lines between the steps have other work,
    unless the next step takes in the numbers that they computed.
    """
    function = _function_of(steps[0])
    if sum(_function_of(step) == function for step in trace.steps) == len(steps):
        return 0
    own_lines = {step.location for step in steps}
    others = [step for step in steps if step.name not in _TAKING_PYTHONS_NUMBERS]
    return sum(seconds for step in others for line, seconds in step.python_lines.items() if line not in own_lines)


def _cached(steps: list[Step], cache: dict[Value, Tensor], trace: Trace) -> dict[Step, list[Step]]:
    """Replace a step with a read of the cache if its output is used outside `steps`, and remove the other steps."""
    step_set = set(steps)
    # The first read of the cache carries the Python time that remains.
    python_s = _unrelated_python_s(steps, trace)
    replacements: dict[Step, list[Step]] = {}
    for step in steps:
        is_returned = any(value in trace.outputs for value in step.outputs)
        is_read_outside = any(not step_set.issuperset(trace.readers[value]) for value in step.outputs)
        if is_returned or is_read_outside:
            replacements[step] = [step.with_call(partial(_read_cache, cache, step.outputs)).but(python_s=python_s)]
            python_s = 0
        else:
            replacements[step] = []
    return replacements


def edits(trace: Trace) -> Iterator[Edit]:
    """Yield a piece of advice for each of the model's Python functions that builds tensors which depend on no input."""
    constant_steps = _constant_steps(trace)
    if not constant_steps:
        return
    # `tensors_of` runs the trace, and gives the tensor of each of these values.
    cache = trace.tensors_of({value for step in constant_steps for value in step.outputs})
    by_function: dict[str, list[Step]] = defaultdict(list)
    for step in constant_steps:
        by_function[_function_of(step)].append(step)
    for function, steps in by_function.items():
        replacements = _cached(steps, cache, trace)
        reads_weights = any(value.captured is not None for step in steps for value in _data_inputs(step))
        code = _code({step.location for step in steps if replacements[step]}, reads_weights=reads_weights)
        for location, on_line in by_line(steps).items():
            replaced = {step: replacements[step] for step in on_line}
            yield Edit(_ADVICE, code, on_line[0], replaced, key=function, location=location)
