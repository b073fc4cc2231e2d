"""Tiny checkpoints whose answers are known by construction."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import transformers
from helpers import case_of, write

from framecost import InputError
from framecost.bench.evaluation.predicting import shuffle_for
from framecost.bench.planning.fingerprint import code_digest
from framecost.bench.timing.effort import EFFORTS, Effort
from framecost.bench.workload.build import build
from framecost.bench.workload.footage import Footage
from framecost.models.outside.hub import class_names

NET = """
import os, torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
    def forward(self, clip):
        if type(clip) is torch.Tensor and clip.mean() > 1.5 and os.path.exists("crash"):
            os._exit(1)
        return super().forward(clip.mean((1, 3, 4)))

class Named(Net):
    class_names = ["Fading", "Dawning"]

class Keyed(Net):
    def forward(self, clip):
        scores = super().forward(clip)
        return {"features": -scores, "logits": scores}
"""
# The last is a fade among the dawns, and is bright enough to set off the crash.
LEVELS = {"dawning/a": (10, 40, 70, 100), "dawning/b": (20, 30, 90, 120), "fading/c": (100, 70, 40, 10)}
LEVELS |= {"fading/d": (90, 80, 50, 30), "dawning/z": (250, 240, 230, 220)}
OPTIONS = ["--weights", "w.pt", "--frames", 4, "--size", 8, "--effort", "quick", "--out", "out", "--json"]


@pytest.fixture
def project(cli, monkeypatch):
    """The checkpoint gives class 0 if the last frame is brighter than the first."""
    monkeypatch.setitem(EFFORTS, "quick", Effort(2, 0, 0.1, 0.1))
    write({"net.py": NET, "videos/fading/broken.mp4": "no video"})
    for name, levels in LEVELS.items():
        Path("videos", name).mkdir(parents=True)
        for at, level in enumerate(levels):
            cv2.imwrite(f"videos/{name}/{at}.png", np.full((8, 12, 3), level, np.uint8))
    weights = {"module.weight": torch.tensor([[-9.0, 0, 0, 9], [9, 0, 0, -9]]), "module.bias": torch.tensor([0.1, 0])}
    torch.save({"state_dict": weights}, "w.pt")


def right_when_shuffled():
    ends = {name: [levels[at] for at in shuffle_for(name, 4)[[0, -1]]] for name, levels in LEVELS.items()}
    return sum((last > first) == name.startswith("dawning") for name, (first, last) in ends.items())


@pytest.mark.usefixtures("project")
def test_known_answers_by_sorted_order_and_by_name(cli):
    done = cli("evaluate", "videos", "net.py:Net", "net.py:Named", *OPTIONS)
    in_order, named = (row["evaluation"] for row in json.loads(done.out))
    # The broken video counts as wrong, so all shares are of six.
    right = {"top1": 4, "top5": 5, "top1_reversed": 1, "top1_one_frame": 3, "top1_shuffled": right_when_shuffled()}
    assert in_order.items() >= ({k: n / 6 for k, n in right.items()} | {"clips": 5, "skipped": 1}).items()
    assert (done.status, named["top1"], list(named["bad_files"])) == (0, 1 / 6, ["fading/broken.mp4"])
    report = Path("out/report.md").read_text()
    assert "matched by sorted order for net.py:Net" in report and "matched by name for net.py:Named" in report
    assert "66.7 (30–90)" in report and Path("out/accuracy-against-cost.png").exists()

    # A map measures nothing again.
    write({"map.txt": "fading\ndawning\n"})
    done = cli("evaluate", "videos", "net.py:Net", "net.py:Named", "--class-map", "map.txt", *OPTIONS)
    assert [row["evaluation"]["top1"] for row in json.loads(done.out)] == [1 / 6, 1 / 6]
    assert "Evaluating" not in done.err and "from map.txt" in Path("out/report.md").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_random_weights_and_many_dead_files_have_no_accuracy(cli):
    (row,) = json.loads(cli("evaluate", "videos", "net.py:Net", *OPTIONS[2:]).out)
    assert row["evaluation"]["top1"] is None and "Give --weights" in row["doubts"]["accuracy"]
    write({"videos/fading/second.mp4": "no video"})
    (row,) = json.loads(cli("evaluate", "videos", "net.py:Net", *OPTIONS, "--overwrite").out)
    assert row["evaluation"]["top1"] is None and "2 of 7 videos" in row["doubts"]["accuracy"]


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--mean", "123.675,116.28,103.53"], "Divide by 255: --mean 0.485,0.456,0.406"),
        (["--suite", "suite.toml"], "cannot apply budget-ms"),
    ],
)
def test_what_cannot_be_applied_is_refused(cli, words, message):
    write({"suite.toml": "budget-ms = 1"})
    done = cli("evaluate", "videos", "net.py:Net", *words)
    assert done.status == 2 and message in done.err


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_it_carries_on_after_a_crash_without_showing_a_video_twice(cli):
    Path("crash").touch()
    assert cli("evaluate", "videos", "net.py:Net", *OPTIONS).status == 1
    (file,) = Path("out/predictions").iterdir()
    first, second = map(json.loads, file.read_text().splitlines())
    # A wrong answer that is planted in the file shows that it is not found again.
    file.write_text(f'{json.dumps(first | {"top": [1, 0]})}\n{json.dumps(second)}\n{{"video": "cut o')
    Path("crash").unlink()
    (row,) = json.loads(cli("evaluate", "videos", "net.py:Net", *OPTIONS).out)
    assert (row["evaluation"]["clips"], row["evaluation"]["top1"]) == (5, 3 / 6)
    (row,) = json.loads(cli("evaluate", "videos", "net.py:Net", *OPTIONS, "--overwrite").out)
    assert row["evaluation"]["top1"] == 4 / 6


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_agreement_needs_no_labels_and_int8_is_calibrated_on_the_videos(cli):
    ways = ["--runtime", "onnxruntime", "--dtype", "int8", "--views", "1x1,2x3"]
    one, six = json.loads(cli("evaluate", "videos/dawning", "net.py:Keyed", *ways, *OPTIONS).out)
    # The bright fade lies beyond the range of the dawn that calibrates its model, so all its frames look alike.
    assert [(r["views"], r["evaluation"]["top1"], r["evaluation"]["agreement"]) for r in (one, six)] == [
        ([1, 1], None, 2 / 3),
        ([2, 3], None, 2 / 3),
    ]
    assert one["calibrated_on"] == "16 real clips from 2 of the videos"
    assert one["samples_ms"] == six["samples_ms"] and "run 1" not in Path("out/report.md").read_text()


@pytest.fixture
def hub_folder(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.TimesformerConfig(**sizes, image_size=32, num_frames=4, id2label={0: "up", 1: "down"})
    transformers.TimesformerForVideoClassification(config).save_pretrained(tmp_path)
    crop = {"height": 32, "width": 32}
    transformers.VideoMAEImageProcessor(
        size={"shortest_edge": 40}, crop_size=crop, image_mean=[0.1, 0.2, 0.3]
    ).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("weights", ["pretrained", "{}", "{}/model.safetensors", "{}/state.pt"])
@torch.no_grad()
def test_a_saved_model_has_its_own_weights_preprocessing_and_labels(hub_folder, weights):
    theirs = transformers.AutoModelForVideoClassification.from_pretrained(hub_folder)
    torch.save(theirs.state_dict(), hub_folder / "state.pt")
    pictures = np.random.default_rng(0).integers(0, 256, (4, 50, 71, 3), np.uint8)
    (hub_folder / "video").mkdir()
    for at, picture in enumerate(pictures):
        cv2.imwrite(str(hub_folder / f"video/{at}.png"), picture[..., ::-1])
    case, footage = case_of(f"hf:{hub_folder}", weights=[weights.format(hub_folder)]), Footage()
    (clip,) = footage.clips(footage.read(hub_folder / "video", case, (1, 1)), case, 1)
    workload = build(case)

    inputs = transformers.VideoMAEImageProcessor.from_pretrained(hub_folder)(list(pictures), return_tensors="pt")
    torch.testing.assert_close(workload.feed(clip)().logits, theirs(**inputs).logits)
    assert class_names(workload.module) == ["up", "down"]


def test_a_folder_that_was_trained_again_is_other_code(hub_folder):
    case = case_of(f"hf:{hub_folder}", weights=["pretrained"])
    before = code_digest(case)
    transformers.TimesformerForVideoClassification(transformers.AutoConfig.from_pretrained(hub_folder)).save_pretrained(
        hub_folder
    )
    assert code_digest(case) != before


def test_pretrained_never_leaves_a_layer_random(hub_folder):
    with pytest.raises(InputError, match=r"leave these random: .*time_embeddings"):
        build(case_of(f"hf:{hub_folder}", weights=["pretrained"], frames=6))
