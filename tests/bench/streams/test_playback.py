"""Playing a video through the shipped script's code, as a count of streams with --video does."""

from contextlib import closing
from itertools import islice

import cv2
import numpy as np
import pytest
from helpers import case_of
from videos import every_frame, make_video

from framecost.bench.streams import stream_script
from framecost.bench.streams.playback import answer_every_frame, endless_pictures
from framecost.bench.streams.processes import ScriptProcess, decodes
from framecost.bench.workers.terms import CaseFailure, Limits


def test_the_script_decodes_on_one_thread(tmp_path):
    capture = stream_script.opened(str(make_video(tmp_path / "clip.mp4", frames=2)))
    assert capture.get(cv2.CAP_PROP_N_THREADS) == 1


@pytest.mark.parametrize("name", ["clip.mp4", "clip.h264"])
def test_a_video_repeats_in_order_from_each_streams_own_frame(tmp_path, name):
    video = make_video(tmp_path / name, frames=5)
    frames = np.stack(list(every_frame(video))).astype(float)
    nearest = [np.abs(frames - each).sum((1, 2, 3)).argmin() for each in islice(endless_pictures(str(video), 1), 12)]
    assert nearest == [(7 + step) % 5 for step in range(12)]


@pytest.mark.parametrize(
    ("costs_ms", "delays_ms"),
    [([20, 250, 20, 20, 20], [20, 250, 170, 90, 20]), ([220] * 5, [220, 340, 460])],
)
def test_a_slow_frame_delays_those_behind_it(costs_ms, delays_ms):
    """Five frames arrive 100 ms apart."""
    passed_s, costs = [], iter(costs_ms)
    served = answer_every_frame(
        lambda: passed_s.append(next(costs) / 1000), 10, 0.5, lambda: sum(passed_s), passed_s.append
    )
    assert served.delays_ms == pytest.approx(delays_ms)
    assert (served.arrived, served.slowest_ms) == (5, pytest.approx(max(costs_ms)))


def test_a_file_that_the_script_cannot_decode_fails_with_the_cause(tmp_path):
    (tmp_path / "clip.mp4").write_text("no video")
    case = case_of("lstm").but(video=str(tmp_path / "clip.mp4"))
    assert decodes(case) and not decodes(case.but(video=str(tmp_path)))
    with closing(ScriptProcess(case, {}, Limits())) as process, pytest.raises(CaseFailure, match="cannot decode"):
        process.warm_up(0)
