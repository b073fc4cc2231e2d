"""The gate's rule on simulated measurements."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from framecost.bench.gate.growth import _at_the_bases_speed, counted_growth, slower_parts
from framecost.bench.gate.pairs import FIRST_LOOK_BATCHES, judge, pairs_in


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


def test_drift_is_taken_out_and_a_long_layer_that_slowed_still_stands_out():
    base = {"layer long": 100.0, "layer a": 1.0, "layer b": 2.0, "layer c": 1.5}
    # The machine became 10% slower, and the long layer twice as slow again.
    now = {part: 1.1 * ms for part, ms in base.items()} | {"layer long": 220.0}
    assert _at_the_bases_speed(base, now)[1] == pytest.approx(base | {"layer long": 200.0})
