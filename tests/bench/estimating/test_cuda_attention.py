"""Attention's kernel on CUDA, against the rules in torch's source, and against torch's own choice on a GPU."""

import itertools

import pytest
import torch
from helpers import Apply
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from framecost.bench.estimating.cuda_attention import FUSES_MORE_SHAPES, Attention, NoCudaKernel
from framecost.bench.estimating.estimate import estimate_case
from framecost.bench.estimating.replay import ReplayOptions, replay_call
from framecost.bench.planning.gpus import gpus_named
from framecost.bench.records.case import Case
from framecost.bench.workload.call import Call

HEADS, TOKENS = 4, 2048
SHAPE = (1, HEADS, TOKENS, 16)
SCORES = HEADS * TOKENS**2
HALF, BRAIN, FULL = torch.float16, torch.bfloat16, torch.float32


def replayed(module, shape=SHAPE, dtype=FULL, has_flash=True, mode="inference"):
    call = Call(module.to(dtype), (torch.empty(shape, dtype=dtype, device="meta"),), {})
    return replay_call(call, Case(model="", frames=1, size=1, mode=mode), ReplayOptions(has_flash=has_flash))


def mask_for(x):
    return x.new_zeros(x.shape[-2], x.shape[-2])


# Each makes the arguments of an attention from one (batch, heads, tokens, width) tensor.
VARIANTS = {
    "plain": lambda x: Attention(x, x, x),
    "masked": lambda x: Attention(x, x, x, mask_for(x)),
    "transposed mask": lambda x: Attention(x, x, x, mask_for(x).T),
    "grouped": lambda x: Attention(x, x[:, :2], x[:, :2], enable_gqa=True),
    "one key head": lambda x: Attention(x, x[:, :1], x[:, :1]),
    "three axes": lambda x: Attention(x[0], x[0], x[0]),
    "five axes": lambda x: Attention(x[None], x[None], x[None]),
    "odd width": lambda x: Attention(*[x[..., :9].contiguous()] * 3),
    "odd width, other values": lambda x: Attention(*[x[..., :9].contiguous()] * 2, x),
}


def attend(given):
    return scaled_dot_product_attention(*given.inputs, given.mask, enable_gqa=given.enable_gqa)


@pytest.mark.parametrize(
    ("variant", "dtype", "fused_since_ampere", "fused_before"),
    [
        ("plain", FULL, True, True),
        ("plain", HALF, True, True),
        ("plain", BRAIN, True, False),
        ("plain", torch.float64, False, False),
        ("masked", HALF, True, True),
        ("transposed mask", HALF, False, False),
        ("grouped", HALF, True, FUSES_MORE_SHAPES),
        ("grouped", FULL, FUSES_MORE_SHAPES, FUSES_MORE_SHAPES),
        ("one key head", FULL, FUSES_MORE_SHAPES, FUSES_MORE_SHAPES),
        ("three axes", FULL, FUSES_MORE_SHAPES, FUSES_MORE_SHAPES),
        ("five axes", HALF, False, False),
        ("odd width", HALF, True, False),
        ("odd width", FULL, False, True),
        ("odd width, other values", HALF, False, False),
    ],
)
def test_scores_are_stored_only_where_no_fused_kernel_suits(variant, dtype, fused_since_ampere, fused_before):
    shapes = []

    def forward(x, layer):
        output = attend(VARIANTS[variant](layer(x)))
        shapes.append(output.shape)
        return output

    module = Apply(forward, nn.Linear(16, 16))
    later, older = (replayed(module, dtype=dtype, has_flash=has_flash, mode="train") for has_flash in (True, False))
    # The math kernel holds the scores in float32, and more than once.
    assert [replay.peak.total() < 4 * SCORES for replay in (later, older)] == [fused_since_ampere, fused_before]
    assert later.flash_mattered or fused_since_ampere == fused_before
    assert set(shapes) == {attend(VARIANTS[variant](torch.empty(SHAPE, device="meta"))).shape}


def test_the_version_rule_agrees_with_the_installed_torchs_choice_for_three_axes():
    x = torch.zeros(2, 8, 16)
    assert (torch._fused_sdp_choice(x, x, x) != int(SDPBackend.MATH)) == FUSES_MORE_SHAPES


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_a_gpu_torch_fuses_the_same_attentions():
    is_ampere_or_later = torch.cuda.get_device_capability() >= (8, 0)
    for (name, variant), dtype in itertools.product(VARIANTS.items(), (FULL, HALF, BRAIN)):
        given = variant(torch.zeros(2, HEADS, 128, 16, dtype=dtype, device="cuda"))
        theirs = SDPBackend(torch._fused_sdp_choice(*given.inputs, given.mask, enable_gqa=given.enable_gqa))
        ours = given.with_batch_axis().kernel(is_ampere_or_later=is_ampere_or_later)
        assert (ours == SDPBackend.MATH) == (theirs == SDPBackend.MATH), (name, dtype)


def test_the_rules_hold_under_inference_mode():
    forward = torch.inference_mode()(lambda x: attend(VARIANTS["transposed mask"](x)))
    assert replayed(Apply(forward)).peak.total() > 2 * 4 * SCORES


@pytest.mark.parametrize(
    ("dtype", "has_flash", "dropout", "is_refused"),
    [(HALF, True, 0, True), (HALF, False, 0, False), (FULL, True, 0, False), (FULL, True, 0.1, True)],
)
def test_a_batch_beyond_the_grid_is_refused_unless_the_kernel_splits_it(dtype, has_flash, dropout, is_refused):
    module = Apply(lambda x: scaled_dot_product_attention(x, x, x, dropout_p=dropout))
    assert replayed(module, (65_535, 2, 8, 16), dtype, has_flash).flash_mattered == (dtype == HALF)
    if is_refused:
        with pytest.raises(NoCudaKernel):
            replayed(module, (65_536, 2, 8, 16), dtype, has_flash)
    else:
        assert replayed(module, (65_536, 2, 8, 16), dtype, has_flash).kernels.total() == 1


def test_autocast_is_float16_which_an_older_gpu_fuses(own_case):
    def forward(clip):
        x = clip.reshape(1, 1, -1, 8)
        return scaled_dot_product_attention(x, x, x)

    case = own_case(lambda: Apply(forward), frames=8, size=32)
    half, brain = (
        estimate_case(case.but(dtype=dtype), gpus_named(["t4"])).estimates[0].memory_mb * 1e6
        for dtype in ("autocast", "autocast-bf16")
    )
    assert 10 * half < 4 * (3 * 32**2) ** 2 < brain


def test_a_gpu_without_the_only_allowed_kernel_gets_no_estimate_and_the_others_keep_theirs(own_case):
    def forward(clip):
        x = clip.reshape(len(clip), 1, -1, 8)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return scaled_dot_product_attention(x, x, x)

    estimated = estimate_case(own_case(lambda: Apply(forward)).but(dtype="float16"), gpus_named(["t4", "l4"]))
    assert [estimate.fits for estimate in estimated.estimates] == [None, True]
    assert "SDPBackend.MATH" in estimated.doubts["estimates"]


def encoder_layer(**settings):
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **settings)


def padding_of(x):
    return x[..., 0] > 0


def causal_mask(x):
    return nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)


class OwnLayer(nn.TransformerEncoderLayer):
    def forward(self, x):
        return super().forward(x, src_key_padding_mask=padding_of(x))


def under_autocast(x, layer):
    with torch.autocast("cuda"):
        return layer(x, src_key_padding_mask=padding_of(x))


@pytest.mark.parametrize(
    ("forward", "layer", "tokens", "copies"),
    [
        (lambda x, layer: layer(x), encoder_layer(norm_first=True), 2048, 0),
        (lambda x, layer: layer(x, src_key_padding_mask=padding_of(x)), encoder_layer(), 1024, 2),
        (lambda x, layer: layer(x, src_key_padding_mask=padding_of(x)), encoder_layer(), 1025, 4),
        # The mask is copied as a byte for each score, and itself has one float for the 16 scores of a pair of tokens.
        (lambda x, layer: layer(x, causal_mask(x), is_causal=True), encoder_layer(), 1024, 2 + 1 / 4 + 1 / 16),
        (lambda x, layer: layer(x), OwnLayer(16, 2, 32, batch_first=True), 1024, 2),
        (lambda x, layer: layer(x.mT.contiguous().mT), encoder_layer(), 1024, 1),
        (lambda x, layer: layer(x, x, x), nn.MultiheadAttention(16, 2, batch_first=True), 1024, 1 + 1 / 2),
        (under_autocast, encoder_layer(), 1024, 0),
        (
            lambda x, layer: layer(x, src_key_padding_mask=padding_of(x)),
            nn.TransformerEncoder(encoder_layer(), 2),
            1024,
            0,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:There is no GPU")
def test_the_copies_of_the_scores_that_the_fast_path_holds(forward, layer, tokens, copies):
    replay = replayed(Apply(forward, layer), (8, tokens, 16))
    assert replay.peak.total() / (4 * 8 * 2 * tokens**2) == pytest.approx(copies, abs=0.06)
    layers = getattr(layer, "num_layers", 1)
    feed_forward = 0 if isinstance(layer, nn.MultiheadAttention) else 2 * 16 * 32
    macs = layers * 8 * tokens * (4 * 16**2 + 2 * tokens * 16 + feed_forward)
    assert sum(kernel.macs * calls for kernel, calls in replay.kernels.items()) == macs
