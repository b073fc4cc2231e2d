"""Count the parameters and macs of an ONNX graph."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from framecost.bench.records.measurements import Counts
from framecost.errors import UnsupportedError
from framecost.models.outside.onnx_file import KIND_NOTE, inputs_of, read_graph, stored_precision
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
# Any other operator up to this set is known to hold no product.
_LAST_REVIEWED_OPSET = 24
_WEIGHT_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["Conv", "ConvTranspose", "BatchNormalization", "InstanceNormalization"], (1, 2)),
    **dict.fromkeys(["LayerNormalization", "GroupNormalization", "RMSNormalization", "PRelu"], (1, 2)),
    **dict.fromkeys(["MatMul", "MatMulInteger", "ConvInteger"], (0, 1)),
    **dict.fromkeys(["QLinearConv", "QLinearMatMul"], (3, 8)),
    **dict.fromkeys(_RECURRENT, (1, 2, 3, 7)),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear", "Resize", "Pad", "Clip", "Reshape"], ()),
    "Gemm": (0, 1, 2),
}
_PASS_A_WEIGHT_ON = ("QuantizeLinear", "DequantizeLinear", "Cast", "Transpose", "Identity", "Reshape")
_FEW_CONSTANTS, _MASKED = 4, -50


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


def _has_no_products(operator: str) -> bool:
    definitions = library("onnx").defs
    return operator not in _HIDE_PRODUCTS and bool(definitions.has(operator, _LAST_REVIEWED_OPSET, ""))


def _is_mask(weight: Any) -> bool:
    """Whether it holds only zeros and one large negative number."""
    values = set() if weight.external_data else set(np.unique(library("onnx").numpy_helper.to_array(weight))[:3])
    return len(values) == 2 and max(values) == 0 and min(values) <= _MASKED


def _parameters(graph: Any) -> int | None:
    """The elements of the stored weights, or None if a stored tensor may be a weight or a constant."""
    kinds = library("onnx").TensorProto
    stored = {weight.name: weight for weight in graph.initializer}
    stored |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    noted = {e.name: note.value for e in graph.value_info for note in e.metadata_props if note.key == KIND_NOTE}
    origin, roles = {name: name for name in stored}, dict[str, set[bool | None]]()
    products = {node.output[0] for node in graph.node if node.op_type in _FORMULAS}
    for node in graph.node:
        if node.op_type in _PASS_A_WEIGHT_ON and node.input[0] in origin:
            origin[node.output[0]] = origin[node.input[0]]
        for at, name in enumerate(node.input):
            if name in origin and not (at == 0 and node.op_type in _PASS_A_WEIGHT_ON):
                is_bias = (
                    node.op_type == "Add" and len(stored[origin[name]].dims) == 1 and bool(products & set(node.input))
                )
                # An operator's other inputs are its settings, statistics or first state.
                role = at in _WEIGHT_INPUTS[node.op_type] if node.op_type in _WEIGHT_INPUTS else is_bias or None
                roles.setdefault(origin[name], set()).add(role)
    total, indices = 0, (kinds.INT64, kinds.INT32, kinds.BOOL)
    for name, weight in stored.items():
        size, own = prod(weight.dims), roles.get(name, {False})
        if name in noted or True in own or name.endswith((".weight", ".bias")):
            total += size if noted.get(name, "PARAMETER") == "PARAMETER" else 0
        elif None in own and size > _FEW_CONSTANTS and weight.data_type not in indices and not _is_mask(weight):
            return None
    return total


def _require_channels_fit(node: Any, shapes: Mapping[str, Sequence[int]]) -> None:
    """Refuse a convolution that gets the wrong channels, which ONNX's inference of shapes does not check."""
    if node.op_type == "Conv" and node.input[0] in shapes:
        groups = next((attribute.i for attribute in node.attribute if attribute.name == "group"), 1)
        if (given := shapes[node.input[0]][1]) != (wanted := shapes[node.input[1]][1] * groups):
            raise UnsupportedError(
                f"A convolution of its graph takes {wanted} channels, and gets {given}. Correct --layout."
            )


def count_graph(path: Path, input_shapes: Shapes) -> Counts:
    """Count an ONNX file. Its macs are unknown, and no lower bound, if an operator that may multiply has no formula."""
    params = _parameters((model := read_graph(path)).graph)
    graph = _with_shapes(model, input_shapes)
    typed = ((each.name, each.type.tensor_type) for each in (*graph.input, *graph.value_info, *graph.output))
    shapes = {
        name: [axis.dim_value for axis in tensor.shape.dim]
        for name, tensor in typed
        if tensor.HasField("shape") and all(axis.HasField("dim_value") for axis in tensor.shape.dim)
    } | {weight.name: list(weight.dims) for weight in graph.initializer}
    macs, unknown = 0, set()
    for node in graph.node:
        if node.domain not in ("", "ai.onnx") or not _has_no_products(node.op_type):
            unknown.add(node.op_type)
        elif node.op_type in _FORMULAS:
            positions, formula = _FORMULAS[node.op_type]
            names = [*(node.input[at] for at in positions), *([] if node.op_type in _RECURRENT else node.output[:1])]
            if all(name in shapes for name in names):
                _require_channels_fit(node, shapes)
                macs += formula([shapes[name] for name in names])
            else:
                unknown.add(f"{node.op_type} on shapes that the graph leaves open")
    counts = Counts(params=params, counted_by="graph", own_inputs=list(map(list, input_shapes)))
    doubts = []
    if unknown:
        doubts.append(f"Its macs are unknown, as its graph holds {', '.join(sorted(unknown))}.")
    if params is None:
        doubts.append("Its parameters are unknown, as its graph does not tell weights from constants.")
    if (precision := stored_precision(graph)) not in ("float32", "int8"):
        doubts.append(f"Its file stores most weights as {precision}, whatever dtype the row states.")
    return counts.but(macs=None if unknown else macs, doubts={"counts": " ".join(doubts)} if doubts else {})
