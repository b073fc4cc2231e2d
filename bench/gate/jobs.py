"""What a side's workers do. Arguments and results are plain data."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from framecost.bench.counting.cases import count_case, counts_of, is_built_by_user
from framecost.bench.gate.imports import OwnImports
from framecost.bench.host.devices import DEVICES
from framecost.bench.host.machine import describe_machine
from framecost.bench.planning.plan import expand, first_request, later_text_values
from framecost.bench.planning.resolve import resolve_here
from framecost.bench.planning.suite import Suite
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Timing
from framecost.bench.studies.exporting import check_export
from framecost.bench.timing import timed_case
from framecost.bench.timing.effort import EFFORTS
from framecost.bench.timing.later_calls import check_later_calls
from framecost.bench.timing.stopwatch import OperatorClock, layer_times_ms, wait_for_threads_to_sleep
from framecost.bench.workers.worker import ZOOS
from framecost.bench.workload.export import export_case
from framecost.bench.workload.footage import Footage
from framecost.errors import InputError
from framecost.models.entry import Entry

_CALLS_FOR_MEMORY = 2
_first_calls: Timing


def plan(asked: dict[str, Any], patterns: list[str]) -> dict[str, Any]:
    """Plan the cases. For each pattern that gave none, also returns the cause and whether its code raised."""
    suite = Suite.model_validate(asked)
    entries: dict[str, Entry] = {}
    missing = {}
    for pattern in patterns:
        try:
            entries |= {e.name: e for e in resolve_here(pattern, first_request(suite), later_text_values(suite))}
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
        return case.but(
            options=pinned | case.options, classes=case.classes if suite.along("classes") else None
        ).model_dump()

    return {"cases": [as_asked(case) for group in groups for case in group], "missing": missing}


def machine(device: str) -> dict[str, Any]:
    return describe_machine(device).model_dump()


def count(fields: dict[str, Any]) -> dict[str, Any]:
    return counts_of(Case(**fields)).model_dump()


def later_calls(fields: dict[str, Any]) -> dict[str, Any]:
    case = Case(**fields)
    return (
        check_later_calls(case.but(runtime="torch", dtype=case.tensor_type())).model_dump()
        if is_built_by_user(case)
        else {}
    )


def count_layers(fields: dict[str, Any]) -> dict[str, dict[str, int]]:
    return count_case(Case(**fields)).by_module


def audit() -> dict[str, Any]:
    zoos = [prefix for prefix, module in ZOOS.items() if module in sys.modules]
    return OwnImports.of_this_side().audit() | {"zoos": zoos}


def export(fields: dict[str, Any], folder: str) -> dict[str, Any]:
    case = Case(**fields)
    export_case(case, Path(folder))
    return check_export(case, Path(folder), Footage()).model_dump(exclude_unset=True)


def enter(fields: dict[str, Any], scratch: str) -> None:
    """Build and warm up."""
    global _first_calls
    timed_case.build(Case(**fields))
    _first_calls = timed_case.warm_up(f"{scratch}/compiled", inspect=True, exports=Path(scratch))


def can_be_sliced() -> bool:
    return timed_case.traits().can_be_sliced


def plain_loop() -> dict[str, Any]:
    loop = timed_case.plain_loop(EFFORTS["normal"].loop_s, EFFORTS["normal"].loop_calls)
    wait_for_threads_to_sleep()
    return asdict(loop)


def uninterrupted_ms() -> float:
    return timed_case.uninterrupted_ms() + (timed_case.time_flow() or 0)


def start_turns(in_slices: bool, pair: int) -> tuple[float, int]:
    pace = timed_case.start_turns(in_slices, pair)
    wait_for_threads_to_sleep()
    return pace


def take_turn() -> tuple[list[float], tuple[float, float]]:
    """Take a turn. Returns its samples, which include any optical flow, and when it began and ended."""
    turn, flow_ms = timed_case.take_turn(), timed_case.time_flow()
    return [sample + (flow_ms or 0) for sample in turn.samples_ms], turn.span


def memory() -> dict[str, Any]:
    """Read the peak memory. Also returns any reason to withhold the time."""
    found = _first_calls.adding(timed_case.memory(), Timing(doubts=timed_case.setup().doubts))
    return found.model_dump(exclude_unset=True, exclude={"compile_s"})


def resident_mb(fields: dict[str, Any], scratch: str) -> float | None:
    """Build the case in this fresh worker, and read the resident peak of its calls without the gaps of a heap."""
    timed_case.build(Case(**fields), gives_memory_back=True)
    timed_case.warm_up(f"{scratch}/compiled", inspect=False, exports=Path(scratch))
    timed_case.workload().sampler.samples_ms(0, at_least=_CALLS_FOR_MEMORY)
    return timed_case.memory().resident_mb


def time_parts() -> dict[str, float]:
    if not (ready := timed_case.workload()).shows_operators:
        return {}
    sampler = ready.sampler
    sampler.get_ready()
    layers = layer_times_ms(ready.call.module, sampler.call, sampler.now)
    sampler.get_ready()
    operators = OperatorClock(sampler.now).run(sampler.call)
    wait_for_threads_to_sleep()
    return {f"layer {name or '(top level)'}": ms for name, ms in layers.items()} | {
        f"operator {name.removeprefix('aten::')}": ms for name, ms in operators.items()
    }
