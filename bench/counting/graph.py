"""Count the parameters and macs of an ONNX graph."""

from collections.abc import Callable, Sequence
from math import prod
from pathlib import Path
from typing import Any

from framecost.bench.records.measurements import Counts
from framecost.errors import UnsupportedError
from framecost.models.outside.onnx_file import inputs_of, read_graph, stored_precision
from framecost.models.outside.zoos import library

Shapes = Sequence[Sequence[int]]
# For each operator: which of its inputs matter, and its macs from their shapes and from its first output's.
_FORMULAS: dict[str, tuple[tuple[int, ...], Callable[[Shapes], int]]] = {
    **dict.fromkeys(["Conv", "ConvInteger", "DeformConv"], ((1,), lambda s: prod(s[0][1:]) * prod(s[1]))),
    "QLinearConv": ((3,), lambda s: prod(s[0][1:]) * prod(s[1])),
    "ConvTranspose": ((0, 1), lambda s: prod(s[0]) * prod(s[1][1:])),
    **dict.fromkeys(["MatMul", "MatMulInteger", "QLinearMatMul"], ((0,), lambda s: s[0][-1] * prod(s[1]))),
    "Gemm": ((0,), lambda s: prod(s[0]) * s[1][1]),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], ((0, 1, 2), lambda s: prod(s[0][:2]) * (prod(s[1]) + prod(s[2])))),
}
_RECURRENT = ("LSTM", "GRU", "RNN")
_HIDE_PRODUCTS = {"Attention", "Einsum", "If", "Loop", "Scan", "SequenceMap", "DFT", "STFT", "Det", "AffineGrid"}
_QUANTISERS = ("QuantizeLinear", "DequantizeLinear")


def _with_shapes(model: Any, shapes: Shapes) -> Any:
    """The graph with the shape of every tensor that follows from those of its inputs."""
    for declared, shape in zip(inputs_of(model.graph), shapes, strict=True):
        for axis, length in zip(declared.type.tensor_type.shape.dim, shape, strict=True):
            if axis.dim_value not in (0, -1, length):
                raise UnsupportedError(
                    f"Its input {declared.name} has an axis fixed at {axis.dim_value}, and cannot take {list(shape)}. "
                    "Export it at that shape, or with the axis left open."
                )
            axis.dim_value = length
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    inlined = library("onnx.inliner").inline_local_functions(model) if model.functions else model
    return library("onnx").shape_inference.infer_shapes(inlined, data_prop=True).graph


def _parameters(graph: Any) -> int:
    """The elements of the stored tensors, without shapes, indices, single numbers and a quantiser's scales."""
    kinds = library("onnx").TensorProto
    stored = {weight.name: weight for weight in graph.initializer}
    stored |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    scales = {name for node in graph.node if node.op_type in _QUANTISERS for name in node.input[1:]}
    weights = (
        each for name, each in stored.items() if name not in scales and each.data_type not in (kinds.INT64, kinds.BOOL)
    )
    return sum(prod(weight.dims) for weight in weights if weight.dims)


def count_graph(path: Path, input_shapes: Shapes) -> Counts:
    """Macs are unknown, and not a lower bound, if any operator that may multiply cannot be counted."""
    graph = _with_shapes(read_graph(path), input_shapes)
    typed = ((each.name, each.type.tensor_type) for each in (*graph.input, *graph.value_info, *graph.output))
    shapes = {
        name: [axis.dim_value for axis in tensor.shape.dim]
        for name, tensor in typed
        if tensor.HasField("shape") and all(axis.HasField("dim_value") for axis in tensor.shape.dim)
    } | {weight.name: list(weight.dims) for weight in graph.initializer}
    macs, unknown = 0, set()
    for node in graph.node:
        if node.domain not in ("", "ai.onnx") or node.op_type in _HIDE_PRODUCTS:
            unknown.add(node.op_type)
        elif node.op_type in _FORMULAS:
            positions, formula = _FORMULAS[node.op_type]
            names = [*(node.input[at] for at in positions), *([] if node.op_type in _RECURRENT else node.output[:1])]
            if all(name in shapes for name in names):
                macs += formula([shapes[name] for name in names])
            else:
                unknown.add(f"{node.op_type} on shapes that the graph leaves open")
    counts = Counts(params=_parameters(graph), counted_by="graph", own_inputs=list(map(list, input_shapes)))
    doubts = [f"Its macs are unknown, as its graph holds {', '.join(sorted(unknown))}."] * bool(unknown)
    if (precision := stored_precision(graph)) not in ("float32", "int8"):
        doubts.append(f"Its file stores most weights as {precision}, whatever dtype the row states.")
    return counts.but(macs=None if unknown else macs, doubts={"counts": " ".join(doubts)} if doubts else {})
