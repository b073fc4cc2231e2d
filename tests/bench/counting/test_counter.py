"""Every spelling of a product, against macs derived on paper."""

import collections
import functools
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Apply
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import framecost
from framecost.bench.counting import formulas
from framecost.bench.counting.counter import count_running
from framecost.bench.counting.fvcore_count import count_with_fvcore
from framecost.bench.workload.call import Call

R = torch.randn
aten = torch.ops.aten
rnn = nn.utils.rnn


def tied():
    first, second = nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False)
    second.weight = first.weight
    return nn.Sequential(first, second)


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


PADDING = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
SELF_ATTENTION = 2 * 5 * 4 * 64 + 2 * 2 * 5 * 5 * 8  # (2, 5, 8): projections, then scores and sums
ENCODER_LAYER = SELF_ATTENTION + 2 * 5 * 2 * 8 * 16
Q, KV = R(2, 4, 5, 8), R(2, 4, 7, 8)
CASES = {
    "conv1d": (nn.Conv1d(3, 4, 3), [R(2, 3, 10)], 2 * 4 * 8 * 9),
    "conv2d, stride and padding": (nn.Conv2d(3, 4, 3, 2, 1), [R(1, 3, 8, 8)], 4 * 16 * 27),
    "conv2d, unbatched": (nn.Conv2d(3, 4, 3), [R(3, 5, 5)], 4 * 9 * 27),
    "conv3d, dilated": (nn.Conv3d(2, 3, 2, dilation=2), [R(1, 2, 4, 4, 4)], 3 * 8 * 16),
    "same padding": (nn.Conv2d(3, 4, 4, padding="same"), [R(1, 3, 6, 6)], 4 * 36 * 48),
    "circular padding": (nn.Conv1d(2, 2, 3, padding=1, padding_mode="circular"), [R(1, 2, 5)], 2 * 5 * 6),
    "grouped": (nn.Conv2d(6, 4, 3, groups=2), [R(1, 6, 5, 5)], 4 * 9 * 27),
    "depthwise": (nn.Conv3d(4, 4, 3, padding=1, groups=4), [R(1, 4, 3, 3, 3)], 4 * 27 * 27),
    "transposed": (nn.ConvTranspose2d(4, 6, 3, 2, groups=2), [R(2, 4, 5, 5)], 2 * 25 * 4 * 3 * 9),
    "functional conv": (Apply(F.conv2d), [R(1, 3, 5, 5), R(2, 3, 3, 3)], 2 * 9 * 27),
    "conv_tbc": (Apply(torch.conv_tbc), [R(6, 2, 3), R(3, 3, 4), R(4)], 4 * 2 * 4 * 9),
    "unfold": (Apply(lambda x, w: w @ F.unfold(x, 3)), [R(1, 3, 5, 5), R(2, 27)], 2 * 9 * 27),
    "linear": (nn.Linear(6, 4), [R(2, 3, 6)], 6 * 24),
    "linear on a vector": (nn.Linear(6, 4), [R(6)], 24),
    "bilinear": (nn.Bilinear(3, 4, 5), [R(2, 3), R(2, 4)], 2 * 5 * (12 + 4)),
    "broadcast matmul": (Apply(torch.matmul), [R(2, 1, 3, 4), R(5, 4, 6)], 10 * 3 * 4 * 6),
    "matrix times batch": (Apply(torch.matmul), [R(3, 4), R(5, 4, 6)], 5 * 3 * 4 * 6),
    "matrix times vector": (Apply(torch.matmul), [R(2, 3, 4), R(4)], 24),
    "vector times matrix": (Apply(torch.matmul), [R(4), R(4, 3)], 12),
    "dot": (Apply(torch.dot), [R(7), R(7)], 7),
    "vecdot": (Apply(torch.linalg.vecdot), [R(3, 1, 7), R(2, 7)], 42),
    "inner": (Apply(torch.inner), [R(3, 7), R(2, 7)], 42),
    "outer": (Apply(torch.outer), [R(3), R(4)], 12),
    "addmv": (Apply(torch.addmv), [R(3), R(3, 4), R(4)], 12),
    "addmm in place": (Apply(lambda a, b, c: a.addmm_(b, c)), [R(2, 3), R(2, 4), R(4, 3)], 24),
    "baddbmm": (Apply(torch.baddbmm), [R(2, 3, 5), R(2, 3, 4), R(2, 4, 5)], 120),
    "addbmm": (Apply(torch.addbmm), [R(3, 5), R(2, 3, 4), R(2, 4, 5)], 120),
    "tensordot": (Apply(torch.tensordot), [R(2, 3, 4), R(3, 4, 5)], 120),
    "multi_dot": (Apply(torch.linalg.multi_dot), [[R(2, 9), R(9, 9), R(9, 9)]], 2 * 2 * 81),
    "einsum": (Apply(torch.einsum), ["bhqd,bhkd->bhqk", Q, KV], 8 * 5 * 7 * 8),
    "einsum, ellipsis": (Apply(torch.einsum), ["...ij,jk", R(2, 3, 4), R(4, 5)], 120),
    "einsum, length one": (Apply(torch.einsum), ["ik,kj->ij", R(3, 1), R(1, 4)], 12),
    "einsum, outer": (Apply(torch.einsum), ["bi,bj->bij", R(2, 3), R(2, 4)], 24),
    "einsum, scaling": (Apply(torch.einsum), ["bij,j->bij", R(2, 3, 4), R(4)], 0),
    "lstm": (nn.LSTM(3, 4), [R(5, 2, 3)], 10 * 16 * 7),
    "lstm, deep, both ways": (nn.LSTM(3, 4, 2, bidirectional=True), [R(5, 2, 3)], 10 * 2 * 16 * (7 + 12)),
    "lstm, no bias": (nn.LSTM(3, 4, bias=False, batch_first=True), [R(2, 5, 3)], 10 * 16 * 7),
    "lstm, projected": (nn.LSTM(3, 4, proj_size=2), [R(5, 2, 3)], 10 * (16 * 5 + 8)),
    "lstm, packed": (nn.LSTM(3, 4), [rnn.pack_sequence([R(5, 3), R(2, 3)])], 7 * 16 * 7),
    "gru": (nn.GRU(3, 4), [R(5, 2, 3)], 10 * 12 * 7),
    "rnn": (nn.RNN(3, 4), [R(5, 2, 3)], 10 * 4 * 7),
    "lstm cell": (nn.LSTMCell(3, 4), [R(2, 3)], 2 * 16 * 7),
    "fused attention": (Apply(F.scaled_dot_product_attention), [Q, KV, KV], 8 * 35 * 16),
    "attention, other width": (Apply(F.scaled_dot_product_attention), [Q, KV, R(2, 4, 7, 3)], 8 * 35 * 11),
    "attention, grouped and causal": (
        Apply(functools.partial(F.scaled_dot_product_attention, enable_gqa=True, is_causal=True)),
        [Q, R(2, 2, 5, 8), R(2, 2, 5, 8)],
        8 * 25 * 16,
    ),
    "self-attention fast path": (
        Apply(lambda x, attention: attention(x, x, x), nn.MultiheadAttention(8, 2, batch_first=True)),
        [R(2, 5, 8)],
        SELF_ATTENTION,
    ),
    "cross-attention": (
        nn.MultiheadAttention(8, 2, kdim=3, vdim=4),
        [R(5, 2, 8), R(7, 2, 3), R(7, 2, 4)],
        2 * (2 * 5 * 64 + 7 * 8 * 7 + 2 * 35 * 8),
    ),
    "encoder layer fast path": (encoder_layer(), [R(2, 5, 8)], ENCODER_LAYER),
    "padded encoder": (nn.TransformerEncoder(encoder_layer(), 2), [R(2, 5, 8), None, PADDING], 2 * ENCODER_LAYER),
    "tied weights": (tied(), [R(2, 6)], 2 * 72),
    "called twice": (Apply(lambda x, layer: layer(layer(x)), nn.Linear(6, 6)), [R(2, 6)], 2 * 72),
    "inference mode": (Apply(torch.inference_mode()(lambda x, f: f(x)), nn.LSTM(3, 4)), [R(5, 2, 3)], 10 * 16 * 7),
    "weight norm": (nn.utils.parametrizations.weight_norm(nn.Linear(6, 4)), [R(2, 6)], 48),
    "harmless": (
        Apply(lambda x: F.interpolate(F.layer_norm(x, [4]).softmax(1), 6, mode="bilinear").cumsum(0).norm().sort()),
        [R(1, 2, 4, 4)],
        0,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_macs(name):
    module, args, macs = CASES[name]
    from_shapes, from_running = framecost.count(module, *args), count_running(Call(module, tuple(args), {}))
    assert (from_shapes.macs, from_shapes.uncounted) == (macs, ())
    assert (from_running.macs, from_running.uncounted) == (macs, ())
    assert from_shapes.bytes_moved == from_running.bytes_moved
    assert sum(part["macs"] for part in from_shapes.by_operator.values()) == macs


@pytest.mark.parametrize(
    ("equation", "shapes", "macs"),
    [
        ("bhwc,hkc->bhwk", [(3, 7, 11, 13), (7, 17, 13)], 3 * 7 * 11 * 13 * 17),
        ("...ij,jk", [(7, 11, 13), (13, 17)], 7 * 11 * 13 * 17),
        ("ij,jk,kl->il", [(23, 23)] * 3, 2 * 23**3),
        ("bij,j->bij", [(2, 3, 4), (4,)], 0),
        ("ij->ji", [(4, 6)], 0),
    ],
)
def test_both_counters_have_every_digit_of_an_einsum(equation, shapes, macs):
    call = Call(Apply(functools.partial(torch.einsum, equation)), tuple(R(shape) for shape in shapes), {})
    assert count_running(call).macs == count_with_fvcore(call).fvcore_macs == macs


@given(*[st.integers(1, 3)] * 6, st.booleans())
def test_a_convolution_of_ones_sums_to_its_macs(groups, inputs, outputs, kernel, stride, dilation, transposed):
    kind = nn.ConvTranspose2d if transposed else nn.Conv2d
    conv = kind(groups * inputs, groups * outputs, kernel, stride, dilation=dilation, groups=groups, bias=False)
    nn.init.ones_(conv.weight)
    ones = torch.ones(2, groups * inputs, 7, 8)
    assert framecost.count(conv, ones).macs == conv(ones).sum().item()


def test_fused_paths_are_the_ones_counted():
    assert list(framecost.count(encoder_layer(), R(2, 5, 8)).by_operator) == ["aten::_transformer_encoder_layer_fwd"]


@pytest.mark.parametrize(
    "kernel", [aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_efficient_attention]
)
def test_gpu_attention_kernels_on_shapes(kernel):
    extra = (None, False) if "efficient" in str(kernel) else ()
    assert framecost.count(Apply(kernel), Q, KV, KV, *extra).macs == 8 * 35 * 16


def test_tied_weights_are_one_set_of_parameters():
    assert framecost.count(tied(), R(2, 6)).params == 36


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [torch.compile, torch.jit.script])
def test_compiled_modules(wrap):
    assert framecost.count(wrap(nn.Sequential(nn.Linear(6, 4), nn.ReLU())), R(2, 6)).macs == 48


def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    cost = framecost.count(Apply(flex_attention), Q, KV, KV)
    assert (cost.macs, cost.uncounted) == (8 * 35 * 16, ())


@pytest.mark.parametrize(("sign", "macs"), [(1, 48), (-1, 0)])
@pytest.mark.parametrize("through", [lambda x: x, lambda x: torch.zeros(2, 6).add_(x)])
def test_a_branch_on_values_is_counted_by_running(through, sign, macs):
    module = Apply(lambda x, layer: layer(x) if through(x).sum() > 0 else x, nn.Linear(6, 4))
    cost = framecost.count(module, sign * torch.ones(2, 6))
    assert (cost.macs, cost.counted_by) == (macs, "running")


def test_state_in_helper_objects_is_restored():
    def remember(x):
        module.recent.append(x + 1)
        module.helper.cache["weight"] = x * 2
        return x

    module = Apply(remember)
    module.recent, module.helper = collections.deque(maxlen=2), types.SimpleNamespace(cache={})
    framecost.count(module, R(2))
    assert (list(module.recent), module.helper.cache) == ([], {})


def test_a_kept_fake_tensor_gets_a_warning():
    kept = []
    with pytest.warns(UserWarning, match="no values"):
        framecost.count(Apply(lambda x: kept.append(x + 1)), R(2))


def test_work_in_another_thread_is_named():
    with ThreadPoolExecutor(1) as threads:
        module = Apply(lambda x, layer: threads.submit(layer, x).result(), nn.Linear(6, 4))
        assert framecost.count(module, R(2, 6)).uncounted == ("layers run in other threads",)


def test_a_globally_cached_mask_still_works_after_counting():
    mask = functools.cache(lambda length: torch.ones(length, length).tril())
    module = Apply(lambda x: x @ mask(x.shape[1]))
    assert framecost.count(module, torch.ones(1, 3)).counted_by == "shapes"
    assert module(torch.ones(1, 3)).tolist() == [[3, 2, 1]]


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (torch.fft.rfft, "aten::_fft_r2c"),
        (torch.linalg.inv, "aten::linalg_inv_ex"),
        (lambda x: torch.einsum("i,j,j->ij", *x[:3]), "aten::einsum"),
        (lambda x: torch.vmap(torch.outer)(x, x), "aten::outer"),
        (lambda x: torch.cdist(x, x), "aten::_cdist_forward"),
        (lambda x: torch.mm(x.to_sparse(), x), "aten::mm"),
    ],
)
def test_arithmetic_without_a_formula_is_named(function, operator):
    assert framecost.count(Apply(function), R(4, 4)).uncounted == (operator,)


@torch.library.custom_op("tests::scan", mutates_args=())
def scan(x: torch.Tensor, state: int) -> torch.Tensor:
    return x.cumsum(1)


class Scan(nn.Linear):
    def forward(self, x, state=1):
        return scan(super().forward(x), state)


def test_formulas_for_an_operator_and_a_module(request):
    request.addfinalizer(formulas.USER_OPERATOR_FORMULAS.clear)
    request.addfinalizer(formulas.USER_MODULE_FORMULAS.clear)
    module = Apply(lambda x, a, b: b(a(x, state=5)), Scan(6, 6), nn.Linear(6, 1))

    def counted():
        cost = framecost.count(module, R(2, 6))
        return cost.macs, cost.uncounted, cost.by_module["parts.0"]["macs"]

    assert counted() == (72 + 12, ("tests::scan",), 72)
    framecost.register_formula("tests::scan", lambda x, state: x.numel() * state)
    assert counted() == (72 + 60 + 12, (), 132)
    framecost.register_formula(Scan, lambda layer, x, state: layer.in_features * state)
    assert counted() == (30 + 12, (), 30)
    assert framecost.count(Apply(lambda x: module.parts[0].forward(x, 2)), R(2, 6)).macs == 12


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 2, 3), nn.BatchNorm1d(2).eval()
        self.lock, self.seen = threading.Lock(), []
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.seen.append(x.shape)
        self.cache = torch.rand(1) + random.random()
        with torch.no_grad():
            self.conv.bias.mul_(1)
        return self.norm(self.conv(x.relu_()))


@pytest.mark.parametrize(
    "use", [framecost.count, lambda m, x: count_running(Call(m, (x,), {})), framecost.probe, framecost.measure]
)
def test_the_module_is_left_as_it_was(use):
    module, x = Stateful(), R(1, 2, 6)
    module.conv.register_forward_hook(lambda *_: None)

    def snapshot():
        tensors = {name: (t.data_ptr(), t.dtype, t.tolist()) for name, t in module.state_dict().items()}
        layers = [
            (m.training, list(vars(m)), list(m._forward_hooks), list(m._forward_pre_hooks)) for m in module.modules()
        ]
        chance = (torch.get_rng_state().tolist(), random.getstate(), torch.get_default_dtype())
        return tensors, layers, chance, list(module.seen), x.tolist(), [p.grad for p in module.parameters()]

    before = snapshot()
    use(module, x)
    assert snapshot() == before
