"""What a side's workers do. Arguments and results are plain data."""

import os
import sys
import time
from functools import cache
from pathlib import Path
from typing import Any

from framecost.bench.counting.cases import count_case, counts_of
from framecost.bench.gate.imports import OwnImports
from framecost.bench.host.devices import DEVICES
from framecost.bench.host.machine import describe_machine
from framecost.bench.host.own_time import OwnTime
from framecost.bench.planning.expansion import expand, first_request, named_variants
from framecost.bench.planning.resolve import resolve_here
from framecost.bench.planning.suite import Suite
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Timing
from framecost.bench.runs.exporting import check_export
from framecost.bench.timing import contestant
from framecost.bench.timing.later_calls import check_later_calls
from framecost.bench.timing.sampler import Sampler, wait_for_threads_to_sleep
from framecost.bench.timing.stopwatch import OperatorClock, layer_times_ms
from framecost.bench.timing.stretches import HostClock, Marks
from framecost.bench.workers.worker import ZOOS
from framecost.bench.workload.export import export_case
from framecost.bench.workload.footage import Footage
from framecost.errors import InputError
from framecost.models.entry import Entry
from framecost.models.registry import lookup

_TURN_S = 0.01
# The readings' cost is taken off each call, and must be small enough for an error in that not to matter.
_MOST_IN_READINGS = 0.02
_first_calls: Timing


def plan(asked: dict[str, Any], patterns: list[str]) -> dict[str, Any]:
    """The cases, and for each pattern that gave none its cause and whether its code raised."""
    suite = Suite.model_validate(asked)
    entries: dict[str, Entry] = {}
    missing = {}
    for pattern in patterns:
        try:
            entries |= {e.name: e for e in resolve_here(pattern, first_request(suite), named_variants(suite))}
        except InputError as error:
            missing[pattern] = (str(error), error.__cause__ is not None)
    if missing:
        # Some settings may be meant for the missing models alone.
        known = {key for entry in entries.values() for key in entry.options}
        options = {key: values for key, values in suite.set.items() if key in known}
        layouts = [text for text in suite.layout or () if text.rpartition("=")[0].strip() not in missing]
        suite = suite.model_copy(update={"set": options, "layout": layouts})
    groups = expand(list(entries.values()), suite) if entries else []
    if any(DEVICES[device].is_exclusive() for device in {case.device for group in groups for case in group}):
        raise InputError(
            "Only one process may hold this GPU, and the gate's two sides each need one. Use --device cpu."
        )

    def as_asked(case: Case) -> dict[str, Any]:
        """The case as the other side should build it: what was asked for, without defaults, which may differ there."""
        pinned = {key: value for key, value in entries[case.model].options.items() if key in suite.set}
        return case.but(options=pinned | case.options, classes=case.classes if suite.classes else None).model_dump()

    return {"cases": [as_asked(case) for group in groups for case in group], "missing": missing}


def machine(device: str) -> dict[str, Any]:
    return describe_machine(device).model_dump()


def count(fields: dict[str, Any]) -> dict[str, Any]:
    return counts_of(Case(**fields)).model_dump()


def later_calls(fields: dict[str, Any]) -> dict[str, Any]:
    case = Case(**fields)
    return (
        check_later_calls(case.but(runtime="torch", dtype=case.tensor_type())).model_dump()
        if (entry := lookup(case.model)).origin == "user" and not entry.is_graph
        else {}
    )


def count_layers(fields: dict[str, Any]) -> dict[str, dict[str, int]]:
    return count_case(Case(**fields)).by_module


def audit() -> dict[str, Any]:
    zoos = [prefix for prefix, module in ZOOS.items() if module in sys.modules]
    return OwnImports.of_this_side().audit() | {"zoos": zoos}


def export(fields: dict[str, Any], folder: str) -> dict[str, Any]:
    case = Case(**fields)
    export_case(case, Path(folder), Footage())
    return check_export(case, Path(folder), Footage()).model_dump(exclude_unset=True)


def enter(fields: dict[str, Any], scratch: str, pair: int) -> str:
    """Build and warm up. Returns the clock that will time it."""
    global _first_calls
    case = Case(**fields)
    contestant.enter(case)
    _first_calls = contestant.warm_up(f"{scratch}/compiled", inspect=True, exports=Path(scratch))
    wait_for_threads_to_sleep()
    # Another runtime may do its work in a thread of its own.
    if case.threads > 1 or case.device != "cpu" or case.runtime != "torch" or not OwnTime.available:
        return "wall"
    # The cores of a shared machine run at different speeds, so both workers of a pair use the same one.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[pair % len(cores)]})
    contestant.timeable().sampler.clock = OwnTime()
    return "cpu"


@cache
def _instrument() -> tuple[HostClock, Marks]:
    timeable = contestant.timeable()
    # OwnTime is too slow to read at every layer. A wait still shows in the whole call.
    clock = HostClock(time.thread_time if isinstance(timeable.sampler.clock, OwnTime) else time.perf_counter)
    return clock, Marks(timeable.call.module, clock.read)


def signatures() -> list[str]:
    """What each stretch of a call runs. It is empty if they cannot be timed without distorting the call."""
    timeable = contestant.timeable()
    watched = contestant.watch() if timeable.case.device == "cpu" and timeable.sampler.block == 1 else None
    found = watched.signatures if watched else ()
    cost_s = len(found) * (_instrument()[0].cost_ms or 0) / 1000 if found else 0
    wait_for_threads_to_sleep()
    return list(found) if cost_s < _MOST_IN_READINGS * timeable.sampler.typical_s else []


def _marked_samples(sampler: Sampler) -> tuple[list[float], list[list[float]]]:
    (clock, marks), readings = _instrument(), []
    with marks.in_place():
        marking = Sampler(
            lambda: readings.append(marks.around(sampler.call)), sampler.synchronise, sampler.clock, sampler.get_ready
        )
        samples = marking.samples_ms(_TURN_S)
    net = [sample - len(each) * (clock.cost_ms or 0) for sample, each in zip(samples, readings, strict=True)]
    return net, [clock.stretches_ms(each).tolist() for each in readings]


def take_turn(threads: int, is_marked: bool) -> tuple[list[float], list[list[float]]]:
    """Some calls' times, and if it `is_marked` their stretches' too."""
    sampler = contestant.timeable().sampler
    # The other worker has emptied the caches, which matters only to a short call.
    if sampler.typical_s < _TURN_S:
        sampler.samples_ms(0)
    samples, stretches = _marked_samples(sampler) if is_marked else (sampler.samples_ms(_TURN_S), [])
    flow_ms = contestant.timeable().time_flow()
    if threads > 1:
        wait_for_threads_to_sleep()
    return [sample + (flow_ms or 0) for sample in samples], stretches


def mean_call_ms(seconds: float) -> float:
    samples = contestant.timeable().sampler.samples_ms(seconds)
    return sum(samples) / len(samples) + (contestant.timeable().time_flow() or 0)


def memory() -> dict[str, Any]:
    return _first_calls.model_dump(exclude_unset=True, exclude={"compile_s"}) | contestant.memory().model_dump(
        exclude_unset=True
    )


def time_parts() -> dict[str, float]:
    if not contestant.timeable().shows_operators:
        return {}
    sampler = contestant.timeable().sampler
    sampler.get_ready()
    layers = layer_times_ms(contestant.timeable().call.module, sampler.call, sampler.now)
    sampler.get_ready()
    operators = OperatorClock(sampler.now).run(sampler.call)
    wait_for_threads_to_sleep()
    return {f"layer {name or '(top level)'}": ms for name, ms in layers.items()} | {
        f"operator {name.removeprefix('aten::')}": ms for name, ms in operators.items()
    }
