"""Check that the counts describe the calls that get timed: later ones do the same work, and do it inside torch."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from framecost.bench.counting.dispatch import OperatorWatcher
from framecost.bench.counting.equal_work import BoundCall, find_unequal_call, work_of
from framecost.bench.host.user_code import is_out_of_memory
from framecost.bench.records.case import Case
from framecost.bench.records.measurement import Measurement
from framecost.bench.records.measurements import LaterCalls
from framecost.bench.timing.scenario import scenario_for
from framecost.bench.workload.build import build
from framecost.bench.workload.call import Call
from framecost.bench.workload.holdings import is_on_meta, restoring_state, uncompiled
from framecost.bench.workload.variations import Variations
from framecost.errors import InputError

# A model's first call is the one whose work is counted. Then come unwatched calls, up to this number or this time, so
# that a cache or a state can fill.
_MOST_CALLS = 40
_CALLS_S = 0.2
# Then the work of further calls is counted, up to this number or this time.
_WATCHED_CALLS = 12
_WATCHING_S = 0.5
# Python and the timing of each operator take tens of microseconds between two operators. A longer gap is other work.
_LONG_GAP_S = 2e-4
# Work outside torch is reported if it takes over this share of a call, in each of this many calls.
_LARGE_SHARE = 0.25
_GAP_PASSES = 3


class _Gaps(OperatorWatcher):
    """Runs a call, and adds up the time in its operators (`inside_s`) and in long pauses between them (`gaps_s`)."""

    def __init__(self, call: BoundCall) -> None:
        super().__init__()
        self.inside_s = 0.0
        self.gaps_s = 0.0
        # While `self` is entered, every operator goes through `watch`. `uncompiled` runs compiled modules eagerly.
        with uncompiled(), self:
            # This is when the last operator ended.
            self.since = time.perf_counter()
            call()
            self._end_gap()

    def _end_gap(self) -> float:
        """Count the pause since the last operator if it was long, and return the present time."""
        now = time.perf_counter()
        self.gaps_s += now - self.since if now - self.since > _LONG_GAP_S else 0
        return now

    def watch(self, name: str, arguments: dict[str, Any], run: partial[Any]) -> Any:
        """Time one operator, which `run` executes."""
        start = self._end_gap()
        result = run()
        self.since = time.perf_counter()
        self.inside_s += self.since - start
        return result


def require_equal_work(found: Measurement) -> None:
    """Raise if the time is in doubt. This is for callers that have no other figure to give."""
    if cause := found.doubts.get("latency"):
        raise InputError(cause)


def _outside_share(next_call: Callable[[], BoundCall], call_s: float) -> float | None:
    """The share of a call that falls in long gaps between operators, or None if that share is small.

    `next_call` makes each call, and `call_s` is the time of an unwatched one. A stall does not recur in every call, so
    the lowest share counts.
    """
    shares: list[float] = []
    while len(shares) < _GAP_PASSES and min(shares, default=1) > _LARGE_SHARE:
        timed = _Gaps(next_call())
        if timed.gaps_s == 0:
            return None
        # Timing each operator slows the call, so the share is taken in three ways, and the lowest is the safest.
        shares.append(
            min(timed.gaps_s / call_s, 1 - timed.inside_s / call_s, timed.gaps_s / (timed.gaps_s + timed.inside_s))
        )
    return min(shares) if min(shares) > _LARGE_SHARE else None


def _check_calls(counted: Call, next_call: Callable[[], BoundCall], *, on_cpu: bool) -> LaterCalls:
    """Run the call that is counted, and the ones that follow it. If they cannot be watched, nothing is withheld.

    `next_call` returns each further call, on new inputs. The result holds a doubt if their work differs from the
    first's, and any large share of a call that is spent outside torch.
    """
    doubt = None
    share = None
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            first = work_of(counted.module, counted)
            times = list[float]()
            while len(times) < _MOST_CALLS and sum(times) < _CALLS_S:
                call = next_call()
                start = time.perf_counter()
                with uncompiled():
                    call()
                times.append(time.perf_counter() - start)
            doubt = find_unequal_call(first, counted.module, next_call, _WATCHED_CALLS, _WATCHING_S)
            share = _outside_share(next_call, min(times)) if on_cpu else None
    except Exception as error:
        if is_out_of_memory(error):
            raise
    return LaterCalls(outside_torch_share=share, doubts={"latency": doubt} if doubt else {})


def check_own_module(call: Call) -> LaterCalls:
    """Check a module that the user passed in from Python, and leave it as it was."""
    with restoring_state(call.module, restore_values=True):
        if is_on_meta(call.module):
            raise InputError("The module is on the meta device, so it has no values to run on. Use framecost.count.")
        inputs = call.tensors()
        # The first call runs on copies of the inputs, which a model may change. The others get slightly varied copies.
        return _check_calls(call.on_copies(), Variations(call), on_cpu=all(tensor.is_cpu for tensor in inputs))


def check_later_calls(case: Case) -> LaterCalls:
    """Build and check a case, in a worker."""
    workload = build(case)
    call = workload.call()
    next_call = scenario_for(case, call.module).later_calls(case, call)
    return _check_calls(call.on_copies(), next_call, on_cpu=case.device == "cpu")
