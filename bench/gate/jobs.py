"""The jobs that the gate runs in the workers of a side, which is one of the two versions that it compares.

The sides may have different Pythons, so arguments and results are plain data. `fields` is a case as a dictionary. The
timing jobs act on the case that `build` left in the worker, which the module `timed_case` holds.

The gate calls each job by its name, so nothing imports these functions.
"""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from framecost.bench.counting.cases import count_case, counts_of, is_built_by_user
from framecost.bench.gate import gpu_job
from framecost.bench.gate.imports import SideImportHook
from framecost.bench.host.devices import DEVICES
from framecost.bench.host.machine import describe_machine
from framecost.bench.planning.gpus import Gpu
from framecost.bench.planning.plan import expand, first_request, later_text_values
from framecost.bench.planning.resolve import resolve_here
from framecost.bench.planning.suite import Suite
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Timing
from framecost.bench.studies.exporting import check_export
from framecost.bench.timing import timed_case
from framecost.bench.timing.kernels import KernelTimes
from framecost.bench.timing.later_calls import check_later_calls
from framecost.bench.timing.stopwatch import OperatorClock, layer_times_ms, wait_for_threads_to_sleep
from framecost.bench.workers.serving import resume_job
from framecost.bench.workers.worker import ZOOS
from framecost.bench.workload.export import export_case
from framecost.bench.workload.footage import Footage
from framecost.errors import InputError
from framecost.models.entry import Entry

# The fewest samples that are taken after the warm-up, before the resident peak is read.
_CALLS_FOR_MEMORY = 2
# What the warm-up of this worker's case measured.
_warm_up_timing: Timing


def plan(asked: dict[str, Any], patterns: list[str]) -> dict[str, Any]:
    """List the cases of the suite `asked`, for the models that `patterns` name.

    Returns them under "cases". Under "missing", each pattern that gave no model is mapped to the cause, and to
    whether that cause is an exception in the model's code. A pattern is a MODEL argument, which may have wildcards.
    """
    suite = Suite.model_validate(asked)
    entries: dict[str, Entry] = {}
    missing = {}
    for pattern in patterns:
        try:
            # This imports the pattern's models here, and builds a user's model with the suite's first values.
            # An option that is a string may name a module for the factory to import. So the model is built again with
            # each further string of such an option, and `audit` then sees every import.
            resolved = resolve_here(pattern, first_request(suite), later_text_values(suite))
            entries |= {entry.name: entry for entry in resolved}
        except InputError as error:
            missing[pattern] = (str(error), error.__cause__ is not None)
    if missing:
        # An option or a layout (the order of an input's axes, given as MODEL=LAYOUT) that only a missing model takes
        # would be refused, so it is dropped. `suite.set` holds the options' values, as --set gives them.
        known_options = {key for entry in entries.values() for key in entry.options}
        options = {key: values for key, values in suite.set.items() if key in known_options}
        layouts = [text for text in suite.layout or () if text.rpartition("=")[0].strip() not in missing]
        suite = suite.model_copy(update={"set": options, "layout": layouts})
    # This makes a case for every model and combination of values, in groups that share their settings.
    groups = expand(list(entries.values()), suite) if entries else []
    if any(DEVICES[device].is_exclusive() for device in {case.device for group in groups for case in group}):
        raise InputError(
            "Only one process may hold this GPU, and the gate's two sides each need one. Use --device cpu."
        )

    def as_asked(case: Case) -> dict[str, Any]:
        """The case with every option that was asked for, and without defaults, which may differ on the other side."""
        # A case omits an option that is at its default. Such an option's value is taken from the entry, which holds
        # the defaults, and `case.options` then overrides those that differ.
        given_options = {key: value for key, value in entries[case.model].options.items() if key in suite.set}
        classes = case.classes if suite.values_on("classes") else None
        return case.but(options=given_options | case.options, classes=classes).model_dump()

    return {"cases": [as_asked(case) for group in groups for case in group], "missing": missing}


def enter_test(test: dict[str, Any]) -> None:
    """Run a pytest test up to its benchmark, where the worker then serves its jobs. `test` is a `SideTest`."""
    # pytest is an extra, which only a comparison of tests needs.
    from framecost.bench.gate.pytest_worker import SideTest, run_to_benchmark

    run_to_benchmark(SideTest(**test))


def leave_test() -> None:
    """End the test that the worker has entered, so that its fixtures clean up."""
    resume_job()


def machine(device: str) -> dict[str, Any]:
    return describe_machine(device).model_dump()


def count(fields: dict[str, Any]) -> dict[str, Any]:
    return counts_of(Case(**fields)).model_dump()


def later_calls(fields: dict[str, Any]) -> dict[str, Any]:
    """Check, in plain torch, that a user's model still does its work after its first call."""
    case = Case(**fields)
    if not is_built_by_user(case):
        return {}
    # `tensor_type` is the type of the case's tensors, which is float32 for a dtype such as int8 or autocast.
    return check_later_calls(case.but(runtime="torch", dtype=case.tensor_type())).model_dump()


def count_layers(fields: dict[str, Any]) -> dict[str, dict[str, int]]:
    return count_case(Case(**fields)).by_module


def replay_on_gpus(fields: dict[str, Any], data_sheets: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return gpu_job.replay_on_gpus(Case(**fields), [Gpu(**sheet) for sheet in data_sheets])


def audit() -> dict[str, Any]:
    """Report which of the repository's files this worker has imported, and which model zoos' libraries.

    A zoo is reported as the prefix of its models' names, such as "timm:".
    """
    zoo_prefixes = [prefix for prefix, module in ZOOS.items() if module in sys.modules]
    return SideImportHook.of_this_side().audit() | {"zoo_prefixes": zoo_prefixes}


def export(fields: dict[str, Any], folder: str) -> dict[str, Any]:
    """Write the case's ONNX file to `folder`, and check its output against torch's."""
    case = Case(**fields)
    export_case(case, Path(folder))
    # `Footage` holds videos to check with. This one is empty, as the gate gives none.
    return check_export(case, Path(folder), Footage()).model_dump(exclude_unset=True)


def build(fields: dict[str, Any], scratch: str) -> None:
    """Build the case in this worker, and warm it up. `scratch` is the side's folder for compiled code and exports."""
    global _warm_up_timing
    timed_case.build(Case(**fields))
    # With `inspect`, the warm-up also reads the peak memory on the CPU.
    _warm_up_timing = timed_case.warm_up(cache=f"{scratch}/compiled", inspect=True, exports=Path(scratch))


def can_be_sliced() -> bool:
    """Whether this worker's case may be timed in slices, and not only in whole calls."""
    return timed_case.traits().can_be_sliced


def plain_loop(seconds: float, calls: int) -> dict[str, Any]:
    """Time consecutive, uninterrupted calls, to find any cost that only a few calls have.

    Like other timing jobs, it then waits until torch's threads have stopped spinning, since they would slow the other
    side.
    """
    loop = timed_case.plain_loop(seconds, calls)
    wait_for_threads_to_sleep()
    return asdict(loop)


def _flow_ms() -> float:
    """The time to compute the optical flow that is a call's input. It is 0 for a model that takes no flow."""
    flow_ms = timed_case.time_flow()
    return 0.0 if flow_ms is None else flow_ms


def uninterrupted_ms() -> float:
    """The time of a call that is not cut into slices, with any optical flow."""
    return timed_case.uninterrupted_ms() + _flow_ms()


def start_turns(in_slices: bool, pair: int) -> tuple[float, int]:
    """Get ready to take turns. Returns a call's seconds, and the fewest turns to take.

    `pair` is the number of earlier pairs of workers, one of each side, that have timed this case.
    """
    pace = timed_case.start_turns(in_slices, pair)
    wait_for_threads_to_sleep()
    return pace


def take_turn() -> tuple[list[float], tuple[float, float]]:
    """Take a turn. Returns its samples, which include any optical flow, and when it began and ended."""
    turn = timed_case.take_turn()
    flow_ms = _flow_ms()
    return [sample + flow_ms for sample in turn.samples_ms], turn.span


def memory() -> dict[str, Any]:
    """Read the peak memory. Also returns any reason to withhold the time."""
    # The setup, which describes how the case was run, holds the doubts that its calls have raised.
    # `adding` merges the fields of these measurements into one.
    reading = _warm_up_timing.adding(timed_case.memory(), Timing(doubts=timed_case.setup().doubts))
    # The gate does not compare the seconds that compiling took.
    return reading.model_dump(exclude_unset=True, exclude={"compile_s"})


def device_ms() -> float | str | None:
    """A GPU's time at work in one call, or why it could not be read. It is None on a device that is not traced.

    It is read with torch's profiler, which slows every later call in its process. So no call may be timed after this.
    """
    reading = timed_case.kernel_times()
    return reading.device_ms if isinstance(reading, KernelTimes) else reading


def resident_mb(fields: dict[str, Any], scratch: str) -> float | None:
    """Build the case in this fresh worker, and read the resident peak of its calls.

    The allocator returns freed memory to the system at once, so gaps in the heap do not count.
    """
    timed_case.build(Case(**fields), gives_memory_back=True)
    timed_case.warm_up(cache=f"{scratch}/compiled", inspect=False, exports=Path(scratch))
    # The sampler makes and times the calls.
    timed_case.workload().sampler.samples_ms(seconds=0, at_least=_CALLS_FOR_MEMORY)
    return timed_case.memory().resident_mb


def time_parts() -> dict[str, float]:
    """Time each layer in one call, and each operator in a second call. It is empty if they cannot be timed apart."""
    ready = timed_case.workload()
    if not ready.shows_operators:
        return {}
    # The sampler has the function that makes a call, the untimed preparation for it (`get_ready`), and the clock
    # (`now`).
    sampler = ready.sampler
    sampler.get_ready()
    layers = layer_times_ms(ready.call.module, sampler.call, sampler.now)
    sampler.get_ready()
    operators = OperatorClock(sampler.now).run(sampler.call)
    wait_for_threads_to_sleep()
    layers_ms = {f"layer {name or '(top level)'}": ms for name, ms in layers.items()}
    operators_ms = {f"operator {name.removeprefix('aten::')}": ms for name, ms in operators.items()}
    return layers_ms | operators_ms
