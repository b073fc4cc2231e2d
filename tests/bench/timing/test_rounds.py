"""Rounds and their turns, with scripted workers on a simulated clock."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted_rounds import CLOSE, CONTROL, FAST, OURS, SLICED, SLOW, USERS, covers, run_round, two_speeds

from framecost.bench.records.measurements import Outcome
from framecost.bench.records.statistics import ratio_from_logs
from framecost.bench.timing.effort import EFFORTS, Effort
from framecost.bench.timing.ratios import log_ratio
from framecost.bench.timing.turns import Runner, Turn, alternate
from framecost.bench.workers.terms import CaseFailure

either_way = pytest.mark.parametrize("in_slices", [True, False])


@pytest.fixture(autouse=True)
def same_order():
    random.seed(0)


def processes(timing):
    return len(timing.samples_per_process)


def test_slices_cancel_changes_of_speed_that_long_whole_calls_cannot():
    def errors(traits, method):
        work, effort = (lambda case, _: 450 if case == SLOW else 300), Effort(3, 0.9, 10, 0.01)
        timed = [run_round(work, effort, slowness=two_speeds(seed), traits=traits)[SLOW] for seed in range(12)]
        assert {each.ratio_method for each in timed} == {method}
        return np.sqrt(np.mean([(each.latency_ratio / 1.5 - 1) ** 2 for each in timed]))

    assert errors(OURS, "slices") < 0.01 and errors({}, "whole calls") > 0.03


def test_short_calls_in_one_process_are_compared_with_their_neighbours_and_so_see_through_changes_of_speed():
    work, effort = (lambda case, _: 41 if case == SLOW else 40), Effort(4, 0.6, 10, 0.01)
    for seed in range(8):
        timed = run_round(work, effort, slowness=two_speeds(seed), traits=OURS)[SLOW]
        # The first process of each case only reads its memory.
        assert (timed.ratio_method, timed.round, processes(timed)) == ("whole calls", 5, 4)
        assert timed.latency_ratio == pytest.approx(1.025, abs=0.002)


@pytest.mark.parametrize("slow_ms", [8, 80, 400])
def test_intervals_cover_the_ratio_of_short_and_long_calls(slow_ms):
    effort = Effort(4, 0.3, 10, 0.01)
    assert sum(covers(seed, effort, SLICED, slow_ms / 40, 0.02, slowness=two_speeds(seed)) for seed in range(40)) >= 35


def test_the_number_of_processes_follows_the_budget_and_never_the_samples():
    def taken(deviation, effort):
        noise = np.random.default_rng(0).lognormal(0, deviation, 40)
        return processes(run_round(lambda case, process: 40 * (noise[process] if case == SLOW else 1), effort)[SLOW])

    assert [taken(deviation, EFFORTS["normal"]) for deviation in (0, 0.001, 0.05)] == [16] * 3
    # A generation is two calls of 40 ms for each of two cases, and the budget for two cases is 1 s.
    assert [taken(deviation, Effort(3, 0.08, 0.05, 0.5, max_processes=16)) for deviation in (0, 0.01)] == [6] * 2
    assert taken(0.05, Effort(3, 0.08, 0.05, 0.01, max_processes=16)) == 3


@pytest.mark.parametrize("count", [3, 4, 5, 7, 8, 9, 12, 16, 32])
def test_an_interval_covers_95_percent_at_any_fixed_number_of_processes(count):
    intervals = [ratio_from_logs(logs)[1] for logs in np.random.default_rng(count).normal(0, 0.01, (3000, count))]
    # Three standard errors of 3,000 trials are 1.2 points.
    assert np.mean([low < 1 < high for low, high in intervals]) == pytest.approx(0.95, abs=0.012)


@pytest.mark.slow
def test_intervals_cover_95_percent_under_the_real_rule():
    # Stopping at the first narrow interval covered 92%. Two and a half standard errors of 1,000 rounds are 1.7 points.
    # Scripted workers start at once, so they are held to as many generations as fit in a real table.
    effort = replace(EFFORTS["normal"], max_processes=5)
    assert np.mean([covers(seed, effort, OURS) for seed in range(1000)]) > 0.933


@pytest.mark.parametrize(("waiting", "method"), [((), "slices"), ((SLOW,), "whole calls"), ((FAST,), "whole calls")])
def test_slices_are_used_only_where_uninterrupted_calls_agree(waiting, method):
    work = lambda case, _: 150 if case == SLOW else 40  # noqa: E731
    timed = run_round(work, Effort(3, 0.3, 10, 0.01), [SLOW, CLOSE], traits=USERS, on_the_wall_clock=waiting)
    assert (timed[SLOW].ratio_method, timed[SLOW].latency_ms) == (method, pytest.approx(150))


def test_a_crash_in_a_shared_process_costs_one_row():
    failures = {}

    def work(case, process):
        if case == CLOSE and process > 2:
            raise CaseFailure("error", "The worker was ended by SIGSEGV.")
        return 60 if case == SLOW else 20

    timed = run_round(work, Effort(3, 0.1, 10, 0.01), [SLOW, CLOSE], traits=OURS, on_failure=failures.__setitem__)
    assert (list(failures), processes(timed[SLOW]), timed[SLOW].latency_ratio) == ([CLOSE], 3, pytest.approx(3))


@pytest.mark.parametrize(("period", "cost_ms"), [(2, 30), (3, 12), (5, 100), (7, 40), (25, 200)])
def test_a_cost_in_few_calls_of_every_process_is_in_the_mean(period, cost_ms):
    calls = itertools.count()
    work = lambda case, _: 20 + cost_ms * (case == SLOW and next(calls) % period == 0)  # noqa: E731
    timed = run_round(work, Effort(3, 0.3, 10, 0.01), traits=USERS)
    assert (timed[SLOW].mean_ms, timed[FAST].mean_ms) == (pytest.approx(20 + cost_ms / period, rel=0.02), None)


@pytest.mark.parametrize("stalled_processes", [{1}, {1, 2}, {2, 3}])
def test_a_stall_that_spares_a_process_is_in_no_figure(stalled_processes):
    calls = itertools.count()
    work = lambda case, process: 10 + 500 * (process in stalled_processes and next(calls) % 50 == 20)  # noqa: E731
    timed = run_round(work, Effort(3, 0.3, 10, 0.01), traits=USERS | {"can_be_sliced": False})[SLOW]
    assert (timed.mean_ms, timed.latency_ms) == (None, pytest.approx(10))


def test_a_machine_whose_speed_jumps_makes_no_rare_cost():
    effort = Effort(4, 0.1, 10, 0.01)
    timed = [run_round(lambda *_: 35, effort, slowness=two_speeds(seed), traits=USERS) for seed in range(20)]
    assert {row.mean_ms for rows in timed for row in rows.values()} == {None}


def test_a_time_over_its_baselines_is_its_ratio_and_the_median_of_its_samples():
    work = lambda case, _: {FAST: 40, CLOSE: 41, SLOW: 170, CONTROL: 5}[case]  # noqa: E731
    timed = run_round(work, Effort(3, 0.3, 1e-6, 3), [SLOW, CLOSE], two_speeds(0), control=CONTROL)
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
@either_way
def test_a_cost_of_few_calls_is_not_the_ratio_though_it_fills_most_of_the_time(pattern, theirs_ms, in_slices):
    own, theirs = in_a_row(pattern * 4), in_a_row([theirs_ms] * (4 * sum(pattern) // theirs_ms))
    assert np.exp(log_ratio(own, theirs, in_slices=in_slices)) == pytest.approx(20 / theirs_ms)


@pytest.mark.parametrize(("first_ms", "later_ms"), [(400, 600), (2000, 400)])
def test_a_long_call_is_not_judged_by_the_first_of_each_process(first_ms, later_ms):
    calls = Counter()

    def work(case, process):
        calls[case, process] += 1
        # The warm-up asks for a call's time once, and twice in the first process.
        is_first_turn = calls[case, process] == (3 if process == 1 else 2)
        return 400 if case == FAST else first_ms if is_first_turn else later_ms

    timed = run_round(work, Effort(3, 0.3, 10, 0.01), fewest_turns=3)
    assert timed[SLOW].latency_ratio == pytest.approx(later_ms / 400, rel=0.01)


def test_a_row_is_noisy_if_its_interval_is_wider_than_the_efforts_precision():
    def work(case, process):
        return {FAST: 20, CLOSE: 20, SLOW: 30 + 20 * (process % 2)}[case]

    timed = run_round(work, Effort(3, 0, 0.05, 100), [SLOW, CLOSE])
    assert [timed[case].noisy for case in (SLOW, CLOSE, FAST)] == [True, False, False]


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


@either_way
@given(*[st.lists(st.floats(1, 500), min_size=1, max_size=8).map(in_a_row)] * 2)
def test_neither_side_of_a_ratio_is_favoured(in_slices, own, theirs):
    forth, back = (log_ratio(*pair, in_slices=in_slices) for pair in ((own, theirs), (theirs, own)))
    assert forth == pytest.approx(-back, abs=1e-9)
    assert log_ratio(own, own, in_slices=in_slices) == 0


def turns_of(*times_and_waits):
    return [Turn([ms], (at, at + 1), waiting_share=share) for at, (ms, share) in enumerate(times_and_waits)]


@pytest.mark.parametrize(
    ("own", "ratio"),
    [
        ([(400, 0.9), (44, 0)], 1.1),
        ([(400, 0.9), (48, 0.1)], 1.2),
        # A slow call that never waited for a core is the model's own, and counts.
        ([(160, 0), (40, 0)], 2),
    ],
)
def test_a_ratio_leaves_out_the_turns_that_other_work_held_up(own, ratio):
    found = log_ratio(turns_of(*own), turns_of((40, 0), (40, 0), (90, 0.5)), in_slices=False)
    assert np.exp(found) == pytest.approx(ratio)


@pytest.mark.parametrize(("waiting_shares", "turns"), [([0, 0, 0], 1), ([0.5, 0, 0], 2), ([0.5, 0.5, 0.5], 2)])
def test_a_case_whose_only_turn_was_held_up_gets_one_more(waiting_shares, turns):
    script = iter(turns_of(*((100, share) for share in waiting_shares)))
    runner = Runner(lambda seconds: next(script), call_s=1, fewest_turns=1, seconds=0.1)
    alternate([runner], in_slices=False, clock=itertools.count().__next__)
    assert len(runner.turns) == turns
