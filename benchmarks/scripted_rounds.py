"""Real rounds with scripted workers on a simulated clock, so that thousands can run and the true ratio is known."""

from collections import Counter
from types import SimpleNamespace

import numpy as np

from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Setup, Timing
from framecost.bench.timing import timed_case
from framecost.bench.timing.rare_costs import PlainLoop
from framecost.bench.timing.rounds import Round
from framecost.bench.timing.timings import MovementReading, Traits
from framecost.bench.timing.turns import Turn

FAST, SLOW, CLOSE, CONTROL = (Case(model=name, frames=1, size=1) for name in ("fast", "slow", "close", "control"))
OURS = {"can_be_sliced": True, "can_share": True}
SLICED = {"can_be_sliced": True}
USERS = {"can_be_sliced": True, "is_foreign": True, "needs_clock_check": True}
_STEP_MS = 5
_LOOP_CALLS = 60


def two_speeds(seed, spell_s=0.5):
    """A machine that is 40% slower in spells of about `spell_s`."""
    changes = np.random.default_rng(seed).exponential(spell_s, 2000).cumsum()
    return lambda now: 1 + 0.4 * (np.searchsorted(changes, now) % 2)


def run_round(work_ms, effort, cases=(SLOW,), slowness=lambda now: 1, traits=SLICED, control=None, **settings):
    """Time `cases` against `baseline` or FAST. Each timing's `round` is the number of its case's processes.

    `work_ms` gives a call's time from the case and its process's number, and `slowness` the machine's at a moment.
    The calls of the cases in `on_the_wall_clock` go on while they are paused.
    """
    baseline, insertions = settings.pop("baseline", FAST), settings.pop("insertions", None)
    clock, built = SimpleNamespace(now=0.0), Counter()
    fewest_turns, on_the_wall_clock = settings.pop("fewest_turns", 1), settings.pop("on_the_wall_clock", ())

    class ScriptedWorker:
        closed = False

        def __init__(self, case, environment=None):
            self.case, self.left_ms = case, None

        def call(self, job, *args):
            if job is timed_case.for_case:
                self.case, job, *args = args
            if job in (timed_case.take_turn, timed_case.uninterrupted_ms):
                return self.run_for(None, job)
            if job is timed_case.build:
                built[self.case] += 1
            if job is timed_case.start_turns:
                return self.call_ms() / 1000, fewest_turns
            if job is timed_case.traits:
                return Traits(call_s=self.call_ms() / 1000, **traits)
            if job is timed_case.plain_loop:
                samples = [self.call(timed_case.uninterrupted_ms) for _ in range(_LOOP_CALLS)]
                return PlainLoop(samples, [0] * _LOOP_CALLS)
            answers = {
                timed_case.setup: Setup(),
                timed_case.time_movement: MovementReading(1, 1),
                timed_case.ceiling: 1,
            }
            unmeasured = (timed_case.time_flow, timed_case.kernel_times, timed_case.time_layout_copies)
            return None if job in unmeasured else answers.get(job, Timing())

        def call_ms(self):
            return work_ms(self.case, built[self.case])

        def run_for(self, seconds, job):
            if self.left_ms is None:
                self.left_ms, self.own_ms, self.start = self.call_ms(), 0, clock.now
            elif self.case in on_the_wall_clock:
                self.left_ms -= 1000 * (clock.now - self.paused_at)
            end = clock.now + (seconds or np.inf)
            while self.left_ms > 0 and clock.now < end:
                done_ms = min(self.left_ms, _STEP_MS)
                step_ms = done_ms * slowness(clock.now)
                self.left_ms -= done_ms
                self.own_ms += step_ms
                clock.now += step_ms / 1000
            self.paused_at = clock.now
            if self.left_ms > 0:
                return None
            self.left_ms = None
            return Turn([self.own_ms], (self.start, clock.now)) if job is timed_case.take_turn else self.own_ms

        def cpu_s(self):
            return 0

        def pause(self):
            return True

        close = pause

    timing = Round(
        dict.fromkeys([baseline, *cases], baseline),
        effort,
        ScriptedWorker,
        lambda: clock.now,
        control,
        insertions=insertions,
    )
    return {case: timed.but(round=built[case]) for case, timed in timing.run(**settings).items()}


def covers(seed, effort, traits, ratio=1.01, deviation=0.01, **settings):
    """Whether a round's interval holds the true ratio, when each process's time is off by Gaussian noise."""
    noise = np.random.default_rng(seed).lognormal(0, deviation, (2, 40))

    def work_ms(case, process):
        return 40 * ratio * noise[0, process] if case == SLOW else 40 * noise[1, process]

    low, high = run_round(work_ms, effort, traits=traits, **settings)[SLOW].ratio_interval
    return low < ratio < high
