"""What an exported stream comes with: its start, its preprocessing and its script."""

import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from helpers import case_of
from shipped import error_as_shipped, ship
from torch import nn
from videos import every_frame, make_video

import framecost
from framecost.bench.streams import stream_script
from framecost.bench.streams.processes import ScriptProcess, process_mb
from framecost.bench.streams.shipping import script_settings
from framecost.bench.video.reading import FrameSampler, sample
from framecost.bench.workers.terms import Limits
from framecost.bench.workload.build import build
from framecost.bench.workload.export import export_case
from framecost.bench.workload.footage import Footage
from framecost.models.protocol import Protocol, of_imagenet


class Smoothing(nn.Conv2d):
    """Its first step is not that of a zero state. It returns one tensor twice, and hands its frame on."""

    def step(self, frame, state):
        mean = self(frame) if state is None else 0.9 * state["mean"] + 0.1 * self(frame - state["frame"] / 2)
        return mean, {"mean": mean, "frame": frame}


class Summing(nn.Conv2d):
    def step(self, frame, state):
        total, fading = state or (0, 0)
        value = self(frame).mean((2, 3))
        return total + fading + value, (total + value, 0.99 * fading + value)


class Brightest(nn.Conv2d):
    """Zeros would do as long as the first frame is bright."""

    def step(self, frame, state):
        level = frame.mean((1, 2, 3)) if state is None else frame.mean((1, 2, 3)).maximum(state)
        return level, level


class Filling(nn.Conv2d):
    def step(self, frame, state):
        latest = self(frame) if state is None else torch.cat([state, self(frame)])[-4:]
        return latest.mean(0), latest


@pytest.fixture
def live(own_case):
    return lambda kind: own_case(lambda: kind(3, 2, 1)).but(mode="stream", runtime="onnxruntime", threads=1)


@pytest.mark.parametrize("kind", [Smoothing, pytest.param(Brightest, marks=pytest.mark.slow)])
def test_a_first_step_that_differs_from_zeros_gets_its_own_graph(live, tmp_path, kind):
    assert error_as_shipped(live(kind), tmp_path, frames=200) < 1e-5
    assert len(list(tmp_path.glob("kept/*.first-step.onnx"))) == 1


def test_the_script_runs_a_video_without_framecost_or_torch_and_edits_stay(live, tmp_path):
    case, kept = live(Summing), tmp_path / "kept"
    (script, settings, start), notes = ship(case, tmp_path)
    assert [note.split()[2] for note in notes] == ["state_0"]
    graph = onnx.load(next(kept.glob("*.onnx"))).graph
    assert [each.name for each in graph.input] == ["frame", "state_0", "state_1"] == ["frame", *np.load(kept / start)]
    assert [each.name for each in graph.output] == ["output_0", "next_state_0", "next_state_1"]
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in kept.iterdir())

    (kept / settings).write_text("mine")
    (script, *_), _ = ship(case, tmp_path)
    assert (kept / settings).read_text() == "mine"

    def run(*words):
        without = "import runpy, sys; sys.modules.update(torch=None, framecost=None); del sys.argv[0]; "
        start = [sys.executable, "-c", without + "runpy.run_path(sys.argv[0], run_name='__main__')", kept / script]
        return subprocess.run([*start, *words], capture_output=True, text=True)

    video, module, state = make_video(tmp_path / "clip.mp4", frames=5, size=(16, 16)), build(case).module, None
    for line, picture in zip(run(video, "--all").stdout.splitlines(), every_frame(video), strict=True):
        answer, state = module((torch.tensor(picture).permute(2, 0, 1)[None] / 255 - 0.45) / 0.225, state)
        np.testing.assert_allclose(json.loads(line)["output_0"], answer.detach(), atol=0.05)
    missing = run(tmp_path / "none.mp4")
    assert missing.returncode == 1 and "No frame could be read" in missing.stderr


def test_a_count_with_a_video_runs_the_script_and_has_its_decoders_memory(live, tmp_path):
    video = make_video(tmp_path / "clip.mp4", frames=3, size=(1280, 720))
    case = live(Summing).but(fps=2, video=str(video))
    export_case(case, tmp_path)
    with closing(ScriptProcess(case, script_settings(case, tmp_path), Limits())) as process:
        process.warm_up(0)
        assert process.serve(0, 1).arrived == 2
        added_mb = process.measured_mb() - process_mb("onnxruntime", "cpu")
    # It holds at least the picture as BGR and as RGB, and nothing like torch's 100 MB and more.
    assert 2 * 1280 * 720 * 3 / 1e6 < added_mb < 60


@pytest.mark.slow
def test_a_state_that_fills_slowly_has_no_first_state(live, tmp_path):
    with pytest.raises(framecost.InputError, match="full size at the first step"):
        ship(live(Filling), tmp_path)


def levels_apart(footage, case, tmp_path):
    """The largest difference, in grey levels, between the script's frame and the one that `evaluate` makes."""
    video, how = make_video(tmp_path / "clip.mp4", frames=1, size=(94, 60)), footage.preprocessing(case)
    (expected,) = footage.clips(footage.read(video, case, (1, 1)), case, 1)
    (picture,) = sample(video, FrameSampler(1), np.asarray).pictures.values()
    got = stream_script.prepared(picture, json.loads(json.dumps(how)))
    assert got.shape == expected[:, :, 0].shape
    return np.abs(got - expected[:, :, 0].numpy()).max() * 255 * min(how["std"])


@pytest.mark.parametrize(
    ("protocol", "changes"),
    [
        (Protocol(), {}),
        (Protocol(), {"frame_width": 40, "channels": 1}),
        (of_imagenet(resize=(256,), crop=224), {}),
        (of_imagenet(resize=(37, 45), filter="bicubic"), {}),
        (of_imagenet(resize=(35,), filter="bilinear", rounds_as_torchvision=True), {}),
    ],
)
def test_the_script_prepares_a_frame_as_the_model_says(tmp_path, protocol, changes):
    case = case_of("lstm", frames=1, size=32).but(**changes)
    assert levels_apart(Footage(model_protocols={"lstm": protocol}), case, tmp_path) < 1.6


@pytest.mark.slow
def test_the_script_prepares_a_frame_as_a_hub_models_processor_does(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sides = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
    processor = transformers.VideoMAEImageProcessor(image_mean=[0.3, 0.4, 0.5], image_std=[0.2, 0.2, 0.3], **sides)
    processor.save_pretrained(tmp_path)
    monkeypatch.setattr(Footage, "processor", lambda *_: str(tmp_path))
    assert levels_apart(Footage(), case_of("lstm", frames=1, size=32), tmp_path) < 1.6


def test_a_mean_for_pixels_up_to_255_is_refused():
    footage = Footage(model_protocols={"lstm": replace(of_imagenet(), mean=(104, 117, 128))})
    with pytest.raises(framecost.InputError, match="input_mean"):
        footage.preprocessing(case_of("lstm"))
