"""Divide a call's time among the steps of its trace, and among the lines of the model's code.

`trace.seconds` has the time of each step's torch function. A step's `python_s` is the time of the model's Python code
just before that step, and its `python_lines` says which lines spent that time.

`trace.final_python_lines` has the same for the Python code after the last step. A storage is the memory that a tensor
shares with its views, and `trace.writes` has the storages that each step changes in place. `trace.meta` has the size of
each of the steps' tensors.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from framecost.bench.advice.trace import Step, Trace
from framecost.bench.records.profiles import Line

# This takes the place of a torch function's name, for a line's time in Python, NumPy and other libraries.
OUTSIDE_TORCH = "code outside torch"
# Up to this much of the Python time before a step may be the cost of recording it.
_MAX_RECORDING_OVERHEAD_S = 1e-4


def _total_s(trace: Trace) -> float:
    return sum(trace.seconds.values()) + trace.python_s()


def step_shares(trace: Trace) -> dict[Step, float]:
    """Each step's share of the model's call: its torch function, and the Python code that led up to it."""
    total_s = _total_s(trace)
    return {step: (trace.seconds[step] + step.python_s) / total_s for step in trace.steps}


def long_python_share(trace: Trace) -> float:
    """The share of the call that goes to stretches of Python code which are too long to be the recorder's doing."""
    stretches_s = [*(step.python_s for step in trace.steps), sum(trace.final_python_lines.values())]
    return sum(max(0, seconds - _MAX_RECORDING_OVERHEAD_S) for seconds in stretches_s) / _total_s(trace)


def _touched_bytes(step: Step, trace: Trace) -> int:
    """The bytes that a step reads and writes. A step that only makes a view touches none."""
    is_view = trace.storages_of(step.outputs) <= trace.storages_of(step.inputs)
    if is_view and not trace.writes[step]:
        return 0
    if step.name == "setitem":
        # `target[index] = source` reads the source and writes as much again. The rest of the target is not touched.
        return 2 * sum(trace.meta[value].bytes() for value in step.inputs[1:])
    return sum(trace.meta[value].bytes() for value in (*step.inputs, *step.outputs))


def lines_of(trace: Trace, latency_ms: float) -> Iterator[Line]:
    """Split the call's latency among the lines of the model's code. `mostly` names a line's slowest function."""
    seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    calls = Counter[str]()
    touched_bytes = Counter[str]()
    for step in trace.steps:
        seconds[step.location][step.name] += trace.seconds[step]
        calls[step.location] += 1
        touched_bytes[step.location] += _touched_bytes(step, trace)
        # Where none of the model's own lines was running, as in a library's model, the nearest step's line is taken.
        for location, python_s in step.python_lines.items():
            seconds[location or step.location][OUTSIDE_TORCH] += python_s
    for location, python_s in trace.final_python_lines.items():
        seconds[location or trace.steps[-1].location][OUTSIDE_TORCH] += python_s
    total_s = _total_s(trace)
    for location, by_function in seconds.items():
        yield Line(
            where=location,
            ms=latency_ms * sum(by_function.values()) / total_s,
            calls=calls[location],
            bytes=touched_bytes[location],
            mostly=max(by_function, key=by_function.__getitem__),
        )
