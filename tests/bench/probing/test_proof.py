"""The probe proves what it says of a user's model, or says that it could not."""

import functools

import pytest
import torch
from helpers import Apply
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention

import framecost
from framecost.bench.probing import search
from framecost.bench.probing.search import find_behaviour

STEPS, WIDTH = torch.zeros(1, 4, 8), 4


def over_time(dilation=1, kernel=3):
    return nn.Conv3d(3, 8, (kernel, 1, 1), padding=(dilation * (kernel // 2), 0, 0), dilation=(dilation, 1, 1))


def tokens(clip):
    return clip.mean((3, 4)).transpose(1, 2)


class Attention(nn.Module):
    """Attends from each of (B, C, T) steps to the `back` before it and the `ahead` after it."""

    def __init__(self, back, ahead, fill, normalise=True):
        super().__init__()
        self.project, self.band, self.fill, self.normalise = nn.Linear(WIDTH, 3 * WIDTH), (back, ahead), fill, normalise

    def forward(self, x):
        x = x.transpose(1, 2)
        query, key, value = self.project(x / (1 + x.abs()) if self.normalise else x).chunk(3, -1)
        mask = (1 - torch.ones(x.shape[1], x.shape[1]).tril(self.band[1]).triu(-self.band[0])) * self.fill
        return ((query @ key.transpose(1, 2) + mask).softmax(-1) @ value).transpose(1, 2)


def windowed(layer, kernel, stride, dilation, before, after):
    """A layer over a sliding window, and the inputs that each of its outputs reads."""

    def reads(length):
        starts = range(-before, length + after - (kernel - 1) * dilation, stride)
        return [
            [at for at in range(start, start + kernel * dilation, dilation) if 0 <= at < length] for start in starts
        ]

    return nn.Sequential(nn.ConstantPad1d((before, after), 0), layer), reads


@st.composite
def temporal_layers(draw):
    kind = draw(st.sampled_from(["convolution", "convolution", "pool", "attention", "recurrence"]))
    if kind == "recurrence":
        gru = Apply(
            lambda x, gru: gru(x.transpose(1, 2) / 100)[0].transpose(1, 2), nn.GRU(WIDTH, WIDTH, batch_first=True)
        )
        return gru, lambda length: [range(step + 1) for step in range(length)]
    if kind == "attention":
        back, ahead, fill = draw(st.integers(0, 3)), draw(st.integers(0, 1)), draw(st.sampled_from([-100, -1e4, -1e9]))
        return Attention(back, ahead, fill), lambda n: [
            range(max(0, t - back), min(n, t + ahead + 1)) for t in range(n)
        ]
    kernel, stride = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2]))
    dilation = draw(st.sampled_from([1, 2, 5, 9])) if kind == "convolution" else 1
    reach = (kernel - 1) * dilation
    before = draw(st.sampled_from([reach, reach // 2]))
    layer = (
        nn.Conv1d(WIDTH, WIDTH, kernel, stride, 0, dilation) if kind == "convolution" else nn.AvgPool1d(kernel, stride)
    )
    return windowed(layer, kernel, stride, dilation, before, reach - before)


def index_sets(layers, frames):
    """The frames that each output step depends on."""
    sets = [{frame} for frame in range(frames)]
    for _, reads in layers:
        sets = [set().union(*(sets[at] for at in read)) for read in reads(len(sets))]
    return sets


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(temporal_layers(), min_size=1, max_size=3))
def test_random_stacks_against_their_index_sets(own_case, layers):
    stack = nn.Sequential(*(layer for layer, _ in layers))
    case = own_case(lambda: Apply(lambda x, stack: stack(x.mean((3, 4))), stack), channels=WIDTH, size=1, frames=16)
    found = find_behaviour(case)
    sets = index_sets(layers, 256)
    field = max(max(frames) - min(frames) + 1 for frames in sets if frames)
    if field > 128:
        # A recurrence. What comes after it may leave out the clip's last frames.
        assert found.receptive_field == "whole clip" or (found.receptive_field is None and "field" in found.doubts)
    else:
        assert (found.receptive_field, found.doubts) == (field, {})
    share = 256 // len(sets)
    causal = all(max(frames, default=0) < (step + 1) * share for step, frames in enumerate(sets))
    assert found.causal is (None if causal and found.receptive_field is None else causal)


@pytest.mark.parametrize("dilation", [4, 8, 16])
def test_a_dilated_layer_is_not_cut_short_by_the_clip(dilation):
    seen = framecost.probe(nn.Conv1d(4, 4, 3, padding=dilation, dilation=dilation), STEPS)
    assert (seen.receptive_field, seen.causal) == (2 * dilation + 1, False)


def test_a_field_that_no_longer_clip_confirms_is_withheld(own_case):
    found = find_behaviour(own_case(lambda: (over_time(8), (torch.zeros(1, 3, 8, 16, 16),))))
    assert (found.receptive_field, found.causal) == (None, None) and "may reach further" in found.doubts["field"]


@pytest.mark.parametrize(
    "step",
    [
        lambda x, conv, head: head(conv(255 * x).relu().mean(2)).softmax(1),
        lambda x, conv, head: head(conv(1e4 * x).mean(2)).sigmoid(),
        lambda x, conv, head: (conv(x / 255) > 1).double(),
        lambda x, conv, head: x.mean(2) + (1e4 * (x[..., 0] + 50 * x.mean(2))).tanh(),
    ],
)
@pytest.mark.filterwarnings("ignore:What was probed")
def test_saturation_does_not_pass_for_invariance(step):
    assert framecost.probe(Apply(step, nn.Conv1d(4, 4, 3), nn.Linear(4, 4)), STEPS).order == "sensitive"


def test_a_threshold_proves_no_invariance():
    with pytest.warns(UserWarning, match="thresholded") as caught:
        seen = framecost.probe(Apply(lambda x: (x.mean(2) > 0).double()), STEPS)
    assert seen.order is None and any("proves nothing" in str(warning.message) for warning in caught)


def test_a_constant_output_is_refused():
    with pytest.raises(framecost.InputError, match="same for every clip"):
        framecost.probe(Apply(lambda x: x.mean(2) * 0), STEPS)


def test_randomness_does_not_pass_for_sensitivity():
    assert framecost.probe(Apply(lambda x: F.dropout(x, 0.5, True).mean(2)), STEPS).order == "invariant"
    with pytest.warns(UserWarning, match="random numbers"):
        assert framecost.probe(Apply(lambda x: (x * torch.rand_like(x)).mean(2)), STEPS).order is None


@pytest.mark.parametrize("normalise", [True, False])
def test_a_mask_of_minus_100_is_a_mask(normalise):
    seen = framecost.probe(Attention(7, 0, -100.0, normalise), torch.zeros(1, WIDTH, 24))
    assert (seen.receptive_field, seen.causal) == (8, True)


@pytest.mark.parametrize("all_frozen", [False, True])
def test_a_fixed_kernel_is_structure(all_frozen):
    blur, after = nn.Conv1d(4, 4, 5, groups=4, bias=False).requires_grad_(False), nn.Conv1d(4, 40, 1)
    blur.weight.copy_(torch.tensor([0.0, 1, 2, 1, 0]))
    nn.init.zeros_(after.requires_grad_(not all_frozen).weight)
    seen = framecost.probe(nn.Sequential(blur, after, nn.Tanh(), nn.AdaptiveAvgPool1d(1)), STEPS, at="1")
    assert (seen.order, seen.receptive_field) == ("reversal-blind", 3)


def test_every_output_must_be_causal():
    ahead = nn.Conv1d(4, 4, 5, padding=2)
    assert (
        framecost.probe(Apply(lambda x, conv: {"plain": x, "ahead": conv(x)[..., ::2]}, ahead), STEPS).causal is False
    )
    assert framecost.probe(Apply(lambda x: (x.cumsum(2), x[..., -2:], x.mean(2))), STEPS).causal is True


@pytest.mark.filterwarnings("ignore:What was probed")
def test_an_output_that_is_mostly_saturated_shows_its_whole_field():
    clipped = Apply(lambda x, conv: F.hardtanh(1000 * conv(x)), nn.Conv1d(4, 4, 5, padding=2))
    assert framecost.probe(clipped, STEPS).receptive_field == 5


def test_a_frozen_norm_of_zeros_hides_no_branch():
    norm = nn.BatchNorm1d(4).requires_grad_(False)
    nn.init.zeros_(norm.weight)
    residual = Apply(lambda x, conv, norm: x + norm(conv(x)), nn.Conv1d(4, 4, 3, padding=1), norm)
    assert framecost.probe(residual, STEPS).receptive_field == 3


def test_a_reach_past_the_longest_clip_is_withheld():
    with pytest.warns(UserWarning, match="may reach further"):
        assert framecost.probe(nn.Conv1d(4, 4, 3, padding=256, dilation=256), STEPS).receptive_field is None


@pytest.mark.parametrize(
    "far",
    [
        lambda x: F.pad(x, (0, 150))[..., 150:],
        lambda x: torch.cat([x[..., 700:], torch.zeros_like(x[..., :700])], 2),
        lambda x: x.flip(2) if x.shape[2] > 200 else x,
    ],
)
def test_a_far_look_ahead_is_not_called_causal(far):
    with pytest.warns(UserWarning, match="may reach further"):
        seen = framecost.probe(Apply(lambda x: x + far(x)), STEPS)
    assert (seen.receptive_field, seen.causal) == (None, None)


def stillness(x):
    return F.pad(x.diff(dim=2).abs().mean(1, keepdim=True), (1, 0), value=1)


@pytest.mark.parametrize(
    "branch",
    [
        lambda x: (stillness(x) < 1e-9).to(x.dtype),
        lambda x: (1e-9 - stillness(x)).relu(),
        lambda x: (-1e12 * stillness(x)).exp(),
        lambda x: torch.tensor([float(moved < 1e-9) for moved in stillness(x)[0, 0].tolist()]),
        lambda x: torch.tensor([float(float(moved) < 1e-9) for moved in stillness(x)[0, 0]]),
        lambda x: torch.tensor([t and torch.equal(x[..., t], x[..., t - 1]) for t in range(x.shape[2])], dtype=x.dtype),
    ],
)
def test_a_branch_that_random_clips_never_reach_is_not_taken_for_none(branch):
    with pytest.warns(UserWarning, match="hides a branch"):
        steps = framecost.probe(Apply(lambda x: x + branch(x)), STEPS)
        pooled = framecost.probe(Apply(lambda x: (x + branch(x)).mean(2)), STEPS)
    assert (steps.receptive_field, steps.causal, pooled.order) == (None, None, None)


def logged(x):
    assert x.abs().max().item() < 1e15
    return x


def checked(x):
    assert x.isfinite().all() and (x.abs() < 1e15).all()
    return x


@pytest.mark.parametrize("frame_wise", [lambda x: x * (x > 0), lambda x: x + x.sign(), checked, logged])
def test_a_threshold_within_a_frame_costs_no_answer(frame_wise):
    assert framecost.probe(Apply(lambda x: frame_wise(x).mean(2)), STEPS).order == "invariant"
    seen = framecost.probe(Apply(frame_wise), STEPS)
    assert (seen.receptive_field, seen.causal) == (1, True)


def by_fft(x, taps):
    length = 2 * x.shape[2]
    spectrum = torch.fft.rfft(x, length) * torch.fft.rfft(torch.linspace(1, 2, taps), length)
    return torch.fft.irfft(spectrum, length)[..., : x.shape[2]]


def by_running_sums(x, taps):
    sums = x.cumsum(2)
    return sums - F.pad(sums, (taps, 0))[..., :-taps]


@pytest.mark.parametrize("taps", [3, 11])
@pytest.mark.parametrize("window", [by_fft, by_running_sums])
def test_rounding_is_no_dependence(window, taps):
    seen = framecost.probe(Apply(lambda x: window(x, taps)), torch.zeros(1, 4, 16))
    assert (seen.receptive_field, seen.causal) == (taps, True)


def test_a_faint_look_ahead_is_one():
    assert framecost.probe(Apply(lambda x: x + 1e-13 * F.pad(x, (-1, 1))), STEPS).causal is False


def test_a_table_from_numpy_is_widened_and_a_failure_is_ours():
    table = torch.eye(8).numpy()
    assert framecost.probe(Apply(lambda x: x @ torch.from_numpy(table)), STEPS).receptive_field == 1
    with pytest.raises(framecost.InputError, match="does not run so"):
        framecost.probe(Apply(lambda x: x.view(torch.int32).view(STEPS.shape).float()), STEPS)


class WithCachedMask(nn.Module):
    @functools.cache  # noqa: B019
    def mask(self, frames):
        return torch.ones(frames, frames).triu()

    def forward(self, x):
        return x @ self.mask(x.shape[2])


def test_a_cached_mask_keeps_its_type():
    module = WithCachedMask()
    module(STEPS)
    assert framecost.probe(module, STEPS).causal and module(STEPS).dtype == torch.float32


def classifier():
    return nn.Sequential(over_time(), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(8, 8))


def one_relu_for_all():
    return Apply(
        lambda x, conv, relu, head: relu(head(relu(conv(x)).mean((2, 3, 4)))), over_time(), nn.ReLU(), nn.Linear(8, 8)
    )


def shortcut_last():
    return Apply(
        lambda x, wide, narrow: (wide(x) + narrow(x)).mean((2, 3, 4)), over_time(kernel=5), over_time(kernel=1)
    )


def two_pathways():
    return Apply(
        lambda x, fast, slow: fast(x).mean(2) + slow(x[:, :, ::2]).mean(2), over_time(kernel=5), over_time(kernel=1)
    )


def attend(steps):
    return (steps @ steps.mT).softmax(-1) @ steps


def frame_by_frame():
    return Apply(lambda x, conv: sum(conv(frame) for frame in x.unbind(2)), nn.Conv2d(3, 8, 1))


def last_step_sees_all():
    def step(x, embed):
        steps = embed(tokens(x))
        return torch.cat([steps[:, :-1], steps.mean(1, keepdim=True)], 1)

    return Apply(step, nn.Linear(3, 8))


def flexible():
    return Apply(lambda x, embed: flex_attention(*[embed(tokens(x))[:, None]] * 3), nn.Linear(3, 16))


@pytest.mark.parametrize(
    ("factory", "layer", "field", "causal"),
    [
        (classifier, "1", 3, False),
        (lambda: (classifier(), (torch.zeros(1, 3, 8, 16, 16),)), "1", 3, False),
        (one_relu_for_all, "before pooling", 3, False),
        (shortcut_last, "before pooling", 5, False),
        (two_pathways, "before pooling", 5, False),
        (
            lambda: Apply(lambda x, conv: conv(conv(conv(x))).mean(2), nn.Conv3d(3, 3, 3, padding=1)),
            "before pooling",
            7,
            False,
        ),
        (
            lambda: Apply(lambda x, embed: attend(embed(tokens(x))).amax(1), nn.Linear(3, 8)),
            "before pooling",
            "whole clip",
            False,
        ),
        (frame_by_frame, "parts.0", 1, True),
        (last_step_sees_all, None, "whole clip", True),
        (flexible, None, "whole clip", False),
    ],
)
def test_the_last_layer_with_a_time_axis(own_case, factory, layer, field, causal):
    found = find_behaviour(own_case(factory))
    assert (found.probe_layer, found.receptive_field, found.causal) == (layer, field, causal)
    assert found.output_receptive_field == "whole clip"


def test_a_costly_model_gets_no_longer_clip(own_case, monkeypatch):
    monkeypatch.setattr(search, "_MOST_MACS_IN_A_PASS", 8 * 16 * 16 * 8 * 9)
    found = find_behaviour(own_case(lambda: over_time()))
    assert (found.receptive_field, found.probe_frames) == (3, 8)
    # Two taps of dilation 3 on each side reach 13 frames, of which 8 show 7.
    stacked = own_case(lambda: nn.Sequential(nn.Conv3d(3, 3, (3, 1, 1), 1, (3, 0, 0), (3, 1, 1)), over_time(3)))
    assert find_behaviour(stacked).receptive_field is None
