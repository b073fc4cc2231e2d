"""Frames that are not square or not RGB, and which axis is time."""

from dataclasses import replace

import pytest
import torch
from helpers import Apply, case_of, slow_if_published, stored_rows, write
from torch import nn

from framecost import InputError
from framecost.bench.counting.cases import counts_of
from framecost.bench.workload.build import build, build_shapes, build_uninitialised
from framecost.bench.workload.expected_layout import expected_layout
from framecost.bench.workload.factories import create
from framecost.models import registry

FACTORIES = """
import torch
from torch import nn

class PerFrame(nn.Conv2d):
    def forward(self, x):
        return super().forward(x.flatten(0, 1))

class Segments(nn.Conv2d):
    def forward(self, x):
        return super().forward(x.reshape(-1, 3, *x.shape[-2:])).relu().mean((0, 2, 3))

def tsn(): return Segments(3, 4, 3)
def first(in_channels=3): return nn.Conv3d(in_channels, 4, 1)
def second(): return PerFrame(3, 5, 1)
def flow(): return PerFrame(2, 4, 1), (torch.rand(1, 10, 2, 16, 24),)
def wide(channels=7): return nn.Conv3d(3, channels, 1)
def block(channels): return nn.Conv3d(channels, channels, (3, 1, 1), padding=(1, 0, 0), groups=channels)
"""


@pytest.mark.parametrize("name", slow_if_published(registry.entries()))
def test_every_entry_takes_wide_grey_frames(name):
    side = registry.lookup(name).size // 32 * 32
    workload = build_shapes(case_of(name, size=(side, side + 64), channels=1))
    (clip,) = workload.plain.args
    assert (clip.shape[1], *clip.shape[3:]) == (1, side, side + 64)
    assert workload.plain().shape == (1, registry.lookup(name).classes)


def test_counts_follow_the_shape():
    square, wide, grey = (
        counts_of(case_of("pool-avg", frames=2, **shape))
        for shape in ({"size": 64}, {"size": (64, 128)}, {"size": 64, "channels": 1})
    )
    head, stem = 512 * 400, 64 * 7 * 7
    assert wide.macs - head == 2 * (square.macs - head)
    assert (square.params - grey.params, square.macs - grey.macs) == (2 * stem, 2 * stem * 2 * 32 * 32)


@pytest.mark.parametrize(("name", "frames", "stems"), [("fusion-early", 4, 4), ("two-stream", 4, 1)])
def test_stacked_frames_and_flow(name, frames, stems):
    rgb, five = (counts_of(case_of(name, frames=frames, size=32, channels=n)).params for n in (3, 5))
    assert five - rgb == 2 * stems * 64 * 7 * 7


def layout_found(case):
    return expected_layout(case, *create(case))


def per_frame(channels, fold=lambda x: x.flatten(0, 1)):
    return Apply(lambda x, conv: conv(fold(x)), nn.Conv2d(channels, 4, 1))


def patches(clip):
    return nn.functional.pixel_unshuffle(clip.transpose(1, 2).flatten(0, 1), 2)


@pytest.mark.parametrize(
    ("module", "shape", "channels_and_frames"),
    [
        (nn.ReLU(), (1, 3, 8, 16, 16), (3, 8)),
        (nn.ReLU(), (1, 8, 3, 16, 16), (3, 8)),
        (nn.ReLU(), (1, 10, 2, 16, 16), (2, 10)),
        (nn.ReLU(), (1, 3, 2, 16, 16), (3, 2)),
        (nn.ReLU(), (2, 4, 3, 8, 16, 16), (3, 8)),
        (per_frame(1), (1, 12, 1, 16, 16), (1, 12)),
        (per_frame(1), (1, 3, 1, 16, 16), (1, 3)),
        (per_frame(64), (1, 8, 64, 7, 7), (64, 8)),
        (per_frame(12, lambda x: x.flatten(1, 2)), (1, 12, 1, 16, 16), (1, 12)),
        (per_frame(1, lambda x: x.flatten(0, 1).movedim(3, 1)), (1, 12, 16, 16, 1), (1, 12)),
        (nn.Conv3d(1, 4, 1), (1, 1, 3, 16, 16), (1, 3)),
        (nn.Conv3d(8, 4, 1), (1, 8, 3, 16, 16), (8, 3)),
        (per_frame(16, lambda x: x.transpose(1, 2).flatten(0, 1)), (1, 16, 1, 6, 10), (16, 1)),
        (per_frame(64, patches), (1, 16, 1, 6, 10), (16, 1)),
        (per_frame(64, patches), (1, 16, 2, 6, 10), (16, 2)),
        (per_frame(64, patches), (1, 16, 5, 6, 10), (16, 5)),
        (per_frame(12, lambda x: x[:, :, 0]), (1, 12, 1, 16, 16), (1, 12)),
    ],
)
def test_the_time_axis_of_a_factorys_own_clip(own_case, module, shape, channels_and_frames):
    case = own_case(lambda: (module, (torch.rand(shape),)))
    assert create(case.but(layout=layout_found(case)))[1].clip_shape()[1:3] == channels_and_frames


def test_three_frames_of_three_colours_and_a_clip_that_nothing_explains(own_case):
    three = torch.rand(1, 3, 3, 16, 16)
    assert layout_found(own_case(lambda: (per_frame(3), (three,)))) == "BTCHW"
    assert layout_found(own_case(lambda: (nn.Conv3d(3, 4, 1), (three,)))) is None
    with pytest.raises(InputError, match="which axis is time"):
        layout_found(own_case(lambda: (nn.ReLU(), (torch.rand(1, 8, 6, 7, 7),))))


def test_a_factory_that_is_told_the_frames_leaves_no_doubt(own_case):
    case = own_case(lambda frames: (nn.ReLU(), (torch.rand(1, frames, 2, 16, 16),)), frames=10)
    assert not counts_of(case).doubts
    assert build(case).own_inputs.clip_shape() == (1, 2, 10, 16, 16)


@pytest.mark.parametrize(
    ("fold", "planes", "frames", "layout"),
    [
        (lambda x: x.view(-1, 3, 16, 16), 3, 8, "BTCHW"),
        (lambda x: x.view(-1, 3, 16, 16), 3, 3, "BTCHW"),
        (lambda x: x.view(-1, 3, 16, 16), 3, 2, "BTCHW"),
        (lambda x: ((x - x.mean()) / x.std()).reshape(-1, 3, 16, 16), 3, 8, "BTCHW"),
        (lambda x: x[..., 2:-2, 2:-2].reshape(-1, 3, 12, 12), 3, 8, "BTCHW"),
        (lambda x: x.reshape(-1, 3 * 16 * 16, 1, 1), 3 * 16 * 16, 8, "BTCHW"),
        (lambda x: x.view(-1, 15, 16, 16), 15, 10, "BTCHW"),
        (lambda x: x.flatten(0, 1), 3, 8, "BTCHW"),
        (lambda x: x.view(-1, 3, 16, 16).mean(1, keepdim=True), 1, 8, "BTCHW"),
        (lambda x: x.mean(1).view(-1, 1, 16, 16), 1, 8, None),
        (lambda x: x.view(-1, 1, 16, 16), 1, 8, None),
        (lambda x: x.reshape(-1, 16, 16, 3).movedim(3, 1), 3, 8, "BTHWC"),
        (lambda x: x, 3, 8, "folded"),
        (lambda x: x.transpose(1, 2).reshape(-1, 3, 16, 16), 3, 3, None),
        (lambda x: x.transpose(1, 2).reshape(-1, 3, 16, 16), 3, 8, None),
        (lambda x: x.flatten(1, 2), 24, 8, None),
        (lambda x: x.reshape(-1, 6, 16, 16), 6, 6, None),
        (lambda x: x[:, 1], 8, 8, None),
        (lambda x: x, 5, 8, None),
    ],
)
def test_the_layout_is_found_by_trying(own_case, fold, planes, frames, layout):
    assert layout_found(own_case(lambda: per_frame(planes, fold), frames=frames)) == layout


def test_a_model_without_weights_shows_its_layout_too(own_case):
    assert layout_found(own_case(lambda: Apply(lambda x: x.reshape(-1, 3, 16, 16).mean((2, 3))))) == "BTCHW"
    assert layout_found(own_case(lambda: Apply(lambda x: x.transpose(1, 2).reshape(-1, 3, 16, 16)))) is None


def test_frames_are_never_passed_off_as_channels(own_case):
    assert layout_found(own_case(lambda: nn.Conv3d(4, 4, 1), frames=4)) is None
    assert layout_found(own_case(lambda: per_frame(1), channels=1)) == "BTCHW"


@pytest.mark.parametrize("command", ["probe", "run --frames 1,8 --counts-only"])
def test_the_tsn_family_needs_no_option(cli, command):
    write({"my.py": FACTORIES})
    assert cli(*command.split(), "my.py:tsn", "--size", 4, "--out", "out").status == 0
    for row in stored_rows("out"):
        assert (row["layout"], row["order"], row["doubts"]) == (
            "BTCHW",
            "invariant" if command == "probe" else None,
            {},
        )


def test_a_case_that_planning_did_not_try_is_refused_before_it_scrambles(own_case):
    with pytest.raises(InputError, match="--layout BTCHW"):
        counts_of(own_case(lambda: per_frame(3, lambda x: x.view(-1, 3, 16, 16))))


def test_each_model_has_its_layout(cli):
    write({"my.py": FACTORIES})
    asked = ["count", "my.py:first", "my.py:flow", "--size", "16x24", "--layout", "my.py:flow=BTCHW"]
    assert cli(*asked, "--out", "out").status == 0
    found = [(r["frames"], r["size"], r["frame_width"], r["macs"], r["doubts"]) for r in stored_rows("out")]
    assert found == [(8, 16, 24, 8 * 384 * 12, {}), (10, 16, 24, 10 * 384 * 8, {})]

    cli("count", "my.py:flow", "--layout", "BTCHW", "--baseline", "pool-avg", "--out", "same")
    (row,) = stored_rows("same")
    assert row["macs"] - row["extra_macs"] == counts_of(case_of("pool-avg", frames=10, size=(16, 24), channels=2)).macs

    beside = cli("count", "my.py:first", "--size", 4, "--baseline", "my.py:second", "--layout", "my.py:second=BTCHW")
    assert f"(-{8 * 16 * 3} over my.py:second)" in beside.out
    assert "Did you mean my.py:first" in cli("count", "my.py:first", "--layout", "my.py:frist=BTCHW").err


def test_a_sweep_over_shapes(cli):
    write({"my.py": FACTORIES})
    done = cli("run", "my.py:first", "--size", "16x32,32X16,8", "--channels", "1,2", "--counts-only", "--out", "out")
    assert sorted(row["macs"] for row in stored_rows("out")) == sorted(
        8 * area * channels * 4 for area in (512, 512, 64) for channels in (1, 2)
    )
    assert "16x32" in done.out and "32x16" in done.out


def test_an_option_named_channels_stays_the_factorys_own(cli):
    write({"my.py": FACTORIES})
    assert f"{8 * 16 * 3 * 9:,}" in cli("count", "my.py:wide", "--size", 4, "--set", "channels=9").out


@pytest.mark.parametrize("size", ["16x", "0x16", "16x99999", "16x16x16"])
def test_a_bad_size(cli, size):
    refused = cli("count", "pool-avg", "--size", size)
    assert refused.status == 2 and f"--size cannot be '{size}'" in refused.err


def test_a_block_in_a_vit(cli):
    write({"my.py": FACTORIES})
    cli("count", "--temporal", "my.py:block", "--insert", "blocks", "--size", "32x48", "--frames", 4, "--out", "out")
    (row,) = stored_rows("out")
    assert (row["baseline"], row["backbone"]) == ("attention-space", "vit-s16")
    assert (row["extra_params"], row["extra_macs"]) == (12 * 384 * 4, 12 * 384 * 3 * 4 * 6)


def test_a_backbone_that_cannot_apply_is_reported(cli):
    write({"my.py": FACTORIES})
    done = cli("count", "attention-space", "--temporal", "my.py:block", "--backbone", "vit-s16", "--size", 16)
    assert "does not reach residual:my.py:block, left on resnet18" in " ".join(done.err.split())


def test_a_blank_build_keeps_a_mask(own_case):
    def masked():
        layer = nn.Conv3d(3, 4, 1)
        layer.register_buffer("mask", torch.ones(40, 40).tril())
        return layer

    case = own_case(masked)
    registry._entries[case.model] = replace(registry.lookup(case.model), origin="ours")
    assert torch.equal(build_uninitialised(case).module.mask, torch.ones(40, 40).tril())
