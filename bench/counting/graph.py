"""Count the parameters and macs of an ONNX graph.

`library(name)` imports an optional package when it is first needed. A "stored" tensor is one whose values are in the
file: an initializer, or the value of a Constant node. Positions of inputs follow ONNX's specification of each operator.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from framecost.bench.records.measurements import Counts
from framecost.errors import UnsupportedError
from framecost.models.outside.onnx_file import KIND_NOTE, inputs_of, read_graph, stored_precision
from framecost.models.outside.zoos import library

Shapes = Sequence[Sequence[int]]


class _Formula(NamedTuple):
    """How to count an operator. `macs` is given the shapes of the `inputs` at these positions, in this order."""

    inputs: tuple[int, ...]
    macs: Callable[..., int]
    # Whether `macs` is also given the shape of the first output, as its last argument.
    reads_output: bool = True


def _convolution(weight: Sequence[int], output: Sequence[int]) -> int:
    return prod(weight[1:]) * prod(output)


def _transposed_convolution(data: Sequence[int], weight: Sequence[int], output: Sequence[int]) -> int:
    return prod(data) * prod(weight[1:])


def _matmul(left: Sequence[int], output: Sequence[int]) -> int:
    return left[-1] * prod(output)


def _gemm(left: Sequence[int], output: Sequence[int]) -> int:
    """Count a general matrix product, whose left factor may be transposed.

    Each column of the output takes one mac for each element of the left factor, whichever way that factor is stored.
    """
    return prod(left) * output[1]


def _recurrent(sequence: Sequence[int], input_weights: Sequence[int], state_weights: Sequence[int]) -> int:
    """Count a recurrent layer. The first two axes of its sequence are the steps and the batch."""
    return prod(sequence[:2]) * (prod(input_weights) + prod(state_weights))


_RECURRENT = ("LSTM", "GRU", "RNN")
# A convolution's weight is input 1, or input 3 in the quantised form. A product's left factor is input 0. A recurrent
# layer's first three inputs are its sequence and its two weights.
_FORMULAS: dict[str, _Formula] = {
    **dict.fromkeys(["Conv", "ConvInteger", "DeformConv"], _Formula((1,), _convolution)),
    "QLinearConv": _Formula((3,), _convolution),
    "ConvTranspose": _Formula((0, 1), _transposed_convolution),
    **dict.fromkeys(["MatMul", "MatMulInteger", "QLinearMatMul"], _Formula((0,), _matmul)),
    "Gemm": _Formula((0,), _gemm),
    **dict.fromkeys(_RECURRENT, _Formula((0, 1, 2), _recurrent, reads_output=False)),
}
# These operators may hold macs, or a subgraph with macs, and have no formula.
_UNCOUNTABLE = {"Attention", "Einsum", "If", "Loop", "Scan", "SequenceMap", "DFT", "STFT", "Det", "AffineGrid"}
# Every standard operator up to this version of ONNX's operator set either is listed above or has no macs.
_LAST_REVIEWED_OPSET = 24
# For each operator, the positions of the inputs that are learnt weights or biases if they are stored. Its other stored
# inputs are settings, statistics, or the initial state of a recurrent layer.
_WEIGHT_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["Conv", "ConvTranspose", "BatchNormalization", "InstanceNormalization"], (1, 2)),
    **dict.fromkeys(["LayerNormalization", "GroupNormalization", "RMSNormalization", "PRelu"], (1, 2)),
    **dict.fromkeys(["MatMul", "MatMulInteger", "ConvInteger"], (0, 1)),
    **dict.fromkeys(["QLinearConv", "QLinearMatMul"], (3, 8)),
    **dict.fromkeys(_RECURRENT, (1, 2, 3, 7)),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear", "Resize", "Pad", "Clip", "Reshape"], ()),
    "Gemm": (0, 1, 2),
}
# The output of these operators is their first input in another type or shape, so a weight is still that weight.
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "Cast", "Transpose", "Identity", "Reshape")
# A stored tensor of unknown use is taken for a constant, such as a mean for each colour, if it is no larger than this.
_MOST_ELEMENTS_OF_A_CONSTANT = 4
# An attention mask adds this number, or a lower one, to the scores that it hides.
_MASK_THRESHOLD = -50

# What an operator uses a stored tensor as.
_Role = Literal["weight", "constant", "unknown"]


def _with_shapes(model: Any, shapes: Shapes) -> Any:
    """Give the model's inputs these shapes, and return its graph with every shape that follows from them."""
    # An axis that the file leaves open has a length of 0 or -1. `inputs_of` lists the inputs that a caller must give.
    for declared, shape in zip(inputs_of(model.graph), shapes, strict=True):
        for axis, length in zip(declared.type.tensor_type.shape.dim, shape, strict=True):
            if axis.dim_value not in (0, -1, length):
                raise UnsupportedError(
                    f"Its input {declared.name} has an axis fixed at {axis.dim_value}, and cannot take {list(shape)}. "
                    "Export it at that shape, or with the axis left open."
                )
            axis.dim_value = length
    # The shapes that the file states for other tensors may be for other inputs, so they are inferred afresh.
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    inlined = library("onnx.inliner").inline_local_functions(model) if model.functions else model
    return library("onnx").shape_inference.infer_shapes(inlined, data_prop=True).graph


def _known_shapes(graph: Any) -> dict[str, list[int]]:
    """Map each tensor's name to its shape, if all its axes have a known length."""
    shapes = {}
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor_type = value.type.tensor_type
        if tensor_type.HasField("shape") and all(axis.HasField("dim_value") for axis in tensor_type.shape.dim):
            shapes[value.name] = [axis.dim_value for axis in tensor_type.shape.dim]
    for weight in graph.initializer:
        shapes[weight.name] = list(weight.dims)
    return shapes


def _is_countable(node: Any) -> bool:
    """Whether the node is a standard operator that has a formula or is known to have no macs."""
    if node.domain not in ("", "ai.onnx") or node.op_type in _UNCOUNTABLE:
        return False
    return bool(library("onnx").defs.has(node.op_type, _LAST_REVIEWED_OPSET, ""))


def _is_mask(tensor: Any) -> bool:
    """Whether a stored tensor is an attention mask, which holds only zeros and one large negative number."""
    if tensor.external_data:
        return False
    values = np.unique(library("onnx").numpy_helper.to_array(tensor))
    return bool(len(values) == 2 and values[1] == 0 and values[0] <= _MASK_THRESHOLD)


def _roles(graph: Any, stored: Mapping[str, Any]) -> dict[str, set[_Role]]:
    """Find what the graph's operators use each stored tensor as."""
    # This maps a tensor's name to the stored tensor that it is, or that it was converted from.
    source_of = {name: name for name in stored}
    product_outputs = {node.output[0] for node in graph.node if node.op_type in _FORMULAS}
    roles: dict[str, set[_Role]] = {name: set() for name in stored}
    for node in graph.node:
        is_conversion = node.op_type in _CONVERSIONS
        if is_conversion and node.input[0] in source_of:
            source_of[node.output[0]] = source_of[node.input[0]]
        for position, name in enumerate(node.input):
            if name not in source_of or (is_conversion and position == 0):
                continue
            source = source_of[name]
            if node.op_type in _WEIGHT_INPUTS:
                roles[source].add("weight" if position in _WEIGHT_INPUTS[node.op_type] else "constant")
            elif node.op_type == "Add" and len(stored[source].dims) == 1 and not product_outputs.isdisjoint(node.input):
                # A vector that is added to the result of a product is a bias.
                roles[source].add("weight")
            else:
                roles[source].add("unknown")
    return roles


def _exported_kinds(graph: Any) -> dict[str, str]:
    """Read what torch's exporter noted that each tensor was in the module, such as "PARAMETER" or "BUFFER"."""
    kinds = {}
    for value in graph.value_info:
        for note in value.metadata_props:
            # KIND_NOTE is the key of the metadata in which the exporter writes that kind.
            if note.key == KIND_NOTE:
                kinds[value.name] = note.value
    return kinds


def _could_be_a_weight(tensor: Any) -> bool:
    """Whether a stored tensor of unknown use may be learnt. Indices, masks and very small tensors are not."""
    types = library("onnx").TensorProto
    if prod(tensor.dims) <= _MOST_ELEMENTS_OF_A_CONSTANT or tensor.data_type in (types.INT64, types.INT32, types.BOOL):
        return False
    return not _is_mask(tensor)


def _parameters(graph: Any) -> int | None:
    """Count the elements of the stored weights. Return None if it is unclear whether some tensor is a weight."""
    stored = {weight.name: weight for weight in graph.initializer}
    stored |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    exported_kinds = _exported_kinds(graph)
    roles = _roles(graph, stored)
    total = 0
    for name, tensor in stored.items():
        if name in exported_kinds:
            if exported_kinds[name] == "PARAMETER":
                total += prod(tensor.dims)
        elif "weight" in roles[name] or name.endswith((".weight", ".bias")):
            total += prod(tensor.dims)
        elif "unknown" in roles[name] and _could_be_a_weight(tensor):
            return None
    return total


def _require_channels_fit(node: Any, shapes: Mapping[str, Sequence[int]]) -> None:
    """Refuse a convolution that gets the wrong channels, which ONNX's inference of shapes does not check."""
    if node.op_type != "Conv" or node.input[0] not in shapes:
        return
    groups = next((attribute.i for attribute in node.attribute if attribute.name == "group"), 1)
    given = shapes[node.input[0]][1]
    wanted = shapes[node.input[1]][1] * groups
    if given != wanted:
        raise UnsupportedError(
            f"A convolution of its graph takes {wanted} channels, and gets {given}. Correct --layout."
        )


def _macs(graph: Any) -> tuple[int, set[str]]:
    """Return the macs of the operators that can be counted, and the names of those that cannot."""
    shapes = _known_shapes(graph)
    macs = 0
    uncounted = set()
    for node in graph.node:
        if not _is_countable(node):
            uncounted.add(node.op_type)
        elif node.op_type in _FORMULAS:
            formula = _FORMULAS[node.op_type]
            tensor_names = [node.input[position] for position in formula.inputs]
            if formula.reads_output:
                tensor_names.append(node.output[0])
            if all(name in shapes for name in tensor_names):
                _require_channels_fit(node, shapes)
                macs += formula.macs(*(shapes[name] for name in tensor_names))
            else:
                uncounted.add(f"{node.op_type} on shapes that the graph leaves open")
    return macs, uncounted


def count_graph(path: Path, input_shapes: Shapes) -> Counts:
    """Count an ONNX file. If any operator cannot be counted, the macs are withheld, and no partial sum is given."""
    model = read_graph(path)
    params = _parameters(model.graph)
    graph = _with_shapes(model, input_shapes)
    macs, uncounted = _macs(graph)

    doubts = []
    if uncounted:
        doubts.append(f"Its macs are unknown, as its graph holds {', '.join(sorted(uncounted))}.")
    if params is None:
        doubts.append("Its parameters are unknown, as its graph does not tell weights from constants.")
    # This names the type of most of the weights in the file.
    precision = stored_precision(graph)
    if precision not in ("float32", "int8"):
        doubts.append(f"Its file stores most weights as {precision}, whatever dtype the row states.")
    # The row stores the shapes of the inputs in `own_inputs`. A doubt's key is the kind of figure that it is about.
    counts = Counts(params=params, counted_by="graph", own_inputs=[list(shape) for shape in input_shapes])
    return counts.but(macs=None if uncounted else macs, doubts={"counts": " ".join(doubts)} if doubts else {})
