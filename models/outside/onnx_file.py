"""An ONNX file as a model. Its graph says which inputs it takes."""

import inspect
import re
from collections import Counter
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framecost.errors import InputError, UnsupportedError
from framecost.models.entry import Entry
from framecost.models.outside.zoos import library
from framecost.models.parts.clips import Size, sides

_QUANTISED = re.compile("[Qq]uantize|QLinear|QGemm|Integer")


class OnnxFile(nn.Module):
    """Stands for the graph, which only another runtime can run."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def forward(self, *inputs: Tensor) -> Any:
        raise UnsupportedError("torch cannot run an ONNX file. Use count, table, run, gate, video or evaluate.")


def read_graph(path: Path) -> Any:
    """The model, without any weights that lie in files beside it."""
    onnx = library("onnx", "onnxruntime")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        beside = {
            each.value for weight in model.graph.initializer for each in weight.external_data if each.key == "location"
        }
        # Opening a file makes it a part of the model's fingerprint.
        for name in beside:
            (path.parent / name).open("rb").close()
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its path.") from None
    except library("google.protobuf.message").DecodeError:
        model = None
    if model is None or not model.graph.output:
        raise InputError(f"{path} is damaged, or no ONNX model. Export or copy it again.")
    return model


def remove_notes(path: Path) -> None:
    """Clear a file's comments, in which the exporter quotes the source of each operator, with its path."""

    def clear(part: Any) -> None:
        for field in part.DESCRIPTOR.fields:
            if field.name in ("doc_string", "metadata_props"):
                part.ClearField(field.name)
            elif field.message_type and hasattr(value := getattr(part, field.name), "__len__"):
                for member in value:
                    clear(member)
            elif field.message_type and part.HasField(field.name):
                clear(value)

    clear(model := read_graph(path))
    path.write_bytes(model.SerializeToString())


def inputs_of(graph: Any) -> list[Any]:
    """Old exporters list the weights as inputs too."""
    weights = {weight.name for weight in graph.initializer}
    return [each for each in graph.input if each.name not in weights]


def stored_precision(graph: Any) -> str:
    """The type of most of its weights. Whole numbers count only where an operator reads them as quantised."""
    is_quantised = any(_QUANTISED.search(node.op_type) for node in graph.node)
    constants = (node.attribute[0].t for node in graph.node if node.op_type == "Constant")
    elements = Counter[str]()
    for weight in (*graph.initializer, *constants):
        kind = library("onnx").TensorProto.DataType.Name(weight.data_type).lower().removeprefix("u")
        if "float" in kind or (is_quantised and kind in ("int8", "int4", "int16")):
            elements["float32" if kind == "float" else kind] += prod(weight.dims)
    if any(node.op_type == "MatMulNBits" for node in graph.node):
        return "packed whole numbers"
    return max(elements, key=elements.__getitem__, default="float32")


def _axes(shape: list[int]) -> str:
    """What each axis of an input stands for. An open one has length 0."""
    if len(shape) == 5:
        return max(
            ("BCTHW", "BTCHW", "BTHWC"), key=lambda axes: (shape[axes.index("C")] == 3, shape[axes.index("C")] > 0)
        )
    return "BCHW" if len(shape) == 4 else "B" * len(shape)


def onnx_entry(reference: str) -> Entry:
    path = Path(reference).expanduser()
    graph = read_graph(path).graph
    tensors = [each.type.tensor_type for each in inputs_of(graph)]
    shapes = [[max(0, axis.dim_value) for axis in each.shape.dim] for each in tensors]
    types = [library("onnx").helper.tensor_dtype_to_np_dtype(each.elem_type) for each in tensors]
    if other := [kind.name for kind in types if kind != np.float32 and kind.kind not in "iub"]:
        raise InputError(f"{path} takes {other[0]} inputs. Export it with float32 ones, and choose with --dtype.")

    def build(*, frames: int = 8, size: Size = 112) -> tuple[nn.Module, tuple[Tensor, ...]]:
        lengths = dict(zip("BCTHW", (1, 3, frames, *sides(size)), strict=True))
        filled = [
            [length or lengths[axis] for length, axis in zip(shape, _axes(shape), strict=True)] for shape in shapes
        ]
        return OnnxFile(path), tuple(
            torch.randn(shape) if kind == np.float32 else torch.from_numpy(np.ones(shape, kind))
            for shape, kind in zip(filled, types, strict=True)
        )

    # It is told only what its graph leaves open, so that the rest is read from its inputs as from a factory's.
    is_open = {axis for shape in shapes for length, axis in zip(shape, _axes(shape), strict=True) if not length}
    told = [p for p, axis in zip(inspect.signature(build).parameters.values(), "TH", strict=True) if axis in is_open]
    build.__signature__ = inspect.Signature(told)  # type: ignore[attr-defined]
    is_int8 = stored_precision(graph) == "int8"
    return Entry(reference, build, "An ONNX graph.", origin="user", layout="BCTHW", is_graph=True, is_quantised=is_int8)
