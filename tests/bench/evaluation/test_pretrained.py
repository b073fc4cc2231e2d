"""The whole path, from video files to answers, against timm's own on a trained model. It downloads 47 MB."""

import json
from pathlib import Path

import av
import numpy as np
import pytest
import timm
import torch
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from PIL import Image

VIDEOS, FRAMES = 24, 4


def save_pan(file, photograph, random):
    """A pan across some part of the photograph, in a shape of its own."""
    width, height = (2 * random.integers(60, 200, 2)).tolist()
    left, top = random.integers(0, np.array(photograph.size) - (width + 8 * FRAMES, height)).tolist()
    with av.open(str(file), "w") as video:
        stream = video.add_stream("libx264", 25, width=width, height=height)
        for at in range(left, left + 8 * FRAMES, 8):
            video.mux(stream.encode(av.VideoFrame.from_image(photograph.crop((at, top, at + width, top + height)))))
        video.mux(stream.encode())


@pytest.mark.slow
@torch.no_grad()
def test_a_trained_model_gives_the_answers_of_its_own_library(cli):
    try:
        weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except FileNotFoundError:
        pytest.skip("The model hub cannot be reached.")
    Path("videos").mkdir()
    photograph, random = Image.open(cbook.get_sample_data("grace_hopper.jpg", False)), np.random.default_rng(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform, theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model)), {}
    for number in range(VIDEOS):
        save_pan(file := Path(f"videos/{number}.mp4"), photograph, random)
        with av.open(str(file)) as video:
            frames = torch.stack([transform(frame.to_image()) for frame in video.decode(video=0)])
        theirs[file.name] = model(frames).mean(0).topk(5).indices.tolist()

    options = ["--classes", 1000, "--frames", FRAMES, "--effort", "quick", "--out", "out"]
    assert cli("evaluate", "videos", "timm:resnet18", "--weights", weights, *options).status == 0

    (saved,) = Path("out/predictions").glob("*.jsonl")
    assert {row["video"]: row["top"] for row in map(json.loads, saved.read_text().splitlines())} == theirs
    assert len({top[0] for top in theirs.values()}) > 5
