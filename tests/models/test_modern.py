"""Each modern approach against a slow and obvious form of itself, in float64."""

import math

import pytest
import torch
from helpers import case_of
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import framecost
from framecost.bench.claims import check_claims
from framecost.bench.counting.cases import count_case
from framecost.bench.planning.presets import preset_models
from framecost.bench.records.measurements import Probed
from framecost.models.approaches.adapter import Adapter
from framecost.models.approaches.attention import UnfusedAttention
from framecost.models.approaches.attention_causal import SlidingAttention
from framecost.models.approaches.attention_factorised import FactorisedViT
from framecost.models.approaches.attention_linear import LinearAttention
from framecost.models.approaches.attention_tubelet import TubeletViT
from framecost.models.approaches.attention_window import WindowBlock
from framecost.models.approaches.conv_lstm import ConvLSTM
from framecost.models.approaches.non_local import NonLocal
from framecost.models.approaches.token_merging import MergingBlock, MergingViT, merge
from framecost.models.backbones.vit import VITS, Attention, Block, ViT, ViTConfig
from framecost.models.parts.mamba import Mamba, chunks_for, selective_scan
from framecost.models.parts.timesformer import TimeSformer
from framecost.models.published.videomamba import VideoMamba

TINY = ViTConfig(width=8, heads=2, depth=3)
MODERN = ["adapter", "attention-causal", "attention-chunk-causal", "attention-factorised", "attention-linear"]
MODERN += ["attention-radial", "attention-tile", "attention-tubelet"]
MODERN += ["attention-window", "conv-lstm", "non-local", "state-space", "token-merging"]


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64)


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-8, atol=1e-10)


def heads_of(attention, x):
    return [part.unflatten(2, (TINY.heads, -1)).transpose(1, 2) for part in attention.qkv(x).chunk(3, 2)]


def masked(attention, clips, frames_seen):
    """Attention over all of the (B, T, n, D) tokens, under a (T, T) mask."""
    tokens = clips.shape[2]
    query, key, value = heads_of(attention, clips.flatten(1, 2))
    allowed = frames_seen.repeat_interleave(tokens, 0).repeat_interleave(tokens, 1)
    weights = (query @ key.mT / math.sqrt(query.shape[3])).masked_fill(~allowed, -math.inf).softmax(3)
    return attention.proj((weights @ value).transpose(1, 2).flatten(2)).view(clips.shape)


@given(frames=st.integers(1, 11), window=st.integers(1, 6), shifted=st.booleans())
def test_windows_equal_a_dense_mask(frames, window, shifted):
    shift = window // 2 * shifted
    block, clips = WindowBlock(TINY, window, shift).double(), noise(2, frames, 3, 8)
    which = (torch.arange(frames) - shift) // window
    x = clips + masked(block.attn, block.norm1(clips), which[:, None] == which)
    same(block(clips.flatten(0, 1), frames), (x + block.mlp(block.norm2(x))).flatten(0, 1))


@given(frames=st.integers(1, 9), window=st.integers(1, 6))
def test_causal_attention_equals_a_dense_mask(frames, window):
    attention, clips = SlidingAttention(TINY, window).double(), noise(2, frames, 3, 8)
    ago = torch.arange(frames)[:, None] - torch.arange(frames)
    same(attention(clips), masked(attention, clips, (ago >= 0) & (ago < window)))


def test_windows_skip_the_masked_work():
    # Ten frames: unshifted windows hold 4, 4 and 2, and shifted ones 2, 4 and 4.
    pair = 2 * 5**2 * 384
    assert count_case(case_of("attention-window", frames=10, size=32)).attention_macs == 12 * (16 + 16 + 4) * pair
    assert count_case(case_of("attention-causal", frames=10, size=32)).attention_macs == 12 * (1 + 2 + 3 + 7 * 4) * pair


def test_linear_attention_equals_its_table_of_scores():
    attention, x = LinearAttention(TINY).double(), noise(2, 7, 8)
    query, key, value = heads_of(attention, x)
    scores = (functional.elu(query) + 1) @ (functional.elu(key) + 1).mT
    same(attention(x), attention.proj((scores / scores.sum(3, keepdim=True) @ value).transpose(1, 2).flatten(2)))


def test_unfused_attention_is_the_same_attention():
    unfused, fused, x = UnfusedAttention(TINY).double(), Attention(TINY).double(), noise(2, 7, 8)
    unfused.load_state_dict(fused.state_dict())
    same(unfused(x), fused(x))


@pytest.mark.parametrize("frames", [4, 5])
def test_tubelets_equal_frames_stacked_as_colours(frames):
    network, clip = TubeletViT(TINY, frames=frames, size=32, classes=3, tubelet=2).double(), noise(2, 3, frames, 32, 32)
    pairs = [clip[:, :, [first, min(first + 1, frames - 1)]].flatten(1, 2) for first in range(0, frames, 2)]
    joint = TimeSformer(TINY, "joint", frames=len(pairs), size=32, classes=3)
    joint.patch_embed.proj = torch.nn.Conv2d(6, 8, 16, 16)
    flat = {"patch_embed.proj.weight": network.patch_embed.proj.weight.flatten(1, 2)}
    joint.double().load_state_dict(network.state_dict() | flat)
    same(network(clip), joint(torch.stack(pairs, 2)))


def test_the_factorised_encoder_equals_a_loop_over_frames():
    network, clip = FactorisedViT(TINY, frames=3, size=32, classes=3, layers=2).double(), noise(2, 3, 3, 32, 32)
    image = ViT(TINY, size=32).double()
    image.load_state_dict(network.state_dict(), strict=False)
    tokens = torch.stack([image.blocks(image.embed(frame))[:, 0] for frame in clip.unbind(2)], 1)
    same(network(clip), network.head(network.norm(network.temporal(tokens + network.frame_embed).mean(1))))


@given(tokens=st.integers(2, 12), share=st.floats(0, 1))
def test_merging_equals_a_loop_over_pairs(tokens, share):
    count = 1 + int(share * (tokens // 2 - 1))
    x, keys, sizes = noise(1, 1 + tokens, 3), noise(1, 1 + tokens, 4), torch.randint(1, 4, (1, 1 + tokens, 1)).double()

    def closeness(pair):
        return torch.cosine_similarity(keys[0, pair[0]], keys[0, pair[1]], 0)

    best = [max(((a, b) for b in range(1, 1 + tokens, 2)), key=closeness) for a in range(2, 1 + tokens, 2)]
    groups = {index: [index] for index in range(1 + tokens)}
    for a, b in sorted(best, key=closeness, reverse=True)[:count]:
        groups[b] += groups.pop(a)
    expected = [
        [*((x * sizes)[0, each].sum(0) / sizes[0, each].sum()), sizes[0, each].sum()] for each in groups.values()
    ]
    got = torch.cat(merge(x, sizes, keys, count), 2)[0]
    same(got[0, :3], x[0, 0])
    same(torch.tensor(sorted(got.tolist())), torch.tensor(sorted(torch.tensor(expected).tolist())))


def test_a_merged_token_weighs_as_much_as_its_parts():
    block, plain, x = MergingBlock(TINY).double(), Block(TINY).double(), noise(1, 3, 8)
    plain.load_state_dict(block.state_dict())
    same(block(x, torch.tensor([[[1], [1], [3]]]).double(), 0)[0], plain(x[:, [0, 1, 2, 2, 2]])[:, :3])


def test_merging_ends_at_its_share_or_refuses():
    network = MergingViT(TINY, frames=5, size=32, classes=3, keep=0.3, blocks=3)
    assert network.through_blocks(torch.randn(1, 21, 8), 5).shape == (1, 1 + 6, 8)
    with pytest.raises(framecost.InputError, match=r"--set keep=0\.5"):
        MergingViT(TINY, frames=5, size=32, classes=3, keep=0.3, blocks=1)


def test_the_adapter_equals_a_sum_over_neighbours():
    adapter, x = Adapter(8).double(), noise(2, 4, 3, 8)
    narrow, taps = adapter.down(x), adapter.conv.weight[:, 0, :, 0]
    mixed = [sum(taps[:, k + 1] * narrow[:, t + k] for k in (-1, 0, 1) if 0 <= t + k < 4) for t in range(4)]
    same(adapter(x), adapter.up(torch.stack(mixed, 1)))


def test_the_convolutional_lstm_on_one_pixel_is_torchs_lstm():
    layer, lstm, maps = ConvLSTM(5, 3).double(), torch.nn.LSTM(5, 3, batch_first=True).double(), noise(2, 4, 5, 1, 1)
    centres = {"weight_ih_l0": layer.from_input.weight[..., 1, 1], "weight_hh_l0": layer.from_hidden.weight[..., 1, 1]}
    lstm.load_state_dict(centres | {"bias_ih_l0": layer.from_input.bias, "bias_hh_l0": torch.zeros(12)})
    same(layer(maps), lstm(maps.flatten(2))[0])


def test_the_convolutional_lstm_equals_a_loop_with_one_kernel():
    layer, maps = ConvLSTM(5, 3).double(), noise(2, 4, 5, 3, 2)
    kernel = torch.cat([layer.from_input.weight, layer.from_hidden.weight], 1)
    hidden = cell = torch.zeros(2, 3, 3, 2).double()
    for frame, got in zip(maps.unbind(1), layer(maps).unbind(1), strict=True):
        i, f, g, o = functional.conv2d(torch.cat([frame, hidden], 1), kernel, layer.from_input.bias, 1, 1).chunk(4, 1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        hidden = o.sigmoid() * cell.tanh()
        same(got, hidden.mean((2, 3)))


def test_the_non_local_layer_equals_a_sum_over_all_positions():
    layer, clips = NonLocal(8).double(), noise(2, 3, 8, 2, 2)
    for clip, got in zip(clips, layer(clips.flatten(0, 1), 3).split(3), strict=True):
        positions = clip.movedim(1, 3).reshape(12, 8)
        query, key, value = layer.qkv(positions).chunk(3, 1)
        same(got.movedim(1, 3).reshape(12, 8), positions + layer.proj((query @ key.T / 2).softmax(1) @ value))


def scanned(signal, pace, rates, write, read, state):
    outputs = []
    for u, delta, b, c in zip(*(each.unbind(1) for each in (signal, pace, write, read)), strict=True):
        state = torch.einsum("bpe,se->bpse", delta, rates).exp() * state + torch.einsum("bps,bpe->bpse", b, delta * u)
        outputs.append(torch.einsum("bps,bpse->bpe", c, state))
    return torch.stack(outputs, 1), state


@pytest.mark.parametrize("length", [1, 2, 7, 64, 65, 81, 203])
def test_the_scan_and_its_gradients_equal_a_loop_over_time(length):
    inputs = [noise(2, length, 3, 5), noise(2, length, 3, 5).abs() / 20, -noise(4, 5).abs()]
    inputs += [noise(2, length, 3, 4), noise(2, length, 3, 4), noise(2, 3, 4, 5)]
    inputs = [each.requires_grad_() for each in inputs]
    got, expected = selective_scan(*inputs), scanned(*inputs)
    same(got, expected)
    weights = list(map(torch.randn_like, expected))
    same(torch.autograd.grad(got, inputs, weights), torch.autograd.grad(expected, inputs, weights))


@given(length=st.integers(1, 10**6), elements=st.integers(1, 10**8))
def test_no_loop_of_the_scan_has_a_thousand_steps_up_to_half_a_million_tokens(length, elements):
    chunks = chunks_for(length, elements)
    assert math.ceil(length / chunks) <= 1000
    assert chunks < 1000 or length > 500_000


def mixed(layer, x):
    """Mamba's layer, one token at a time."""

    def direction(part, tokens):
        taps, earlier = part.conv.weight[:, 0, :, 0], [0 * tokens[0]] * 3 + tokens
        windows = [sum(taps[:, k] * earlier[t + k] for k in range(4)) for t in range(len(tokens))]
        u = functional.silu(torch.stack(windows, 1) + part.conv.bias)
        narrow, b, c = part.select(u).split([1, 16, 16], 3)
        start = torch.zeros(len(x), x.shape[2], 16, 16).double()
        return scanned(u, functional.softplus(part.pace(narrow)), -part.log_rates.exp(), b, c, start)[0] + u * part.skip

    signal, gate = layer.widen(layer.norm(x)).chunk(2, 3)
    tokens = list(signal.unbind(1))
    both = direction(layer.forwards, tokens) + direction(layer.backwards, tokens[::-1]).flip(1)
    return layer.narrow(both * functional.silu(gate))


def test_the_mixing_layer_equals_a_loop_over_time():
    layer, x = Mamba(8, causal=False).double(), noise(2, 6, 3, 8)
    same(layer(x), mixed(layer, x))


def test_videomamba_scans_the_class_token_and_then_frame_after_frame():
    network, clip = VideoMamba(8, 2, frames=3, size=32, classes=3).double(), noise(1, 3, 3, 32, 32)
    tokens = [network.cls_token + network.pos_embed[:, :1]] + [
        network.patch_embed(clip[:, :, t]).flatten(2).mT + network.pos_embed[:, 1:] + network.time_embed[:, t]
        for t in range(3)
    ]
    x = torch.cat(tokens, 1)[:, :, None]
    for block in network.blocks:
        x = x + mixed(block, x)
    same(network(clip), network.head(network.norm(x[:, 0, 0])))


def test_the_scan_is_counted_as_elementwise_work():
    cost = framecost.count(Mamba(16, causal=True), torch.zeros(1, 100, 1, 16))
    updates = 100 * 32 * 16
    assert cost.macs == 100 * (6 * 16**2 + 32 * (4 + 33 + 1))
    assert 4 * updates < cost.elementwise_ops < 5 * updates


def test_the_presets_keep_the_article_and_what_came_after_apart():
    assert preset_models("modern", [], print) == ["attention-space", "attention-joint", "attention-divided", *MODERN]
    default = preset_models("small", [], print)
    assert len(default) == 16
    assert set(default).isdisjoint(MODERN)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODERN)
def test_claims_hold(name, monkeypatch):
    monkeypatch.setitem(VITS, "vit-s16", ViTConfig(width=32, heads=2, depth=4))
    case = case_of(name, size=32)
    assert {claim.verdict for claim in check_claims(case, Probed())} == {"exact"}
