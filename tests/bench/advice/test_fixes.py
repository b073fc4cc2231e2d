"""Each fix finds its habit at the right line, and gives the model's output. No test here depends on a time."""

import linecache

import planted
import pytest
import torch
from helpers import Apply
from torch import nn
from torch.nn import functional

from framecost.bench.advice.fixes import all_fixes
from framecost.bench.advice.recording import noting_where_layers_are_built, record
from framecost.bench.workload.call import Call
from framecost.models.backbones.catalog import image_network


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def traced(module, *shape):
    return record(Call(module.eval(), (torch.randn(shape),), {}), "cpu")[0].observe()


def edited(trace, fix):
    edits = list(all_fixes()[fix](trace))
    return trace.edited({step: new for edit in edits for step, new in edit.replacements.items()}), edits


def check(module, fix, *shape):
    """Returns the edited trace, after comparing it with the model on another clip."""
    (new, edits), clip = edited(traced(module, *shape), fix), torch.randn(shape)
    assert edits
    torch.testing.assert_close(new.run([clip.clone()])[0], module(clip), rtol=1e-4, atol=1e-4)
    return new, edits


def names(trace):
    return [step.name for step in trace.steps]


@pytest.mark.parametrize("style", planted.STYLES)
def test_a_planted_habit_is_found_at_its_line_and_the_hand_made_edit_is_the_same_model(style):
    shape = (1 if style == "SlowKernel" else 2, 3, 4, 32, 32)
    models = [(torch.manual_seed(0), planted.build(style, cured).eval())[1] for cured in (False, True)]
    _, edits = check(models[0], planted.STYLES[style].fix, *shape)
    places = {edit.location or edit.step.location for edit in edits}
    assert any(linecache.getline(planted.__file__, int(at.split(":")[1])).endswith("# slow\n") for at in places)
    clip = torch.randn(shape)
    torch.testing.assert_close(models[1](clip.clone()), models[0](clip), rtol=1e-4, atol=1e-4)


def test_a_batched_loop_convolves_once_for_each_layer_and_keeps_its_recurrence():
    new, _ = check(planted.build("LoopWithRecurrence"), "frame loop", 1, 3, 5, 32, 32)
    assert (names(new).count("conv2d"), names(new).count("gru_cell")) == (0, 5)
    assert sum(getattr(step.function, "args", [step])[0].name == "conv2d" for step in new.steps) == 11


def test_a_loop_over_residual_blocks_with_in_place_steps_is_batched():
    network = image_network("resnet18", 32)[0]
    module = Apply(lambda x, net: torch.stack([net(x[:, :, t]) for t in range(3)]), network)
    new, _ = check(module, "frame loop", 2, 3, 3, 32, 32)
    assert not {"conv2d", "batch_norm"} & set(names(new))


def test_a_true_recurrence_is_left_alone():
    def forward(x, conv):
        state = x[:, :, 0]
        for t in range(1, 4):
            state = conv(state + x[:, :, t])
        return state

    assert not edited(traced(Apply(forward, nn.Conv2d(3, 3, 1)), 1, 3, 4, 8, 8), "frame loop")[1]


@pytest.mark.parametrize(
    "attend",
    [
        lambda x, bias: (x @ x.mT * 0.3 + bias).softmax(-1) @ x,
        lambda x, bias: (0.3 * (x @ x.mT)).masked_fill_(bias > 1, -torch.inf).softmax(-1, dtype=torch.float32) @ x,
        lambda x, bias: torch.einsum("...ij,...jd->...id", torch.einsum("...id,...jd->...ij", x, x).softmax(-1), x),
        lambda x, bias: ((s := x @ x.mT) - s.amax(-1, keepdim=True)).softmax(-1) @ x,
        lambda x, bias: (x[..., :2, :] @ x.mT).softmax(-1) @ x,
    ],
)
@pytest.mark.parametrize("shape", [(2, 6, 6), (2, 3, 6, 8), (2, 2, 6, 6, 8)])
def test_attention_in_other_styles_and_ranks(attend, shape):
    bias = torch.randn(6, 6).fill_diagonal_(0)
    assert "softmax" not in names(check(Apply(lambda x: attend(x, bias)), "attention", *shape)[0])


def test_a_softmax_over_queries_or_with_weights_that_are_returned_is_no_fused_attention():
    for forward in (lambda x: (x @ x.mT).softmax(-2) @ x, lambda x: ((w := (x @ x.mT).softmax(-1)) @ x, w)):
        assert not edited(traced(Apply(forward), 2, 3, 6, 8), "attention")[1]


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    "pad",
    [
        lambda x: functional.pad(x, (1, 1, 1, 1, 2, 0)),
        lambda x: functional.pad(x, (0, 0, 0, 0, 0, 2)),
        lambda x: torch.cat([torch.zeros_like(x[:, :, :2]), x], 2),
    ],
)
def test_padding_in_other_styles(pad, stride):
    new, _ = check(Apply(lambda x, conv: conv(pad(x)), nn.Conv3d(3, 2, 3, stride)), "padding", 1, 3, 5, 6, 6)
    assert len(new.steps) == 1


def test_a_shift_whose_input_is_read_again_does_not_work_in_place():
    shift = planted.build("ShiftByZeros")
    _, (edit,) = check(Apply(lambda x: shift.step(y := x * 2) + y), "shift", 1, 4, 64, 2, 2)
    assert "empty_like" in edit.what


def test_a_copy_that_is_written_to_stays():
    assert not edited(traced(Apply(lambda x: x.clone().add_(1) * x), 2, 3), "needless copy")[1]


def test_zeros_that_are_filled_from_the_clip_and_a_models_state_are_no_constants():
    count = torch.zeros(1)

    def forward(x):
        out = torch.zeros(2, 3)
        out[0] = x[0]
        return out * count.add_(1).exp()

    assert not edited(traced(Apply(forward), 2, 3), "rebuilt constant")[1]


def test_a_layer_in_a_sequential_has_the_line_that_built_it():
    with noting_where_layers_are_built():
        module = nn.Sequential(
            nn.ReLU(),
            nn.Tanh(),
        )
    places = [step.location.rpartition(":") for step in traced(module, 2).steps]
    assert [linecache.getline(__file__, int(line)).strip() for *_, line in places] == ["nn.ReLU(),", "nn.Tanh(),"]
    assert not places[0][0].startswith("/")


def test_a_layer_that_has_another_use_is_not_folded():
    conv, other, norm, second = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.BatchNorm2d(3)
    for layers in ([conv, norm, conv, second], [conv, norm, other, norm], [conv, norm, conv]):
        assert not edited(traced(nn.Sequential(*layers), 1, 3, 4, 4), "batch norm")[1]
    twice = Apply(lambda x, conv, norm: norm(conv(norm(conv(x)))), conv, norm)
    assert len(check(twice, "batch norm", 1, 3, 4, 4)[1]) == 2


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_loop_over_torchs_attention_layers_is_batched(batch_first):
    def forward(x, encoder, attention):
        encoded = (encoder(tokens) for tokens in x)
        return torch.cat([part.flatten() for each in encoded for part in attention(each, each, each)])

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    module = Apply(forward, encoder, nn.MultiheadAttention(8, 2, batch_first=batch_first))
    assert names(traced(module, 3, 2, 5, 8)).count("attention layer") == 6
    assert "attention layer" not in names(check(module, "frame loop", 3, 2, 5, 8)[0])


def test_attention_weights_that_are_read_returned_or_kept_are_not_unused():
    kept = []
    for forward in (
        lambda x, layer: layer(x, x, x)[1] @ x.transpose(0, 1),
        lambda x, layer: layer(x, x, x),
        lambda x, layer: (kept.append((pair := layer(x, x, x))[1]), pair[0])[1],
        lambda x, layer: (pair := layer(x, x, x))[0] * float(pair[1].numpy().max()),
    ):
        assert not edited(traced(Apply(forward, nn.MultiheadAttention(8, 2)), 5, 2, 8), "unused weights")[1]


def test_attention_is_left_alone_if_one_call_of_its_line_needs_the_weights():
    def attend(x):
        weights = (x @ x.mT).softmax(-1)
        return weights @ x, weights

    assert not edited(traced(Apply(lambda x: attend(attend(x)[0])), 2, 3, 6, 8), "attention")[1]


def test_a_batched_loop_ends_before_a_step_that_would_mix_its_iterations():
    def forward(x, conv):
        return torch.stack([(maps := conv(frame).relu()) / maps.max() for frame in x.unbind(2)])

    new, _ = check(Apply(forward, nn.Conv2d(3, 3, 1)), "frame loop", 2, 3, 4, 4, 4)
    assert (names(new).count("relu"), names(new).count("max")) == (0, 4)


def test_a_shift_that_leaves_channels_at_zero_keeps_its_zeros():
    def forward(x):
        out = torch.zeros_like(x)
        out[:, 1:, :2] = x[:, :-1, :2]
        return out

    assert not edited(traced(Apply(forward), 1, 4, 8), "shift")[1]
