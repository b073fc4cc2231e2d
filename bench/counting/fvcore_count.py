"""A second, independent count: fvcore's trace, completed with handles for what it misses."""

import warnings
from collections import Counter
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from framecost.bench.records.measurements import FvcoreCount
from framecost.bench.workload.call import Call, Flat
from framecost.bench.workload.holdings import restoring_state, uncompiled

# fvcore scripts its loss functions on import, which torch now warns about.
with warnings.catch_warnings(action="ignore"):
    from fvcore.nn import FlopCountAnalysis
    from fvcore.nn.flop_count import _DEFAULT_SUPPORTED_OPS
    from fvcore.nn.jit_handles import get_shape

Handle = Callable[[list[Any], list[Any]], Any]


def _product(left: int) -> Handle:
    return lambda inputs, outputs: prod(get_shape(outputs[0])) * get_shape(inputs[left])[-1]


def _same_convolution(inputs: list[Any], outputs: list[Any]) -> Any:
    return prod(get_shape(outputs[0])) * prod(get_shape(inputs[1])[1:])


def _attention(inputs: list[Any], outputs: list[Any]) -> Any:
    query, key, result = get_shape(inputs[0]), get_shape(inputs[1]), get_shape(outputs[0])
    return prod(result[:-1]) * key[-2] * (query[-1] + result[-1])


def _recurrent(inputs: list[Any], outputs: list[Any]) -> Any:
    *_, weights = (value for value in inputs if value.node().kind() == "prim::ListConstruct")
    shapes = [get_shape(weight) for weight in weights.node().inputs()]
    return prod(get_shape(inputs[0])[:-1]) * sum(prod(shape) for shape in shapes if len(shape) == 2)


def _cell(inputs: list[Any], outputs: list[Any]) -> Any:
    return get_shape(inputs[0])[0] * (prod(get_shape(inputs[2])) + prod(get_shape(inputs[3])))


def _einsum(inputs: list[Any], outputs: list[Any]) -> Any:
    """Count an einsum exactly. Stock fvcore parses NumPy's estimate, which has four digits and counts transposes."""
    operands = [torch.empty(get_shape(value), device="meta") for value in inputs[1].node().inputs()]
    with FlopCounterMode(display=False) as counter:
        torch.einsum(inputs[0].toIValue(), *operands)
    return counter.get_total_flops() // 2


_STOCK_ARITHMETIC = [f"aten::{op}" for op in ("addmm", "bmm", "_convolution", "einsum", "matmul", "mm", "linear")]
_COMPLETIONS: dict[str, Handle] = {
    **dict.fromkeys(["aten::matmul", "aten::mv", "aten::dot"], _product(0)),
    **dict.fromkeys(["aten::baddbmm", "aten::addmv"], _product(1)),
    **dict.fromkeys(["aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu"], _recurrent),
    **dict.fromkeys(["aten::lstm_cell", "aten::gru_cell", "aten::rnn_tanh_cell", "aten::rnn_relu_cell"], _cell),
    "aten::einsum": _einsum,
    "aten::_convolution_mode": _same_convolution,
    "torchvision::deform_conv2d": _same_convolution,
    "aten::scaled_dot_product_attention": _attention,
}


def _both_ways(operator: str) -> Handle:
    """A handle that counts as stock and as completed fvcore at once, since a second trace would double the time."""

    def run(handle: Handle | None, inputs: list[Any], outputs: list[Any]) -> int:
        counted = handle(inputs, outputs) if handle else 0
        return int(counted.total() if isinstance(counted, Counter) else counted)

    def handle(inputs: list[Any], outputs: list[Any]) -> Counter[str]:
        stock = _DEFAULT_SUPPORTED_OPS.get(operator)
        completed = run(_COMPLETIONS.get(operator, stock), inputs, outputs)
        try:
            uncompleted = run(stock, inputs, outputs)
        except (AssertionError, IndexError):  # stock matmul rejects vectors
            uncompleted = 0
        return Counter({f"completed {operator}": completed, f"stock {operator}": uncompleted})

    return handle


def count_with_fvcore(call: Call) -> FvcoreCount:
    arithmetic = sorted({*_STOCK_ARITHMETIC, *_COMPLETIONS})
    analysis = FlopCountAnalysis(Flat(call), tuple(call.tensors()))
    analysis.set_op_handle(**{operator: _both_ways(operator) for operator in arithmetic})
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False).tracer_warnings("none")
    # fvcore traces with gradients on, which keeps attention layers off their fused path.
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with restoring_state(call.module, restore_values=False), uncompiled(), torch.no_grad():
            counts = analysis.by_operator()
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
    stock = sum(counts[f"stock {operator}"] for operator in arithmetic)
    return FvcoreCount(
        fvcore_macs=sum(counts[f"completed {operator}"] for operator in arithmetic),
        fvcore_total=int(counts.total()) - stock,
        stock_fvcore_macs=stock,
        stock_fvcore_misses=[op for op in arithmetic if counts[f"stock {op}"] != counts[f"completed {op}"]],
    )
