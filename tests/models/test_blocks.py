"""Temporal blocks as people write them, and their cost beside ours."""

import pytest
import torch
from helpers import ROOT, stored_rows, write
from torch import nn

import framecost
from framecost.bench.counting.cases import counts_of
from framecost.bench.planning.cases import Request, cases_for
from framecost.bench.planning.resolve import resolve_here
from framecost.bench.records.case import Case
from framecost.bench.timing.ready import ReadyWorkload
from framecost.bench.workload.build import build
from framecost.bench.workload.layout_copies import skip_copies
from framecost.errors import UnsupportedError
from framecost.models.backbones import vit
from framecost.models.layouts import LAYOUTS, TOKEN_LAYOUTS, shape_in_layout, to_layout
from framecost.models.outside.inserted import inserted_in
from framecost.models.registry import lookup

EXAMPLES = ROOT / "examples/blocks.py"
BLOCKS = """
import torch
from torch import nn
class Clips(nn.Module):
    def __init__(self, in_channels=64):
        super().__init__()
        self.conv = nn.Conv3d(in_channels, in_channels, (3, 1, 1), padding=(1, 0, 0), groups=in_channels)
    def forward(self, x): return self.conv(x.view(*x.shape[:3], -1, 1)).view(x.shape)
class Segments(nn.Module):
    def __init__(self, n_segment, planes):
        super().__init__()
        self.n_segment, self.mix = n_segment, nn.Linear(n_segment, n_segment)
    def forward(self, x):
        return x + self.mix(x.mean((2, 3)).view(-1, self.n_segment, x.shape[1]).mT).mT.reshape(*x.shape[:2], 1, 1)
class Told(nn.Module):
    def __init__(self, dim=768):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(dim))
    def forward(self, x, T): return x + self.gate * x.unflatten(0, (-1, T)).roll(1, 1).flatten(0, 1)
class TimeSecond(nn.Module):
    def forward(self, x): return x.roll(1, 1)
class BetweenFrames(nn.Module):
    def forward(self, x):
        frames = x.flatten(2)
        return ((frames @ frames.mT).softmax(-1) @ frames).view_as(x)
class BetweenFramesThird(BetweenFrames):
    def forward(self, x): return super().forward(x.transpose(1, 2).contiguous()).transpose(1, 2)
class Recurrent(nn.GRU):
    def __init__(self, width): super().__init__(width, width, batch_first=True)
    def forward(self, x): return super().forward(x)[0]
class InPlace(nn.Module):
    def forward(self, x): return x.mul_(2)
class Overwrites(nn.Module):
    def forward(self, x, t):
        clips = x.view(-1, t, *x.shape[1:])
        clips[:, 1:] = clips[:, :-1].clone()
        return x
class Copies(Overwrites):
    def forward(self, x, t): return super().forward(x.clone(), t)
class Fixed(nn.Module):
    def __init__(self, channels, duration=4):
        super().__init__()
        self.duration = duration
    def forward(self, x):
        images, channels, height, width = x.shape
        return x.unflatten(0, (-1, self.duration)).cumsum(1).flatten(0, 1)
class Windows(Fixed):
    def __init__(self, channels, n_segment): super().__init__(channels)
class Clip(nn.Module):
    def forward(self, x, T):
        tokens, images, width = x.shape
        return x.view(tokens, -1, T, width).roll(1, 2).view(x.shape)
class Apart(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.dim = dim
    def forward(self, x):
        batch, frames, tokens, width = x.shape
        assert width == self.dim
        return x.roll(1, 1)
class ToldBatch(nn.Module):
    def forward(self, x, B, T):
        images, tokens, width = x.shape
        return x.view(B, T, tokens, width).roll(1, 1).view(x.shape)
def in_and_out(in_channels, out_channels): return nn.Conv3d(in_channels, out_channels, 1)
def equal_defaults(dim=64, out_dim=64): return nn.Conv3d(dim, out_dim, 1)
def hidden(dim, out_dim=2): return nn.Sequential(nn.Conv3d(dim, out_dim, 1), nn.Conv3d(out_dim, dim, 1))
def segments(num_segments=4): return nn.Linear(num_segments, 1, bias=False)
def both(num_segments=2, clip_len=16): return nn.Linear(clip_len, num_segments, bias=False)
def softened(T=0.5): return nn.Softplus(T)
"""


@pytest.fixture(autouse=True)
def blocks(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(vit.VITS, "vit-s16", vit.ViTConfig(16, 2, depth=2))
    write({"my.py": BLOCKS})


def planned(model, **settings):
    request = Request(**{"device": "cpu", "frames": 5, "size": 32, "classes": 3} | settings)
    return cases_for(resolve_here(model, request, ()), request)[0]


def costs(case):
    counts = counts_of(case)
    return counts.params, counts.macs, counts.bytes_moved, counts.elementwise_ops


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("residual:my.py:Clips", None),
        ("blocks:my.py:Clips", None),
        ("residual:my.py:Segments", "folded"),
        ("blocks:my.py:Segments", "folded"),
        ("blocks:my.py:Told", "tokens"),
        ("residual:my.py:TimeSecond", "BTCHW"),
        ("residual:my.py:BetweenFrames", "BTCHW"),
        ("blocks:my.py:BetweenFrames", "BTCHW"),
        ("residual:my.py:BetweenFramesThird", None),
        ("features:my.py:Recurrent", "BTC"),
    ],
)
def test_a_blocks_layout_is_found_by_trying(model, layout):
    assert planned(model).layout == layout


@pytest.mark.parametrize(
    ("insert", "layout", "mode"),
    [
        ("residual", "BCTHW", "inference"),
        ("features", "BCT", "inference"),
        ("blocks", "folded", "inference"),
        ("blocks", "tokens", "inference"),
        ("blocks", "tokens-first", "inference"),
        ("blocks", "BTND", "train"),
        ("blocks", "BCTHW", "train"),
    ],
)
def test_an_empty_block_adds_nothing(insert, layout, mode):
    case = planned(f"{insert}:torch.nn:Identity", layouts=[layout], batch=2).but(mode=mode)
    assert costs(case) == costs(case.but(model=lookup(case.model).baseline, layout=None))


@pytest.mark.parametrize("batch", [1, 2])
def test_the_copies_are_counted_apart(batch):
    counts = counts_of(planned("residual:torch.nn:Identity", size=64, batch=batch))
    inputs = [(64, 16)] * 3 + [(128, 8)] * 2 + [(256, 4)] * 2 + [(512, 2)]
    # Two copies each read and write four bytes of every value.
    assert counts.layout_bytes == 2 * 2 * 4 * batch * 5 * sum(width * side**2 for width, side in inputs)


@pytest.mark.parametrize(("ours", "rewritten"), [("shift", "residual:{}:Shift"), ("adapter", "blocks:{}:Adapter")])
def test_our_blocks_rewritten_cost_what_they_do(ours, rewritten):
    case = planned(rewritten.format(EXAMPLES), batch=2)
    assert costs(case) == costs(case.but(model=ours, layout=None))
    assert counts_of(case).layout_bytes == 0


@pytest.mark.parametrize("layout", ["BCTHW", "folded", "BTHWC"])
def test_a_built_network_hands_over_the_real_patches_and_keeps_the_class_token(layout):
    inserted = build(planned("blocks:my.py:InPlace", layouts=[layout])).module.temporal[0]
    tokens = torch.randn(10, 5, 16)
    expected = torch.cat([tokens[:, :1], 2 * tokens[:, 1:]], 1)
    assert torch.equal(inserted(tokens, 5), expected)


@pytest.mark.parametrize(
    "model", ["residual:my.py:InPlace", "residual:my.py:Overwrites", "blocks:my.py:InPlace", "blocks:my.py:Clips"]
)
def test_without_its_copies_a_block_still_trains(model):
    workload = build(planned(model))
    skip_copies(workload.module)
    workload.plain().sum().backward()
    assert all(parameter.grad is not None for parameter in workload.module.parameters())


def test_an_optimization_is_checked_on_the_real_network_and_timed_without_the_copies():
    case = planned("residual:my.py:Clips").but(optimize="channels-last")
    ready = ReadyWorkload(case, build(case), [torch.device("cpu")])
    with torch.no_grad():
        ready.prepare()
    assert [inserted.skips_copies for inserted in inserted_in(ready.call.module)] == [True] * 8


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout not in TOKEN_LAYOUTS])
def test_a_layouts_shape_is_that_of_the_arranged_clip(layout):
    clip = torch.empty(2, 3, 5, *((1, 1) if len(layout) == 3 else (7, 11)))
    assert shape_in_layout(clip.shape, layout) == to_layout(clip, layout).shape


@pytest.mark.parametrize(("block", "layout"), [("Clip", "tokens-first"), ("Apart", "BTND"), ("ToldBatch", "tokens")])
def test_a_block_on_tokens_works_along_time_in_its_own_order_of_axes(block, layout):
    case = planned(f"blocks:my.py:{block}")
    tokens = torch.randn(2, 5, 5, 16)
    assert case.layout == layout
    assert torch.equal(build(case).module.temporal[0](tokens.flatten(0, 1), 5), tokens.roll(1, 1).flatten(0, 1))


def test_a_block_in_place_leaves_the_shortcut_and_the_gradients_alone():
    results = []
    for block in ("Overwrites", "Copies"):
        workload = build(planned(f"residual:my.py:{block}", layouts=["folded"], backbones=["resnet18"], frames=2))
        output = workload.plain()
        output.sum().backward()
        results.append((output, next(workload.module.parameters()).grad))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("frames", "batch", "cause"), [(12, 1, "3 clips of 4"), (2, 2, "several clips")])
def test_a_block_with_other_frames_built_in_is_refused(frames, batch, cause):
    with pytest.raises(UnsupportedError, match=cause):
        build(planned("blocks:my.py:Fixed", layouts=["folded"], frames=frames, batch=batch))


@pytest.mark.parametrize(("block", "options"), [("Fixed", {"duration": 12}), ("Windows", {})])
def test_a_block_that_knows_the_frames_may_cut_a_clip_as_it_likes(block, options):
    case = planned(f"blocks:my.py:{block}", layouts=["folded"], frames=12, options=options)
    assert build(case).plain().shape == (1, 3)


@pytest.mark.parametrize(("block", "width"), [("in_and_out", 16), ("equal_defaults", 16), ("hidden", 2)])
def test_the_width_reaches_a_blocks_output_channels(block, width):
    network = framecost.create(f"blocks:my.py:{block}", frames=2, size=32)
    assert next(network.temporal[0].parameters()).shape[:2] == (width, 16)


def test_the_frames_reach_a_block():
    network = framecost.create("blocks:my.py:Segments", frames=6, size=32)
    assert network.temporal[0].block.mix.weight.shape == (6, 6)


@pytest.mark.parametrize(
    ("factory", "settings", "shape"),
    [
        ("segments", {}, (1, 4)),
        ("segments", {"frames": 12}, (1, 12)),
        ("segments", {"frames": 20, "num_segments": 4}, (1, 4)),
        ("both", {"frames": 32}, (2, 32)),
    ],
)
def test_the_frames_reach_a_factory(factory, settings, shape):
    assert framecost.create(f"my.py:{factory}", **settings).weight.shape == shape


def test_a_temperature_is_not_taken_for_the_frames():
    assert framecost.create("my.py:softened", frames=12).beta == 0.5


def test_only_a_vit_has_tokens():
    with pytest.raises(UnsupportedError, match="--insert blocks"):
        counts_of(Case(model="residual:my.py:Told", frames=2, size=32, layout="tokens"))


@pytest.mark.parametrize("batch_first", [True, False])
def test_the_parts_of_an_encoder_layer_have_their_own_macs(batch_first):
    layer = nn.TransformerEncoderLayer(8, 2, 20, batch_first=batch_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    by_module = framecost.count(encoder, torch.randn((3, 5, 8) if batch_first else (5, 3, 8))).by_module
    macs = [by_module[f"layers.1.{name}"]["macs"] for name in ("self_attn", "self_attn.out_proj", "linear1", "linear2")]
    assert macs == [15 * (4 * 8 * 8 + 2 * 5 * 8), 15 * 8 * 8, 15 * 8 * 20, 15 * 8 * 20]
    assert by_module["layers.1"]["macs"] == macs[0] + macs[2] + macs[3]


@pytest.mark.slow
def test_a_table_shows_the_copies_apart(cli):
    words = [
        "--temporal",
        "torch.nn:Identity",
        "--frames",
        2,
        "--size",
        32,
        "--threads",
        1,
        "--effort",
        "quick",
        "--out",
        "out",
    ]
    done = cli("table", "pool-avg", *words)
    (row,) = (row for row in stored_rows("out") if row["model"] != "pool-avg")
    assert row["extra_bytes_moved"] == 0 and row["layout_ms"] > 0
    assert f"{row['layout_bytes'] / 1e6:.3g} MB" in done.out
