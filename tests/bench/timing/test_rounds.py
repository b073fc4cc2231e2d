"""Rounds and their turns, with scripted workers on a fake clock."""

import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Outcome, Setup, Timing
from framecost.bench.timing import contestant
from framecost.bench.timing.rounds import Effort, Round
from framecost.bench.timing.timings import levelled_across_rounds
from framecost.bench.timing.turns import Turn, log_ratio
from framecost.bench.workers.terms import CaseFailure

FAST, SLOW, CLOSE, CONTROL = (Case(model=name, frames=1, size=1) for name in ("fast", "slow", "close", "control"))


@pytest.fixture(autouse=True)
def same_order():
    random.seed(0)


def run_round(
    work_ms, effort, cases=(SLOW,), slowness=lambda now: 1, whole=(), control=None, fewest_turns=1, **handlers
):
    """`work_ms` gives a call's time from the case and the process's number. `slowness` is the machine's at a moment."""
    clock, started = SimpleNamespace(now=0.0), Counter()

    class FakeWorker:
        def __init__(self, case):
            self.case, self.left_ms = case, None
            started[case] += 1

        def call(self, job, *args):
            if job is contestant.start_turns:
                return work_ms(self.case, started[self.case]) / 1000, fewest_turns
            answers = {contestant.setup: Setup(), contestant.watch: contestant.Watched(1, 1), contestant.ceiling: 1}
            answers |= {contestant.can_be_sliced: self.case not in whole, contestant.time_flow: None}
            return answers.get(job, Timing())

        def run_for(self, seconds, job):
            if self.left_ms is None:
                self.left_ms, self.own_ms, self.start = work_ms(self.case, started[self.case]), 0, clock.now
            end = clock.now + (seconds or np.inf)
            while self.left_ms > 0 and clock.now < end:
                done_ms = min(self.left_ms, 5)
                step_ms = done_ms * slowness(clock.now)
                self.left_ms, self.own_ms = self.left_ms - done_ms, self.own_ms + step_ms
                clock.now += step_ms / 1000
            if self.left_ms > 0:
                return None
            self.left_ms = None
            return Turn([self.own_ms], (self.start, clock.now))

        def pause(self):
            return True

        close = pause

    timing = Round(dict.fromkeys([FAST, *cases], FAST), effort, FakeWorker, lambda: clock.now, control)
    return {case: timed.but(round=started[case]) for case, timed in timing.run(**handlers).items()}


def processes(timing):
    return timing.round


def two_states(seed):
    """A machine that is 40% slower in spells of about half a second."""
    changes = np.random.default_rng(seed).exponential(0.5, 200).cumsum()
    return lambda now: 1 + 0.4 * (np.searchsorted(changes, now) % 2)


def test_slices_cancel_changes_of_speed_that_whole_calls_cannot():
    def errors(whole):
        work, effort = (lambda case, _: 450 if case == SLOW else 300), Effort(3, 0.9, 10, 0.01)
        timed = [run_round(work, effort, slowness=two_states(seed), whole=whole)[SLOW] for seed in range(12)]
        assert {each.ratio_method for each in timed} == {"whole calls" if whole else "slices"}
        return np.sqrt(np.mean([(each.latency_ratio / 1.5 - 1) ** 2 for each in timed]))

    assert errors(whole=()) < 0.01 and errors(whole=(SLOW,)) > 0.03


@pytest.mark.parametrize("slow_ms", [8, 80, 400])
def test_intervals_cover_the_ratio_of_short_and_long_calls(slow_ms):
    def covers(seed):
        draw = np.random.default_rng(seed).lognormal(0, 0.02, (2, 10))
        work = lambda case, process: slow_ms * draw[0, process] if case == SLOW else 40 * draw[1, process]  # noqa: E731
        low, high = run_round(work, Effort(4, 0.3, 10, 0.01), slowness=two_states(seed))[SLOW].ratio_interval
        return low < slow_ms / 40 < high

    assert sum(map(covers, range(40))) >= 35


def test_a_time_over_its_baselines_is_its_ratio_and_the_median_of_its_samples():
    work = lambda case, _: {FAST: 40, CLOSE: 41, SLOW: 170, CONTROL: 5}[case]  # noqa: E731
    timed = run_round(work, Effort(3, 0.3, 1e-6, 3), [SLOW, CLOSE], two_states(0), control=CONTROL)
    for row in (timed[SLOW], timed[CLOSE]):
        assert row.latency_ms / timed[FAST].latency_ms == pytest.approx(row.latency_ratio, rel=1e-12)
        assert row.reference_ratio / timed[FAST].reference_ratio == pytest.approx(row.latency_ratio, rel=1e-12)
        assert np.median(row.samples_ms) == pytest.approx(row.latency_ms, rel=1e-5)
        assert row.interval_ms[0] < row.latency_ms <= row.p90_ms and row.levelled_by != 1
    assert 170 * 0.999 <= min(timed[SLOW].samples_ms) / timed[SLOW].levelled_by <= 170 * 1.4


@pytest.mark.parametrize(("dear_calls", "ratio"), [(4, 1.5), (1, 1)])
def test_a_ratio_is_that_of_the_typical_call(dear_calls, ratio):
    calls = iter(range(10**6))
    work = lambda case, _: 60 if case == SLOW and next(calls) % 5 < dear_calls else 40  # noqa: E731
    assert run_round(work, Effort(3, 0.6, 10, 0.01))[SLOW].latency_ratio == pytest.approx(ratio, abs=0.015)


@pytest.mark.parametrize("pattern", [[20, 20, 50], [20, 20, 20, 20, 200], [20, 20, 39, 20, 39]])
@pytest.mark.parametrize("theirs_ms", [20, 10])
def test_a_cost_of_few_calls_is_not_the_ratio_though_it_fills_most_of_the_time(pattern, theirs_ms):
    own, theirs = in_a_row(pattern * 4), in_a_row([theirs_ms] * (4 * sum(pattern) // theirs_ms))
    assert np.exp(log_ratio(own, theirs)) == pytest.approx(20 / theirs_ms)


@pytest.mark.parametrize(("first_ms", "later_ms"), [(400, 600), (2000, 400)])
def test_a_long_call_is_not_judged_by_the_first_of_each_process(first_ms, later_ms):
    calls = Counter()

    def work(case, process):
        calls[case, process] += 1
        # The first of them is the warm-up.
        return 400 if case == FAST else first_ms if calls[case, process] == 2 else later_ms

    timed = run_round(work, Effort(3, 0.3, 10, 0.01), fewest_turns=3)
    assert timed[SLOW].latency_ratio == pytest.approx(later_ms / 400, rel=0.01)


def test_a_baseline_keeps_its_interval_if_its_last_follower_fails_in_a_further_process(monkeypatch):
    warm_up = Round._warm_up

    def fail_in_the_fourth(self, case):
        if case == SLOW and self.generations == 3:
            raise CaseFailure("timeout", "Too slow.")
        warm_up(self, case)

    monkeypatch.setattr(Round, "_warm_up", fail_in_the_fourth)
    timed = run_round(lambda case, process: 20 * (process if case == SLOW else 1), Effort(3, 0, 0.05, 100))
    assert (list(timed), timed[FAST].samples_per_process, timed[FAST].interval_ms) == ([FAST], [1] * 3, (20, 20))


def test_a_row_that_is_scaled_to_another_round_keeps_its_shares_and_takes_the_baselines_doubts():
    own = Timing(latency_ms=30, latency_ratio=1.5, ratio_interval=(1.5 / np.e**0.03, 1.5 * np.e**0.03), busy=False)
    own = own.but(movement_ms=3, flow_ms=6, ceiling_gmacs_per_s=100, p99_ms=50, sustainable_fps=30, frames_arrived=9)
    row = levelled_across_rounds(own, Timing(latency_ms=40, interval_ms=(40 / np.e**0.04, 40 * np.e**0.04), busy=True))
    assert (row.latency_ms, row.movement_ms, row.flow_ms, row.ceiling_gmacs_per_s) == (60, 6, 12, 50)
    assert (row.busy, row.p99_ms, row.sustainable_fps) == (True, 50, 15)
    assert row.interval_ms == pytest.approx((60 / np.e**0.05, 60 * np.e**0.05))


def test_sampling_stops_when_the_interval_is_tight():
    timed = run_round(lambda case, _: 40 if case == SLOW else 20, Effort(3, 0.08, 0.05, 100))
    assert (timed[SLOW].samples_per_process, timed[FAST].samples_per_process) == ([2] * 3, [4] * 3)
    assert (timed[SLOW].latency_ratio, timed[SLOW].noisy, processes(timed[SLOW])) == (pytest.approx(2), False, 3)


@pytest.mark.parametrize(("patience", "generations"), [(1, range(7, 10)), (2, range(16, 20))])
def test_a_noisy_case_uses_the_budget_and_is_marked_while_a_settled_one_rests(patience, generations):
    def work(case, process):
        return {FAST: 20, CLOSE: 20, SLOW: 30 + 20 * (process % 2)}[case]

    timed = run_round(work, Effort(3, 0, 0.05, 0.19, patience=patience), [SLOW, CLOSE])
    # Of 570 ms, three whole generations take 250, and each later one 50 or 70.
    assert processes(timed[SLOW]) in generations and processes(timed[CLOSE]) == 3
    assert [timed[case].noisy for case in (SLOW, CLOSE, FAST)] == [True, False, False]


def test_a_close_case_has_a_finer_aim_than_a_far_one():
    def work(case, process):
        return {FAST: 20, CLOSE: 20.1, SLOW: 60}[case] * (1 + (case != FAST) * 0.01 * (process % 2))

    timed = run_round(work, Effort(3, 0, 0.05, 100, close_precision=0.005), [SLOW, CLOSE])
    # The logs deviate by 0.5%, and t / sqrt(n) first falls below 0.94 at n = 7.
    assert (processes(timed[SLOW]), processes(timed[CLOSE])) == (3, 7)


@pytest.mark.parametrize(("ratio", "aim"), [(1.001, 0.005), (np.e**0.06, 0.015), (np.e**-0.06, 0.015), (2, 0.05)])
def test_the_aim_is_a_quarter_of_the_difference_within_the_efforts_bounds(ratio, aim):
    assert Effort(3, 0, 0.05, 1, close_precision=0.005).aim(np.log(ratio)) == pytest.approx(aim)


@pytest.mark.parametrize("failing_call", [3, 4])
def test_a_failing_baseline_leaves_the_other_case_timed_without_a_ratio(failing_call):
    calls, failures = iter(range(100)), {}

    def work(case, process):
        if case == FAST and next(calls) == failing_call:
            raise CaseFailure("timeout", "Too slow.")
        return 20

    timed = run_round(work, Effort(3, 0.04, 0.05, 100), on_failure=failures.__setitem__)
    assert (list(timed), failures[FAST].outcome()) == ([SLOW], Outcome(status="timeout", error="Too slow."))
    assert (timed[SLOW].latency_ms, timed[SLOW].latency_ratio) == (20, None)


def test_a_rounds_ratio_interval_is_students_t_over_its_processes():
    timed = run_round(lambda case, process: 10 * 2 ** (process if case == SLOW else 0), Effort(3, 0, 10, 100))
    # The processes' ratios are 2, 4 and 8, and t is 4.303 for two degrees of freedom.
    margin = 2 ** (4.303 / 3**0.5)
    assert (timed[SLOW].latency_ratio, *timed[SLOW].ratio_interval) == pytest.approx((4, 4 / margin, 4 * margin), 1e-3)


def in_a_row(times_ms):
    ends = np.cumsum(times_ms) / 1000
    return [Turn([ms], (end - ms / 1000, end)) for ms, end in zip(times_ms, ends, strict=True)]


@given(*[st.lists(st.floats(1, 500), min_size=1, max_size=8).map(in_a_row)] * 2)
def test_neither_side_of_a_ratio_is_favoured(own, theirs):
    assert log_ratio(own, theirs) == pytest.approx(-log_ratio(theirs, own), abs=1e-9)
    assert log_ratio(own, own) == 0
