"""The jobs that advise on a case in a worker: find its slow lines of code and its fixes, and time the fixes again.

An `Advised` is the stored result. It has the time of each of the model's `lines`, the `advice` for each fix that pays,
`advice_together` for all edits made at once, and in `tried` a note on each attempt that gave no advice. A
`ReadyWorkload` is a case's workload, built in this process for timing.

Each piece of advice has an `AdviceId`, by which another process finds the same fix again.
"""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from framecost.bench.advice.adviser import Adviser
from framecost.bench.advice.lines import lines_of
from framecost.bench.advice.other_runtimes import RUNTIME_FIX, advise_on_runtimes, ratio_to_torch
from framecost.bench.advice.paired_timing import PairedTimer
from framecost.bench.advice.recording import noting_where_layers_are_built
from framecost.bench.advice.selection import AdviceId
from framecost.bench.host.load import CpuReading
from framecost.bench.host.user_code import describe
from framecost.bench.records.case import Case
from framecost.bench.records.profiles import Advised
from framecost.bench.timing.effort import Effort
from framecost.bench.timing.ready import ReadyWorkload
from framecost.errors import InputError

# A record keeps this many of the model's slowest lines.
_MAX_LINES = 40
# When other work takes the cores, threads wait for each other. That slows some operators a hundredfold and others
# not at all, so gains are withheld if other work took more than this share of the case's processor time.
_MAX_LOST_CPU_SHARE = 0.25
_CANNOT_RECORD = "No fix was tried, as the call cannot be run again from its torch functions alone."
_CPU_CONTENDED = (
    "Its fixes are withheld, as other work took the cores. Repeat it when it is quiet, or with --threads 1."
)


class AdviceWithIds(NamedTuple):
    """What one process found, with an id for each piece of `advised.advice`, in the same order."""

    advised: Advised
    ids: Sequence[AdviceId] = ()


def _build(case: Case) -> ReadyWorkload:
    # torch may warn about the steps of an edited trace, and such warnings are not about the user's model.
    warnings.simplefilter("ignore")
    with noting_where_layers_are_built():
        return ReadyWorkload.built(case)


def _make_adviser(ready: ReadyWorkload, effort: Effort) -> Adviser:
    """Warm the model up, and record its call as a trace."""
    call = ready.workload.call()
    timer = PairedTimer(call, ready.synchronise, effort)
    # The model may change its inputs, so the warm-up call gets copies of them.
    call.on_copies()()
    return Adviser(call, ready.case, timer)


def _lines_and_edits(ready: ReadyWorkload, effort: Effort, latency_ms: float, *, tries_fixes: bool) -> AdviceWithIds:
    """Find the model's slowest lines, and with `tries_fixes` the edits that pay. A failed recording gives a note."""
    try:
        adviser = _make_adviser(ready, effort)
    except Exception as error:
        return AdviceWithIds(Advised(tried=[f"{_CANNOT_RECORD} {describe(error)}"]))
    # A trace is repeatable if running it gives the model's own output.
    if not (adviser.is_repeatable() and adviser.trace.steps):
        causes = "It may be TorchScript, draw random numbers, or keep a state."
        return AdviceWithIds(Advised(tried=[f"{_CANNOT_RECORD} {causes}"]))
    if tries_fixes:
        advice, together = adviser.advise(effort.seconds_per_case)
    else:
        advice = []
        together = None
    slowest_lines = sorted(lines_of(adviser.trace, latency_ms), key=lambda line: -line.ms)[:_MAX_LINES]
    distinct_notes = list(dict.fromkeys(adviser.tried))
    advised = Advised(lines=slowest_lines, advice=advice, advice_together=together, tried=distinct_notes)
    # `offered` has the ids of `advice`, in the same order.
    return AdviceWithIds(advised, adviser.offered)


def _was_cpu_contended(case: Case, since: CpuReading) -> bool:
    """Whether the case runs on several CPU threads, and other work has taken too much of their cores."""
    is_threaded = case.threads > 1 and case.device == "cpu"
    return is_threaded and since.lost_share(CpuReading.now(), case.threads) > _MAX_LOST_CPU_SHARE


def advise_case(case: Case, effort: Effort, latency_ms: float, exports: Path, tries_fixes: bool) -> AdviceWithIds:
    """Split `latency_ms` among the model's lines, and with `tries_fixes` also try edits and other runtimes.

    `exports` is the folder for the ONNX file that other runtimes need.
    """
    if case.mode != "inference" or case.optimize != "none":
        note = "Lines and fixes are for a whole clip in plain torch. Leave out --optimize and --mode."
        return AdviceWithIds(Advised(tried=[note]))
    ready = _build(case)
    cpu_at_start = CpuReading.now()
    advised, edit_ids = _lines_and_edits(ready, effort, latency_ms, tries_fixes=tries_fixes)
    if not tries_fixes:
        return AdviceWithIds(advised)
    runtime_advice, runtime_notes = advise_on_runtimes(ready, effort, exports)
    if _was_cpu_contended(case, cpu_at_start):
        return AdviceWithIds(Advised(lines=advised.lines, doubts={"advice": _CPU_CONTENDED}))
    advised = advised.but(advice=[*advised.advice, *runtime_advice.values()], tried=[*advised.tried, *runtime_notes])
    return AdviceWithIds(advised, [*edit_ids, *runtime_advice])


def retime_case(
    case: Case, effort: Effort, exports: Path, alone: Sequence[AdviceId], combined: Sequence[AdviceId]
) -> dict[AdviceId, float]:
    """Time again what `advise_case` found: the fixes in `alone` one by one, and those in `combined` at once.

    Returns the call's time with each fix over its time without.
    """
    ready = _build(case)
    cpu_at_start = CpuReading.now()
    edits = [advice_id for advice_id in alone if advice_id.fix != RUNTIME_FIX]
    runtimes = [advice_id for advice_id in alone if advice_id.fix == RUNTIME_FIX]
    ratios = {}
    if edits or combined:
        # The edits are already found and checked, so they get a quarter of the time that the search had.
        ratios = _make_adviser(ready, effort).retime(edits, combined, effort.seconds_per_case / 4)
    for advice_id in runtimes:
        # In the advice to use another runtime, `key` is that runtime's name.
        # The ratio's interval within this one process is not needed.
        ratios[advice_id], _ = ratio_to_torch(case.but(runtime=advice_id.key), ready, effort, exports)
    if _was_cpu_contended(case, cpu_at_start):
        raise InputError(_CPU_CONTENDED)
    return ratios
