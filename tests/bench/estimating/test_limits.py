"""The largest batch and the most frames: each is replayed, and has what limits it, or else is null with its reason."""

import functools
import json
import math
import os

import pytest
import torch
from helpers import Apply, write
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from framecost.bench.estimating import limits
from framecost.bench.estimating.capacity import Search, Trial
from framecost.bench.estimating.estimate import estimate_case
from framecost.bench.estimating.side_by_side import side_by_side
from framecost.bench.host import system
from framecost.bench.planning.gpus import gpus_named

MEMORIES = [10e3, 14e3, 23e3, 39e3, 78e3, 138e3]
T4 = gpus_named(["t4"])
# The bytes of tensors that fit on a T4, beside 1 GB for CUDA and a fifth more for the allocator.
T4_ROOM = (15360 * 2**20 - 1e9) / 1.2
FRAME_BYTES = 3 * 1024**2 * 4


@given(
    fixed=st.floats(50, 20e3),
    slope=st.floats(3, 3000),
    square=st.sampled_from([0, 0.001, 0.1]),
    plateau=st.sampled_from([0, 9e3]),
    step=st.sampled_from([1, 8]),
    longest=st.sampled_from([8, 100, 1024, 4096]),
)
def test_the_search_answers_with_a_size_that_it_tried_and_misses_little(fixed, slope, square, plateau, step, longest):
    def need(size):
        return fixed + max(plateau + size / 10, slope * (size + square * size**2)) if size <= longest else math.inf

    tried = {0}

    def trial_at(size):
        tried.add(size)
        return Trial(need(size)) if size <= longest else Trial(refused_by="model")

    search = Search(trial_at, {size: trial_at(size) for size in (8, 8 + step)}, fixed, step, 4096)
    for memory in MEMORIES:
        found = search.largest_in(memory)
        truth = max((size for size in range(step, 4097, step) if need(size) <= memory), default=0)
        assert found.size in tried and truth / 1.02 <= found.size <= truth
        if need(longest) <= memory:
            assert (found.size, found.limited_by) == (truth, "search" if longest == 4096 else "model")
        elif truth < longest - step:
            assert found.limited_by == "memory"


@pytest.mark.parametrize("heavy_frame", [0, -1])
def test_an_output_that_outgrows_the_heaviest_frame_limits_the_frames(own_case, heavy_frame):
    def forward(clip):
        outputs = []
        if heavy_frame == 0:
            clip[:, :, 0].repeat(1, 700, 1, 1)
        for frame in clip.unbind(2):
            outputs.append(frame.exp())
        total = torch.stack(outputs, 2).sum()
        del outputs
        if heavy_frame == -1:
            clip[:, :, -1].repeat(1, 700, 1, 1)
        return total

    (found,) = estimate_case(own_case(lambda: Apply(forward), size=1024), T4).estimates
    # Beside the input, the peak holds either the 700 copies, or each frame's output twice.
    frames = T4_ROOM / FRAME_BYTES
    assert min(frames - 700, frames / 3) / 1.03 <= found.most_frames <= frames / 3
    assert found.limited_by["most_frames"] == "memory"


def looping(batches):
    def forward(x):
        batches.append(len(x))
        return [functools.reduce(lambda clip, _: clip + 1, range(5), clip) for clip in x]

    return Apply(forward)


def test_a_loop_over_clips_is_replayed_at_its_largest_batch(own_case):
    batches = []
    (found,) = estimate_case(own_case(lambda: looping(batches), size=1024), T4).estimates
    # Each clip has a result, and the last has a temporary too.
    assert found.largest_batch == int((T4_ROOM / (8 * FRAME_BYTES) - 1) / 2) and found.largest_batch in batches


def test_a_limit_that_would_take_too_long_to_check_is_null(own_case, monkeypatch):
    monkeypatch.setattr(limits, "_MOST_ADDED_OPERATORS", 100)
    estimated = estimate_case(own_case(lambda: looping([]), size=1024), T4)
    (found,) = estimated.estimates
    assert found.fits and found.largest_batch is None and set(estimated.doubts) == {"largest_batch"}
    assert found.limited_by == {"largest_batch": None, "most_frames": "memory"}


def test_a_long_loop_that_never_fills_the_memory_is_followed_only_while_that_is_quick(own_case, monkeypatch):
    monkeypatch.setattr(limits, "_QUICK_ADDED_OPERATORS", 500)
    batches = []
    (found,) = estimate_case(own_case(lambda: looping(batches), size=16), T4).estimates
    # Each clip takes five operators.
    assert (found.largest_batch, found.limited_by["largest_batch"], max(batches)) == (64, "search", 64)


def test_inputs_that_cannot_be_resized_give_no_limit(own_case):
    estimated = estimate_case(own_case(lambda: (nn.Linear(8, 8), torch.zeros(1, 50, 8))), T4)
    (found,) = estimated.estimates
    assert found.fits and (found.largest_batch, found.most_frames) == (None, None)
    assert set(estimated.doubts) == {"largest_batch", "most_frames"}


@pytest.mark.parametrize("longest", [8, 64])
def test_a_models_own_limits_are_exact(own_case, longest):
    def forward(x):
        assert len(x) == 1 and x.shape[2] <= longest
        return x.exp()

    (found,) = estimate_case(own_case(lambda: Apply(forward)), T4).estimates
    assert (found.largest_batch, found.most_frames) == (1, longest)
    assert found.limited_by == {"largest_batch": "model", "most_frames": "model"}


@pytest.mark.skipif(not system.IS_LINUX, reason="Only Linux forks.")
def test_the_second_search_runs_in_another_process_or_else_in_this_one():
    here = os.getpid()
    first, second = side_by_side(os.getpid, os.getpid)
    assert first == here != second
    assert side_by_side(lambda: 1, lambda: 2 if os.getpid() == here else os._exit(1)) == (1, 2)


def test_a_registered_model_in_training_gets_both_limits_from_a_worker(cli):
    # With two cores, the frames are searched in a forked process, where a backward pass must still run.
    done = cli("count", "pool-avg", "--gpu", "t4", "--mode", "train", "--json")
    (stored,) = json.loads(done.out)["estimates"]
    assert stored["limited_by"] == {"largest_batch": "memory", "most_frames": "memory"}


def test_the_command_shows_its_progress_and_what_limits_each_size(cli):
    net = "import torch\nclass Net(torch.nn.Module):\n  def forward(self, x):\n    assert len(x) == 1\n    return -x"
    write({"net.py": net + "\ndef build(): return Net()"})
    words = ["count", "net.py:build", "--gpu", "t4", "--size", "1024"]
    done = cli(*words)
    assert "1 (model)" in done.out and f"{int(T4_ROOM / FRAME_BYTES / 2)} (memory)" in done.out
    assert "Estimating" in done.err
    (stored,) = json.loads(cli(*words, "--json").out)["estimates"]
    assert stored["limited_by"] == {"largest_batch": "model", "most_frames": "memory"}
