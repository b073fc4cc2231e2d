"""Remember the shapes that operators returned for fake tensors, so that a repeated operator costs little.

A fake tensor has a shape, strides, a dtype and a device, but no values. torch has such a cache too, but a hit in it
takes several times as long, and a model that loops over frames runs the same few operators many thousand times.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from framecost.bench.workload.call import map_tensors, tensors_in

# An argument of one of these types is its own description.
_PLAIN_TYPES = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_TENSOR_TYPES = (FakeTensor, Tensor, nn.Parameter)
_BATCH_NORMS = (torch.ops.aten.native_batch_norm.default, torch.ops.aten.native_batch_norm_backward.default)


class _UnusualError(Exception):
    """An argument or a result is of a kind that is left to torch, such as a sparse tensor."""


class _Result(NamedTuple):
    """One tensor that an operator returned."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    # Whether it shares the storage of the operator's first argument. Otherwise it has a storage of its own.
    is_view: bool


def _layout_in_memory(tensor: Tensor) -> tuple[Any, ...]:
    """Describe a tensor by the first five fields of a `_Result`."""
    if type(tensor) not in _TENSOR_TYPES or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise _UnusualError
    # torch may only mark a tensor as conjugated or negated, and the description has no field for such a mark.
    if tensor.dtype.is_complex or tensor.is_neg():
        raise _UnusualError
    # Asking a fake tensor for its `device` would go through the dispatcher.
    device = tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, device


def _describe(value: Any) -> tuple[Any, ...]:
    """Describe an argument by all that the shape of a result can depend on."""
    kind = type(value)
    if kind in _PLAIN_TYPES:
        # The type matters, since 1 equals 1.0 but gives another dtype.
        return kind, value
    if kind in (list, tuple):
        return tuple(map(_describe, value))
    shape, strides, _offset, dtype, device = _layout_in_memory(value)
    return shape, strides, dtype, device


def _is_view_of_first(result: Tensor, args: Sequence[Any]) -> bool:
    return bool(args) and isinstance(args[0], FakeTensor) and result.untyped_storage() is args[0].untyped_storage()


def _is_plain_split(func: Any, args: Sequence[Any]) -> bool:
    """Whether this splits a fake tensor along a given axis, into parts whose sizes are valid."""
    if func is not torch.ops.aten.split_with_sizes.default or len(args) < 3 or not isinstance(args[0], FakeTensor):
        return False
    tensor, sizes, axis = args
    return -tensor.dim() <= axis < tensor.dim() and min(sizes, default=0) > 0 and sum(sizes) == tensor.shape[axis]


def _is_plain_batch_norm(func: Any, args: Sequence[Any]) -> bool:
    """Whether this is a batch norm of contiguous feature maps, whose other tensors have a value for each channel."""
    if func not in _BATCH_NORMS or not isinstance(args[0], FakeTensor) or args[0].dim() < 3:
        return False
    shape = args[0].shape
    return all(tensor.is_contiguous() and tensor.shape in (shape, shape[1:2]) for tensor in tensors_in(args))


class KnownResults:
    """Runs operators on fake tensors of one mode, and answers from memory when it has seen such arguments before."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        # Each value is a function that makes a new result, from the operator's arguments.
        self._makers: dict[Hashable, Callable[[Sequence[Any]], Any]] = {}

    def result_of(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Return an operator's fake result. `run` has torch work it out."""
        try:
            arguments = _describe((args, tuple(kwargs.items())))
        except _UnusualError:
            return run()
        if _is_plain_split(func, args):
            return self._split(*args)
        starts_with_fake = bool(args) and isinstance(args[0], FakeTensor)
        key = (func, arguments, starts_with_fake, torch.get_default_dtype())
        # Only a view depends on where its argument starts in its storage. Other results serve every slice of a loop.
        view_key = (key, args[0].storage_offset() if starts_with_fake else None)
        for known_key in (key, view_key):
            if make := self._makers.get(known_key):
                return make(args)

        result = self._batch_norm(func, args) if _is_plain_batch_norm(func, args) else run()
        if func._schema.is_mutable:
            # An in-place operator such as `relu_` only returns its argument. One such as `squeeze_` also changes its
            # shape, and has the tag below. With keyword arguments, an operator may write to `out` instead.
            changes_only_values = torch.Tag.inplace_view not in func.tags and not kwargs
            if starts_with_fake and result is args[0] and changes_only_values:
                self._makers[key] = lambda args: args[0]
        elif starts_with_fake or not func.is_view:
            # A view of a real tensor is left out, since `_make` can put a view only on a fake tensor's storage.
            with suppress(_UnusualError):
                make = self._maker_of(result, args)
                has_view = any(_is_view_of_first(tensor, args) for tensor in tensors_in(result))
                self._makers[view_key if has_view else key] = make
        return result

    def _split(self, tensor: Tensor, sizes: Sequence[int], axis: int) -> list[FakeTensor]:
        """Split a fake tensor into views. torch takes seconds for the thousands of windows that a long clip has."""
        shape, strides, offset, dtype, device = _layout_in_memory(tensor)
        part_shape = list(shape)
        parts = []
        for size in sizes:
            part_shape[axis] = size
            parts.append(self._make(_Result(torch.Size(part_shape), strides, offset, dtype, device, True), [tensor]))
            offset += size * strides[axis]
        return parts

    def _batch_norm(self, func: Any, args: Sequence[Any]) -> Any:
        """Run a batch norm on tiny tensors, and give its results their full sizes.

        For each new shape, torch works a fake batch norm out from dozens of other operators, which is half the cost of
        a convolutional network. The tiny shapes are the same for every layer, so torch's own cache answers them.
        """
        shape = args[0].shape
        device = args[0].fake_device

        def shrunk(tensor: Tensor) -> Tensor:
            # An axis keeps two elements, since torch treats an axis of one specially.
            return torch.empty([min(side, 2) for side in tensor.shape], dtype=tensor.dtype, device=device)

        def enlarged(tensor: Tensor) -> Tensor:
            # An empty result, such as a statistic that was not computed, is empty at any size.
            if tensor.numel() == 0:
                return tensor
            # A result is either a batch of feature maps, or a vector with a value for each channel.
            return torch.empty(shape if tensor.dim() > 1 else shape[1:2], dtype=tensor.dtype, device=device)

        with self._mode:
            return map_tensors(enlarged, func(*map_tensors(shrunk, args)))

    def _maker_of(self, result: Any, args: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
        """Return a function that makes a result like this one for other arguments of the same description."""
        if result is None:
            return lambda args: None
        if type(result) in (list, tuple):
            container = type(result)
            makers = [self._maker_of(item, args) for item in result]
            return lambda args: container([make(args) for make in makers])
        if not isinstance(result, FakeTensor) or any(result is argument for argument in args):
            raise _UnusualError
        layout = _layout_in_memory(result)
        storage = result.untyped_storage()
        is_view = _is_view_of_first(result, args)
        known = _Result._make((*layout, is_view))
        # A new storage is made to fit its tensor, so a result that lies in a larger one cannot be made again.
        if not is_view and (known.offset or storage.nbytes() != result.numel() * result.element_size()):
            raise _UnusualError
        return lambda args: self._make(known, args)

    def _make(self, known: _Result, args: Sequence[Any]) -> FakeTensor:
        tensor = torch.empty_strided(known.shape, known.strides, dtype=known.dtype, device="meta")
        if known.is_view:
            tensor.set_(args[0].untyped_storage(), known.offset, known.shape, known.strides)
        return FakeTensor(self._mode, tensor, known.device)
