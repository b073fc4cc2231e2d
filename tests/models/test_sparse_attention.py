"""Sparse attention against dense attention under a mask that is written out pair by pair, in float64."""

import itertools
import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import framecost
from framecost.bench.counting.counter import count_running
from framecost.bench.workload.call import Call, tensors_in
from framecost.models.approaches.attention_chunk_causal import ChunkAttention, ChunkViT
from framecost.models.approaches.attention_radial import RadialAttention, segments_seen
from framecost.models.approaches.attention_tile import TileAttention
from framecost.models.backbones.vit import ViTConfig
from framecost.models.parts.sparse_attention import GatheredBlocks

TINY = ViTConfig(width=8, heads=2, depth=3)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
few = settings(max_examples=8)


def mask_of(frames, patches, sees):
    """`sees` takes two (frame, patch) pairs. A class token, here patch -1, sees its frame, and no patch sees it."""
    tokens = list(itertools.product(range(frames), range(-1, patches)))
    return torch.tensor([[q[0] == k[0] if q[1] < 0 else k[1] >= 0 and sees(q, k) for k in tokens] for q in tokens])


def check(attention, mask, frames, device, pairs=None):
    """Compare the output, all gradients, and the macs, which are those of `pairs` or else of the mask's pairs."""
    attention = attention.double().to(device)
    x = torch.randn(2, frames, len(mask) // frames, TINY.width, dtype=torch.float64, device=device, requires_grad=True)
    projected = attention.qkv(x.flatten(1, 2)).chunk(3, 2)
    query, key, value = (each.unflatten(2, (TINY.heads, -1)).transpose(1, 2) for each in projected)
    weights = (query @ key.mT / math.sqrt(query.shape[3])).masked_fill(~mask.to(device), -math.inf).softmax(3)
    expected = attention.proj((weights @ value).transpose(1, 2).flatten(2)).view(x.shape)
    got = attention(x)
    with torch.no_grad():
        inferred = attention(x)
    torch.testing.assert_close([got, inferred], [expected, expected], rtol=1e-8, atol=1e-10)

    inputs = [x, *attention.parameters()]
    direction = torch.randn_like(got)
    gradients = (torch.autograd.grad(output, inputs, direction) for output in (got, expected))
    torch.testing.assert_close(*gradients, rtol=1e-8, atol=1e-10)

    projections = 4 * TINY.width**2 * len(mask)
    products = 2 * TINY.width * (int(mask.sum()) if pairs is None else pairs)
    assert count_running(Call(attention, (x.detach(),), {})).macs == 2 * (projections + products)


@pytest.mark.parametrize("device", DEVICES)
@few
@given(
    shape=st.tuples(st.integers(1, 9), st.integers(1, 5), st.integers(1, 5)),
    tile=st.integers(1, 3),
    tile_frames=st.integers(1, 3),
    window=st.sampled_from([1, 3, 5]),
)
@example(shape=(11, 2, 9), tile=2, tile_frames=2, window=3)
def test_a_tile_sees_the_nearest_tiles_along_each_axis(device, shape, tile, tile_frames, window):
    frames, rows, columns = shape

    def nearest(position, length, side):
        tiles = range(math.ceil(length / side))
        return sorted(tiles, key=lambda other: abs(other - position // side))[:window]

    sides = (tile_frames, tile, tile)
    near = [[nearest(at, length, side) for at in range(length)] for length, side in zip(shape, sides, strict=True)]

    def sees(query, key):
        here, there = ((frame, *divmod(patch, columns)) for frame, patch in (query, key))
        return all(there[axis] // sides[axis] in near[axis][here[axis]] for axis in range(3))

    attention = TileAttention(TINY, (rows, columns), tile, tile_frames, window)
    check(attention, mask_of(frames, rows * columns, sees), frames, device)


@pytest.mark.parametrize("device", DEVICES)
@few
@given(frames=st.integers(1, 20), patches=st.integers(1, 9), segment=st.integers(1, 4))
@example(frames=19, patches=8, segment=2)
@example(frames=19, patches=7, segment=3)
def test_the_radial_window_halves_as_the_distance_doubles(device, frames, patches, segment):
    segments = math.ceil(patches / segment)
    length = math.ceil(patches / segments)

    def sees(query, key):
        distance = abs(query[0] - key[0])
        apart = abs(query[1] // length - key[1] // length)
        width = segments / 2 ** math.floor(math.log2(max(distance, 1)))
        return key[0] == 0 or apart + 1 <= width or (apart == 0 and distance % math.ceil(1 / width) == 0)

    # Whole segments are computed, with any padding.
    starts = list(itertools.product(range(frames), range(0, patches, length)))
    pairs = length**2 * sum(sees(query, key) for query in starts for key in starts) + frames * (patches + 1)
    attention = RadialAttention(TINY, segments, GatheredBlocks(segments_seen(frames, segments)))
    check(attention, mask_of(frames, patches, sees), frames, device, pairs)


@pytest.mark.parametrize("device", DEVICES)
@few
@given(frames=st.integers(1, 24), chunk=st.integers(1, 4), window=st.integers(1, 4))
@example(frames=23, chunk=2, window=2)
@example(frames=7, chunk=2, window=2)
def test_a_chunk_sees_itself_the_latest_chunks_and_the_first(device, frames, chunk, window):
    chunk_of = torch.arange(frames).repeat_interleave(3) // chunk
    ago = chunk_of[:, None] - chunk_of
    check(ChunkAttention(TINY, chunk, window), ((ago >= 0) & (ago < window)) | (chunk_of == 0), frames, device)


@pytest.mark.parametrize(("chunk", "window", "blocks"), [(1, 1, 3), (2, 3, 3), (3, 2, 2)])
@torch.no_grad()
def test_a_stream_of_chunks_equals_the_clip_so_far_and_its_state_never_grows(chunk, window, blocks):
    network = ChunkViT(TINY, frames=8, size=(16, 32), classes=3, chunk=chunk, window=window, blocks=blocks).double()
    clip = torch.randn(2, 3, chunk * (window + 3) + 1, 16, 32, dtype=torch.float64)
    state = None
    sizes = set()
    for frames, frame in enumerate(clip.unbind(2), 1):
        output, state = network.step(frame, state)
        torch.testing.assert_close(output, network(clip[:, :, :frames]), rtol=1e-9, atol=1e-12)
        sizes.add(sum(tensor.untyped_storage().nbytes() for tensor in tensors_in(state)))
    # Keys and values of `window` chunks in each block, the open chunk, a mean for each clip, and two counters.
    chunk_elements = 2 * chunk * 3 * TINY.width
    assert sizes == {8 * ((2 * blocks * window + 1) * chunk_elements + 2 * TINY.width + 2)}


def test_an_even_window_of_tiles_and_another_length_of_a_radial_clip_are_refused():
    with torch.device("meta"):
        with pytest.raises(framecost.InputError, match="window=5"):
            framecost.create("attention-tile", window=4)
        with pytest.raises(framecost.InputError, match="frames=9"):
            framecost.create("attention-radial", size=32)(torch.zeros(1, 3, 9, 32, 32))
