"""Work out an operator's result for fake tensors quickly, from C++ or from a like call that was seen before.

A fake tensor has a shape, strides, a dtype and a device, but no values. torch works out each new combination in Python,
which takes milliseconds, and a hit in its cache takes several times as long as one here. A model that loops over frames
runs the same few operators many thousand times, and a search for the largest batch meets new shapes in every replay.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from framecost.bench.workload.call import map_tensors, storages_in, tensors_in

aten = torch.ops.aten
# An argument of one of these types is its own description.
_PLAIN_TYPES = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_TENSOR_TYPES = (FakeTensor, Tensor, nn.Parameter)
# These operators give views too, which they hide from autograd. Each is mapped to the plain operator for that view.
_HIDDEN_VIEWS = {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}
# A matrix product's result is contiguous, whatever its factors' strides.
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_NORMS = (
    aten.native_batch_norm.default,
    aten.native_batch_norm_backward.default,
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
)
# The layouts of the results of calls on tiny tensors. They hold for every model in this process.
_TINY_RESULTS: dict[Hashable, Any] = {}
# A function of this type has torch work out an operator's result, from the operator, its args and its kwargs.
Run = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


class _UnusualError(Exception):
    """An argument or a result is of a kind that is left to torch, such as a sparse tensor."""


class _Layout(NamedTuple):
    """All that is known of a fake tensor, but for its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def is_contiguous(self) -> bool:
        """Unlike torch's test, this also asks for the usual strides on the axes that have one element."""
        return self.strides == make_contiguous_strides_for(self.shape)

    def resized(self, new_length: Callable[[int], int]) -> "_Layout":
        """The layout of a contiguous tensor in which each axis has another length."""
        shape = tuple(map(new_length, self.shape))
        return _Layout(shape, make_contiguous_strides_for(shape), self.dtype, self.device)


def _layout_of(tensor: Tensor) -> _Layout:
    if type(tensor) not in _TENSOR_TYPES or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise _UnusualError
    # torch may only mark a tensor as conjugated or negated, and a layout has no field for such a mark.
    if tensor.dtype.is_complex or tensor.is_neg():
        raise _UnusualError
    # Asking a fake tensor for its `device` would go through the dispatcher.
    device = tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device
    return _Layout(tensor.shape, tensor.stride(), tensor.dtype, device)


def _describe(value: Any) -> tuple[Any, ...]:
    """Describe an argument by all that the shape of a result can depend on."""
    kind = type(value)
    if kind in _PLAIN_TYPES:
        # The type matters, since 1 equals 1.0 but gives another dtype.
        return kind, value
    if kind in (list, tuple):
        return tuple(map(_describe, value))
    return _layout_of(value)


def _key(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    return func, _describe((args, tuple(kwargs.items()))), torch.get_default_dtype()


def _layouts_of(result: Any, args: Sequence[Any]) -> Any:
    """Replace each tensor in a result by its layout. Only tensors that fill new storages can be made again."""
    if result is None:
        return None
    if type(result) in (list, tuple):
        return type(result)(_layouts_of(item, args) for item in result)
    if not isinstance(result, FakeTensor):
        raise _UnusualError
    layout = _layout_of(result)
    storage = result.untyped_storage()
    fills_storage = not result.storage_offset() and storage.nbytes() == result.numel() * result.element_size()
    if not fills_storage or storage in storages_in(args):
        raise _UnusualError
    return layout


def _map_layouts(convert: Callable[[_Layout], Any], layouts: Any) -> Any:
    if layouts is None:
        return None
    if isinstance(layouts, _Layout):
        return convert(layouts)
    return type(layouts)(_map_layouts(convert, item) for item in layouts)


@cache
def _plain_view(func: Any) -> Any:
    """The operator that gives the view which `func` gives, or None if `func` may give anything else."""
    # An operator that is built from others, such as `reshape`, may also copy.
    may_copy = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return func if func.is_view and not may_copy else _HIDDEN_VIEWS.get(func)


def _only_compares_lengths(func: Any, args: Sequence[Any]) -> bool:
    """Whether the call asks only which axes are equally long, and gives its results some of those lengths."""
    if func in _PRODUCTS:
        return True
    is_suited = func in _NORMS or (torch.Tag.pointwise in func.tags and not func._schema.is_mutable)
    return is_suited and all(_layout_of(tensor).is_contiguous() for tensor in tensors_in(args))


class KnownResults:
    """Runs operators on fake tensors of one mode, on whose `device` meta tensors are taken to be."""

    def __init__(self, mode: FakeTensorMode, device: torch.device, run: Run) -> None:
        self._mode = mode
        self._device = device
        self._run = run
        # The layouts of the calls' results, and the calls that only return their first argument.
        self._results: dict[Hashable, Any] = {}
        self._in_place: set[Hashable] = set()

    def result_of(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return an operator's fake result."""
        starts_with_fake = bool(args) and isinstance(args[0], FakeTensor)
        try:
            if starts_with_fake and (view := _plain_view(func)) and not tensors_in(args[1:]):
                return self._view(view, args, kwargs)
            key = _key(func, args, kwargs)
        except _UnusualError:
            return self._run(func, args, kwargs)
        if key in self._results:
            return _map_layouts(self._new_tensor, self._results[key])
        if starts_with_fake and key in self._in_place:
            return args[0]
        if _only_compares_lengths(func, args):
            # If the tiny call fails, the full one below raises the error with the true sizes in it.
            with suppress(Exception):
                self._results[key] = self._layouts_from_tiny_call(func, args, kwargs)
                return _map_layouts(self._new_tensor, self._results[key])

        result = self._run(func, args, kwargs)
        if func._schema.is_mutable:
            # An in-place operator such as `relu_` only returns its argument. One such as `squeeze_` also changes its
            # shape, and has the tag below. With keyword arguments, an operator may write to `out` instead.
            changes_only_values = torch.Tag.inplace_view not in func.tags and not kwargs
            if starts_with_fake and result is args[0] and changes_only_values:
                self._in_place.add(key)
        elif not (func.is_view or func in _HIDDEN_VIEWS):
            with suppress(_UnusualError):
                self._results[key] = _layouts_of(result, args)
        return result

    def _new_tensor(self, layout: _Layout) -> FakeTensor:
        tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta")
        return FakeTensor(self._mode, tensor, self._device if layout.device.type == "meta" else layout.device)

    def _view(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Take a view of a fake tensor, through a meta tensor on its storage, for which torch has code in C++."""
        viewed, *settings = args
        shape, strides, dtype, device = _layout_of(viewed)
        meta = torch.empty(0, dtype=dtype, device="meta")
        meta.set_(viewed.untyped_storage(), viewed.storage_offset(), shape, strides)
        return map_tensors(lambda view: FakeTensor(self._mode, view, device), func(meta, *settings, **kwargs))

    def _layouts_from_tiny_call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Find the layouts of a call's results from the same call on tiny tensors, which serves for any sizes."""
        # Equal lengths stay equal, and unequal ones unequal. torch treats 0 and 1 specially, so they stay.
        tiny_lengths = {0: 0, 1: 1}

        def shrunk(length: int) -> int:
            return tiny_lengths.setdefault(length, len(tiny_lengths))

        def tiny(argument: Any) -> Any:
            if isinstance(argument, Tensor):
                return self._new_tensor(_layout_of(argument).resized(shrunk))
            # The only list of integers among these operators' arguments is a layer norm's shape.
            is_shape = isinstance(argument, list) and all(type(item) is int for item in argument)
            return list(map(shrunk, argument)) if is_shape else argument

        tiny_args = list(map(tiny, args))
        key = _key(func, tiny_args, kwargs)
        if key not in _TINY_RESULTS:
            _TINY_RESULTS[key] = _layouts_of(self._run(func, tiny_args, kwargs), tiny_args)
        true_lengths = list(tiny_lengths)

        def enlarged(layout: _Layout) -> _Layout:
            if not layout.is_contiguous():
                raise _UnusualError
            return layout.resized(true_lengths.__getitem__)

        return _map_layouts(enlarged, _TINY_RESULTS[key])
