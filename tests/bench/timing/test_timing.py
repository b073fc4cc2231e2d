"""Timing logic, on fake clocks."""

import numpy as np
import pytest
import torch
from helpers import Apply

import framecost
from framecost.bench.records import statistics
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Outcome, Setup
from framecost.bench.timing import contestant
from framecost.bench.timing.rounds import Effort, Round
from framecost.bench.timing.sampler import Sampler
from framecost.bench.workers.worker import CaseFailure


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_warm_up_is_left_out_and_queued_work_is_waited_for():
    clock, queued, costs = Clock(), [], iter([0.5] + [0.01] * 100)

    def synchronise():
        clock.now += sum(queued)
        queued.clear()

    sampler = Sampler(lambda: queued.append(next(costs)), synchronise, clock)
    sampler.warm_up()
    assert sampler.samples_ms(0.035) == pytest.approx([10] * 4)


def test_short_calls_are_timed_in_blocks():
    clock = Clock()
    sampler = Sampler(lambda: setattr(clock, "now", clock.now + 1.1e-4), lambda: None, clock)
    sampler.warm_up()
    assert sampler.block == 5
    assert sampler.samples_ms(0) == pytest.approx([0.11])


def test_the_interval_is_students_t():
    median, (low, high) = statistics.latency([[np.e**0.9], [np.e], [np.e**1.1]])
    assert median == pytest.approx(np.e)
    assert np.log([low, high]) == pytest.approx([1 - 4.303 * 0.1 / 3**0.5, 1 + 4.303 * 0.1 / 3**0.5], abs=1e-3)


def test_ratio_intervals_cover_the_truth_under_drift_and_process_noise():
    random, covered = np.random.default_rng(0), 0
    for _ in range(400):
        drift = random.lognormal(0, 0.3, (5, 4))
        a, b = (t * drift * random.lognormal(0, 0.05, (5, 1)) * random.lognormal(0, 0.03, (5, 4)) for t in (1.2, 1))
        _, (low, high) = statistics.ratio(a, b)
        covered += low < 1.2 < high
    assert 0.92 < covered / 400 < 0.98


FAST, SLOW = (Case(model=name, frames=1, size=1) for name in ("fast", "slow"))


def run_round(latency_ms, effort, **handlers):
    clock, started = Clock(), []

    class FakeWorker:
        def __init__(self, case):
            self.case = case
            started.append(case)

        def call(self, job, *args):
            if job is not contestant.take_turn:
                return {contestant.setup: Setup(), contestant.warm_up: None, contestant.time_movement: (1.0, 1.0)}.get(
                    job, 1.0
                )
            elapsed = latency_ms(self.case, clock.now, started.count(self.case))
            clock.now += elapsed / 1000
            return contestant.Turn([elapsed], 0, None)

        def close(self, *exception):
            pass

        __exit__ = close

        def __enter__(self):
            return self

    return Round({FAST: FAST, SLOW: FAST}, effort, FakeWorker, clock).run(**handlers)


def test_drift_does_not_pass_for_a_difference():
    timed = run_round(lambda case, now, _: (20 if case == SLOW else 10) * (1 + now), Effort(5, 5, 0.05, 1))
    assert timed[SLOW].latency_ratio == pytest.approx(2, rel=0.02)
    assert max(timed[FAST].samples_ms) > 2 * min(timed[FAST].samples_ms)


def test_sampling_stops_when_the_interval_is_tight():
    timed = run_round(lambda *_: 10, Effort(3, 2, 0.05, 100))
    assert (timed[SLOW].samples_per_process, timed[SLOW].noisy) == ([2, 2, 2], False)


def test_a_noisy_case_uses_the_budget_and_is_marked():
    timed = run_round(lambda case, _, process: 10 * (1 + (case == SLOW and process % 2)), Effort(3, 2, 0.05, 0.25))
    assert len(timed[SLOW].samples_per_process) in (9, 10)
    assert (timed[SLOW].noisy, timed[FAST].noisy) == (True, False)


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


def test_measure_runs_in_eval_mode_without_gradients():
    states = set()
    module = Apply(lambda x, scale: states.add((module.training, torch.is_grad_enabled(), scale)))
    timed = framecost.measure(module, torch.ones(2), scale=3)
    assert states == {(False, False, 3)}
    assert timed.latency_ms == np.median(timed.samples_ms)


def test_measures_interval_is_students_t_over_its_stretches(monkeypatch):
    stretches = iter([[np.exp(log)] * 3 for log in (-0.1, 0.1) * 4])
    monkeypatch.setattr(Sampler, "samples_ms", lambda self, seconds: next(stretches))
    timed = framecost.measure(torch.nn.Identity(), torch.ones(2))
    # Student's t for seven degrees of freedom, and a deviation of 0.1 x sqrt(8 / 7).
    margin = np.exp(2.365 * 0.1 / 7**0.5)
    assert timed.interval_ms == pytest.approx((np.cosh(0.1) / margin, np.cosh(0.1) * margin), rel=1e-4)


def test_a_rounds_ratio_interval_is_students_t_over_its_processes():
    timed = run_round(lambda case, _, process: 10 * 2 ** (process if case == SLOW else 0), Effort(3, 2, 10, 100))
    # The processes' ratios are 2, 4 and 8, and t is 4.303 for two degrees of freedom.
    margin = 2 ** (4.303 / 3**0.5)
    assert (timed[SLOW].latency_ratio, *timed[SLOW].ratio_interval) == pytest.approx((4, 4 / margin, 4 * margin), 1e-3)
