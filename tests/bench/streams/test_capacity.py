"""Counting the streams that a machine sustains."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import case_of, stored_rows, write
from videos import make_video

from framecost.bench.host.load import CpuReading
from framecost.bench.streams import capacity
from framecost.bench.streams.capacity import CountStreams, Streams, Trial, most_that_keep_up
from framecost.bench.streams.playback import Served
from framecost.bench.streams.processes import process_mb
from framecost.bench.timing.effort import EFFORTS, Effort


def trial(count, seconds, missed_share, cores=0.01):
    arrived = round(100 * count * seconds)
    return Trial([1], arrived, round(missed_share * arrived), cores, 1)


@pytest.mark.parametrize("true", [0, 1, 2, 7, 19, 20])
def test_the_count_is_the_most_that_a_long_trial_confirms(true):
    ran = []

    def run(count, seconds):
        ran.append((count, seconds))
        # One too many misses 3%, which a short trial forgives.
        return trial(count, seconds, 0 if count <= true else 0.03 if count == true + 1 else 0.5)

    assert most_that_keep_up(run, 20, 4)[0] == true
    assert ran[-1][0] == max(true, 1) and ran[-1][1] >= 4


def test_frames_lost_to_one_stall_still_count_among_more():
    shares = iter([0.02, 0])
    count, found = most_that_keep_up(lambda count, seconds: trial(count, seconds, next(shares)), 1, 1)
    assert (count, found.missed, found.arrived) == (1, 2, 300)


@pytest.mark.parametrize(
    ("frame_s", "chooses", "room", "expected"),
    [
        (0.03, True, 99, (26, 1, "time")),
        (0.03, False, 99, (3, 8, "time")),
        (0.15, True, 99, (5, 2, "time")),
        (0.03, True, 6, (6, 1, "memory")),
        (0.001, True, 99, (32, 1, "search")),
    ],
)
def test_threads_and_limits_on_a_simulated_machine(monkeypatch, frame_s, chooses, room, expected):
    """Eight cores at 10 frames a second. Only a second thread shortens a frame, and every thread holds its core."""

    def run(cameras, count, seconds):
        threads = cameras.case.threads
        wall_s = frame_s / 2 if threads == 2 else frame_s
        cores = 10 * count * threads * wall_s
        return trial(count, seconds, 0 if wall_s < 0.1 and cores <= 8 else 0.5, cores)

    monkeypatch.setattr(capacity, "usable_cores", lambda: 8)
    for name, stand_in in {"run": run, "processes_that_fit": lambda _: room, "memory_mb": lambda _: 50}.items():
        monkeypatch.setattr(Streams, name, stand_in)
    pipeline = SimpleNamespace(study=SimpleNamespace(limits=None), exports=None)
    found = CountStreams(EFFORTS["quick"], chooses, None)._best(case_of("lstm", threads=8).but(fps=10), pipeline)
    assert (found.streams, found.threads, found.limit) == expected


@pytest.mark.parametrize(("others_s", "busy"), [([0], False), ([1, 0], False), ([1, 1], True)])
def test_other_work_in_two_trials_running_makes_a_machine_busy(monkeypatch, others_s, busy):
    """Of two cores, our stream takes half of one for a second."""
    readings = iter(CpuReading(end, 0, end * (0.5 + other), 0, 0, 2) for other in others_s for end in (0, 1))
    monkeypatch.setattr(CpuReading, "now", lambda: next(readings))
    monkeypatch.setattr(capacity, "usable_cores", lambda: 2)
    cameras = Streams(case_of("lstm").but(fps=4), 100, None)
    cameras.processes = [SimpleNamespace(serve=lambda *_: Served([50, 150, 50], 4, 150, 0.5))]
    # One frame was skipped, and one was past the deadline.
    assert (cameras.run(1, 1).missed, cameras.busy) == (2, busy)


NET = """
import torch
class Steps(torch.nn.Conv2d):
    def forward(self, clip):
        return sum(self.step(frame, None)[0] for frame in clip.unbind(2))
    def step(self, frame, state):
        state = super().forward(frame) + (0 if state is None else state / 2)
        return state.mean((2, 3)), state
def build(): return Steps(3, 5, 1)
"""


@pytest.mark.slow
def test_one_command_ends_in_a_choice_that_a_report_and_a_rerun_repeat(cli, monkeypatch):
    write({"net.py": NET})
    # Its frames are half a second apart, and no load counts as busy, so that any machine gives an answer.
    monkeypatch.setitem(EFFORTS, "quick", Effort(2, 0, 0.1, 0.1))
    monkeypatch.setattr(capacity, "BUSY_SHARE", 100)
    monkeypatch.setattr(capacity, "usable_cores", lambda: 2)
    words = ["run", "Mine=net.py:build", "--mode", "stream", "--fps", 2, "--size", 8, "--effort", "quick"]
    words += ["--runtime", "onnxruntime", "--budget-mb", 900, "--accuracy", "Mine=70", "--export", "ex", "--out", "out"]
    done = cli(*words)
    (row,) = stored_rows("out")
    assert (row["streams"], row["capacity"]["threads"], row["capacity"]["frames_arrived"]) == (2, 1, 4)
    assert "- Choose Mine on onnxruntime: this machine sustains at least 2 streams" in done.out
    assert f"python ex/{row['stream_files'][0]} VIDEO" in done.out and row["accuracy"] == 70
    assert json.loads(Path("ex", row["stream_files"][1]).read_text())["model"] == row["exported_file"]
    again = cli(*words)
    assert cli("report", "out").out == again.out == done.out and "1 already" in again.err


@pytest.mark.slow
def test_torch_decodes_a_video_too_and_only_streams_get_the_rate(cli, monkeypatch):
    write({"net.py": NET})
    make_video(Path("clip.mp4"), frames=3)
    monkeypatch.setitem(EFFORTS, "quick", Effort(2, 0, 0.1, 0.1))
    monkeypatch.setattr(capacity, "BUSY_SHARE", 100)
    monkeypatch.setattr(capacity, "usable_cores", lambda: 1)
    words = ["--mode", "stream,inference", "--fps", 2, "--frames", 2, "--size", 8, "--threads", 1, "--effort", "quick"]
    assert cli("run", "net.py:build", *words, "--video", "clip.mp4", "--out", "out").status == 0
    clips, stream = sorted(stored_rows("out"), key=lambda row: row["mode"])
    assert (clips["fps"], clips["capacity"]) == (None, None) and clips["latency_ms"] > 0
    assert (stream["fps"], stream["streams"], stream["capacity"]["includes_decoding"]) == (2, 1, True)


def test_a_streams_memory_has_its_process_and_torch_takes_more_than_a_runtime():
    # An idle Python takes about 5 MB, and torch's modules alone over 100.
    assert 10 < process_mb("onnxruntime", "cpu") < 100 < process_mb("torch", "cpu")
