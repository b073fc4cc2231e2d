"""What a replay allocates and launches, against derivations from shapes and against torch's own instruments."""

from functools import partial

import pytest
import torch
from helpers import Apply, case_of
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from framecost.bench.counting.cases import counts_of
from framecost.bench.counting.memory import MemoryUse
from framecost.bench.estimating.cuda_rules import CudaRules
from framecost.bench.estimating.latency import RECURRENT_STEP
from framecost.bench.estimating.replay import ReplayOptions, replay_call, replay_case
from framecost.bench.records.case import Case
from framecost.bench.timing.first_calls import inspect_first_calls
from framecost.bench.workload.build import build
from framecost.bench.workload.call import Call, tensors_in, training_step

ROWS, WIDTH = 4096, 256
ACTIVATION, WEIGHT = 4 * ROWS * WIDTH, 4 * WIDTH * WIDTH


def replayed(module, *shapes, dtype=torch.float32, **settings):
    inputs = tuple(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
    # Some tests log sizes in `forward`. Such a log counts the calls, and would have a replay wait for late state.
    return replay_call(
        Call(module, inputs, {}), Case(model="", frames=1, size=1, **settings), ReplayOptions(may_start_late=False)
    )


def chain(layers):
    return nn.Sequential(*(each for _ in range(layers) for each in (nn.Linear(WIDTH, WIDTH, False), nn.ReLU(True))))


@pytest.mark.parametrize("mode", ["inference", "train"])
def test_a_model_without_state_is_called_once(mode):
    layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.GRU(8, 8))
    inputs = []
    layers.register_forward_pre_hook(lambda _, args: inputs.append(args[0].dtype))
    call = Call(layers, (torch.empty(4, 8, device="meta"),), {})
    replay_call(call, Case(model="", frames=1, size=1, mode=mode), ReplayOptions(may_start_late=True))
    assert inputs == [torch.float32]


def test_inference_holds_two_activations_however_deep_the_model_is():
    replay = replayed(chain(9), (ROWS, WIDTH))
    assert (replay.bytes_of("activations"), replay.bytes_of("inputs")) == (2 * ACTIVATION, ACTIVATION)
    assert sum(kernel.macs * calls for kernel, calls in replay.kernels.items()) == 9 * ROWS * WIDTH**2
    assert replay.kernels.total() == 18


@pytest.mark.parametrize(("optimizer", "copies"), [("sgd", 1), ("adamw", 2)])
def test_training_saves_an_activation_for_each_layer(optimizer, copies):
    short, long = (replayed(chain(n), (ROWS, WIDTH), mode="train", optimizer=optimizer) for n in (3, 8))
    assert long.bytes_of("optimiser") == copies * 8 * WEIGHT
    assert long.peak.total() - short.peak.total() == 5 * (ACTIVATION + copies * WEIGHT)


def test_the_backward_passes_memory_belongs_to_the_layer_that_causes_it():
    wide = nn.Sequential(nn.Linear(WIDTH, 50 * WIDTH), nn.Tanh(), nn.Linear(50 * WIDTH, 1))
    replay = replayed(wide, (ROWS, WIDTH), mode="train")
    # The last layer's gradient for its input, and the one that tanh makes of it.
    assert [replay.peak[MemoryUse("backward pass", layer)] // ACTIVATION for layer in "012"] == [0, 50, 50]


def test_adamws_step_is_the_peak_of_a_small_batch():
    replay = replayed(chain(8), (1, WIDTH), mode="train", optimizer="adamw")
    assert [replay.bytes_of(kind) for kind in ("gradients", "optimiser", "scratch")] == [
        8 * WEIGHT * n for n in (1, 2, 1)
    ]


def test_frozen_and_unused_layers_have_no_gradients_and_no_state():
    frozen, trained, unused = chain(3).requires_grad_(False), chain(1), chain(5)
    module = Apply(lambda x, frozen, trained, _: trained(frozen(x)), frozen, trained, unused)
    assert replayed(module, (ROWS, WIDTH), mode="train").bytes_of("optimiser") == WEIGHT


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_keeps_one_activation_for_each_segment(reentrant):
    def peak(segments):
        def forward(x, first, *others):
            x = first(x)
            for segment in others:
                x = checkpoint(segment, x, use_reentrant=reentrant)
            return x

        module = Apply(forward, chain(1), *(chain(4) for _ in range(segments)))
        return replayed(module, (ROWS, WIDTH), mode="train").peak.total()

    assert peak(6) - peak(3) == 3 * (ACTIVATION + 4 * WEIGHT)


def saved_by(function, *shapes):
    """What a training step holds for the backward pass of `function`, beyond what it holds without that."""

    def peak(inner):
        def forward(*args):
            *inputs, layer = args
            # The large tail puts the peak after `function`, where only what it saved is alive.
            return inner(*map(layer, inputs)).sum().expand(10**9).clone()

        return replayed(Apply(forward, nn.Linear(shapes[0][-1], shapes[0][-1])), *shapes, mode="train").peak.total()

    return peak(function) - peak(lambda first, *_: first)


def test_dropout_saves_a_byte_for_each_element():
    assert saved_by(lambda x: functional.dropout(x, 0.5), (ROWS, WIDTH)) == ROWS * WIDTH


def test_attention_with_dropout_stays_fused_and_one_by_hand_stores_its_scores():
    shape, scores = (2, 4, 1024, 32), 4 * 2 * 4 * 1024**2
    assert saved_by(lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1), shape) < scores / 10
    assert scores <= saved_by(lambda x: (x @ x.mT).softmax(-1) @ x, shape) < 1.1 * scores


@pytest.mark.parametrize(("dropout", "is_random"), [(0, False), (0.1, True)])
def test_fused_attention_draws_random_numbers_only_for_its_dropout(dropout, is_random):
    def forward(x):
        return functional.scaled_dot_product_attention(x, x, x, dropout_p=dropout) * torch.ones(()).item()

    assert replayed(Apply(forward), (1, 2, 8, 32)).reads_random_numbers == is_random


def test_torchs_own_attention_layer_gets_the_fused_kernel():
    layer = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True)
    for mode in ("inference", "train"):
        replay = replayed(layer, (1, 8192, 64), mode=mode)
        assert replay.peak.total() < 4 * 8192**2 and "attention" in {kernel.kind for kernel in replay.kernels}


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda x: x.softmax(-1), 4),
        (lambda x: functional.layer_norm(x, x.shape[-1:]), 4),
        (lambda x: x.sum(0), 4),
        (lambda x: x.sum(0, dtype=torch.bfloat16), 2),
        (lambda x: x**2, 4),
        (lambda x: functional.interpolate(x, scale_factor=2), 4),
        (lambda x: functional.max_pool3d(x, 2), 2),
        (lambda x: functional.gelu(x), 2),
    ],
)
def test_autocast_follows_the_lists_in_cudas_documentation(function, size):
    found = []

    def forward(x):
        with torch.autocast("cpu"):
            found.append(function(x).element_size())

    replayed(Apply(forward), (2, 2, 4, 4, 4), dtype=torch.bfloat16)
    assert found == [size]


def test_a_model_that_asks_for_unfused_attention_stores_its_scores():
    def forward(x):
        with sdpa_kernel(SDPBackend.MATH):
            return functional.scaled_dot_product_attention(x, x, x)

    assert replayed(Apply(forward), (1, 2, 2048, 32), dtype=torch.float16).peak.total() > 2 * 2 * 2048**2


def test_a_models_own_autocast_for_cuda_is_followed():
    found, layer = [], nn.Linear(8, 8)
    in_float32 = torch.autocast("cuda", enabled=False)(lambda x: layer(x))

    def forward(x, layer):
        with torch.autocast("cuda", torch.float16):
            found.extend([layer(x).dtype, in_float32(x).dtype, torch.einsum("ij,ij->i", x, x).dtype])

    replayed(Apply(forward, layer), (2, 8))
    assert found == [torch.float16, torch.float32, torch.float16]


@pytest.mark.parametrize("mode", ["inference", "train"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "make", [nn.GRU, nn.RNN, partial(nn.LSTM, bidirectional=True), partial(nn.LSTM, proj_size=8, bias=False)]
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_recurrent_layer_is_a_few_launches_and_a_step_for_each_frame_in_every_type(make, dtype, mode):
    layer = make(12, 16, 2, batch_first=True)
    real, shapes = [each.shape for each in tensors_in(layer(torch.zeros(3, 50, 12)))], []

    def forward(x, layer):
        outputs = layer(x)
        shapes.extend(each.shape for each in tensors_in(outputs))
        return outputs

    kernels = replayed(Apply(forward, layer.to(dtype)), (3, 50, 12), dtype=dtype, mode=mode).kernels
    steps = sum(calls for kernel, calls in kernels.items() if kernel.kind == RECURRENT_STEP)
    assert shapes == real and kernels.total() - steps < 250
    assert steps == 50 * 2 * (1 + layer.bidirectional) * (4 if mode == "train" else 2)
    if mode == "inference":
        weights = sum(weight.numel() for weight in layer.parameters() if weight.dim() == 2)
        assert sum(kernel.macs * calls for kernel, calls in kernels.items()) == 3 * 50 * weights


def test_the_rules_leave_torch_as_it_was():
    with CudaRules().applied():
        pass
    x = torch.ones(1, 1, 2, 8, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert x.softmax(-1).dtype == torch.bfloat16
    assert functional.scaled_dot_product_attention(x, x, x).equal(x) and torch.backends.mha.get_fastpath_enabled()


def test_autocast_keeps_float32_weights_and_adds_their_copies(own_case):
    case = own_case(lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 16**2, 1024, False)))
    weight = 4 * 3 * 8 * 16**2 * 1024
    replay = replay_case(case.but(dtype="autocast"))
    assert replay.bytes_of("weights") == weight and weight / 2 < replay.bytes_of("activations") < 0.51 * weight
    assert {kernel.precision for kernel in replay.kernels if kernel.macs} == {"half"}


def test_a_real_step_under_autocast_multiplies_in_half_precision_and_adamw_has_its_state(own_case, monkeypatch):
    workload = build(own_case(lambda: nn.Conv3d(3, 2, 1)).but(dtype="autocast"))
    assert (workload.call()().dtype, workload.module.weight.dtype) == (torch.bfloat16, torch.float32)
    stepped = []
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: stepped.append(workload.module.weight.grad.dtype))
    training_step(workload.call(), "adamw")()
    assert stepped == [torch.float32]


@pytest.mark.parametrize(
    ("model", "batch", "frames", "published_mib"),
    [("tsn-r50", 32, 3, 8344), ("tsm-r50", 8, 8, 7079), ("slowfast-4x16", 8, 32, 6203)],
)
def test_training_memory_is_within_5_percent_of_mmaction2s_logs(model, batch, frames, published_mib):
    replay = replay_case(case_of(model, batch=batch, frames=frames, size=224).but(mode="train"))
    assert replay.peak.total() / 2**20 == pytest.approx(published_mib, rel=0.05)


@pytest.mark.parametrize("mode", ["inference", "train"])
@pytest.mark.parametrize("model", ["shift", "attention-divided"])
def test_by_the_cpus_rules_it_is_torchs_own_peak(model, mode):
    backbone = "resnet18" if model == "shift" else "vit-ti16"
    case = case_of(model, frames=8, size=96, backbones=[backbone]).but(mode=mode, optimizer="adamw")
    workload = build(case)
    call = training_step(workload.call(), "adamw") if mode == "train" else torch.no_grad()(workload.call().__call__)
    measured = inspect_first_calls(call, workload.module, workload.held_bytes(), 3).peak_memory_mb
    assert counts_of(case).estimated_memory_mb == pytest.approx(measured, rel=0.05)
