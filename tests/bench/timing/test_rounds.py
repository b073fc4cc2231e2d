"""Rounds, with scripted workers on a fake clock."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Outcome, Setup, Timing
from framecost.bench.timing import contestant
from framecost.bench.timing.rounds import Effort, Round
from framecost.bench.workers.worker import CaseFailure

FAST, SLOW, CLOSE = (Case(model=name, frames=1, size=1) for name in ("fast", "slow", "close"))
LAYERS = tuple("abcdefghij")


def run_round(times_ms, effort, cases=(SLOW,), signatures=lambda case: (), **handlers):
    """`times_ms` gives a call's time, or its stretches' times, from the case, the moment and the process's number."""
    clock, started = SimpleNamespace(now=0.0), Counter()

    class FakeWorker:
        def __init__(self, case):
            self.case = case
            started[case] += 1

        def call(self, job, *args):
            if job is not contestant.take_turn:
                watched = contestant.Watched(1.0, 1.0, signatures(self.case))
                return {contestant.setup: Setup(), contestant.watch: watched, contestant.ceiling: 1}.get(job, Timing())
            parts = np.atleast_1d(times_ms(self.case, clock.now, started[self.case])).astype(float)
            clock.now += parts.sum() / 1000
            return contestant.Turn([parts.sum()], 0, None, stretches_ms=[parts] if args[0] else [])

        def pause(self, *exception):
            return not exception

        close = __exit__ = pause

        def __enter__(self):
            return self

    return Round(dict.fromkeys([FAST, *cases], FAST), effort, FakeWorker, lambda: clock.now).run(**handlers)


def test_drift_does_not_pass_for_a_difference():
    timed = run_round(lambda case, now, _: (20 if case == SLOW else 10) * (1 + now), Effort(5, 5, 0.05, 1))
    assert timed[SLOW].latency_ratio == pytest.approx(2, rel=0.02)
    assert max(timed[FAST].samples_ms) > 2 * min(timed[FAST].samples_ms)


def test_sampling_stops_when_the_interval_is_tight():
    timed = run_round(lambda case, *_: 20 if case == SLOW else 10, Effort(3, 2, 0.05, 100))
    assert (timed[SLOW].samples_per_process, timed[SLOW].noisy) == ([2, 2, 1], False)


def test_a_noisy_case_uses_the_budget_and_is_marked_while_a_settled_one_rests():
    def latency(case, now, process):
        return {FAST: 10, CLOSE: 10, SLOW: 30 + 20 * (process % 2)}[case]

    timed = run_round(latency, Effort(3, 1, 0.05, 0.2), [SLOW, CLOSE])
    # Of 600 ms, three whole generations take 80, 60 and 60 at least, and each later one 40 or 60.
    assert 9 <= len(timed[SLOW].samples_per_process) <= 11 and len(timed[CLOSE].samples_per_process) == 3
    assert [timed[case].noisy for case in (SLOW, CLOSE, FAST)] == [True, False, False]


def test_a_close_case_gets_more_samples_and_a_finer_aim_than_a_far_one():
    def latency(case, now, process):
        return {FAST: 10, CLOSE: 10.2, SLOW: 60}[case] * (1 + (case != FAST) * 0.01 * (process % 2))

    timed = run_round(latency, Effort(3, 1, 0.05, 100, close_precision=0.005), [SLOW, CLOSE])
    # The logs deviate by 0.5%, and t / sqrt(n) first falls below 0.94 at n = 7.
    assert (timed[SLOW].samples_per_process, timed[CLOSE].samples_per_process) == ([1] * 3, [2] * 7)


def test_a_failing_baseline_leaves_the_other_case_timed_without_a_ratio():
    def latency(case, now, process):
        if case == FAST and process == 2:
            raise CaseFailure("timeout", "Too slow.")
        return 10

    failures = {}
    timed = run_round(latency, Effort(3, 2, 0.05, 100), on_failure=failures.__setitem__)
    assert (list(timed), failures[FAST].outcome()) == ([SLOW], Outcome(status="timeout", error="Too slow."))
    assert timed[SLOW].latency_ms == 10
    assert timed[SLOW].latency_ratio is None


def test_a_rounds_ratio_interval_is_students_t_over_its_processes():
    timed = run_round(lambda case, _, process: 10 * 2 ** (process if case == SLOW else 0), Effort(3, 2, 10, 100))
    # The processes' ratios are 2, 4 and 8, and t is 4.303 for two degrees of freedom.
    margin = 2 ** (4.303 / 3**0.5)
    assert (timed[SLOW].latency_ratio, *timed[SLOW].ratio_interval) == pytest.approx((4, 4 / margin, 4 * margin), 1e-3)


def clocked(stretches_ms, seed=0, own=(*LAYERS, "lstm")):
    """A model of the baseline's ten layers and one more, on a machine whose speed jumps from call to call."""
    random = np.random.default_rng(seed)

    def times(case, now, process):
        parts = np.array([10.0] * 10 if case == FAST else stretches_ms)
        return parts * random.lognormal(0, 0.05) * random.lognormal(0, 0.02, len(parts))

    return run_round(times, Effort(5, 4, 0, 0.5), signatures=lambda case: LAYERS if case == FAST else own)[SLOW]


def test_the_shared_clocks_interval_is_narrow_and_covers():
    runs = [clocked([10] * 10 + [2], seed) for seed in range(100)]
    assert 0.9 <= np.mean([run.ratio_interval[0] < 1.02 < run.ratio_interval[1] for run in runs]) <= 0.99
    assert np.mean([run.whole_call_interval[0] < 1.02 < run.whole_call_interval[1] for run in runs]) >= 0.9
    assert np.mean([run.ratio_method == "shared layers" for run in runs]) >= 0.96
    assert np.median([np.ptp(run.ratio_interval) / np.ptp(run.whole_call_interval) for run in runs]) < 0.02


@pytest.mark.parametrize("factor", [0.8, 1.09, 1.5])
def test_a_change_in_the_speed_of_the_shared_layers_falls_back_on_whole_calls(factor):
    run = clocked([10 * factor] * 10 + [2])
    assert (run.ratio_method, run.latency_ratio, run.ratio_interval) == (
        "whole calls",
        run.whole_call_ratio,
        run.whole_call_interval,
    )
    assert run.latency_ratio == pytest.approx(factor + 0.02, rel=0.04)
    assert run.shared_layers_ratio == pytest.approx(1 + 0.02 / factor, abs=0.001)


@pytest.mark.parametrize(
    ("slow_processes", "method", "ratio"), [(5, "shared layers", 1.02), (10, "whole calls", 0.969)]
)
def test_a_disagreement_must_hold_in_twice_the_processes_even_past_the_budget(slow_processes, method, ratio):
    def times(case, now, process):
        speed = 0.95 if process <= slow_processes else 1.05
        return [10.0] * 10 if case == FAST else np.array([10] * 10 + [2]) * speed

    run = run_round(times, Effort(5, 1, 0.05, 0.01), signatures=lambda c: LAYERS if c == FAST else (*LAYERS, "own"))[
        SLOW
    ]
    assert (len(run.samples_per_process), run.ratio_method) == (10, method)
    assert run.latency_ratio == pytest.approx(ratio)


def test_a_wait_inside_a_shared_layer_is_no_part_of_the_clock():
    run = clocked([10] * 9 + [14], own=LAYERS)
    assert (run.ratio_method, run.latency_ratio) == ("shared layers", pytest.approx(1.04, abs=0.005))


@pytest.mark.parametrize(
    ("stretches_ms", "own"),
    [([10] * 10, tuple("abKLMNOPQR")), ([10] * 10, ("",) * 10), ([10] * 9, LAYERS)],
    ids=["shares a fifth", "runs no operator", "took another path when timed"],
)
def test_without_enough_shared_work_there_are_only_whole_calls(stretches_ms, own):
    run = clocked(stretches_ms, own=own)
    assert (run.ratio_method, run.shared_layers_ratio) == ("whole calls", None)
