"""Advise on a case, in a worker: the lines that take its time, the fixes that save some, and other runtimes."""

import signal
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from framecost.bench.advice.adviser import Adviser, Name
from framecost.bench.advice.racing import Race
from framecost.bench.advice.recording import noting_where_layers_are_built
from framecost.bench.host.load import CpuReading
from framecost.bench.host.user_code import describe
from framecost.bench.optimizations import Purpose
from framecost.bench.records.case import Case
from framecost.bench.records.measurement import Interval
from framecost.bench.records.profiles import Advice, Advised
from framecost.bench.runtimes import export_runtimes, runtime_of
from framecost.bench.runtimes.exported import ExportRuntime
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.timing.stopwatch import wait_for_threads_to_sleep
from framecost.bench.workload.call import Call
from framecost.bench.workload.export import export_case
from framecost.bench.workload.footage import Footage
from framecost.errors import InputError
from framecost.models.registry import lookup

_MOST_LINES = 40
# An export spells out every round of a loop, and may take minutes. It gets so many of the effort's budgets for a case.
_EXPORT_BUDGETS, _SHORTEST_EXPORT_S = 2.5, 10
# Another runtime is more work than an edit, so it must gain more.
_WORTH_A_RUNTIME = 0.95
# Threads that wait for each other's cores slow some operators a hundredfold, and others not at all.
_CROWDED_SHARE = 0.25
_CANNOT_RECORD = "No fix was tried, as the call cannot be run again from its torch functions alone."
_RUNTIME = "another runtime"
_CROWDED = "Its fixes are withheld, as other work took the cores. Repeat it when it is quiet, or with --threads 1."


class Found(NamedTuple):
    """What one process found, and the name of each piece of its advice."""

    advised: Advised
    names: Sequence[Name] = ()


def _adviser(ready: ReadyWorkload, effort: Effort) -> Adviser:
    call = ready.workload.call()
    race = Race(call, ready.synchronise, effort)
    call.on_copies()()
    adviser = Adviser(call, ready.case, race)
    race.run([adviser.model], 0)
    return adviser


def _edits(ready: ReadyWorkload, effort: Effort, latency_ms: float, *, tries_fixes: bool) -> Found:
    try:
        adviser = _adviser(ready, effort)
    except Exception as error:
        return Found(Advised(tried=[f"{_CANNOT_RECORD} {describe(error)}"]))
    if not (adviser.is_repeatable() and adviser.trace.steps):
        causes = "It may be TorchScript, draw random numbers, or keep a state."
        return Found(Advised(tried=[f"{_CANNOT_RECORD} {causes}"]))
    advice, together = adviser.advise(effort.seconds_per_case) if tries_fixes else ([], None)
    lines = sorted(adviser.lines(latency_ms), key=lambda line: -line.ms)[:_MOST_LINES]
    tried = list(dict.fromkeys(adviser.tried))
    return Found(Advised(lines=lines, advice=advice, advice_together=together, tried=tried), adviser.offered)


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


def _race_on_its_runtime(case: Case, ready: ReadyWorkload, effort: Effort, folder: Path) -> tuple[float, Interval]:
    call = ready.workload.call()
    loaded = runtime_of(case).prepare(call, Purpose(case, ready.synchronise, exports=folder)).call.module
    race = Race(call, ready.synchronise, effort, wait_for_threads_to_sleep)
    call.on_copies()()
    racer = race.enter(lambda clip: Call(loaded, clip.args, clip.kwargs)(), lambda clip: clip())
    race.run([racer], time.monotonic() + effort.seconds_per_case / 8)
    return racer.ratio()


def _on_its_runtime(case: Case, ready: ReadyWorkload, effort: Effort, folder: Path) -> Advice:
    runtime = runtime_of(case)
    assert isinstance(runtime, ExportRuntime)
    with _within(_EXPORT_BUDGETS * effort.seconds_per_case):
        export_case(case, folder)
    error = runtime.check(case, folder, Footage()).output_error
    ratio, interval = _race_on_its_runtime(case, ready, effort, folder)
    what = f"Run the model as it is on {runtime.title}. In `framecost table`, --runtime {case.runtime} --export DIR"
    return Advice(fix=_RUNTIME, what=f"{what} writes it.", ratio=ratio, interval=interval, output_error=error or 0)


def _other_runtimes(ready: ReadyWorkload, effort: Effort, folder: Path) -> Found:
    """The advice to use the fastest other runtime that is installed, if that is surely faster than torch."""
    case, faster, tried = ready.case, {}, []
    suits = (case.device, case.dtype) == ("cpu", "float32") and not lookup(case.model).is_video_language
    if _EXPORT_BUDGETS * effort.seconds_per_case < _SHORTEST_EXPORT_S:
        return Found(Advised(tried=["Other runtimes: an export takes too long for --effort quick."]))
    for name in (name for name in export_runtimes() if suits and find_spec(name) and find_spec("onnxscript")):
        try:
            advice = _on_its_runtime(case.but(runtime=name), ready, effort, folder)
        except Exception as error:
            tried.append(f"The runtime {name}: {describe(error)}")
            if isinstance(error, TimeoutError) or not any(folder.glob("*.onnx")):
                break
        else:
            if advice.interval[1] < _WORTH_A_RUNTIME:
                faster[_RUNTIME, name, ""] = advice
            else:
                tried.append(f"The runtime {name}: no sure gain.")
    best = sorted(faster, key=lambda name: faster[name].ratio)[:1]
    return Found(Advised(advice=[faster[name] for name in best], tried=tried), best)


def _was_crowded(case: Case, since: CpuReading) -> bool:
    is_threaded = case.threads > 1 and case.device == "cpu"
    return is_threaded and since.lost_share(CpuReading.now(), case.threads) > _CROWDED_SHARE


def _built(case: Case) -> ReadyWorkload:
    # What torch says of an edited trace is no news about the user's model.
    warnings.simplefilter("ignore")
    with noting_where_layers_are_built():
        return ReadyWorkload.built(case)


def advise_case(case: Case, effort: Effort, latency_ms: float, exports: Path, tries_fixes: bool) -> Found:
    if (case.mode, case.optimize) != ("inference", "none"):
        only = "Lines and fixes are for a whole clip in plain torch. Leave out --optimize and --mode."
        return Found(Advised(tried=[only]))
    ready, load = _built(case), CpuReading.now()
    own, names = _edits(ready, effort, latency_ms, tries_fixes=tries_fixes)
    if not tries_fixes:
        return Found(own)
    other, runtimes = _other_runtimes(ready, effort, exports)
    if _was_crowded(case, load):
        return Found(Advised(lines=own.lines, doubts={"advice": _CROWDED}))
    return Found(own.but(advice=[*own.advice, *other.advice], tried=[*own.tried, *other.tried]), [*names, *runtimes])


def retime_case(
    case: Case, effort: Effort, exports: Path, alone: Sequence[Name], combined: Sequence[Name]
) -> dict[Name, float]:
    """The ratios of fixes that `advise_case` found, in this process."""
    ready, load = _built(case), CpuReading.now()
    edits, ratios = [name for name in alone if name[0] != _RUNTIME], {}
    if edits or combined:
        ratios = _adviser(ready, effort).retime(edits, combined, effort.seconds_per_case / 4)
    for name in (name for name in alone if name[0] == _RUNTIME):
        ratios[name], _ = _race_on_its_runtime(case.but(runtime=name[1]), ready, effort, exports)
    if _was_crowded(case, load):
        raise InputError(_CROWDED)
    return ratios
