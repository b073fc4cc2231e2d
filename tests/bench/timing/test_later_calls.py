"""The timed call is the counted call, or its time is withheld."""

import time
from itertools import islice

import pytest
import torch
from helpers import Apply, record, stored_rows, write
from torch import nn

import framecost
from framecost.bench.counting.cases import counts_of
from framecost.bench.records.case import Case
from framecost.bench.timing.effort import EFFORTS, Effort
from framecost.bench.timing.first_calls import inspect_first_calls
from framecost.bench.timing.later_calls import check_later_calls, require_equal_work
from framecost.bench.timing.ready import ready_in_this_process
from framecost.bench.workload.call import Call
from framecost.bench.workload.clips import camera
from framecost.bench.workload.variations import Variations
from framecost.reports.data import cells
from framecost.reports.data.cells import PARAMS


def through_data(clips):
    clips[0].data /= 2


def replace_member(clips):
    clips[0] = clips[0] / 2


@pytest.mark.parametrize(
    "change", [lambda clips: clips[0].div_(2), lambda clips: clips[0].unsqueeze_(0), through_data, replace_member]
)
def test_every_call_gets_another_clip_whatever_the_last_did_to_its_own(change):
    seen, clips = [], [torch.linspace(0.5, 1, 6)]

    def step(clips):
        seen.append(clips[0].clone())
        change(clips)

    with ready_in_this_process(Call(Apply(step), (clips,), {})) as ready:
        ready.sampler.samples_ms(0)
        ready.sampler.samples_ms(0.005)
        ready.call()
    assert torch.equal(clips[0], torch.linspace(0.5, 1, 6)) and len(torch.stack(seen).unique(dim=0)) == len(seen) > 2
    assert all(clip.min() >= 0.5 and clip.max() <= 1 and (clip - clips[0]).abs().max() < 0.02 for clip in seen)


def test_masks_and_indices_stay_as_they_are():
    inputs = torch.zeros(1, 2, 4, 4, 3, dtype=torch.uint8), torch.full((99, 99), -100.0).triu(), torch.arange(999)
    varied = Variations(Call(nn.Identity(), inputs, {}))().args
    assert list(map(torch.equal, inputs, varied)) == [False, True, True]


def test_the_camera_never_repeats_a_frame():
    frames = islice(camera(Case(model="m", frames=1, size=8)), 40)
    assert len({frame[:8, :8].tobytes() for frame in frames}) == 40


@pytest.mark.parametrize("late", [lambda n: n > 60, lambda n: 60 < n < 120])
def test_work_that_changes_only_while_it_is_timed(late):
    with pytest.raises(framecost.InputError, match="unequal work"):
        module = Remembering(lambda n: 1 + 9 * late(n))
        with ready_in_this_process(Call(module, (torch.rand(1, 3, 2, 4, 4),), {})) as ready:
            ready.sampler.warm_up = lambda **_: None
            ready.warm_up()
            while module.calls < 200:
                ready.sampler.samples_ms(0)
                ready.check_work()
            require_equal_work(ready.setup())


def test_results_that_a_model_puts_into_its_input_do_not_pile_up():
    def step(clips):
        clips[0] = clips[0].repeat(1000)

    with ready_in_this_process(Call(Apply(step), ([torch.ones(250)],), {})) as ready:
        call = ready.call
        assert inspect_first_calls(call, call.module, 0, 3, call.get_ready).peak_memory_mb == pytest.approx(1, rel=0.01)


def test_the_copy_is_made_off_the_clock():
    now = 0.0

    class SlowToCopy(torch.Tensor):
        def lerp(self, *args):
            nonlocal now
            now += 100
            return super().lerp(*args)

    def step(x):
        nonlocal now
        now += 1
        return x.add_(1)

    with ready_in_this_process(Call(Apply(step), (torch.ones(2).as_subclass(SlowToCopy),), {})) as ready:
        ready.sampler.clock = lambda: now
        ready.warm_up()
        assert set(ready.sampler.samples_ms(300)) == {1000} and now > 300


class Remembering(nn.Module):
    """Runs its layer as many times as `repeats` gives for the call's number."""

    def __init__(self, repeats):
        super().__init__()
        self.conv, self.repeats, self.calls = nn.Conv3d(3, 4, 1), repeats, 0

    def forward(self, x):
        self.calls += 1
        return [x, *(self.conv(x) for _ in range(self.repeats(self.calls)))]


@pytest.mark.parametrize(
    ("repeats", "doubted"),
    [
        (lambda n: 1, False),
        (lambda n: n == 1, True),
        (lambda n: n, True),
        (lambda n: n % 2, True),
        (lambda n: n < 3, True),
        (lambda n: 1 + (n % 10 == 0), True),
    ],
)
def test_work_that_changes_between_calls(own_case, repeats, doubted):
    assert ("latency" in check_later_calls(own_case(lambda: Remembering(repeats))).doubts) is doubted


@pytest.mark.parametrize("kept", [1, 200, None])
def test_a_stream_whose_state_grows(own_case, kept):
    class Live(nn.Conv2d):
        def step(self, frame, state):
            frames = [*(state or [])[-(kept or 0) :], frame]
            return self(torch.cat(frames)), frames

    case = own_case(lambda: Live(3, 4, 1)).but(mode="stream")
    assert bool(check_later_calls(case).doubts) is (kept is None)
    assert counts_of(case).macs == (kept and (1 + kept) * 16 * 16 * 3 * 4)


def test_a_stream_with_key_frames_is_not_counted_by_its_cheap_ones(own_case):
    class Live(nn.Conv2d):
        def step(self, frame, state):
            number, features = state or (0, None)
            return frame.mean(), (number + 1, features if number % 10 else self(frame))

    case = own_case(lambda: Live(3, 4, 1)).but(mode="stream")
    assert counts_of(case).macs is None and "unequal work" in check_later_calls(case).doubts["latency"]


def test_a_table_that_is_built_once_is_neither_counted_nor_a_cache(own_case):
    class Positioned(nn.Conv3d):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.ones(16, 4096) @ torch.ones(4096, 16)
            return super().forward(x) + self.table

    case = own_case(lambda: Positioned(3, 4, 1), frames=2)
    assert counts_of(case).macs == 2 * 16 * 16 * 3 * 4 and not check_later_calls(case).doubts


def test_measure_refuses_a_cache_and_leaves_it_empty():
    module = Remembering(lambda n: n == 1)
    with pytest.raises(framecost.InputError, match="unequal work"):
        framecost.measure(module, torch.zeros(1, 3, 2, 4, 4))
    assert module.calls == 0


def test_time_outside_torch_marks_the_counts(own_case):
    def waits(x):
        time.sleep(0.02)
        return x + 1

    def many_small_steps(x):
        return sum(x[0, 0, 0, 0] for _ in range(300))

    outside, inside = (check_later_calls(own_case(lambda f=f: Apply(f))) for f in (waits, many_small_steps))
    assert inside.outside_torch_share is None
    row = record(macs=0, params=0).adding(outside)
    assert (row.uncounted, cells.all_arithmetic(row), PARAMS(row)) == (["work outside torch"], "unknown", "unknown")


@pytest.mark.parametrize(("part", "share"), [(0.5, 0.5), (1.5, None)])
def test_a_share_of_over_the_whole_is_withheld(part, share):
    row = record(macs=int(part * 1e8), latency_ms=1, ceiling_gmacs_per_s=100, movement_ms=part)
    assert (row.ceiling_share, row.movement_share) == (share, share)


AWKWARD = """
import numpy, torch
from torch.nn.attention.flex_attention import flex_attention

class Cached(torch.nn.Conv3d):
    answer = None
    def forward(self, x):
        self.answer = super().forward(x) if self.answer is None else self.answer
        return self.answer

class Flexible(torch.nn.Linear):
    def forward(self, x):
        return flex_attention(*[super().forward(x[:, :, 0])] * 3)

class Seen(torch.nn.Conv3d):
    answers = {}
    def forward(self, x):
        if (key := float(x.double().sum())) not in self.answers:
            self.answers[key] = super().forward(x)
        return self.answers[key]

class Tabled(torch.nn.Conv3d):
    def forward(self, x):
        return super().forward(x) + TABLE[0] + numpy.ones(5_000_000)[0]

TABLE = numpy.ones(8_000_000)
def seen(): return Seen(3, 8, 1)
def tabled(): return Tabled(3, 8, 1)
def cached(): return Cached(3, 8, 3)
def flexible(): return Flexible(16, 16)
"""


@pytest.mark.slow
def test_a_sweep_times_what_it_cannot_watch_and_withholds_a_caches_time(cli):
    write({"my.py": AWKWARD})
    done = cli("run", "my.py:flexible", "my.py:cached", "--size", 16, "--effort", "quick", "--out", "out")
    flexible, cached = stored_rows("out")
    assert (done.status, flexible["macs"], flexible["doubts"]) == (0, 3 * 3 * 16**3, {}) and flexible["latency_ms"]
    assert (cached["latency_ms"], cached["samples_ms"], cached["clips_per_s"]) == (None, [], None)
    assert "a later one 0" in cached["doubts"]["latency"] and "a later one 0" in " ".join(done.err.split())


def test_a_cache_of_clips_is_missed_and_memory_outside_torch_is_counted(cli, monkeypatch):
    monkeypatch.setitem(EFFORTS, "quick", Effort(2, 0, 10, 0.01))
    write({"my.py": AWKWARD})
    asked = ["--size", 4, "--allocator", "keep,system", "--effort", "quick", "--budget-mb", 90, "--out", "out"]
    asked += ["--device", "cpu"]
    assert "None of the clips fits for my.py:tabled" in cli("run", "my.py:seen", "my.py:tabled", *asked).out
    rows = stored_rows("out")
    assert {(row["macs"], row["latency_ms"] > 0) for row in rows} == {(8 * 4 * 4 * 3 * 8, True)}
    # 64 MB are held, and each call takes 40 more.
    for row in rows:
        assert row["peak_memory_mb"] == pytest.approx(104 * ("tabled" in row["model"]), abs=10)
