"""Bytes read and written by the operators that only move data."""

from collections.abc import Callable
from math import prod
from typing import Any

from torch import Tensor

from framecost.bench.workload.call import tensors_in


def bytes_written(value: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(value))


def bytes_read(value: Any) -> int:
    """The size of a value's tensors. A broadcast one is read once, however often it is repeated."""

    def elements(tensor: Tensor) -> int:
        strides = (1,) * tensor.dim() if tensor.is_mkldnn else tensor.stride()
        return prod(size for size, stride in zip(tensor.shape, strides, strict=True) if stride or not size)

    return sum(elements(tensor) * tensor.element_size() for tensor in tensors_in(value))


def _fills(given: dict[str, Any], result: Any) -> int:
    return bytes_written(result)


def _reads_everything(given: dict[str, Any], result: Any) -> int:
    return bytes_read([value for name, value in given.items() if name != "out"]) + bytes_written(result)


def _overwrites(given: dict[str, Any], result: Any) -> int:
    return bytes_read(given["src"]) + bytes_written(result)


def _gathers(given: dict[str, Any], result: Any) -> int:
    """The bytes that indexing moves: only the chosen elements are read, beside their indices."""
    return bytes_read([given.get("index"), given.get("indices")]) + 2 * bytes_written(result)


def _scatters(given: dict[str, Any], result: Any) -> int:
    values = [given.get(name) for name in ("source", "src", "values")]
    return bytes_read([given.get("index"), given.get("indices"), values]) + bytes_written(values)


_OPERATORS: dict[Callable[[dict[str, Any], Any], int], str] = {
    _fills: "zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full zero_ fill_ fill",
    _reads_everything: """clone _to_copy cat stack roll flip rot90 repeat constant_pad_nd
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d pixel_shuffle pixel_unshuffle channel_shuffle im2col
        slice_scatter select_scatter index_put index_copy slice_backward select_backward""",
    _overwrites: "copy_ copy",
    _gathers: """index _unsafe_index index_select gather take embedding narrow_copy slice_copy select_copy
        permute_copy transpose_copy""",
    _scatters: "index_put_ _index_put_impl_ index_copy_ scatter_",
}
MOVERS = {f"aten::{name}": formula for formula, names in _OPERATORS.items() for name in names.split()}


def is_dense(tensor: Tensor) -> bool:
    """Whether it has plain shapes and strides to count from, as sparse and nested tensors do not."""
    return not tensor.is_nested and str(tensor.layout) in ("torch.strided", "torch._mkldnn")
