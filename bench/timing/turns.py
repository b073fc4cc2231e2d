"""Workers take turns at the machine, so that changes in its speed fall on all alike. Rounds and the gate share this."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median, median_low

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter1d

from framecost.bench.workers.terms import CaseFailure

# A shared machine keeps its speed for about a second. Shorter slices would follow it better, but each costs a switch.
SLICE_S = 0.015
_MOMENTS = 2001
# A call or a moment's ratio this far from the median is a stall, or a cost of few calls.
_UNTYPICAL_CALL, _UNTYPICAL_MOMENT = math.log(2), math.log(1.25)


@dataclass(frozen=True)
class Arrivals:
    """How a live feed's frames fared. `delays_ms` run from a frame's arrival to its answer.

    A frame is missed if it is dropped, or if the next one arrives before its answer.
    """

    delays_ms: list[float]
    arrived: int
    missed: int


@dataclass(frozen=True)
class Turn:
    """One call, or several short ones. `span` is when it began and ended on the machine's clock, stops included."""

    samples_ms: list[float]
    span: tuple[float, float]
    cpu_s: float = 0
    page_faults: float = 0
    arrivals: Arrivals | None = None
    # The time in each part of a video-language model, call by call.
    parts_ms: list[dict[str, float]] = field(default_factory=list)


@dataclass(eq=False)
class Runner:
    """A worker that is to run for about `seconds`, in calls of about `call_s`, and for at least `fewest_turns`.

    `run_for` starts a turn or goes on with one, for some seconds or to its end. It returns the turn once that is over.
    """

    run_for: Callable[[float | None], Turn | None]
    call_s: float
    fewest_turns: int
    seconds: float
    turns: list[Turn] = field(default_factory=list)
    failure: CaseFailure | None = None


class _Pace:
    """How far a runner is through its seconds, which it fills with whole turns."""

    def __init__(self, runner: Runner, in_slices: bool) -> None:
        self.runner, self.spent_s, self.finished_s = runner, 0.0, 0.0
        # Short calls follow an untimed one, and are never stopped.
        self.slice_s = SLICE_S if in_slices and runner.call_s >= SLICE_S else None
        self.turn_s = max(runner.call_s, SLICE_S)

    def add(self, seconds: float, turn: Turn | None) -> None:
        self.spent_s += seconds
        if turn:
            self.runner.turns.append(turn)
            self.finished_s, self.turn_s = self.spent_s, self.spent_s / len(self.runner.turns)

    def is_done(self) -> bool:
        runner = self.runner
        has_enough = len(runner.turns) >= runner.fewest_turns and self.finished_s + self.turn_s / 2 > runner.seconds
        return has_enough or runner.failure is not None

    def due(self, chance: float) -> float:
        """When its next run should come, from 0 to 1. Chance places it, so that none always follows the same one."""
        total_s = max(self.runner.fewest_turns, round(self.runner.seconds / self.turn_s)) * self.turn_s
        return (self.spent_s + chance * (self.slice_s or self.turn_s)) / total_s


def alternate(runners: Sequence[Runner], in_slices: bool, clock: Callable[[], float] = time.monotonic) -> None:
    """Run all the runners' turns, spread evenly over the same stretch of time. One that fails leaves the others."""
    due = {pace: pace.due(random.random()) for pace in (_Pace(runner, in_slices) for runner in runners)}
    while due:
        pace, start = min(due, key=due.__getitem__), clock()
        try:
            turn = pace.runner.run_for(pace.slice_s)
        except CaseFailure as failure:
            turn, pace.runner.failure = None, failure
        pace.add(clock() - start, turn)
        due[pace] = pace.due(random.random())
        if pace.is_done():
            del due[pace]


def _rates_at(moments: NDArray[np.float64], turns: Sequence[Turn], window_s: float) -> NDArray[np.float64]:
    """The calls a millisecond in the nearest turn to each moment, averaged over `window_s` if turns are shorter."""
    starts, ends = np.array([turn.span for turn in turns]).T
    rates = np.array([1 / median(turn.samples_ms) for turn in turns])
    nearest = rates[np.searchsorted((ends[:-1] + starts[1:]) / 2, moments)]
    share = min(1, (window_s - _mean_span_s(turns)) / (moments[-1] - moments[0] or 1))
    return np.asarray(uniform_filter1d(nearest, 1 + 2 * int(share * _MOMENTS / 2), mode="reflect"))


def _mean_span_s(turns: Sequence[Turn]) -> float:
    return sum(turn.span[1] - turn.span[0] for turn in turns) / len(turns)


def _typical(turns: Sequence[Turn]) -> list[Turn]:
    times = [median(turn.samples_ms) for turn in turns]
    middle = median_low(times)
    return [turn for turn, ms in zip(turns, times, strict=True) if abs(math.log(ms / middle)) < _UNTYPICAL_CALL]


def log_ratio(own: Sequence[Turn], theirs: Sequence[Turn]) -> float:
    """The log of one runner's time over another's: the mean, over typical moments, of what the two took just then.

    A long call averages over the machine's changes, so the shorter calls are averaged over as long.
    """
    own, theirs = _typical(own), _typical(theirs)
    # While both were under way, or else between the two.
    _, start, end, _ = sorted(moment for turns in (own, theirs) for moment in (turns[0].span[0], turns[-1].span[1]))
    moments, window_s = np.linspace(start, end, _MOMENTS), max(_mean_span_s(own), _mean_span_s(theirs))
    own_rates, their_rates = (_rates_at(moments, turns, window_s) for turns in (own, theirs))
    logs = np.log(their_rates / own_rates)
    # The median is over calls: a slow one fills more moments, so each of them counts for less.
    order = np.argsort(logs)
    calls = (own_rates * their_rates)[order].cumsum()
    middle = logs[order][np.searchsorted(calls, calls[-1] / 2)]
    # A change of speed falls into the two's calls at different moments. That cancels in a mean, but not in a median.
    return float(logs[np.abs(logs - middle) < _UNTYPICAL_MOMENT].mean())
