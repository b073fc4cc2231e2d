"""Alternate the calls of several workers, so that changes in the machine's speed affect them all alike."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any

from framecost.bench.host.clock import Clock
from framecost.bench.workers.terms import CaseFailure

# The length of a slice. A machine with other users keeps its speed for about a second. Shorter slices would follow
# its changes better, but each costs a switch between processes.
SLICE_S = 0.015
# A turn is stalled if its threads waited for a core in more than this share of it.
_STALLED_SHARE = 0.015


@dataclass(frozen=True)
class Turn:
    """One call, or several short ones. `span` is when it began and ended on the machine's clock, pauses included."""

    samples_ms: list[float]
    span: tuple[float, float]
    # The mean number of page faults in a call.
    page_faults: float = 0
    # Whatever else the workload's scenario noted, such as the frames that were missed.
    details: Any = None
    # A GPU's frequency just after the turn, and whether it was throttled.
    clock: Clock | None = None
    # The share of the turn in which a thread waited for a core that other work held. It is 0 where that is not known.
    waiting_share: float = 0

    def is_stalled(self) -> bool:
        return self.waiting_share > _STALLED_SHARE


def unstalled(turns: Sequence[Turn]) -> list[Turn]:
    """The turns that other work did not hold up. If it held up most of them, the half that waited least."""
    typical_share = median_low(turn.waiting_share for turn in turns)
    return [turn for turn in turns if not turn.is_stalled() or turn.waiting_share <= typical_share]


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
    # The error that ended its turns early, if one did.
    failure: CaseFailure | None = None


class _Progress:
    """How much of its time a runner has used. It always stops at the end of a turn."""

    def __init__(self, runner: Runner, in_slices: bool) -> None:
        self.runner = runner
        self.spent_s = 0.0
        # The time that was spent up to the end of the last whole turn.
        self.finished_s = 0.0
        # A call that is shorter than a slice is never paused.
        self.slice_s = SLICE_S if in_slices and runner.call_s >= SLICE_S else None
        # The expected length of a turn, which the finished turns correct.
        self.turn_s = max(runner.call_s, SLICE_S)

    def add(self, seconds: float, turn: Turn | None) -> None:
        self.spent_s += seconds
        if turn:
            self.runner.turns.append(turn)
            self.finished_s = self.spent_s
            self.turn_s = self.spent_s / len(self.runner.turns)

    def is_done(self) -> bool:
        runner = self.runner
        # Another turn is taken only if over half of it fits in the runner's time.
        has_enough = len(runner.turns) >= runner.fewest_turns and self.finished_s + self.turn_s / 2 > runner.seconds
        # If other work has stalled every turn so far, the runner gets one more.
        all_stalled = all(turn.is_stalled() for turn in runner.turns)
        needs_another = all_stalled and len(runner.turns) == runner.fewest_turns
        return (has_enough and not needs_another) or runner.failure is not None

    def next_position(self) -> float:
        """When the runner should run next, from 0 at the start of all turns to 1 at their end.

        The position has a random part, so that no runner always follows the same other runner.
        """
        total_s = max(self.runner.fewest_turns, round(self.runner.seconds / self.turn_s)) * self.turn_s
        return (self.spent_s + random.random() * (self.slice_s or self.turn_s)) / total_s


def alternate(runners: Sequence[Runner], in_slices: bool, clock: Callable[[], float] = time.monotonic) -> None:
    """Run all the runners' turns, spread evenly over the same stretch of time. If one fails, the others go on.

    With `in_slices`, a long call is paused after each slice. Otherwise every turn runs to its end.
    """
    progresses = [_Progress(runner, in_slices) for runner in runners]
    positions = {progress: progress.next_position() for progress in progresses}
    while positions:
        progress = min(positions, key=positions.__getitem__)
        start = clock()
        try:
            turn = progress.runner.run_for(progress.slice_s)
        except CaseFailure as failure:
            turn = None
            progress.runner.failure = failure
        progress.add(clock() - start, turn)
        positions[progress] = progress.next_position()
        if progress.is_done():
            del positions[progress]
