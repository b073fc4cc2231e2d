"""The gate's rule on simulated measurements, and its clock."""

import math
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from framecost.bench.gate.decision import FIRST_LOOK_BATCHES, TimeLogs, judge, judge_time, pairs_in
from framecost.bench.gate.growth import counted_growth, slower_parts
from framecost.bench.gate.layer_clock import Calls, log_ratio_by_layers
from framecost.bench.host.own_time import OwnTime


def simulate(random, slowdown, noise, *, threshold=0.03, cases=1, server_noise=0.003, most_batches=7):
    """Pairs have heavy tails, and those of one batch share their servers' bias."""
    batches = []
    for batch in range(1, most_batches + 1):
        bias = math.log1p(slowdown) + random.normal(0, server_noise)
        batches.append(bias + noise * math.sqrt(3 / 5) * random.standard_t(5, pairs_in(batch)))
        if batch >= FIRST_LOOK_BATCHES and (verdict := judge(batches, threshold, cases).verdict) != "inconclusive":
            return verdict
    return "inconclusive"


def share(verdict, runs, *args, **kwargs):
    random = np.random.default_rng(0)
    return np.mean([simulate(random, *args, **kwargs) == verdict for _ in range(runs)])


@pytest.mark.parametrize("noise", [0.02, 0.05, 0.3])
def test_unchanged_code_is_called_slower_at_most_once_in_100_runs(noise):
    assert share("up", 600, 0, noise) <= 0.01


def test_the_error_rate_holds_over_many_cases_without_the_thresholds_help():
    random = np.random.default_rng(0)
    runs = [[simulate(random, 0, 0.05, threshold=1e-9, cases=8, most_batches=5) for _ in range(8)] for _ in range(200)]
    assert np.mean(["up" in verdicts for verdicts in runs]) <= 0.01


@pytest.mark.parametrize(("slowdown", "noise", "caught"), [(0.05, 0.025, 0.95), (0.10, 0.10, 0.90)])
def test_planted_slowdowns_are_caught(slowdown, noise, caught):
    assert share("up", 400, slowdown, noise) >= caught


def both_tests(random, in_one_layer, in_all, noise, threshold):
    """Whole calls have the layers' noise, and far more of their own."""
    logs = whole, layers, together = TimeLogs([], [], [])
    for batch in range(1, 7):
        noises = math.sqrt(3 / 5) * random.standard_t(5, (3, pairs_in(batch)))
        layers.append((in_one_layer + random.normal(0, 0.001) + 0.004 * noises[0]).tolist())
        whole.append((in_all + noise * noises[1] + layers[-1]).tolist())
        together.append((in_all + 0.008 * noises[2] + layers[-1]).tolist())
        if batch >= FIRST_LOOK_BATCHES and (found := judge_time(logs, threshold, 1)[0]).verdict != "inconclusive":
            return found.verdict, batch
    return "inconclusive", batch


def outcomes(runs, *args):
    random = np.random.default_rng(0)
    return [both_tests(random, *args) for _ in range(runs)]


def test_both_tests_together_keep_the_error_rate_without_the_thresholds_help():
    assert np.mean([verdict == "up" for verdict, _ in outcomes(500, 0, 0, 0.02, 1e-9)]) <= 0.01


def test_the_layers_decide_at_the_first_look_and_whole_calls_still_catch_the_rest():
    assert outcomes(200, 0.03, 0, 0.03, 0.02).count(("up", FIRST_LOOK_BATCHES)) >= 190
    assert [verdict for verdict, _ in outcomes(200, 0, 0.06, 0.02, 0.03)].count("up") >= 195


def test_the_finer_readings_clear_unchanged_code_soon_but_neither_does_alone():
    assert outcomes(200, 0, 0, 0.03, 0.03).count(("unchanged", FIRST_LOOK_BATCHES)) >= 170
    noisy, flat, raised = (
        [[level + spread, level - spread] * 2] * 2 for level, spread in ((0, 0.1), (0, 0.001), (0.05, 0.001))
    )
    assert judge_time(TimeLogs(noisy, flat, raised), 0.03, 1)[0].verdict == "inconclusive"
    assert judge_time(TimeLogs(noisy, noisy, flat), 0.03, 1)[0].verdict == "inconclusive"


def test_a_model_that_got_faster_in_most_layers_is_not_called_slower_for_the_others():
    assert "up" not in {verdict for verdict, _ in outcomes(200, 0.04, -0.10, 0.03, 0.03)}


def calls(random, stretches_ms, signatures, wait_ms=0):
    """The machine's speed varies by a third from call to call."""
    speeds = random.uniform(1, 1.33, (15, 1))
    times = speeds * stretches_ms * random.normal(1, 0.005, (15, len(signatures)))
    return Calls(tuple(signatures), (times.sum(axis=1) + wait_ms * speeds[:, 0]).tolist(), times.tolist())


@pytest.mark.parametrize(
    ("stretches_ms", "signatures", "wait_ms", "ratio"),
    [
        ([10, 5, 5, 4, 3, 3], "abcdef", 0, 1),
        ([10.9, 5, 5, 4, 3, 3], "abcdef", 0, 1.03),
        ([10, 5, 0.9, 5, 4, 3, 3], "abXcdef", 0, 1.03),
        ([10, 5, 5, 4, 3, 3], "abcdef", 0.9, 1.03),
        ([7, 5, 5, 4, 3, 3], "abcdef", 0, 0.9),
    ],
)
def test_unchanged_layers_take_the_machines_speed_out(stretches_ms, signatures, wait_ms, ratio):
    random = np.random.default_rng(0)
    base, now = calls(random, [10, 5, 5, 4, 3, 3], "abcdef"), calls(random, stretches_ms, signatures, wait_ms)
    assert math.exp(log_ratio_by_layers(base, now)) == pytest.approx(ratio, abs=0.003)
    assert log_ratio_by_layers(now, base) == pytest.approx(-log_ratio_by_layers(base, now))


def test_models_that_share_little_have_no_such_clock():
    random = np.random.default_rng(0)
    assert log_ratio_by_layers(calls(random, [1, 9], "ab"), calls(random, [1, 9], "aX")) is None


def test_the_first_look_is_students_interval_at_half_the_error_rate():
    batches = [[0.05, 0.07, 0.03, 0.06, 0.04], [0.06, 0.04, 0.05, 0.08, 0.02]]
    expected = stats.ttest_1samp(np.ravel(batches), 0).confidence_interval(0.995)
    assert np.log(judge(batches, 0.03, 1).interval) == pytest.approx(tuple(expected))


def test_one_biased_pair_of_servers_is_no_slowdown():
    assert judge([[0.10, 0.101, 0.099, 0.1, 0.1], [0.0, 0.001, -0.001, 0.0, 0.0]], 0.03, 1).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("middle", "spread", "verdict"),
    [(0.05, 0.01, "up"), (0.02, 0.001, "unchanged"), (-0.05, 0.01, "down"), (0.05, 0.2, "inconclusive")],
)
def test_verdicts(middle, spread, verdict):
    assert judge([middle + spread * np.linspace(-1, 1, 5)] * 2, 0.03, 1).verdict == verdict


@given(st.lists(st.lists(st.floats(-0.3, 0.3), min_size=2, max_size=5), min_size=2, max_size=4), st.floats(-0.5, 0.5))
def test_faster_mirrors_slower(batches, shift):
    forward = judge([[x + shift for x in batch] for batch in batches], 0.03, 1)
    backward = judge([[-x - shift for x in batch] for batch in batches], 0.03, 1)
    assert (forward.verdict == "up") == (backward.verdict == "down")
    assert forward.ratio * backward.ratio == pytest.approx(1)


def test_only_parts_that_grew_in_nearly_every_pass_are_named():
    passes = [
        ({"layer a": 5, "layer b": 5, "layer c": 1}, {"layer a": 7, "layer b": 5 + jitter, "layer c": 1.01})
        for jitter in (3, -3, 2, -2, 1)
    ]
    assert [(part.part, part.now - part.base) for part in slower_parts(passes, 2)] == [("layer a", 2)]


def test_growth_in_a_count_is_blamed_on_the_innermost_layer():
    base = {"": {"macs": 30}, "a": {"macs": 20}, "a.b": {"macs": 20}, "c": {"macs": 10}}
    now = {"": {"macs": 37}, "a": {"macs": 27}, "a.b": {"macs": 25}, "a.new": {"macs": 2}, "c": {"macs": 10}}
    assert [(g.part, g.base, g.now) for g in counted_growth(base, now, "macs")] == [
        ("layer a.b", 20, 25),
        ("layer a.new", 0, 2),
    ]


@pytest.mark.skipif(not OwnTime.available, reason="needs Linux's scheduler statistics")
def test_the_clock_counts_a_sleep_but_not_another_process():
    clock, cores = OwnTime(), os.sched_getaffinity(0)
    start = clock()
    time.sleep(0.05)
    assert clock() - start >= 0.045
    os.sched_setaffinity(0, {min(cores)})
    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        start, wall, cpu = clock(), time.perf_counter(), time.thread_time()
        while time.thread_time() - cpu < 0.15:
            pass
        assert clock() - start < 0.75 * (time.perf_counter() - wall)
    finally:
        rival.kill()
        os.sched_setaffinity(0, cores)
