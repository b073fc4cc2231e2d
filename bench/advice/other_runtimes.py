"""Find out whether a case is faster when it is exported to ONNX and run on another runtime than torch.

A `ReadyWorkload` is the case's torch model, built in this process. A `Call` is a module with its inputs, and
`on_copies` gives the same call with copies of those inputs.
"""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from framecost.bench.advice.paired_timing import PairedTimer
from framecost.bench.advice.selection import AdviceId
from framecost.bench.host.user_code import describe
from framecost.bench.optimizations import Purpose
from framecost.bench.records.case import Case
from framecost.bench.records.measurement import Interval
from framecost.bench.records.profiles import Advice
from framecost.bench.runtimes import export_runtimes, runtime_of
from framecost.bench.runtimes.exported import ExportRuntime
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.timing.stopwatch import wait_for_threads_to_sleep
from framecost.bench.workload.call import Call
from framecost.bench.workload.export import export_case
from framecost.bench.workload.footage import Footage
from framecost.models.registry import lookup

# The name of this kind of fix in a report.
RUNTIME_FIX = "another runtime"
# An export unrolls every Python loop, and may take minutes. It is stopped at this multiple of the seconds that
# the effort allows for a case.
_EXPORT_TIMEOUT_FACTOR = 2.5
# If the timeout would be shorter than this, no export is started.
_MIN_EXPORT_TIMEOUT_S = 10
# Changing the runtime is more work than an edit, so it is advised only if the whole interval of the runtime's time
# over torch's time lies below this ratio.
_MAX_RATIO = 0.95


class _Alarm(BaseException):
    """Interrupts an export. torch's exporter catches every `Exception` and tries again, hence the base class."""


@contextmanager
def _export_timeout(seconds: float) -> Iterator[None]:
    """Raise TimeoutError if the block runs for longer than `seconds`."""

    def interrupt(*_: object) -> None:
        raise _Alarm

    previous_handler = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except _Alarm:
        raise TimeoutError(f"Its export takes over {seconds:.0f} s. framecost table --runtime measures it") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def ratio_to_torch(case: Case, ready: ReadyWorkload, effort: Effort, exports: Path) -> tuple[float, Interval]:
    """The time on the case's runtime over the time of the torch model in `ready`. `exports` holds the ONNX file."""
    call = ready.workload.call()
    # A `Purpose` tells the runtime which case to prepare the call for, and where the exported file is.
    prepared = runtime_of(case).prepare(call, Purpose(case, ready.synchronise, exports=exports))
    exported_module = prepared.call.module

    def run_exported(inputs: Call) -> object:
        return Call(exported_module, inputs.args, inputs.kwargs)()

    # Each library's threads spin for a while after a call, which would slow the other library's next call.
    timer = PairedTimer(call, ready.synchronise, effort, after_call=wait_for_threads_to_sleep)
    # The timer warms up only the export, so this call warms up the torch model.
    call.on_copies()()
    comparison = timer.new_comparison(run_exported, lambda torch_call: torch_call())
    # Each runtime is timed for an eighth of the seconds that the effort allows for a case.
    timer.run([comparison], time.monotonic() + effort.seconds_per_case / 8)
    return comparison.ratio()


def _try_runtime(case: Case, ready: ReadyWorkload, effort: Effort, exports: Path) -> Advice:
    """Export the case, and check and time the export on the case's runtime."""
    runtime = runtime_of(case)
    assert isinstance(runtime, ExportRuntime)
    with _export_timeout(_EXPORT_TIMEOUT_FACTOR * effort.seconds_per_case):
        export_case(case, exports)
    # This compares the export's output with torch's. An empty `Footage` has no videos, so synthetic clips are used.
    error = runtime.check(case, exports, Footage()).output_error
    # The check of a torch model's float32 export either raises or measures the error.
    assert error is not None
    ratio, interval = ratio_to_torch(case, ready, effort, exports)
    instruction = (
        f"Run the model as it is on {runtime.title}. "
        f"To export it, run framecost table with --runtime {case.runtime} --export DIR."
    )
    return Advice(fix=RUNTIME_FIX, what=instruction, ratio=ratio, interval=interval, output_error=error)


def _runtimes_to_try(case: Case) -> list[str]:
    """The installed runtimes that can run the case. torch needs onnxscript to export it."""
    if case.device != "cpu" or case.dtype != "float32" or lookup(case.model).is_video_language:
        return []
    return [name for name in export_runtimes() if find_spec(name) and find_spec("onnxscript")]


def advise_on_runtimes(ready: ReadyWorkload, effort: Effort, exports: Path) -> tuple[dict[AdviceId, Advice], list[str]]:
    """Try the other runtimes.

    Returns the advice to use the fastest, if any is surely faster than torch. Also returns a note on each runtime
    that failed, and on each that was not surely faster.
    """
    if _EXPORT_TIMEOUT_FACTOR * effort.seconds_per_case < _MIN_EXPORT_TIMEOUT_S:
        return {}, ["Other runtimes: an export takes too long for --effort quick."]
    faster = {}
    notes = []
    for name in _runtimes_to_try(ready.case):
        try:
            advice = _try_runtime(ready.case.but(runtime=name), ready, effort, exports)
        except Exception as error:
            notes.append(f"The runtime {name}: {describe(error)}")
            # All runtimes read the same ONNX file, so if the export failed, the others would fail too.
            if isinstance(error, TimeoutError) or not any(exports.glob("*.onnx")):
                break
            continue
        # `interval[1]` is the upper bound of the runtime's time over torch's time.
        if advice.interval[1] < _MAX_RATIO:
            faster[name] = advice
        else:
            notes.append(f"The runtime {name}: no sure gain.")
    if not faster:
        return {}, notes
    fastest = min(faster, key=lambda name: faster[name].ratio)
    # By this id another process finds the same advice again. The runtime's name is enough for that.
    return {AdviceId(RUNTIME_FIX, key=fastest, what=""): faster[fastest]}, notes
