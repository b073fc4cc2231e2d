"""Timing logic, on fake clocks."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Apply, case_of
from scipy.stats import mstats

import framecost
from framecost.bench.records import statistics
from framecost.bench.timing import timed_case
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.timing.stopwatch import Sampler
from framecost.bench.workload.build import Workload, build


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


@pytest.mark.parametrize("pairs", [4, 8, 20])
def test_ratio_intervals_cover_the_truth_though_some_processes_are_slow(pairs):
    random = np.random.default_rng(0)
    processes = random.normal(0, 0.02, (2, 600, pairs)) + 0.2 * (random.random((2, 600, pairs)) < 0.02)
    intervals = np.array([statistics.ratio_from_logs(logs)[1] for logs in np.log(1.2) + processes[0] - processes[1]])
    assert 0.92 < np.mean((intervals[:, 0] < 1.2) & (intervals[:, 1] > 1.2)) < 0.98


def test_with_many_pairs_the_interval_is_that_of_a_trimmed_mean():
    logs = np.random.default_rng(0).standard_t(3, 16)
    expected = mstats.trimmed_mean_ci(logs, limits=(0.125, 0.125))
    assert np.log(statistics.ratio_from_logs(logs)[1]) == pytest.approx(expected)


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


def test_flow_is_timed_only_once_the_networks_threads_have_stopped_spinning(monkeypatch):
    wall, spinning_s, started = Clock(), 0.04, []
    case = case_of("two-stream", frames=2, size=32)
    monkeypatch.setattr(Workload, "flow_call", lambda _: lambda: started.append(wall()))
    ready = ReadyWorkload(case, build(case), [])
    ready.prepare()
    fake = SimpleNamespace(
        sleep=lambda seconds: setattr(wall, "now", wall.now + seconds), process_time=lambda: min(wall.now, spinning_s)
    )
    monkeypatch.setattr("framecost.bench.timing.stopwatch.time", fake)
    ready.time_flow()
    assert spinning_s <= started[-1] < 2 * spinning_s


def test_a_short_call_is_timed_with_warm_caches_though_its_first_call_was_long(monkeypatch):
    # The first call takes 200 ms, the first after another case's turn 11, and the others 10.
    clock, costs = Clock(), iter([0.2, 0.011, 0.01, 0.01])
    sampler = Sampler(lambda: setattr(clock, "now", clock.now + next(costs)), lambda: None, clock)
    monkeypatch.setattr("framecost.bench.timing.ready.Sampler", lambda *args, **kwargs: sampler)
    case = case_of("pool-avg", frames=1, size=16).but(threads=torch.get_num_threads())
    ready = ReadyWorkload(case, build(case), [])
    ready.is_foreign = ready.is_users = False
    monkeypatch.setattr(timed_case, "_current", timed_case._TimedCase(ready), raising=False)
    timed_case.warm_up("", inspect=False, call_s=0.01)
    assert timed_case.take_turn().samples_ms == pytest.approx([10, 10])
