"""Check, for each model, that calls which are cut into slices read the same as uninterrupted calls.

They do not if the model waits for anything that goes on while its worker is paused, such as the wall clock, another
process or a lock. No list of such things is complete, so the two readings are compared.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from framecost.bench.timing.turns import Runner, Turn, alternate
from framecost.bench.workers.terms import CaseFailure

# Two readings agree if the sliced time over the uninterrupted one is in this range.
# Refilling the caches after each pause adds a few percent, so the range reaches further up than down.
_LOWEST_RATIO = 0.95
_HIGHEST_RATIO = 1.10
# One comparison can be spoilt by a change in the machine's speed. So comparisons go on until those that agree
# outnumber those that do not by this many, or the other way round.
_LEAD = 2
_MOST_COMPARISONS = 8


@dataclass(frozen=True)
class SlicedWorker:
    """A worker that is ready for turns in slices. Without `uninterrupted_ms` it runs, but is not checked."""

    # This runs a turn for some seconds, or with None to its end. It returns the turn once that is over.
    run_for: Callable[[float | None], Turn | None]
    # The approximate length of a call.
    call_s: float
    # This times the call without pausing it.
    uninterrupted_ms: Callable[[], float] | None


def slices_may_have_caused(failure: CaseFailure) -> bool:
    """Whether a turn that failed in slices should be tried again uninterrupted, as when a paused worker held a lock."""
    # This is the status of a failure that has no more specific one, such as "timeout" or "out-of-memory".
    return failure.status == "error"


def _sliced_ms(workers: Sequence[SlicedWorker], clock: Callable[[], float]) -> list[float]:
    """Each worker's median call when all of them alternate in slices."""
    # A `Runner` has one worker run for about `seconds`, and collects its turns or its failure.
    seconds = max(worker.call_s for worker in workers)
    runners = [Runner(worker.run_for, worker.call_s, fewest_turns=1, seconds=seconds) for worker in workers]
    alternate(runners, in_slices=True, clock=clock)
    for runner in runners:
        if runner.failure:
            raise runner.failure
    return [median(sample for turn in runner.turns for sample in turn.samples_ms) for runner in runners]


def slices_are_true(workers: Sequence[SlicedWorker], clock: Callable[[], float] = time.monotonic) -> bool:
    """Whether the workers' calls read the same when they alternate in slices as when each runs uninterrupted."""
    # For each worker that is still being checked: the comparisons that agreed, less those that did not.
    leads = {worker: 0 for worker in workers if worker.uninterrupted_ms}
    for _ in range(_MOST_COMPARISONS):
        if not leads or min(leads.values()) <= -_LEAD:
            break
        for worker, sliced_ms in zip(workers, _sliced_ms(workers, clock), strict=True):
            if worker in leads and worker.uninterrupted_ms:
                agrees = _LOWEST_RATIO <= sliced_ms / worker.uninterrupted_ms() <= _HIGHEST_RATIO
                leads[worker] += 1 if agrees else -1
        leads = {worker: lead for worker, lead in leads.items() if lead < _LEAD}
    return not leads
