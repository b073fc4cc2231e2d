"""Quantised weights keep their width and their number, against derivations and against the libraries' own tensors."""

import json
import sys
from pathlib import Path

import pytest
import tiny_hub
import torch
from helpers import case_of
from torch import nn

from framecost.bench.counting.cases import counts_of
from framecost.bench.counting.counter import count_running, params_of
from framecost.bench.estimating.estimate import estimate_case
from framecost.bench.estimating.replay import replay_case
from framecost.bench.planning.gpus import gpus_named
from framecost.bench.timing.first_calls import inspect_first_calls
from framecost.bench.workload.build import build, build_shapes
from framecost.bench.workload.stored_weights import cast_unquantised
from framecost.errors import UnsupportedError

ROWS, WIDTH, OUTPUTS = 8, 256, 512
WEIGHTS = WIDTH * OUTPUTS
# Blocks of 64 weights have a scale in float32, and the 16 values have a table.
NF4_BYTES = WEIGHTS // 2 + WEIGHTS // 64 * 4 + 16 * 4
# Here a scale has one byte, and blocks of 256 scales have one in float32. A second table and a mean are added.
DOUBLE_NF4_BYTES = WEIGHTS // 2 + WEIGHTS // 64 + WEIGHTS // 64 // 256 * 4 + (16 + 256 + 1) * 4


def library(name):
    # On some CPUs, importing bitsandbytes would ask the hub for a kernel through this package.
    with pytest.MonkeyPatch.context() as patches:
        patches.setitem(sys.modules, "kernels", None)
        return pytest.importorskip(name)


def linear():
    return nn.Linear(WIDTH, OUTPUTS, bias=False, dtype=torch.bfloat16)


def hooked_float8():
    def widen(layer, args):
        layer.to(args[0].dtype)

    def narrow(layer, args, output):
        layer.to(torch.float8_e4m3fn)

    layer = linear().to(torch.float8_e4m3fn)
    layer.register_forward_pre_hook(widen)
    layer.register_forward_hook(narrow)
    return layer


def nf4(compress_statistics=False, **settings):
    make = library("bitsandbytes").nn.LinearNF4
    return make(WIDTH, OUTPUTS, bias=False, compress_statistics=compress_statistics, **settings).to("cpu")


def llm_int8():
    return library("bitsandbytes").nn.Linear8bitLt(WIDTH, OUTPUTS, False, has_fp16_weights=False, threshold=6.0)


def torchao_float8():
    torchao = library("torchao.quantization")
    layer = linear()
    torchao.quantize_(layer, torchao.Float8WeightOnlyConfig())
    return layer


LAYERS = {
    "float8": (hooked_float8, WEIGHTS),
    "nf4": (nf4, NF4_BYTES),
    "nf4-double": (lambda: nf4(compress_statistics=True), DOUBLE_NF4_BYTES),
    "nf4-in-bfloat16": (lambda: nf4(quant_storage=torch.bfloat16), NF4_BYTES),
    "llm-int8": (llm_int8, WEIGHTS + 4 * OUTPUTS),
    "torchao": (torchao_float8, WEIGHTS + 4 * OUTPUTS),
}


def factory(kind: str = "float8"):
    make, _ = LAYERS[kind]
    return nn.Sequential(make()), (torch.randn(ROWS, WIDTH),)


def layer_case(kind, dtype="bfloat16"):
    return case_of(f"{__file__}:factory").but(options={"kind": kind}, dtype=dtype)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_quantised_layer_keeps_its_parameters_its_macs_and_its_bytes(kind):
    _, stored_bytes = LAYERS[kind]
    case = layer_case(kind)
    counts = counts_of(case, identify=True)
    assert (counts.params, counts.macs, counts.uncounted) == (WEIGHTS, ROWS * WEIGHTS, [])
    replay = replay_case(case)
    assert replay.bytes_of("weights") == stored_bytes
    assert bool(replay.unknown) == kind.startswith(("nf4", "llm"))

    workload = build(case)
    with torch.no_grad():
        # The first real count must leave the weights as they were for the call after it.
        ran = count_running(workload.call())
        assert (ran.params, ran.macs, ran.uncounted) == (WEIGHTS, ROWS * WEIGHTS, ())
        assert workload.held_bytes(inputs=False) == stored_bytes
        workload.call()()
    assert params_of(workload.module) == WEIGHTS


def test_float32_does_not_widen_and_an_8_bit_layer_keeps_its_scales_after_a_call():
    workload = build(layer_case("llm-int8", "float32"))
    workload.call()()
    assert workload.held_bytes(inputs=False) == WEIGHTS + 4 * OUTPUTS


def test_layers_that_are_cast_for_their_calls_are_wide_one_at_a_time():
    layers = nn.Sequential(*(each for _ in range(4) for each in (hooked_float8(), nn.AdaptiveAvgPool1d(WIDTH))))
    features = torch.randn(1, WIDTH, dtype=torch.bfloat16)
    with torch.no_grad():
        steady = inspect_first_calls(lambda: layers(features), layers, 4 * WEIGHTS, most_calls=3)
    # Beside the four stored weights there is one in bfloat16.
    assert steady.peak_memory_mb * 1e6 == pytest.approx(6 * WEIGHTS, rel=0.25)


def test_a_kernels_scales_keep_their_type_and_are_no_parameters():
    layer = linear().to(torch.float8_e4m3fn)
    layer.weight_scale = nn.Parameter(torch.ones(OUTPUTS))
    model = nn.Sequential(layer, nn.LayerNorm(OUTPUTS, dtype=torch.bfloat16))
    cast_unquantised(model, torch.float16)
    types = [weight.dtype for weight in model.parameters()]
    assert types == [torch.float8_e4m3fn, torch.float32, torch.float16, torch.float16]
    assert params_of(model) == WEIGHTS + 2 * OUTPUTS


def test_packed_buffers_count_as_the_weights_that_they_hold():
    layer = nn.Module()
    layer.in_features, layer.out_features = WIDTH, OUTPUTS
    layer.register_buffer("qweight", torch.zeros(WIDTH, OUTPUTS // 8, dtype=torch.int32))
    layer.register_buffer("scales", torch.ones(WIDTH // 128, OUTPUTS, dtype=torch.float16))
    assert params_of(layer) == WEIGHTS


# The inputs and outputs of the linear layers in the two blocks of the tiny language model.
LANGUAGE_LAYERS = 2 * [(48, 48), (48, 24), (48, 24), (48, 48), (48, 80), (48, 80), (80, 48)]
HEAD = (48, 50)


@pytest.fixture(scope="module")
def hub_case(tmp_path_factory):
    def with_settings(settings):
        folder = tmp_path_factory.mktemp("hub")
        name = tiny_hub.qwen(folder)
        file = Path(folder, "config.json")
        if settings is not None:
            file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": settings}))
        return case_of(name, frames=2, size=56).but(dtype="float16")

    return with_settings


@pytest.fixture(scope="module")
def unquantised(hub_case):
    case = hub_case(None)
    return counts_of(case), build_shapes(case).held_bytes(inputs=False)


@pytest.mark.parametrize(
    ("settings", "layers", "stored_bytes"),
    [
        (
            {"quant_method": "awq", "bits": 4, "group_size": 16, "modules_to_not_convert": ["visual"]},
            LANGUAGE_LAYERS,
            lambda inputs, outputs: inputs * outputs * (0.5 + 2.5 / 16),
        ),
        (
            {"quant_method": "gptq", "bits": 8, "group_size": -1},
            LANGUAGE_LAYERS,
            lambda inputs, outputs: inputs * outputs + 3 * outputs + 4 * inputs,
        ),
        (
            {"quant_method": "fp8", "modules_to_not_convert": ["lm_head", "model.visual.*", "model.layers.1"]},
            LANGUAGE_LAYERS[:7],
            lambda inputs, outputs: inputs * outputs + 4,
        ),
        (
            {"quant_method": "bitsandbytes", "load_in_8bit": True, "llm_int8_skip_modules": ["visual"]},
            [*LANGUAGE_LAYERS, HEAD],
            lambda inputs, outputs: inputs * outputs + 4 * outputs,
        ),
        (
            {"load_in_4bit": True, "llm_int8_skip_modules": ["visual", "lm_head"]},
            LANGUAGE_LAYERS,
            lambda inputs, outputs: inputs * outputs * (0.5 + 4 / 64) + 64,
        ),
    ],
    ids=["awq", "gptq", "fp8", "llm-int8", "nf4"],
)
def test_a_configs_method_sets_the_bytes_and_no_count(hub_case, unquantised, settings, layers, stored_bytes):
    plain, plain_bytes = unquantised
    case = hub_case(settings)
    counts = counts_of(case)
    assert (counts.params, counts.macs, counts.uncounted) == (plain.params, plain.macs, [])
    saved_bytes = sum(2 * inputs * outputs - stored_bytes(inputs, outputs) for inputs, outputs in layers)
    assert build_shapes(case).held_bytes(inputs=False) == plain_bytes - saved_bytes
    with pytest.raises(UnsupportedError, match="quantization_config"):
        build(case)


def test_an_unknown_method_keeps_its_counts_and_gets_no_estimate(hub_case, unquantised):
    plain, _ = unquantised
    case = hub_case({"quant_method": "hqq"})
    counts = counts_of(case)
    assert (counts.params, counts.macs, counts.estimated_memory_mb) == (plain.params, plain.macs, None)
    estimated = estimate_case(case, gpus_named(["t4"]))
    assert estimated.estimates[0].fits is None
    assert "hqq" in estimated.doubts["estimates"]
