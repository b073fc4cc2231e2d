import json
from pathlib import Path

import pytest
import torch
from helpers import write

import framecost
from framecost.bench.records.measurements import Timing
from framecost.bench.streams.live import Arrivals, at_frame_rate
from framecost.bench.streams.scenario import LiveStream
from framecost.bench.timing.stopwatch import Sampler
from framecost.bench.timing.turns import Turn
from framecost.models.parts.framewise import pool_step

CAUSAL = {"causal": True, "backbone": "resnet50"}
TINY_VIT = {"backbone": "vit-ti16", "size": 16}
STATEFUL = [
    ("pool-avg", {}),
    ("pool-max", {"over": "predictions"}),
    ("lstm", {}),
    ("conv1d", {"causal": True, "layers": 2}),
    ("shift", {"causal": True}),
    ("shift", {"causal": True, "shift": "inplace"}),
    ("shift", CAUSAL | {"shift": "fused"}),
    ("conv-lstm", {"hidden": 8}),
    ("attention-causal", TINY_VIT | {"window": 3, "blocks": 2}),
    ("attention-causal", TINY_VIT | {"window": 1, "blocks": 1}),
    ("attention-chunk-causal", TINY_VIT | {"blocks": 2}),
    ("state-space", TINY_VIT | {"causal": True, "blocks": 2}),
]


def outputs(live, clip):
    state = None
    for frame in clip.unbind(2):
        output, state = live(frame, state)
        yield output


@pytest.mark.parametrize(("name", "options"), STATEFUL)
@torch.no_grad()
def test_carried_state_equals_the_whole_clip_so_far(name, options):
    module, clip = framecost.create(name, classes=5, **options).double(), torch.randn(2, 3, 4, 16, 16).double()
    live = framecost.stream(module)
    assert (live.method, live.look_ahead) == ("state", 0)
    for frames, output in enumerate(outputs(live, clip), 1):
        torch.testing.assert_close(output, module(clip[:, :, :frames]), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", ["shift", "conv1d", "fusion-early", "non-local", "state-space"])
@torch.no_grad()
def test_other_models_recompute_their_window(name):
    module, clip = framecost.create(name, frames=3, size=16, classes=5), torch.randn(1, 3, 5, 16, 16)
    live = framecost.stream(module, frames=3)
    first, *_, last = outputs(live, clip)
    assert (live.method, live.look_ahead) == ("window", 1)
    torch.testing.assert_close(first, module(clip[:, :, [0, 0, 0]]))
    torch.testing.assert_close(last, module(clip[:, :, 2:]))


def test_a_pooled_mean_stays_exact_and_then_follows_the_scene():
    values, state = 100 + torch.rand(10_000, 4), None
    for value in values:
        mean, state = pool_step(value, state, "avg")
    torch.testing.assert_close(mean, values.double().mean(0).float(), rtol=1e-5, atol=0)
    # Once the count is full, each frame closes one part in 65,536 of the gap.
    state = torch.ones(1), torch.tensor(65_536)
    for _ in range(1000):
        mean, state = pool_step(torch.tensor([3.0]), state, "avg")
    assert (mean.item(), state[1]) == (pytest.approx(3 - 2 * (1 - 1 / 65_536) ** 1000, rel=1e-4), 65_536)


@pytest.mark.parametrize("pool", ["avg", "max"])
def test_a_pooled_state_of_zeros_holds_no_frame(pool):
    assert pool_step(torch.tensor([-2.0]), (torch.zeros(1), torch.tensor(0)), pool)[0] == -2


@torch.no_grad()
def test_a_tuned_stream_is_the_same_stream():
    live, clip = framecost.stream(framecost.create("shift", causal=True, classes=5)), torch.randn(1, 3, 3, 32, 32)
    fast = framecost.optimize(live, clip[:, :, 0])
    torch.testing.assert_close(list(outputs(fast, clip)), list(outputs(live, clip)))


@pytest.mark.parametrize(
    ("costs_ms", "delays_ms", "missed"),
    [([40] * 5, [40] * 5, 0), ([40, 130, 40, 40, 40], [40, 130, 70, 40, 40], 1), ([260] * 5, [260, 320], 5)],
)
def test_frames_on_a_fake_clock(costs_ms, delays_ms, missed):
    """Five frames, 100 ms apart. At 260 ms a frame, frame 2 is next, and frame 5 never comes."""
    now, costs = [0.0], iter(costs_ms)

    def wait(seconds):
        now[0] += seconds

    sampler = Sampler(lambda: wait(next(costs) / 1000), lambda: None, lambda: now[0])
    _, arrivals = at_frame_rate(sampler, 10, 0.5, wait)
    assert (arrivals.delays_ms, arrivals.arrived, arrivals.missed) == (pytest.approx(delays_ms), 5, missed)


def test_p99_runs_from_arrival_and_the_frame_rate_from_the_mean_time():
    # Of the delays 0 to 100, the 99th percentile is 99. Frames that take 10 and 30 ms come 50 to a second.
    turn = Turn([10.0, 30.0], (0, 1), details=Arrivals(list(range(101)), arrived=110, missed=9))
    timing = LiveStream.with_details(Timing(), [turn, turn])
    assert (timing.p99_ms, timing.sustainable_fps, timing.frames_arrived, timing.frames_missed) == (99, 50, 220, 18)


NETS = """
import time, torch
class Steps(torch.nn.Conv2d):
    def step(self, frame, state):
        state = self(frame) + (0 if state is None else state / 2)
        return state.mean((2, 3)), state
def steps(): return Steps(3, 5, 1)

class Slow(torch.nn.Conv3d):
    def forward(self, clip):
        time.sleep(0.15 if type(clip) is torch.Tensor and clip.dtype == torch.float32 else 0)
        return super().forward(clip).mean((2, 3, 4))
def slow(): return Slow(3, 5, 1)
"""


@pytest.mark.slow
def test_live_video_from_the_command_line(cli):
    write({"nets.py": NETS})
    options = ["--mode", "stream", "--fps", 10, "--frames", 4, "--size", 8, "--effort", "quick", "--out", "out"]
    done = cli("run", "nets.py:slow", "nets.py:steps", *options, "--json")
    slow, steps = json.loads(done.out)
    pixels = 8 * 8
    assert (steps["stream_method"], steps["state_bytes"], steps["macs"]) == ("state", 4 * 5 * pixels, 15 * pixels)
    assert (slow["stream_method"], slow["state_bytes"], slow["macs"]) == ("window", 4 * 3 * 4 * pixels, 60 * pixels)
    assert (steps["order"], slow["order"]) == ("sensitive", "invariant")
    assert slow["frames_missed"] == slow["frames_arrived"] > steps["frames_missed"]
    report = Path("out/report.md").read_text()
    assert report.index("carrying state") < report.index("recomputing 4 frames")
    assert cli("run", "lstm", "--fps", 30).status == 2


class Recurrent(torch.nn.Sequential):
    def step(self, frame, state):
        conv, relu = self
        hidden = relu(conv(frame))
        hidden = hidden if state is None else relu(hidden - 2 * state)
        return hidden, hidden


@torch.no_grad()
def test_tuning_sees_the_path_that_a_step_takes_with_a_state():
    live, clip = framecost.stream(Recurrent(torch.nn.Conv2d(3, 4, 1), torch.nn.ReLU())), torch.randn(1, 3, 3, 4, 4)
    fast = framecost.optimize(live, clip[:, :, 0])
    torch.testing.assert_close(list(outputs(fast, clip)), list(outputs(live, clip)))
