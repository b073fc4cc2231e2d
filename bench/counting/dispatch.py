"""Modes of torch's dispatcher: one watches the operators that really run, and one runs them on shapes alone.

While a `TorchDispatchMode` is entered, torch calls its `__torch_dispatch__` in place of every operator. That method is
given the operator as `func`, and the subclasses of Tensor among its arguments as `types`.
"""

import copy
import gc
import logging
from collections.abc import Iterable, Iterator, Sequence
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
from torch.nn.attention.flex_attention import BlockMask
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from framecost.bench.counting.known_results import KnownResults
from framecost.bench.counting.quantised import prepare_bitsandbytes, prepare_layerwise_casting
from framecost.bench.workload.block_masks import has_values
from framecost.bench.workload.call import MarkedTensors, map_tensors, tensors_in
from framecost.bench.workload.holdings import stored_tensors_of, tensors_of
from framecost.bench.workload.stored_weights import is_wrapper

# The key under which the dispatcher keeps the kernels that only call other operators.
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_DEVICE_OF = torch.ops.prim.device.default


@cache
def _is_composite(name: str) -> bool:
    """Whether torch implements this operator in C++ by calling other operators, as `linear` calls `addmm`."""
    is_registered = torch._C._dispatch_has_kernel(name)
    return is_registered and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)


def _arguments_by_name(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Name an operator's arguments as its schema does."""
    names = (argument.name for argument in func._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def _has_wrapper(types: Iterable[Any]) -> bool:
    """Whether one of these subclasses of Tensor wraps plain tensors, as a jagged tensor or a weight of torchao does.

    A mode must then decline the operator. The subclass runs other operators on its plain tensors, which the mode sees.
    """
    return any(each is not FakeTensor and each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types)


class BaseDispatchMode(TorchDispatchMode):
    """The base of our dispatch modes. It also receives operators that take functions, such as flex_attention."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


class OperatorWatcher(BaseDispatchMode):
    """Calls `watch` for every operator that is not built from others."""

    def watch(self, name: str, arguments: dict[str, Any], run: partial[Any], /) -> Any:
        """Handle the operator `name`, such as "aten::mm". A subclass calls `run` for the result, and returns it."""
        raise NotImplementedError

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # torch asks for a fake tensor's device several times for each operator, so the answer takes the shortest way.
        if func is _DEVICE_OF and type(args[0]) is FakeTensor and not args[0].fake_mode.in_kernel_invocation:
            return args[0].fake_device
        if kwargs is None:
            kwargs = {}
        run = partial(func, *args, **kwargs)
        if isinstance(func, HigherOrderOperator):
            # These have no schema to name their arguments.
            return self.watch(f"higher_order::{func.name()}", {}, run)
        if _has_wrapper(types):
            return NotImplemented
        # Operators in "prim" only ask for a tensor's device or layout.
        if func.namespace == "prim":
            return run()
        # Inside inference_mode, torch does not split up composites such as linear and lstm, so that is done here.
        # OpOverload.decompose would not do: it prefers rewrites in Python, which a real run never takes.
        if _is_composite(func.name()):
            # torch leaves a mode while the mode handles an operator. Entering it again shows it the parts of the
            # composite, which `_op_dk` runs through the kernel for that dispatch key.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        return self.watch(func._schema.name, _arguments_by_name(func, args, kwargs), run)


# A "constant" is a tensor that depends on neither the inputs nor the weights, such as a mask. One of this size or more
# is not computed, so that counting a very large clip takes little memory.
LARGEST_CONSTANT_BYTES = 256e6
# These operators take only the dtype and the device from their first argument, so their result is a constant.
_COPY_DTYPE_AND_DEVICE = ("aten::new_zeros", "aten::new_ones", "aten::new_full")
# torch's tags for operators whose result, or its shape, depends on the values of their arguments.
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class ShapesOnly(BaseDispatchMode):
    """Runs a model without computing its results.

    Whatever comes from the inputs or the weights is a fake tensor: it has a shape, strides and a device, but no values.
    Torch then picks the kernels and memory formats of a real run. Constants such as masks stay real, because models
    cache them globally, where a fake one would break every later call.
    """

    # This turns off what the base class turned on. torch then raises an error for an operator that takes functions.
    supports_higher_order_operators = False

    def __init__(self, module: nn.Module, device: str, largest_constant_bytes: float) -> None:
        super().__init__()
        self._device = device
        self._largest_constant_bytes = largest_constant_bytes
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._known_results = KnownResults(self._fake_mode, torch.device(device), self._run_on_fakes)
        # The fake results that are still alive, by id.
        self._live_results: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        # A real storage is "opaque" if its values must be neither read nor written. That is true of the module's own
        # tensors, and of any that the model meant to write fake values into. This dict keeps each storage alive, so
        # that no other storage can get its id.
        self._opaque_storages: dict[int, torch.UntypedStorage] = {}
        self._make_opaque(stored_tensors_of(module))
        # These are the real tensors that the model meant to write fake values into.
        self.stale = MarkedTensors()

    def _make_opaque(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            self._opaque_storages[id(storage)] = storage

    def fake(self, tensor: Tensor) -> Tensor:
        """Return the tensor without its values. One on the meta device is taken to be on this mode's device."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if not tensor.is_meta:
            return self._fake_mode.from_tensor(tensor)
        with self._fake_mode:
            empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self._device)
        # Even under no_grad, matmul reads `requires_grad` to choose between copying an operand and a batched product.
        return empty.requires_grad_(tensor.requires_grad)

    def has_live_results(self) -> bool:
        """Whether something still holds a fake tensor that an operator returned."""
        if self._live_results:
            gc.collect()
        return bool(self._live_results)

    def _is_constant(self, tensor: Tensor) -> bool:
        """Whether the tensor has real values that come from neither the inputs nor the weights."""
        return not isinstance(tensor, FakeTensor) and id(tensor.untyped_storage()) not in self._opaque_storages

    def _masks_to_positions(self, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Replace each constant boolean mask among some indices by the positions that it picks.

        The number of those positions decides the shape of the result, and a fake mask would not tell it.
        """
        replaced: list[Tensor | None] = []
        for index in indices:
            if index is not None and index.dtype == torch.bool and index.dim() > 0 and self._is_constant(index):
                replaced.extend(index.nonzero().unbind(1))
            else:
                replaced.append(index)
        return replaced

    def _run_on_fakes(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # FakeTensorMode would really run an operator that has no fake argument, so every argument is made fake.
        fake_args, fake_kwargs = map_tensors(self.fake, (args, kwargs))
        with self._fake_mode:
            return func(*fake_args, **fake_kwargs)

    def _note_fake_writes(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Make opaque each real tensor that the operator should have written to, since its values are now stale."""
        arguments = _arguments_by_name(func, args, kwargs)
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                written = tensors_in(arguments.get(argument.name))
                self.stale.add(written)
                self._make_opaque(tensor for tensor in written if not isinstance(tensor, FakeTensor))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        # Operators in "prim" only ask for a tensor's device or layout.
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if _has_wrapper(types):
            return NotImplemented
        if func is torch.ops.aten.cudnn_grid_sampler.default:
            # cuDNN's sampler cannot run on fake tensors. It equals torch's own with these three settings: bilinear
            # interpolation, zeros outside the image, and aligned corners.
            func = torch.ops.aten.grid_sampler_2d.default
            args = (*args, 0, 0, True)
        # An empty real tensor replaces the first argument, so that the operator is seen to read only constants.
        if func._schema.name in _COPY_DTYPE_AND_DEVICE:
            args = (torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:])

        # An operator whose tensors are all constants is really run, whatever its size, if it writes to one of them,
        # makes a view of one, or needs their values.
        all_constant = all(map(self._is_constant, tensors_in((args, kwargs))))
        # A meta tensor has no values to view, so its view is made fake below.
        is_view = func.is_view and not args[0].is_meta
        if all_constant and (func._schema.is_mutable or is_view or not _NEEDS_VALUES.isdisjoint(func.tags)):
            return func(*args, **kwargs)

        if func is torch.ops.aten.index.Tensor:
            args = (args[0], self._masks_to_positions(args[1]))
        result = self._known_results.result_of(func, args, kwargs)

        # Any other operator on constants runs for real once the fake result has shown that it is small enough.
        if all_constant:
            result_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(result))
            if result_bytes < self._largest_constant_bytes:
                return func(*args, **kwargs)
        if func._schema.is_mutable:
            self._note_fake_writes(func, args, kwargs)
        else:
            self._live_results.update((id(tensor), tensor) for tensor in tensors_in(result))
        return result


def has_true_values(tensor: Tensor) -> bool:
    """Whether a tensor holds the values that it would hold in a real run."""
    modes = (mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, ShapesOnly))
    return has_values(tensor) and not any(mode.stale.contains_any(tensor) for mode in modes)


def _fake_meta_tensors(module: nn.Module, mode: ShapesOnly) -> None:
    """Swap each of the module's tensors on the meta device for a fake one. Tied weights stay tied."""
    # A wrapper stays, since it would lose its operators. Its parts are made fake when those operators use them.
    on_meta = (tensor for tensor in tensors_of(module) if tensor.is_meta and not is_wrapper(tensor))
    fakes = {id(tensor): mode.fake(tensor) for tensor in on_meta}
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            # On CUDA, flatten_parameters reads the addresses of the weights, and fake weights have none.
            vars(layer)["flatten_parameters"] = lambda: None
        for attributes in (layer._parameters, layer._buffers, vars(layer)):
            for name, tensor in list(attributes.items()):
                if id(tensor) in fakes:
                    attributes[name] = fakes[id(tensor)]  # type: ignore[assignment]
        for name, mask in list(vars(layer).items()):
            if isinstance(mask, BlockMask) and mask.kv_indices.is_meta:
                vars(layer)[name] = copy.copy(mask)
                vars(vars(layer)[name]).update(map_tensors(mode.fake, vars(mask)))


def start_autograd() -> None:
    """Run a tiny backward pass. The first in a process starts a thread for each accelerator that torch sees."""
    with torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), device="cpu", requires_grad=True).backward()


@contextmanager
def shapes_only(
    module: nn.Module, device: str, largest_constant_bytes: float = LARGEST_CONSTANT_BYTES
) -> Iterator[ShapesOnly]:
    """Prepare the module to run without values, and yield the mode under which to call it.

    The module's meta tensors are swapped for fake ones, and the caller must restore the module afterwards.
    """
    # Fake tensors make torch see a GPU where there is none. A thread for it would keep autograd out of forked children.
    if not torch.accelerator.is_available():
        start_autograd()
    # Fake tensors log a traceback for every shape error before raising it.
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        # A kernel that bypasses the dispatcher asks for a tensor's address. It must get an error, not a null pointer.
        with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            mode = ShapesOnly(module, device, largest_constant_bytes)
            prepare_bitsandbytes(module, mode.fake)
            _fake_meta_tensors(module, mode)
            prepare_layerwise_casting(module)
            yield mode
    finally:
        logger.disabled = was_disabled
