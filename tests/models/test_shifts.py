"""The three shifts against an index-by-index one."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import framecost
from framecost.models.backbones.resnet import Block
from framecost.models.parts.shifts import FusedShift, InPlaceShift, TemporalShift, as_one_view

KINDS = [TemporalShift, InPlaceShift, FusedShift]
FORMATS = [torch.contiguous_format, torch.channels_last]


def gathered(x, frames, fraction, causal):
    half = int(x.shape[1] * fraction / 2)
    offsets = [-1 if causal else 1] * half + [-1] * half + [0] * (x.shape[1] - 2 * half)
    rows = torch.arange(len(x))[:, None]
    time = rows % frames + torch.tensor(offsets)
    inside = (time >= 0) & (time < frames)
    source = (rows + torch.tensor(offsets)).clamp(0, len(x) - 1)
    return x[source, torch.arange(x.shape[1])] * inside[..., None, None]


def compare(kind, shape, frames, fraction, causal, memory_format, dtype, tolerance):
    conv = nn.Conv2d(shape[1], 6, 1, bias=False).to(dtype).to(memory_format=memory_format)
    leaf = torch.randn(shape, dtype=dtype).contiguous(memory_format=memory_format).requires_grad_()
    upstream = torch.randn(shape[0], 6, *shape[2:], dtype=dtype)
    found = []
    for run in (
        lambda x: conv(gathered(x, frames, fraction, causal)),
        lambda x: kind(fraction, causal)(x, frames, conv),
    ):
        # As in a block: an in-place ReLU has saved the input, and the shortcut reads it afterwards.
        x = (leaf * 1).relu_()
        output = run(x)
        assert torch.equal(x, leaf.relu())
        gradients = torch.autograd.grad((output * upstream).sum() + x.square().sum(), [leaf, conv.weight])
        with torch.no_grad():
            found.append((output, *gradients, run(x)))
        assert torch.equal(x, leaf.relu())
    for expected, got in zip(*found, strict=True):
        assert (got - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("memory_format", FORMATS)
@given(st.integers(1, 3), st.integers(1, 5), st.integers(1, 3), st.sampled_from([0.125, 0.25, 0.7, 1]), st.booleans())
def test_outputs_and_gradients(kind, memory_format, batch, frames, side, fraction, causal):
    compare(kind, (batch * frames, 16, side, side), frames, fraction, causal, memory_format, torch.float64, 1e-12)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("memory_format", FORMATS)
def test_large_shapes_on_several_threads(kind, memory_format):
    """Overlapping copies go wrong only once torch splits them between threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        compare(kind, (16, 128, 40, 40), 8, 0.25, False, memory_format, torch.float32, 1e-4)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_leaks_between_clips_or_into_the_shortcut(kind):
    block = Block(16, 4, 1, bottleneck=True).eval()
    block.temporal = kind()
    x = torch.randn(6, 16, 3, 3)
    with torch.no_grad():
        poisoned = torch.cat([torch.full_like(x[:3], torch.nan), x[3:]])
        torch.testing.assert_close(block(poisoned, 3)[3:], block(x[3:], 3))
        block.conv3.weight.zero_()
        assert torch.equal(block(x.clone(), 3), x.relu())


def test_each_moves_the_bytes_that_it_should_and_all_keep_the_macs():
    clip = torch.empty(1, 3, 4, 32, 32)
    plain = framecost.count(framecost.create("tsn-r50"), clip)
    # Elements in one frame's inputs to the 16 blocks.
    elements = 64 * 8**2 + 3 * 256 * 8**2 + 4 * 512 * 4**2 + 6 * 1024 * 2**2 + 2 * 2048
    # A quarter of one frame is filled with zeros, and so is not read.
    frames_touched = {"copy": 2 * 4 - 1 / 4, "inplace": (6 * 4 - 1) / 4, "fused": 0}
    for way, frames in frames_touched.items():
        cost = framecost.count(framecost.create("tsm-r50", shift=way), clip)
        assert (cost.macs, cost.bytes_moved - plain.bytes_moved) == (plain.macs, 4 * elements * frames)
        assert not cost.uncounted


@pytest.mark.parametrize(
    ("options", "message"),
    [({"shift": "fused"}, "No 1 x 1"), ({"fraction": "1/100"}, "no channel"), ({"fraction": "1/0"}, "such as")],
)
def test_what_cannot_be_shifted_is_refused(options, message):
    with pytest.raises(framecost.InputError, match=message):
        framecost.create("shift", **options)


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("count", [1, 2])
def test_one_view_covers_the_ends_that_a_gpu_zeroes_and_nothing_else(memory_format, count):
    whole, expected = (torch.ones(6, 8, 2, 3).to(memory_format=memory_format).view(2, 3, 8, 2, 3) for _ in range(2))
    ends = [(slice(None), slice(2, 3), slice(0, 2)), (slice(None), slice(0, 1), slice(2, 4))][:count]
    as_one_view([whole[end] for end in ends]).zero_()
    for end in ends:
        expected[end] = 0
    assert torch.equal(whole, expected)
