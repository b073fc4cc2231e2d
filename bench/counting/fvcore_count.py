"""A second, independent count of macs, by the library fvcore.

fvcore traces a call with TorchScript, and has a "handle" that counts each kind of operator. The "stock" count uses
the handles that fvcore ships. The "completed" count adds ours, for operators that fvcore misses or counts wrongly.
"""

import warnings
from collections import Counter
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from framecost.bench.records.measurements import FvcoreCount
from framecost.bench.workload.call import Call, FlatCallModule
from framecost.bench.workload.holdings import restoring_state, uncompiled

# fvcore scripts its loss functions on import, which torch now warns about.
with warnings.catch_warnings(action="ignore"):
    from fvcore.nn import FlopCountAnalysis
    from fvcore.nn.flop_count import _DEFAULT_SUPPORTED_OPS
    from fvcore.nn.jit_handles import get_shape

# A handle is given an operator's inputs and outputs, as values of the traced graph, and returns its macs.
Handle = Callable[[list[Any], list[Any]], Any]


def _product(left: int) -> Handle:
    """Make the handle of a matrix product whose left factor is the input at position `left`."""
    return lambda inputs, outputs: prod(get_shape(outputs[0])) * get_shape(inputs[left])[-1]


def _convolution(inputs: list[Any], outputs: list[Any]) -> Any:
    """Count a convolution that is not transposed: one filter for each element of its output. Input 1 is the weight."""
    return prod(get_shape(outputs[0])) * prod(get_shape(inputs[1])[1:])


def _attention(inputs: list[Any], outputs: list[Any]) -> Any:
    """Count attention's scores and weighted sums."""
    query = get_shape(inputs[0])
    key = get_shape(inputs[1])
    result = get_shape(outputs[0])
    return prod(result[:-1]) * key[-2] * (query[-1] + result[-1])


def _recurrent(inputs: list[Any], outputs: list[Any]) -> Any:
    """Count a recurrent layer, which applies each of its weight matrices once for each step."""
    # The weights are the last list among the inputs. An LSTM's state is an earlier list.
    *_, weights = (value for value in inputs if value.node().kind() == "prim::ListConstruct")
    shapes = [get_shape(weight) for weight in weights.node().inputs()]
    return prod(get_shape(inputs[0])[:-1]) * sum(prod(shape) for shape in shapes if len(shape) == 2)


def _recurrent_cell(inputs: list[Any], outputs: list[Any]) -> Any:
    """Count one step of a recurrent cell, whose inputs are the features, the state, and then a weight for each."""
    batch = get_shape(inputs[0])[0]
    input_weights = prod(get_shape(inputs[2]))
    state_weights = prod(get_shape(inputs[3]))
    return batch * (input_weights + state_weights)


def _einsum(inputs: list[Any], outputs: list[Any]) -> Any:
    """Count an einsum exactly. Input 0 is its equation, and input 1 is the list of its operands.

    Stock fvcore parses NumPy's printed estimate, which is rounded to four digits, and counts a mere transpose as work.
    """
    operands = [torch.empty(get_shape(value), device="meta") for value in inputs[1].node().inputs()]
    with FlopCounterMode(display=False) as counter:
        torch.einsum(inputs[0].toIValue(), *operands)
    # torch counts two floating-point operations for each mac.
    return counter.get_total_flops() // 2


# The convolutions and matrix products for which fvcore ships a handle.
_STOCK_MAC_OPERATORS = [
    f"aten::{name}" for name in ("addmm", "bmm", "_convolution", "einsum", "matmul", "mm", "linear")
]
_OUR_HANDLES: dict[str, Handle] = {
    **dict.fromkeys(["aten::matmul", "aten::mv", "aten::dot"], _product(left=0)),
    **dict.fromkeys(["aten::baddbmm", "aten::addmv"], _product(left=1)),
    **dict.fromkeys(["aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu"], _recurrent),
    **dict.fromkeys(
        ["aten::lstm_cell", "aten::gru_cell", "aten::rnn_tanh_cell", "aten::rnn_relu_cell"], _recurrent_cell
    ),
    "aten::einsum": _einsum,
    "aten::_convolution_mode": _convolution,
    "torchvision::deform_conv2d": _convolution,
    "aten::scaled_dot_product_attention": _attention,
}


def _stock_and_completed_handle(operator: str) -> Handle:
    """Make a handle that gives an operator's stock and completed counts at once. Two traces would be slower."""

    def macs_by(handle: Handle | None, inputs: list[Any], outputs: list[Any]) -> int:
        if handle is None:
            return 0
        counted = handle(inputs, outputs)
        return int(counted.total() if isinstance(counted, Counter) else counted)

    def handle(inputs: list[Any], outputs: list[Any]) -> Counter[str]:
        stock = _DEFAULT_SUPPORTED_OPS.get(operator)
        completed = macs_by(_OUR_HANDLES.get(operator, stock), inputs, outputs)
        try:
            stock_macs = macs_by(stock, inputs, outputs)
        except (AssertionError, IndexError):
            # fvcore's handle for matmul fails on vectors.
            stock_macs = 0
        return Counter({f"completed {operator}": completed, f"stock {operator}": stock_macs})

    return handle


def count_with_fvcore(call: Call) -> FvcoreCount:
    """Trace the call, and return its macs by stock and by completed fvcore, with the operators on which they differ."""
    mac_operators = sorted({*_STOCK_MAC_OPERATORS, *_OUR_HANDLES})
    # The tracer needs a module that takes and returns only tensors, which FlatCallModule makes of the call.
    analysis = FlopCountAnalysis(FlatCallModule(call), tuple(call.tensors()))
    analysis.set_op_handle(**{operator: _stock_and_completed_handle(operator) for operator in mac_operators})
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False).tracer_warnings("none")
    # Users run fvcore with gradients on. torch's attention layers then run as separate operators, which fvcore can
    # count. This trace has gradients off, so their fused "fast path" is switched off by hand.
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        # The module is put back as it was afterwards, apart from in-place writes to its tensors, which only
        # `restore_values` would undo. Any compiled part of it runs eagerly.
        with restoring_state(call.module, restore_values=False), uncompiled(), torch.no_grad():
            counts = analysis.by_operator()
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
    stock = sum(counts[f"stock {operator}"] for operator in mac_operators)
    misses = [name for name in mac_operators if counts[f"stock {name}"] != counts[f"completed {name}"]]
    return FvcoreCount(
        fvcore_macs=sum(counts[f"completed {operator}"] for operator in mac_operators),
        # fvcore's total includes work other than macs, such as norms. It also holds both the stock and the completed
        # count of each operator with macs, so the stock count is subtracted.
        fvcore_total=int(counts.total()) - stock,
        stock_fvcore_macs=stock,
        stock_fvcore_misses=misses,
    )
