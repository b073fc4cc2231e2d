"""The timed call is the counted call, or its figure says that it is not."""

import time

import pytest
import torch
from helpers import Apply, record, stored_rows, write
from torch import nn

import framecost
from framecost.bench.timing.first_calls import inspect_first_calls
from framecost.bench.timing.later_calls import check_later_calls
from framecost.bench.timing.ready import lent
from framecost.bench.workload.call import Call
from framecost.reports.data import cells


def through_data(clips):
    clips[0].data /= 2


def replace_member(clips):
    clips[0] = clips[0] / 2


@pytest.mark.parametrize(
    "change", [lambda clips: clips[0].div_(2), lambda clips: clips[0].unsqueeze_(0), through_data, replace_member]
)
def test_every_call_gets_the_same_input(change):
    seen, clips = set(), [torch.ones(2)]

    def step(clips):
        seen.add(str(clips))
        change(clips)

    with lent(Call(Apply(step), (clips,), {})) as timeable:
        timeable.sampler.samples_ms(0)
        timeable.sampler.samples_ms(0.005)
        timeable.call()
    assert seen == {str(clips)} == {"[tensor([1., 1.])]"}


def test_results_that_a_model_puts_into_its_input_do_not_pile_up():
    def step(clips):
        clips[0] = clips[0].repeat(1000)

    with lent(Call(Apply(step), ([torch.ones(250)],), {})) as timeable:
        call = timeable.call
        assert inspect_first_calls(call, call.module, 0, 3, call.get_ready).peak_memory_mb == pytest.approx(1, rel=0.01)


def test_the_copy_is_made_off_the_clock():
    now = 0.0

    class SlowToCopy(torch.Tensor):
        def clone(self):
            nonlocal now
            now += 100
            return super().clone()

    def step(x):
        nonlocal now
        now += 1
        return x.add_(1)

    with lent(Call(Apply(step), (torch.ones(2).as_subclass(SlowToCopy),), {})) as timeable:
        timeable.sampler.clock = lambda: now
        timeable.warm_up()
        assert set(timeable.sampler.samples_ms(300)) == {1000}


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
    ],
)
def test_work_that_changes_between_calls(own_case, repeats, doubted):
    assert ("latency" in check_later_calls(own_case(lambda: Remembering(repeats))).doubts) is doubted


@pytest.mark.parametrize("kept", [1, None])
def test_a_stream_whose_state_grows(own_case, kept):
    class Live(nn.Conv2d):
        def step(self, frame, state):
            frames = [*(state or [])[-(kept or 0) :], frame]
            return self(torch.cat(frames)), frames

    found = check_later_calls(own_case(lambda: Live(3, 4, 1)).but(mode="stream"))
    assert bool(found.doubts) is (kept is None)


def test_measure_warns_of_a_cache_and_leaves_it_empty():
    module = Remembering(lambda n: n == 1)
    with pytest.warns(UserWarning, match="not the counted one"):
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
    assert (row.uncounted, cells.gmacs(row), cells.params(row)) == (["work outside torch"], "unknown", "unknown")


@pytest.mark.parametrize(
    ("macs", "latency", "share"), [(5e7, "1.00", "50%"), (15e7, "1.00", "150% ?"), (55e8, "1.00 ?", "5500% ?")]
)
def test_a_rate_past_the_ceiling_is_marked(macs, latency, share):
    row = record(macs=int(macs), latency_ms=1, ceiling_gmacs_per_s=100)
    assert (cells.latency(row), cells.ceiling_share(row)) == (latency, share)


AWKWARD = """
import torch
from torch.nn.attention.flex_attention import flex_attention

class Cached(torch.nn.Conv3d):
    answer = None
    def forward(self, x):
        self.answer = super().forward(x) if self.answer is None else self.answer
        return self.answer

class Flexible(torch.nn.Linear):
    def forward(self, x):
        return flex_attention(*[super().forward(x[:, :, 0])] * 3)

def cached(): return Cached(3, 8, 3)
def flexible(): return Flexible(16, 16)
"""


@pytest.mark.slow
def test_a_sweep_times_what_it_cannot_watch_and_marks_a_cache(cli):
    write({"my.py": AWKWARD})
    done = cli("run", "my.py:flexible", "my.py:cached", "--size", 16, "--effort", "quick", "--out", "out")
    flexible, cached = stored_rows("out")
    assert (done.status, flexible["macs"], flexible["doubts"]) == (0, 3 * 3 * 16**3, {}) and flexible["latency_ms"]
    assert "a later call 0" in cached["doubts"]["latency"] and "a later call 0" in " ".join(done.err.split())
