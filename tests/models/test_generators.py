"""The video generators' counts, against derivations from their configs, and the cases that they refuse."""

import pytest
import torch
from helpers import case_of, record

from framecost.bench.counting.cases import count_case, counts_of
from framecost.bench.planning.presets import preset_models
from framecost.bench.probing.search import find_behaviour
from framecost.bench.runs.pipeline import blank_record
from framecost.bench.workload import build
from framecost.commands.facts import entries_matching
from framecost.errors import UnsupportedError
from framecost.models.registry import select
from framecost.reports.data import cells
from framecost.reports.formats.document import MISSING
from framecost.reports.sections import provenance

GENERATORS = {"wan-1.3b", "cogvideox-2b", "wan-vae"}


def video_tokens(frames, height, width):
    return (1 + (frames - 1) // 4) * (height // 16) * (width // 16)


def wan_macs(*video):
    tokens = video_tokens(*video)
    width = 1536
    text = 512
    self_attention = 4 * tokens * width**2 + 2 * tokens**2 * width
    cross_attention = 2 * (tokens + text) * width**2 + 2 * tokens * text * width
    feed_forward = 2 * tokens * width * 8960
    patches_in_and_out = 2 * tokens * 16 * 2 * 2 * width
    text_embedding = text * (4096 + width) * width
    time_embedding = (256 + width + 6 * width) * width
    return 30 * (self_attention + cross_attention + feed_forward) + patches_in_and_out + text_embedding + time_embedding


def cogvideox_macs(*video):
    width = 1920
    text = 226
    time_width = 512
    tokens = video_tokens(*video) + text
    modulation = 2 * 6 * width * time_width
    block = 12 * tokens * width**2 + 2 * tokens**2 * width + modulation
    patches_in_and_out = 2 * video_tokens(*video) * 16 * 2 * 2 * width
    time_embedding = (width + time_width) * time_width
    final_modulation = 2 * width * time_width
    return 30 * block + patches_in_and_out + text * 4096 * width + time_embedding + final_modulation


def wan_vae_macs(frames, height, width):
    def residual(inputs, outputs):
        shortcut = 0 if inputs == outputs else inputs * outputs
        return 27 * (inputs + outputs) * outputs + shortcut

    area = height // 8 * (width // 8)
    steps = 1 + (frames - 1) // 4
    attention = 4 * 384**2 + 2 * area * 384
    macs = steps * area * (16 * 16 + 27 * 16 * 384 + 2 * residual(384, 384) + attention)
    stages = [(384, 384, "time and space"), (192, 384, "time and space"), (192, 192, "space"), (96, 96, None)]
    for inputs, channels, doubles in stages:
        macs += steps * area * (residual(inputs, channels) + 2 * residual(channels, channels))
        if doubles == "time and space":
            # A convolution of three taps makes two frames of each but the first.
            macs += (steps - 1) * area * 3 * channels * 2 * channels
            steps = 2 * steps - 1
        if doubles:
            area *= 4
            macs += steps * area * 9 * channels * (channels // 2)
    assert (steps, area) == (frames, height * width)
    return macs + steps * area * 27 * 96 * 3


DERIVED = {"wan-1.3b": wan_macs, "cogvideox-2b": cogvideox_macs, "wan-vae": wan_vae_macs}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "video"), [("wan-1.3b", (81, 480, 832)), ("cogvideox-2b", (49, 480, 720)), ("wan-vae", (81, 480, 832))]
)
def test_macs_at_the_papers_video(name, video):
    case = case_of(name)
    cost = count_case(case)
    assert (case.frames, *case.sides()) == video
    assert (cost.macs, cost.uncounted, cost.counted_by) == (DERIVED[name](*video), (), "shapes")


@pytest.mark.parametrize(
    ("name", "latent"),
    [("wan-1.3b", [2, 16, 3, 8, 12]), ("cogvideox-2b", [2, 3, 16, 8, 12]), ("wan-vae", [2, 16, 3, 8, 12])],
)
def test_a_batch_of_other_videos(name, latent):
    case = case_of(name, frames=9, size=(64, 96), batch=2)
    row = blank_record(case, record().run).adding(counts_of(case))
    assert (row.macs, row.latent, row.classes) == (2 * DERIVED[name](9, 64, 96), latent, None)
    assert cells.per_video(row) == MISSING
    assert name not in provenance.classes([row, record(classes=400)])


@pytest.mark.slow
def test_the_decoder_makes_the_video_that_was_asked_for():
    with torch.no_grad():
        video = build.build(case_of("wan-vae", frames=5, size=(8, 24))).plain()
    assert video.shape == (1, 3, 5, 8, 24)


@pytest.mark.parametrize(
    ("name", "settings", "remedy"),
    [
        ("wan-1.3b", {"frames": 16}, "`--frames 13` or `--frames 17`"),
        ("wan-1.3b", {"frames": 4097}, "at most 4093 frames"),
        ("wan-1.3b", {"size": (480, 840)}, "--size 480x832"),
        ("cogvideox-2b", {"size": 8}, "--size 16x16"),
        ("wan-vae", {"size": 100}, "--size 96x96"),
        ("wan-vae", {"channels": 1}, "--channels"),
        ("wan-vae", {"video": "film.mp4"}, "--video"),
    ],
)
def test_a_video_that_the_model_cannot_take_is_refused(name, settings, remedy):
    with pytest.raises(UnsupportedError, match=remedy):
        count_case(case_of(name, **settings))


@pytest.mark.parametrize("name", sorted(GENERATORS))
def test_nothing_is_built_for_a_run_that_is_refused(name, monkeypatch):
    monkeypatch.setattr(build, "create", lambda case: pytest.fail("The model was built."))
    with pytest.raises(UnsupportedError, match="--gpu"):
        build.build(case_of(name))
    small = case_of(name, frames=5, size=32)
    with pytest.raises(UnsupportedError, match="generator"):
        build.build(small.but(mode="stream"))
    with pytest.raises(UnsupportedError, match="generator"):
        find_behaviour(small, layer=None, shrink=True)


def test_generators_are_listed_but_measured_only_when_asked_for():
    assert {entry.name for entry in entries_matching("*")} >= GENERATORS
    assert GENERATORS.isdisjoint(entry.name for entry in select(["*", "c*"]))
    assert GENERATORS.isdisjoint(preset_models("published", [], print))
    assert [entry.name for entry in select(["wan*"])] == ["wan-1.3b", "wan-vae"]
