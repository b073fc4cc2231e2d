"""The operators of quantised layers: their macs, their scratch space, and running such layers on shapes alone.

Scratch space is memory that an operator allocates and frees again before it returns. A fake tensor has a shape and a
dtype, but no values. An operator's `arguments` are given by their names in its schema.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from framecost.bench.workload.stored_weights import bitsandbytes_layers
from framecost.models.outside.quantised_layer import PRODUCT as STAND_IN_PRODUCT

# These operators multiply an input, which is their first argument, by a quantised weight.
QUANTISED_PRODUCTS = (
    "aten::_weight_int8pack_mm",
    "aten::_weight_int4pack_mm",
    "aten::_weight_int4pack_mm_for_cpu",
    "aten::_int_mm",
    "aten::_scaled_mm",
    "aten::_scaled_mm_v2",
    "bitsandbytes::gemm_4bit",
    "bitsandbytes::gemv_4bit",
    "bitsandbytes::int8_linear_matmul",
    "bitsandbytes::int8_scaled_mm",
    "bitsandbytes::int8_mixed_scaled_mm",
    # This is framecost's own operator, with which a layer that has no values stands in for a quantised one.
    STAND_IN_PRODUCT,
)
# The names of bitsandbytes' operators that only quantise or dequantise, and so have no macs, all hold this.
_CONVERSION_WORD = "quant"
# For up to this many rows of input, bitsandbytes' CUDA kernel never makes a dequantised copy of a 4-bit weight. For
# more rows that depends on the GPU, and the copy is assumed.
_MOST_FUSED_ROWS = 4
_INT32_BYTES = 4


def product_macs(arguments: dict[str, Any], result: Any) -> int:
    """The macs of a quantised product. Each element of the result is a dot product along the input's last axis."""
    features = next(iter(arguments.values()))
    # int8_mixed_scaled_mm also returns the input's columns that were too large to quantise.
    output = result if isinstance(result, Tensor) else result[0]
    return int(output.numel() * features.shape[-1])


def only_converts(operator: str) -> bool:
    """Whether this is an operator with which bitsandbytes quantises or dequantises a tensor."""
    return operator.startswith("bitsandbytes::") and _CONVERSION_WORD in operator


def cuda_scratch(name: str, arguments: dict[str, Any], result: Any) -> int:
    """The scratch space of a quantised product on CUDA. It is 0 for any other operator."""
    if name == STAND_IN_PRODUCT:
        # The stand-in layer works out its scratch space itself, and passes it to the operator.
        return int(arguments["scratch_bytes"])
    if name == "bitsandbytes::int8_scaled_mm":
        # The sums are first stored as integers.
        return int(result.numel() * _INT32_BYTES)
    if name == "bitsandbytes::gemm_4bit" and prod(result.shape[:-1]) > _MOST_FUSED_ROWS:
        # "shapeB" is the shape of the unpacked weight.
        return int(prod(arguments["shapeB"]) * result.element_size())
    return 0


def cpu_product_scratch(name: str, arguments: dict[str, Any], result: Any) -> int:
    """The same on the CPU, where bitsandbytes has a kernel for 4-bit weights only with AVX-512's bfloat16."""
    if name == "bitsandbytes::gemm_4bit" and torch.cpu._is_avx512_bf16_supported():
        return 0
    return cuda_scratch(name, arguments, result)


def prepare_bitsandbytes(module: nn.Module, fake: Callable[[Tensor], Tensor]) -> None:
    """Let bitsandbytes' layers run without values. The caller must restore the module afterwards.

    `fake` makes the fake tensor that stands for a real one.
    """
    for layer in bitsandbytes_layers(module):
        # On some CPUs a 4-bit layer's first call rearranges its weight, which no later call and no GPU does.
        vars(layer)["support_avx512bf16_for_cpu"] = False
        # An 8-bit layer picks the columns above this threshold by their values. They change none of its macs.
        if hasattr(vars(layer).get("state"), "threshold"):
            vars(layer)["state"].threshold = 0.0
        # A layer overwrites its bias with a cast copy, and a real tensor cannot take a fake one's data.
        if (bias := layer._parameters.get("bias")) is not None:
            layer._parameters["bias"] = fake(bias)  # type: ignore[assignment]


def _cast_layer(layer: nn.Module, stored: dict[str, Any], convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """Convert a layer's parameters. One that returns to its type in `stored` is that tensor again, with no copy."""
    for name, original in stored.items():
        if original is not None:
            converted = convert(getattr(layer, name))
            is_as_stored = converted.dtype == original.dtype and converted.device == original.device
            layer._parameters[name] = original if is_as_stored else converted  # type: ignore[assignment]
    return layer


def prepare_layerwise_casting(module: nn.Module) -> None:
    """Let a layer in float8 be cast for its call and back, as diffusers' hooks do. The caller must restore the module.

    `Module.to` goes through `_apply`, whose own code cannot replace a fake parameter.
    """
    for layer in module.modules():
        weight = dict(layer._parameters.items()).get("weight")
        is_float8 = weight is not None and weight.is_floating_point() and weight.element_size() == 1
        if is_float8 and not layer._modules:
            vars(layer)["_apply"] = partial(_cast_layer, layer, dict(layer._parameters))
