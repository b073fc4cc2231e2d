"""Workers take turns at the machine, so that changes in its speed fall on all alike. Rounds and the gate share this."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from framecost.bench.workers.terms import CaseFailure

# A shared machine keeps its speed for about a second. Shorter slices would follow it better, but each costs a switch.
SLICE_S = 0.015


@dataclass(frozen=True)
class Turn:
    """One call, or several short ones. `span` is when it began and ended on the machine's clock, stops included."""

    samples_ms: list[float]
    span: tuple[float, float]
    page_faults: float = 0
    # Whatever else the workload's scenario noted, such as the frames that were missed.
    details: Any = None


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
