"""Models as research code writes them: they load, and what cannot be counted is not taken for zero."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision
from helpers import Apply
from torch import nn
from torch.ao import quantization
from torch.utils.checkpoint import checkpoint

import framecost
from framecost.bench.counting.cases import counts_of
from framecost.bench.counting.formulas import may_have_macs
from framecost.bench.workload.build import build

PIXELS = 8 * 16 * 16
CLIP = torch.randn(1, 3, 8, 16, 16)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch")


class ReturnsNothing(nn.Conv3d):
    def train(self, mode=True):
        super().train(mode)


def exported():
    return torch.export.export(nn.Conv3d(3, 4, 1), (CLIP,)).module()


@pytest.mark.parametrize("mode", ["inference", "stream"])
@pytest.mark.parametrize("factory", [lambda: ReturnsNothing(3, 4, 1), exported])
def test_an_unusual_train_method(own_case, factory, mode):
    assert counts_of(own_case(factory).but(mode=mode)).macs == PIXELS * 3 * 4


def test_layers_after_an_export_reach_eval_mode(own_case):
    module = build(own_case(lambda: nn.Sequential(exported(), nn.Dropout()))).module
    assert not module[1].training


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float64])
def test_a_weight_of_another_type_keeps_it(own_case, dtype):
    def factory():
        return Apply(lambda x, a, b: b(a(x).to(dtype)), nn.Linear(16, 2), nn.Linear(2, 5, dtype=dtype))

    assert counts_of(own_case(factory)).macs == 3 * 8 * 16 * (16 * 2 + 2 * 5)


def test_a_jagged_tensor():
    def ragged(x, linear):
        return linear(torch.nested.as_nested_tensor([x[:2], x[2:]], layout=torch.jagged)).values()

    cost = framecost.count(Apply(ragged, nn.Linear(3, 5)), torch.randn(7, 3))
    assert (cost.macs, cost.uncounted) == (7 * 3 * 5, ())


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_runs_its_layers_twice(own_case, reentrant):
    def factory():
        def step(x, first, second):
            return checkpoint(lambda y: second(y).tanh(), first(x), use_reentrant=reentrant)

        return Apply(step, nn.Conv3d(3, 4, 1), nn.Conv3d(4, 5, 1))

    # The first layer has no gradient for the clip. The second has both gradients, and is run again.
    assert counts_of(own_case(factory).but(mode="train")).macs == PIXELS * (2 * 3 * 4 + 4 * 4 * 5)


def test_a_model_that_the_counter_cannot_follow_keeps_its_other_figures(own_case):
    def shy(x, conv):
        assert not torch._C._len_torch_dispatch_stack(), "no dispatch modes here"
        return conv(x)

    counts = counts_of(own_case(lambda: Apply(shy, nn.Conv3d(3, 4, 1))))
    assert (counts.params, counts.macs, counts.bytes_moved) == (16, None, None)
    assert "no dispatch modes here" in counts.doubts["counts"] and "clip" not in counts.doubts["counts"]


@pytest.mark.parametrize("name", ["rsqrt", "sqrt_", "resolve_conj", "upsample_bilinear2d", "gamma", "cummax"])
def test_names_that_only_sound_like_products(name):
    assert not may_have_macs(f"aten::{name}")


@pytest.mark.parametrize("name", ["linalg_qr", "geqrf", "ormqr", "triangular_solve", "_fft_r2c"])
def test_names_that_hide_products(name):
    assert may_have_macs(f"aten::{name}")


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(6, 9),
        lambda: nn.LSTM(6, 5, 2, bidirectional=True),
        lambda: nn.GRU(6, 5, 3),
        lambda: Apply(lambda x, cell: cell(x[0]), nn.LSTMCell(6, 5)),
        lambda: Apply(lambda x, cell: cell(x[0]), nn.GRUCell(6, 5)),
    ],
)
def test_dynamic_quantisation_changes_no_count(make):
    plain, steps = nn.Sequential(make()).eval(), torch.randn(4, 2, 6)
    expected, got = (framecost.count(each, steps) for each in (plain, quantization.quantize_dynamic(plain)))
    assert (got.params, got.macs, got.uncounted) == (expected.params, expected.macs, ())


def test_static_quantisation():
    layers = [nn.Conv3d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 4, 1, groups=2)]
    network = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    network.qconfig = quantization.default_qconfig
    observed = quantization.prepare(quantization.fuse_modules(network, ["1", "2"]))
    observed(CLIP)
    cost = framecost.count(quantization.convert(observed), CLIP)
    assert (cost.params, cost.macs, cost.uncounted) == (4 * 82 + 4 * 3, PIXELS * 4 * (81 + 2), ())


def test_torchvisions_operators():
    def step(x, conv):
        maps = conv(x, torch.zeros(2, 18, 6, 6))
        return torchvision.ops.roi_align(maps, torch.tensor([[0.0, 0, 0, 4, 4]]), 2)

    cost = framecost.count(Apply(step, torchvision.ops.DeformConv2d(4, 6, 3, groups=2)), torch.randn(2, 4, 8, 8))
    assert (cost.macs, cost.uncounted) == (2 * 6 * 36 * 2 * 9, ())


@pytest.mark.parametrize("state", [2, 64])
def test_elementwise_work_of_a_scan(state):
    decay = torch.rand(state)

    def scan(x):
        memory, outputs = torch.zeros(5, state), []
        for step in x.unbind(0):
            memory = decay * memory + step[:, None]
            outputs.append(memory.sum(1))
        return torch.stack(outputs)

    cost = framecost.count(Apply(scan), torch.randn(7, 5))
    # A product, a sum and a reduction over each step's state.
    assert (cost.macs, cost.elementwise_ops) == (0, 7 * 3 * 5 * state)


def test_products_views_and_copies_are_not_elementwise():
    def step(x, conv):
        return torch.outer(x[0, 0, 0, 0], x[0, 0, 0, 1]), conv(x).relu().transpose(1, 2).contiguous().squeeze_(0)

    assert framecost.count(Apply(step, nn.Conv3d(3, 4, 1)), CLIP).elementwise_ops == 4 * PIXELS


@pytest.mark.parametrize("wrap", [lambda outputs: outputs, lambda outputs: {"frames": [outputs]}])
def test_a_generator_is_run_to_its_end(wrap):
    lazy = Apply(lambda x, conv: wrap(conv(frame) for frame in x.unbind(2)), nn.Conv2d(3, 4, 1))
    assert framecost.count(lazy, CLIP).macs == PIXELS * 3 * 4


def test_a_model_that_rewrites_its_list_of_inputs():
    def stem(clips, conv):
        clips[0] = conv(clips[0])
        return clips

    clips = [CLIP]
    assert framecost.count(Apply(stem, nn.Conv3d(3, 4, 1)), clips).macs == PIXELS * 3 * 4 and clips[0] is CLIP


def test_a_layer_that_replaces_its_weights_data():
    def masked(x, conv):
        conv.weight.data = conv.weight.data.clamp(-1, 1)
        return conv(x)

    assert framecost.count(Apply(masked, nn.Conv3d(3, 4, 1)), CLIP).macs == PIXELS * 3 * 4


@pytest.mark.parametrize("freeze", [torch.jit.freeze, torch.jit.optimize_for_inference])
def test_a_frozen_graph_has_no_zeros(own_case, freeze):
    counts = counts_of(own_case(lambda: freeze(torch.jit.script(nn.Conv3d(3, 4, 1).eval()))))
    assert counts.params is None and counts.macs == (PIXELS * 3 * 4 if freeze is torch.jit.freeze else None)


def in_a_thread(x):
    thread = threading.Thread(target=torch.matmul, args=(x, x))
    thread.start()
    thread.join()
    return x


def test_work_that_leaves_the_dispatcher_is_named():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        for step in (in_a_thread, lambda x: pool.submit(torch.matmul, x, x).result()):
            assert framecost.count(Apply(step), CLIP).uncounted == ("layers run in other threads",)
    in_numpy = Apply(lambda x: torch.from_numpy(x.numpy() @ x.numpy()))
    assert framecost.count(in_numpy, CLIP).uncounted == ("work outside torch",)
    assert framecost.count(Apply(lambda x: x * x.mean((0, 2, 3, 4)).tolist()[0]), CLIP).uncounted == ()


@pytest.mark.parametrize(
    ("step", "mode", "advice"),
    [
        (lambda x, norm: norm(x.mean((2, 3, 4))), "train", "`--batch 2`."),
        (lambda x, norm: x.sum().item() + x.cuda(), "inference", "map_location='cpu'."),
        (lambda x, norm: x.sum().item() + norm.missing, "inference", "no attribute 'missing'»."),
        (lambda x, norm: x.view(7, 11), "inference", "--channels or --layout."),
    ],
)
def test_the_advice_fits_the_cause(own_case, step, mode, advice):
    if "cpu" in advice and torch.cuda.is_available():
        pytest.skip("needs a machine without CUDA")
    with pytest.raises(framecost.InputError) as refused:
        counts_of(own_case(lambda: Apply(step, nn.BatchNorm1d(3))).but(mode=mode))
    assert str(refused.value).endswith(advice)
