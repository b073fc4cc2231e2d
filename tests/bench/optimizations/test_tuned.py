import copy
import pickle

import cloudpickle
import psutil
import pytest
import torch
from helpers import Apply, slow_if_published
from torch import nn

import framecost
from framecost.bench.probing.search import smallest_case
from framecost.bench.records.case import Case
from framecost.bench.workload.build import build
from framecost.bench.workload.outputs import require_same_output
from framecost.models.registry import entries, lookup

# These repeat another entry's layers with far more weights.
HEAVY = (
    "timesformer",
    "karpathy",
    "c3d",
    "cnn-m",
    "two-stream-",
    "lrcn",
    "slowfast-8",
    "i3d-two",
    "tsn",
    "attention-no",
)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]


def trained(module):
    """A new batch norm is the identity, and would hide a wrong fold."""
    for layer in module.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            for tensor, low, high in [(layer.running_var, 0.7, 1.5), (layer.weight, 0.7, 1.3)]:
                tensor.data.uniform_(low, high)
            layer.running_mean.normal_(std=0.1)
            layer.bias.data.normal_(std=0.1)
    return module.eval()


@torch.no_grad()
def assert_same(module, fast, x, tolerance=1e-4):
    expected = module(x)
    assert (fast(x) - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", slow_if_published(name for name in entries() if not name.startswith(HEAVY)))
def test_tuned_entries_agree_on_other_inputs_too(name, device):
    entry = lookup(name)
    case, _ = smallest_case(Case(model=name, frames=8, size=entry.size, classes=5, backbone=entry.backbone))
    call = build(case.but(device=device)).plain
    module, (clip,) = trained(call.module), call.args
    fast = framecost.optimize(module, clip)
    assert not any(isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d) for layer in fast.modules())
    assert_same(module, fast, torch.cat([clip.flip(2), clip / 2]), 1e-4 if device == "cpu" else 1e-2)


@pytest.mark.parametrize(("dtype", "shift"), [(torch.float32, "in-place"), (torch.float64, "fused")])
def test_a_tuned_tsm_keeps_its_macs_and_can_be_saved(dtype, shift):
    module, clip = trained(framecost.create("tsm-r50", classes=5)).to(dtype), torch.randn(2, 3, 3, 32, 32, dtype=dtype)
    weights = copy.deepcopy(module.state_dict())
    fast = framecost.optimize(module, clip)
    assert f"shifts made {shift}: 16" in fast.optimizations
    assert framecost.count(fast, clip).macs == framecost.count(module, clip).macs
    with torch.inference_mode():
        assert_same(module, pickle.loads(pickle.dumps(fast)), clip)
    torch.testing.assert_close(module.state_dict(), weights)


class Keeps(nn.Sequential):
    def forward(self, x):
        self.kept = self[0](x)
        return self[1](self.kept)


UNSAFE = {
    "read twice": lambda *layers: Apply(lambda x, conv, norm: norm(y := conv(x)) + y, *layers),
    "changed between": lambda *layers: Apply(lambda x, conv, norm: norm(conv(x).mul_(2)), *layers),
    "norm used again": lambda *layers: Apply(lambda x, conv, norm: norm(conv(x)) + norm(x), *layers),
    "conv used again": lambda *layers: Apply(lambda x, conv, norm: conv(norm(conv(x))), *layers),
    "stored": Keeps,
}


@pytest.mark.parametrize("how", UNSAFE)
def test_a_batch_norm_stays_where_folding_it_is_unsafe(how):
    module, x = trained(UNSAFE[how](nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))), torch.randn(2, 4, 3, 3)
    fast = framecost.optimize(module, x)
    assert not any("folded" in change for change in fast.optimizations)
    assert_same(module, fast, x)


def test_an_outside_model_is_folded_and_fused_without_a_sequential():
    layers = nn.Conv3d(3, 4, 3), nn.BatchNorm3d(4), nn.ReLU(inplace=True)
    module = trained(Apply(lambda x, conv, norm, relu: relu(norm(conv(x))), *layers))
    x = torch.randn(1, 3, 4, 5, 5)
    fast = framecost.optimize(module, x)
    assert {"batch norms folded: 1", "activations fused: 1"} <= set(fast.optimizations)
    assert_same(module, fast, x)
    with torch.no_grad():
        fast.parts[0].weight.zero_()
        assert fast(x).std((2, 3, 4)).max() == 0


def test_a_model_that_needs_the_usual_strides_keeps_them():
    module, x = Apply(lambda x, conv: conv(x).view(2, -1), nn.Conv2d(3, 4, 1)), torch.randn(2, 3, 3, 3)
    fast = framecost.optimize(module, x)
    assert "channels-last left out, as the model fails with it" in fast.optimizations
    assert_same(module, fast, x)


def test_a_model_that_tuning_breaks_is_refused():
    module = Apply(lambda x, conv, norm: norm(conv(x)) * norm.num_features, nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
    with pytest.raises(framecost.InputError, match=r"cannot be tuned.*num_features"):
        framecost.optimize(module, torch.ones(1, 3, 2, 2))


def test_a_mismatch_is_an_error():
    reads_memory = Apply(lambda x, conv: conv(x).as_strided((8,), (1,)), nn.Conv2d(3, 4, 1))
    with pytest.raises(framecost.InputError, match="output differs"):
        framecost.optimize(reads_memory, torch.randn(2, 3, 3, 3))
    with pytest.raises(framecost.InputError, match="output differs"):
        require_same_output(torch.arange(4), torch.arange(4).flip(0), "tuned")


@pytest.mark.parametrize(
    "step",
    [
        lambda x, conv, norm: nn.functional.conv_transpose2d(norm(conv(x)), conv.weight),
        lambda x, conv, norm: norm(conv(x)) + conv.forward(x),
        lambda x, conv, norm: norm(conv(x)) * norm.running_var.sum(),
    ],
)
def test_a_weight_that_is_read_elsewhere_is_left_alone(step):
    module, x = trained(Apply(step, nn.Conv2d(3, 8, 1, bias=False), nn.BatchNorm2d(8))), torch.randn(1, 3, 4, 4)
    torch.testing.assert_close(framecost.optimize(module, torch.zeros_like(x))(x), module(x))


def test_an_example_of_zeros_proves_nothing():
    by_strides = Apply(lambda x, conv: conv(x).as_strided((8,), (1,)), nn.Conv2d(3, 8, 1, bias=False))
    with pytest.raises(framecost.InputError, match="differs"):
        framecost.optimize(by_strides, torch.zeros(1, 3, 4, 4))


def conv_norm_relu(function):
    norm = nn.BatchNorm3d(8)
    norm.running_mean.fill_(0.5)
    return Apply(function, nn.Conv3d(3, 8, 1), norm, nn.ReLU()).eval()


def raw_again(x, conv, norm, relu):
    raw = conv(x)
    return relu(norm(raw)) + (raw if x.max() > 50 else 0)


@pytest.mark.parametrize(
    "function",
    [
        raw_again,
        lambda x, conv, norm, relu: norm(conv(x)).sum() if x.max() > 50 else relu(norm(conv(x))),
        lambda x, conv, norm, relu: relu(conv(x)) if x.max() > 50 else relu(norm(conv(x))),
        lambda x, conv, norm, relu: relu(-x) if x.max() > 50 else relu(norm(conv(x))),
    ],
)
@torch.no_grad()
def test_a_path_that_the_example_did_not_take_raises(function):
    model, clip = conv_norm_relu(function), torch.randn(1, 3, 2, 4, 4)
    fast = pickle.loads(cloudpickle.dumps(framecost.optimize(model, clip)))
    torch.testing.assert_close(fast(2 * clip), model(2 * clip))
    for wrong in (lambda: fast(clip + 99), lambda: fast.train()(clip)):
        with pytest.raises(framecost.InputError, match="another path"):
            wrong()


@pytest.mark.parametrize(
    "record",
    [
        lambda model, clip: torch.compile(model, backend="eager"),
        lambda model, clip: torch.export.export(model, (clip,)).module(),
        lambda model, clip: torch.jit.trace(model, clip),
    ],
)
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_nor_does_another_path_pass_a_compiler_or_a_tracer(record):
    model = conv_norm_relu(lambda x, conv, norm, relu: relu(conv(x)) if x.shape[2] > 2 else relu(norm(conv(x))))
    short, long = torch.randn(1, 3, 2, 4, 4), torch.randn(1, 3, 3, 4, 4)
    fast = framecost.optimize(model, short)
    torch.testing.assert_close(record(fast, short)(short), model(short))
    with pytest.raises(Exception, match="another path"):
        record(fast, long)(long)


@torch.no_grad()
def test_weights_that_only_another_path_reads_are_not_folded():
    model = conv_norm_relu(lambda x, conv, norm, _: conv.weight.sum() if x.max() > 50 else norm(conv(x)))
    clip = torch.randn(1, 3, 2, 4, 4)
    torch.testing.assert_close(framecost.optimize(model, clip)(clip + 99), model(clip + 99))


@pytest.mark.parametrize(
    "change", [lambda p: p.data.mul_(2), lambda p: p.detach().numpy().fill(3), lambda p: setattr(p, "data", p + 1)]
)
@torch.no_grad()
def test_changed_weights_are_packed_again_and_no_others(change):
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    fast = framecost.optimize(model, x)
    packed = fast._packed
    assert fast(x) is not None and fast._packed is packed is not None
    for each in (model, fast):
        change(each.weight)
    torch.testing.assert_close(fast(x), model(x))


def test_the_callers_memory_still_goes_back_to_the_system():
    framecost.optimize(nn.Linear(8, 8), torch.randn(4, 8))
    before = psutil.Process().memory_info().rss
    torch.ones(100_000_000)
    assert psutil.Process().memory_info().rss - before < 200e6
