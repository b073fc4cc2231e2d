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
from framecost.home import expand_home
from framecost.models.entry import Entry
from framecost.models.layouts import FIVE_AXES, FOLDED, MOST_COLOURS, Size, sides
from framecost.models.outside.zoos import library

# The one note of torch's exporter that is kept. It tells a parameter from a buffer.
KIND_NOTE = "pkg.torch.export.graph_signature.InputSpec.kind"
_QUANTISED = re.compile("[Qq]uantize|QLinear|QGemm|Integer")


class OnnxFile(nn.Module):
    """Stands for the graph, which only another runtime can run."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def forward(self, *inputs: Tensor) -> Any:
        raise UnsupportedError("torch cannot run an ONNX file. Use count, table, run, gate, video or evaluate.")


def read_graph(path: Path) -> Any:
    """Load an ONNX model, without any weights that lie in files beside it."""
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
            if field.name == "doc_string":
                part.ClearField(field.name)
            elif field.name == "metadata_props":
                for note in [note for note in part.metadata_props if note.key != KIND_NOTE]:
                    part.metadata_props.remove(note)
            elif field.message_type and hasattr(value := getattr(part, field.name), "__len__"):
                for member in value:
                    clear(member)
            elif field.message_type and part.HasField(field.name):
                clear(value)

    clear(model := read_graph(path))
    path.write_bytes(model.SerializeToString())


def inputs_of(graph: Any) -> list[Any]:
    """List a graph's inputs, without the weights that old exporters list among them."""
    weights = {weight.name for weight in graph.initializer}
    return [each for each in graph.input if each.name not in weights]


def stored_precision(graph: Any) -> str:
    """Name the type of most of a graph's weights. Whole numbers count only if an operator reads them as quantised."""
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


def _likeliest_layout(shape: list[int], names: list[str]) -> str:
    """Choose a layout from the lengths of the fixed axes and the names of the open ones, whose length is 0."""

    def fit(layout: str) -> tuple[bool, bool, bool]:
        colours, time = layout.index("C"), layout.index("T")
        is_named = names[time] in ("t", "time", "frames", "num_frames") or names[colours] in ("c", "channels")
        return is_named, shape[colours] == 3, 0 <= shape[colours] <= MOST_COLOURS

    return max(FIVE_AXES, key=fit)


def _axes(shape: list[int], layout: str | None) -> str:
    """What each axis of an input stands for: V is for views, and F for the frames of a whole batch."""
    if len(shape) in (5, 6):
        return "BV"[: len(shape) - 4] + (layout if layout in FIVE_AXES else "BCTHW")[1:]
    if len(shape) == 4:
        return ("F" if layout == FOLDED else "B") + "CHW"
    return ("B" + "T" * len(shape))[: len(shape)]


def onnx_entry(reference: str) -> Entry:
    path = expand_home(reference)
    graph = read_graph(path).graph
    tensors = [each.type.tensor_type for each in inputs_of(graph)]
    shapes = [[max(0, axis.dim_value) for axis in each.shape.dim] for each in tensors]
    types = [library("onnx").helper.tensor_dtype_to_np_dtype(each.elem_type) for each in tensors]
    if other := [kind.name for kind in types if kind != np.float32 and kind.kind not in "iub"]:
        raise InputError(f"{path} takes {other[0]} inputs. Export it with float32 ones, and choose with --dtype.")
    main = max(range(len(shapes)), key=lambda at: len(shapes[at]), default=None)
    clip = [] if main is None else shapes[main]
    own_layout = FOLDED if len(clip) == 4 and clip[1] <= MOST_COLOURS else None
    if main is not None and len(clip) >= 5 and not all(clip[1:]):
        own_layout = _likeliest_layout(clip[-5:], [axis.dim_param.lower() for axis in tensors[main].shape.dim][-5:])

    def build(*, frames: int = 8, size: Size = 112, layout: str | None = None) -> tuple[nn.Module, tuple[Tensor, ...]]:
        lengths = dict(zip("BVCTFHW", (1, 1, 3, frames, frames, *sides(size)), strict=True))
        filled = [
            [length or lengths[axis] for length, axis in zip(shape, _axes(shape, layout or own_layout), strict=True)]
            for shape in shapes
        ]
        return OnnxFile(path), tuple(
            torch.randn(shape) if kind == np.float32 else torch.from_numpy(np.ones(shape, kind))
            for shape, kind in zip(filled, types, strict=True)
        )

    # It is told only what its graph leaves open, so that the rest is read from its inputs as from a factory's.
    is_open = {axis for s in shapes for length, axis in zip(s, _axes(s, own_layout), strict=True) if not length}
    parameters = inspect.signature(build).parameters
    told = [parameters[name] for name, axes in (("frames", "TF"), ("size", "HW")) if is_open & set(axes)]
    build.__signature__ = inspect.Signature(told)  # type: ignore[attr-defined]
    return Entry(
        reference,
        build,
        "An ONNX graph.",
        frames=clip[0] if own_layout == FOLDED and clip[0] else Entry.frames,
        origin="user",
        layout="BCTHW",
        own_layout=own_layout,
        is_graph=True,
        is_quantised=stored_precision(graph) == "int8",
    )
