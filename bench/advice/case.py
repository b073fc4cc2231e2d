"""Advise on a case, in a worker: the lines that take its time, the fixes that save some, and other runtimes."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from framecost.bench.advice.adviser import Adviser
from framecost.bench.advice.racing import Race
from framecost.bench.advice.recording import noting_where_layers_are_built
from framecost.bench.host.load import CpuReading
from framecost.bench.host.user_code import describe
from framecost.bench.optimizations import Purpose
from framecost.bench.records.case import Case
from framecost.bench.records.profiles import Advice, Advised
from framecost.bench.runtimes import export_runtimes, runtime_of
from framecost.bench.runtimes.exported import ExportRuntime
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.timing.rounds import Effort
from framecost.bench.timing.stopwatch import wait_for_threads_to_sleep
from framecost.bench.workload.call import Call
from framecost.bench.workload.export import export_case
from framecost.bench.workload.footage import Footage
from framecost.models.registry import lookup

_MOST_LINES = 40
# An export spells out every round of a loop, and may take minutes. It gets so many of the effort's budgets for a case.
_EXPORT_BUDGETS, _SHORTEST_EXPORT_S = 2.5, 10
# Another runtime is more work than an edit, so it must gain more.
_WORTH_A_RUNTIME = 0.95
# Threads that wait for each other's cores slow some operators a hundredfold, and others not at all.
_CROWDED_SHARE = 0.25
_CANNOT_RECORD = "No fix was tried, as the call cannot be run again from its torch functions alone."
_CROWDED = "Its fixes are withheld, as other work took the cores. Repeat it when it is quiet, or with --threads 1."


def _edits(ready: ReadyWorkload, effort: Effort, latency_ms: float, *, tries_fixes: bool) -> Advised:
    call = ready.workload.call()
    race = Race(call, ready.synchronise, effort)
    try:
        call.on_copies()()
        adviser = Adviser(call, ready.case, race)
    except Exception as error:
        return Advised(tried=[f"{_CANNOT_RECORD} {describe(error)}"])
    if not (adviser.is_repeatable and adviser.trace.steps):
        return Advised(tried=[f"{_CANNOT_RECORD} It may be TorchScript, draw random numbers, or keep a state."])
    race.run([adviser.model], 0)
    advice, together = adviser.advise(3 * effort.seconds_per_case) if tries_fixes else ([], None)
    lines = sorted(adviser.lines(latency_ms), key=lambda line: -line.ms)[:_MOST_LINES]
    return Advised(lines=lines, advice=advice, advice_together=together, tried=list(dict.fromkeys(adviser.tried)))


class _TooLong(BaseException):
    """It is no Exception, since the exporter would take that for its own and try another way."""


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _TooLong

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except _TooLong:
        raise TimeoutError(f"Its export takes over {seconds:.0f} s. framecost table --runtime measures it") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _on_its_runtime(case: Case, ready: ReadyWorkload, effort: Effort, folder: Path) -> Advice:
    runtime, call = runtime_of(case), ready.workload.call()
    assert isinstance(runtime, ExportRuntime)
    with _within(_EXPORT_BUDGETS * effort.seconds_per_case):
        export_case(case, folder)
    error = runtime.check(case, folder, Footage()).output_error
    loaded = runtime.prepare(call, Purpose(case, ready.synchronise, exports=folder)).call.module
    race = Race(call, ready.synchronise, effort, wait_for_threads_to_sleep)
    call.on_copies()()
    racer = race.enter(lambda clip: Call(loaded, clip.args, clip.kwargs)(), lambda clip: clip())
    race.run([racer], time.monotonic() + effort.seconds_per_case / 3)
    ratio, interval = racer.ratio()
    what = (
        f"Run the model as it is on {runtime.title}. framecost table --runtime {case.runtime} --export DIR writes it."
    )
    return Advice(fix="another runtime", what=what, ratio=ratio, interval=interval, output_error=error or 0)


def _other_runtimes(ready: ReadyWorkload, effort: Effort, folder: Path) -> Advised:
    """The advice to use the fastest other runtime that is installed, if that is surely faster than torch."""
    case, faster, tried = ready.case, [], []
    suits = (case.device, case.dtype) == ("cpu", "float32") and not lookup(case.model).is_video_language
    if _EXPORT_BUDGETS * effort.seconds_per_case < _SHORTEST_EXPORT_S:
        return Advised(tried=["Other runtimes: an export takes too long for --effort quick."])
    for name in (name for name in export_runtimes() if suits and find_spec(name) and find_spec("onnxscript")):
        try:
            advice = _on_its_runtime(case.but(runtime=name), ready, effort, folder)
        except Exception as error:
            tried.append(f"The runtime {name}: {describe(error)}")
            if isinstance(error, TimeoutError) or not any(folder.glob("*.onnx")):
                break
        else:
            if advice.interval[1] < _WORTH_A_RUNTIME:
                faster.append(advice)
            else:
                tried.append(f"The runtime {name}: no sure gain.")
    return Advised(advice=sorted(faster, key=lambda advice: advice.ratio)[:1], tried=tried)


def advise_case(case: Case, effort: Effort, latency_ms: float, exports: Path, *, tries_fixes: bool) -> Advised:
    if (case.mode, case.optimize) != ("inference", "none"):
        return Advised(tried=["Lines and fixes are for a whole clip in plain torch. Leave out --optimize and --mode."])
    with noting_where_layers_are_built():
        ready = ReadyWorkload.built(case)
    load = CpuReading.now()
    found = _edits(ready, effort, latency_ms, tries_fixes=tries_fixes)
    if not tries_fixes:
        return found
    elsewhere = _other_runtimes(ready, effort, exports)
    if case.threads > 1 and case.device == "cpu" and load.lost_share(CpuReading.now(), case.threads) > _CROWDED_SHARE:
        return Advised(lines=found.lines, doubts={"advice": _CROWDED})
    return found.but(advice=[*found.advice, *elsewhere.advice], tried=[*found.tried, *elsewhere.tried])
