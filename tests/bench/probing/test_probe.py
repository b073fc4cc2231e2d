import pytest
import torch
from helpers import Apply
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import framecost
from framecost.bench.planning.cases import Request, cases_for
from framecost.bench.probing.search import find_behaviour, probing, smallest_case
from framecost.models.registry import select

SEQUENCE = torch.zeros(1, 4, 12)


def case_of(name, backbone=None, frames=None, **options):
    request = Request(frames=frames, backbones=[backbone] if backbone else [], options=options)
    return smallest_case(cases_for(select([name]), request)[0])[0]


@given(st.lists(st.tuples(st.sampled_from([1, 2, 3, 5]), st.integers(1, 2), st.integers(1, 2)), min_size=1, max_size=3))
def test_field_of_a_convolution_stack(layers):
    expected, jump = 1, 1
    for kernel, stride, dilation in layers:
        expected += (kernel - 1) * dilation * jump
        jump *= stride
    stack = nn.Sequential(*(nn.Conv1d(2, 2, k, stride=s, dilation=d) for k, s, d in layers))
    assert framecost.probe(stack, torch.zeros(1, 2, expected + jump + 1)).receptive_field == expected


@pytest.mark.parametrize(
    ("function", "order"),
    [
        (lambda x: x.mean(2), "invariant"),
        (lambda x: x.amax(2), "invariant"),
        (lambda x: x.float().softmax(1, dtype=torch.float32).sum(2), "invariant"),
        (lambda x: x.diff(dim=2).abs().mean(2), "reversal-blind"),
        (lambda x: x[..., 0] + x[..., -1], "reversal-blind"),
        (lambda x: x.diff(dim=2).mean(2), "sensitive"),
        (lambda x: x.mean(2) + 1e-7 * x[..., 0], "sensitive"),
    ],
)
def test_order(function, order):
    assert framecost.probe(Apply(function), SEQUENCE).order == order


@pytest.mark.parametrize(
    ("module", "field", "causal"),
    [
        (nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(4, 12, 3)), 3, True),
        (nn.Conv1d(4, 12, 3, padding=1), 3, False),
        (Apply(lambda x: x.cumsum(2)), "whole clip", True),
        (Apply(lambda x: x - x.mean(2, keepdim=True)), "whole clip", False),
        (Apply(lambda x: x.amax(2)), "whole clip", None),
        (Apply(lambda x, head: head(x.mean(2)), nn.Linear(4, 12)), "whole clip", None),
        (Apply(lambda x: x.mean(1).amax(1)), "whole clip", None),
        (Apply(lambda x: x.transpose(1, 2).reshape(1, 48, 1).expand(-1, -1, 12)), 1, True),
        (Apply(lambda x: x.mean(2)[:, None].expand(-1, 12, -1)), "whole clip", None),
        (Apply(lambda x: {"a": x[..., 2] * x[..., 6]}), 5, None),
    ],
)
def test_field_and_causality(module, field, causal):
    seen = framecost.probe(module, SEQUENCE)
    assert (seen.receptive_field, seen.causal) == (field, causal)


def test_masked_attention_is_causal():
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    assert framecost.probe(Apply(attend), torch.zeros(2, 6, 4), time_axis=1).causal is True


@pytest.mark.slow
def test_a_long_lstm_reaches_its_first_frame():
    seen = framecost.probe(nn.LSTM(4, 4, batch_first=True), torch.zeros(1, 100, 4), time_axis=1)
    assert (seen.receptive_field, seen.causal) == ("whole clip", True)


def test_initial_weights_hide_nothing():
    conv = nn.Conv1d(4, 4, 3, padding=1)
    nn.init.zeros_(conv.weight)
    seen = framecost.probe(nn.Sequential(conv, nn.AdaptiveAvgPool1d(1)), SEQUENCE, at="0")
    assert (seen.order, seen.receptive_field, seen.output_receptive_field) == ("sensitive", 3, "whole clip")


def test_frames_folded_into_the_batch():
    seen = framecost.probe(framecost.create("shift"), torch.zeros(2, 3, 6, 16, 16), at="layer1")
    assert (seen.receptive_field, seen.causal) == (5, False)


def test_an_unknown_layer_gets_the_nearest():
    with pytest.raises(framecost.InputError, match="Did you mean head"):
        framecost.probe(framecost.create("pool-avg"), torch.zeros(1, 3, 2, 16, 16), at="haed")


def test_a_model_with_hidden_state_is_refused():
    calls = iter(range(100))
    with pytest.raises(framecost.InputError, match="two results"):
        framecost.probe(Apply(lambda x: x + next(calls)), SEQUENCE)


def test_shift_on_resnet50_sees_33_frames():
    with probing(case_of("shift", "resnet50", frames=36).but(size=16)) as probe:
        assert probe.field() == 1 + 2 * 16


def test_the_clip_is_lengthened_until_the_field_fits():
    found = find_behaviour(case_of("conv1d", frames=4, kernel=5, layers=2))
    assert (found.receptive_field, found.probe_frames, found.causal) == (9, 12, False)
    assert found.output_receptive_field == "whole clip"


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("pool-max", "invariant"),
        ("conv1d-symmetric", "reversal-blind"),
        ("conv3d", "sensitive"),
        ("attention-no-position", "invariant"),
        ("attention-divided", "sensitive"),
        ("two-stream", "sensitive"),
    ],
)
def test_order_of_approaches(name, order):
    with probing(case_of(name, frames=4)) as probe:
        assert probe.order().order == order


def test_a_saturated_output_is_not_taken_for_reversal_blind():
    classifier = Apply(lambda x, head: head(255 * x.flatten(1)).softmax(1), nn.Linear(384, 5))
    assert framecost.probe(classifier, torch.zeros(1, 3, 8, 4, 4)).order == "sensitive"


@pytest.mark.parametrize(
    ("name", "options", "sees"),
    [
        ("pool-avg", {}, lambda step, frame: step == frame),
        ("lstm", {}, lambda step, frame: frame <= step),
        ("conv1d", {"kernel": 5}, lambda step, frame: abs(step - frame) <= 2),
        ("attention-causal", {"blocks": 1, "window": 2}, lambda step, frame: 0 <= step - frame < 2),
    ],
)
def test_the_frames_that_each_step_depends_on(name, options, sees):
    found = find_behaviour(case_of(name, frames=6, **options))
    assert found.dependence == ["".join(str(int(sees(step, frame))) for frame in range(6)) for step in range(6)]


def test_the_frames_that_a_dilated_layer_skips_are_left_empty(own_case):
    case = own_case(lambda: nn.Conv3d(3, 2, (2, 1, 1), (2, 1, 1), dilation=(3, 1, 1)), frames=8)
    assert find_behaviour(case).dependence == ["10010000", "00100100", "00001001"]
