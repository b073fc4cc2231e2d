"""Modes of torch's dispatcher: one watches the operators that really run, and one runs them on shapes alone."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch._C import DispatchKey
from torch._functorch import config as functorch_config
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from framecost.bench.workload.call import map_tensors, tensors_in
from framecost.bench.workload.holdings import tensors_of

_COMPOSITE = DispatchKey.CompositeImplicitAutograd


@cache
def _is_composite(name: str) -> bool:
    # Not OpOverload.decompose, which prefers Python rewrites that a real run never takes.
    known = torch._C._dispatch_has_kernel(name)
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)


def by_name(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


class OperatorWatcher(Mode):
    """Calls `watch` for every operator that is not built from others."""

    def watch(self, name: str, given: dict[str, Any], run: partial[Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        run = partial(func, *args, **kwargs)
        if isinstance(func, HigherOrderOperator):
            given = dict(zip(("query", "key", "value"), args, strict=False))
            return self.watch(f"higher_order::{func.name()}", given if func.name() == "flex_attention" else {}, run)
        if any(kind is not FakeTensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            # A tensor that wraps others, as a jagged one does, comes back as operators on those.
            return NotImplemented
        if func.namespace == "prim":
            return run()
        # Inside inference_mode, composites such as linear and lstm arrive whole.
        if _is_composite(func.name()):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        return self.watch(func._schema.name, by_name(func, args, kwargs), run)


_LARGEST_CONSTANT_BYTES = 256e6
_BORROWS_ONLY_A_TYPE = ("aten::new_zeros", "aten::new_ones", "aten::new_full")
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class ShapesOnly(Mode):
    """Whatever comes from the inputs or the weights is a fake tensor: shape, strides and device, but no values.

    Torch then picks the kernels and memory formats of a real run. Constants such as masks stay real, because
    models cache them globally, where a fake one would break every later call.
    """

    supports_higher_order_operators = False

    def __init__(self, module: nn.Module, device: str) -> None:
        super().__init__()
        self.device = device
        self.made: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        # Real tensors whose values must be neither read nor written, by storage. Holding them keeps ids unique.
        self.opaque = {id(s): s for s in (tensor.untyped_storage() for tensor in tensors_of(module))}

    def fake(self, tensor: Tensor) -> Tensor:
        """Return the tensor without its values. One on the meta device is taken to be on `device`."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if not tensor.is_meta:
            return self.mode.from_tensor(tensor)
        with self.mode:
            empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self.device)
        # Even without gradients, matmul looks at this flag to choose between a copy and a batch.
        return empty.requires_grad_(tensor.requires_grad)

    def outlived(self) -> bool:
        """Whether something still holds a fake result."""
        if self.made:
            gc.collect()
        return bool(self.made)

    def _is_constant(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, FakeTensor) and id(tensor.untyped_storage()) not in self.opaque

    def _positions(self, index: Tensor | None) -> Sequence[Tensor | None]:
        """Turn a real mask into the positions that it picks, since their number decides the result's shape."""
        is_mask = index is not None and index.dtype == torch.bool and index.dim() and self._is_constant(index)
        return index.nonzero().unbind(1) if index is not None and is_mask else [index]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if func is torch.ops.aten.cudnn_grid_sampler.default:
            # It cannot run on shapes, and is the same as bilinear sampling with zeros outside and aligned corners.
            func, args = torch.ops.aten.grid_sampler_2d.default, (*args, 0, 0, True)
        if func._schema.name in _BORROWS_ONLY_A_TYPE:
            args = (torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:])
        constant = all(map(self._is_constant, tensors_in((args, kwargs))))
        is_view = func.is_view and not args[0].is_meta
        if constant and (func._schema.is_mutable or is_view or not _NEEDS_VALUES.isdisjoint(func.tags)):
            return func(*args, **kwargs)
        if func is torch.ops.aten.index.Tensor:
            args = (args[0], [each for index in args[1] for each in self._positions(index)])
        # Left to itself, the fake mode would really run an operator that has no fake argument.
        fake_args, fake_kwargs = map_tensors(self.fake, (args, kwargs))
        with self.mode:
            result = func(*fake_args, **fake_kwargs)
        if constant and sum(t.numel() * t.element_size() for t in tensors_in(result)) < _LARGEST_CONSTANT_BYTES:
            return func(*args, **kwargs)
        if not func._schema.is_mutable:
            self.made.update((id(tensor), tensor) for tensor in tensors_in(result))
        given = by_name(func, args, kwargs)
        written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        real = (tensor for tensor in tensors_in(written) if not isinstance(tensor, FakeTensor))
        self.opaque |= {id(s): s for s in (tensor.untyped_storage() for tensor in real)}
        return result


@contextmanager
def shapes_only(module: nn.Module, device: str) -> Iterator[ShapesOnly]:
    """Run the module without values. Its meta tensors are swapped for fake ones, so use `restoring_state`."""
    # Fake tensors log a traceback for every shape error before raising it.
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        # A kernel that bypasses the dispatcher must get an error, and not a null pointer.
        with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            mode = ShapesOnly(module, device)
            for layer in module.modules():
                if isinstance(layer, nn.RNNBase):
                    # On CUDA it reads the weights' addresses.
                    vars(layer)["flatten_parameters"] = lambda: None
                for store in (layer._parameters, layer._buffers, vars(layer)):
                    for name, tensor in list(store.items()):
                        if isinstance(tensor, Tensor) and tensor.is_meta:
                            store[name] = mode.fake(tensor)  # type: ignore[assignment]
            yield mode
    finally:
        logger.disabled = was_disabled
