"""Follow which of a replay's tensors would be in the host's memory, and not on the GPU.

Every replayed tensor is really on the CPU. A tensor is taken to be on the host if the model sends it there, creates it
without naming a device, or computes it from such tensors alone. The "reasons" for that are lines of code.

That guess can be wrong, as when the model has stored "cpu" as its device because this machine has no GPU. CUDA refuses
an operator with tensors on both devices, so such an operator refutes the guess. Its reasons are then taken to mean the
GPU, and the caller replays the call again.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from framecost.bench.counting.formulas import bytes_written
from framecost.bench.estimating.cuda_device import is_model_code
from framecost.bench.workload.call import MarkedTensors, storages_in, tensors_in
from framecost.bench.workload.torch_patches import running_autograd_code_under

# The reasons why a tensor is on the host. A tensor on the GPU has none.
Reasons = frozenset[Hashable]
_ON_GPU: Reasons = frozenset()
_MOVING_METHODS = (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as)
# The reason for a tensor that torch makes unseen from Python's or NumPy's data, as from a list that serves as an index.
_FROM_HOST_DATA: Reasons = frozenset(["host data"])
# A model may keep a tensor in a global, where a later replay in this process finds it. So this remembers for the whole
# process which real tensors a replay has made on the GPU.
MADE_ON_GPU = MarkedTensors()
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
_MODULE_FILE = inspect.getfile(nn.Module)


class Transfer(NamedTuple):
    """One copy between the host and the GPU."""

    to_host: bool
    bytes: int


class _Caller(NamedTuple):
    """The code that has called one of torch's functions, directly or through a method of nn.Module."""

    line: Hashable
    is_model: bool
    through_module: bool


def _caller() -> _Caller:
    frame = inspect.currentframe()
    through_module = False
    while frame is not None:
        code = frame.f_code
        through_module |= code.co_filename == _MODULE_FILE
        if code.co_filename not in (__file__, _MODULE_FILE) and code.co_name != "__torch_function__":
            return _Caller((code, frame.f_lasti), is_model_code(frame), through_module)
        frame = frame.f_back
    raise AssertionError("Some code outside this file has called torch.")


def _named_devices(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """List the device that a call of one of torch's functions names, if it names one."""
    if func in (Tensor.cpu, Tensor.cuda):
        return [func.__name__]
    values = [kwargs.get("device"), *(args[1:2] if func is Tensor.to else ())]
    return [value for value in values if type(value) in (str, int, torch.device)]


def _is_cpu(device: Any) -> bool:
    return str(device).startswith("cpu")


class FactoryWatcher(TorchFunctionMode):
    """Marks the tensors that a factory puts on the GPU, and those that it computes from them."""

    def __init__(self) -> None:
        self.on_gpu = MarkedTensors()
        self._has_named_gpu = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        result = func(*args, **kwargs)
        devices = [device for device in _named_devices(func, args, kwargs) if str(device) != "meta"]
        if devices and not _is_cpu(devices[0]):
            self._has_named_gpu = True
            self.on_gpu.add(result)
        elif self._has_named_gpu and devices:
            self.on_gpu.remove(result)
        elif self._has_named_gpu and self.on_gpu.contains_any((args, kwargs)):
            self.on_gpu.add(result)
        return result


class Placement(TorchFunctionMode):
    """Knows where each tensor is, and when one moves. Enter `applied`, and show every operator to `place`.

    `refuted` holds the reasons that have turned out to mean the GPU. It is added to, for the next replay.
    `built_on_gpu` are the tensors that a `FactoryWatcher` has marked.
    """

    def __init__(self, refuted: set[Hashable], built_on_gpu: MarkedTensors | None) -> None:
        self._refuted = refuted
        self.built_on_gpu = MarkedTensors() if built_on_gpu is None else built_on_gpu
        self._reasons: WeakKeyDictionary[torch.UntypedStorage, Reasons] = WeakKeyDictionary()
        # This is set while a function runs that decides where its result goes.
        self._destination: Reasons | None = None
        # The reasons that have kept some work off the GPU.
        self._used: set[Hashable] = set()
        # The reasons of tensors that the model has sent to the host.
        self._sent: set[Hashable] = set()
        # The reasons of tensors that were copied to the GPU, or that have met a tensor that was sent to the host.
        self._confirmed: set[Hashable] = set()
        # For the id of each parameter that a layer's `to` or `cpu` has moved, the line that first moved it.
        self._first_moves: dict[int, Hashable] = {}
        self.transfers: list[Transfer] = []
        # The caller may replace this, to be told of each transfer for which the host waits.
        self.note_sync: Callable[[str], None] = lambda name: None
        # Whether the model moves layers to a device and away again, and the lines that move layers to the host.
        self._swaps_layers = False
        self._offloading_lines: set[Hashable] = set()

    @property
    def moves_layers(self) -> bool:
        """Whether the call takes any layer off the GPU. The weights' memory does not follow that."""
        return self._swaps_layers or not self._offloading_lines <= self._refuted

    @property
    def guessed_wrong(self) -> bool:
        """Whether some work was left out as the host's, and has turned out to be the GPU's."""
        return not self._used.isdisjoint(self._refuted)

    def _reasons_of(self, tensor: Tensor) -> Reasons:
        if not self._reasons or not torch._C._has_storage(tensor):
            return _ON_GPU
        reasons = self._reasons.get(tensor.untyped_storage(), _ON_GPU)
        return reasons if self._refuted.isdisjoint(reasons) else _ON_GPU

    def is_on_host(self, tensor: Tensor) -> bool:
        return bool(self._reasons_of(tensor))

    def assume_on_host(self, value: Any, reasons: Reasons) -> None:
        """Take the tensors in a value to be on the host, until one of the reasons is refuted."""
        if reasons:
            self._reasons.update(dict.fromkeys(storages_in(value), reasons))

    def was_used_on_host(self, reason: Hashable) -> bool:
        """Whether the reason stands, and such a tensor was copied to the GPU or has met one that came from there."""
        return reason in self._confirmed and reason not in self._refuted

    def _note_transfer(self, tensor: Tensor, *, to_host: bool, non_blocking: bool = False) -> None:
        self.transfers.append(Transfer(to_host=to_host, bytes=bytes_written(tensor)))
        if tensor.numel() and not non_blocking:
            self.note_sync("copy to the host" if to_host else "copy to the GPU")

    def _note_copy(self, source: Tensor, destination: Reasons, non_blocking: bool = False) -> None:
        """Note a copy if it crosses between the devices."""
        origin = self._reasons_of(source)
        if bool(origin) != bool(destination):
            self._note_transfer(source, to_host=bool(destination), non_blocking=non_blocking)
            self._confirmed |= origin
            self._used |= origin

    def place(self, name: str, arguments: dict[str, Any], result: Any) -> bool:
        """Note where an operator's result is, and return whether that is on the host."""
        # torch shows this operator each tensor that it has filled with data from the host, as in `torch.tensor([1])`.
        is_from_host_data = name == "aten::lift_fresh"
        if not (self._reasons or self._destination or is_from_host_data):
            return False
        if is_from_host_data and self._destination is None:
            reasons = _FROM_HOST_DATA - self._refuted
        elif name == "aten::copy_":
            reasons = self._reasons_of(arguments["self"])
            self._note_copy(arguments["src"], reasons, arguments.get("non_blocking", False))
        elif self._destination is not None:
            reasons = self._destination
            if is_from_host_data and not reasons:
                self._note_transfer(result, to_host=False)
        elif name == "aten::_pack_padded_sequence":
            # The lengths that it takes, and the batch sizes that it gives, are on the host wherever the data is.
            reasons = self._reasons_of(arguments["input"])
            _, batch_sizes = result
            self.assume_on_host(batch_sizes, self._reasons_of(arguments["lengths"]))
        else:
            # The indices into a tensor may be on either device.
            is_indexing = name.startswith(("aten::index", "aten::_index")) and "indices" in arguments
            reasons = self._shared_reasons(tensors_in(arguments["self"] if is_indexing else arguments))
        if reasons and any(not self._sent.isdisjoint(self._reasons_of(each)) for each in tensors_in(arguments)):
            self._confirmed |= reasons
        self.assume_on_host(result, reasons)
        self._used |= reasons
        return bool(reasons)

    def _shared_reasons(self, operands: list[Tensor]) -> Reasons:
        """Give the reasons of an operator's operands if all are on the host. If only some are, refute their reasons."""
        # CUDA's operators also take a tensor without axes from the host.
        with_axes = [operand for operand in operands if operand.dim() > 0]
        places = [self._reasons_of(operand) for operand in with_axes or operands]
        reasons = _ON_GPU.union(*places)
        if all(places):
            return reasons
        if with_axes:
            self._refuted |= reasons
        return _ON_GPU

    def _destination_for(self, device: Any, caller: _Caller) -> Reasons:
        """Say where a device that the caller names is. None is the host, which is torch's default."""
        # Only the model's code is told that its tensors are on CUDA. Other code knows the GPU as the CPU.
        is_host = device is None or (caller.is_model and _is_cpu(device))
        return frozenset([caller.line]) if is_host and caller.line not in self._refuted else _ON_GPU

    def _run_to(self, destination: Reasons, run: Callable[[], Any]) -> Any:
        outer_destination = self._destination
        self._destination = destination
        try:
            return run()
        finally:
            self._destination = outer_destination

    def _copy(
        self, tensor: Tensor, destination: Reasons, dtype: torch.dtype | None = None, non_blocking: bool = False
    ) -> Tensor:
        """Copy a tensor to the other device. Its gradient is copied the other way."""
        origin = self._reasons_of(tensor)
        self._note_copy(tensor, destination, non_blocking)
        self._sent |= destination
        copy: Tensor = self._run_to(destination, partial(tensor.to, dtype=dtype, copy=True))
        if copy.requires_grad:
            copy.register_hook(partial(self._copy, destination=origin))
        return copy

    def _move(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run one of _MOVING_METHODS, and make the copy that it would make between two devices."""
        tensor, *_ = args
        values = [*args[1:], *kwargs.values()]
        other = next((value for value in values if isinstance(value, Tensor)), None)
        devices = _named_devices(func, args, kwargs)
        dtypes = [value for value in values if isinstance(value, torch.dtype)]
        if other is not None:
            destination = self._reasons_of(other)
            dtypes = [other.dtype]
        elif devices:
            caller = _caller()
            destination = self._destination_for(None if func is Tensor.cpu else devices[0], caller)
            if caller.through_module:
                self._swaps_layers |= self._first_moves.setdefault(id(tensor), caller.line) != caller.line
                self._offloading_lines |= destination
                self.assume_on_host(tensor, destination)
                return func(*args, **kwargs)
        else:
            return func(*args, **kwargs)
        if bool(destination) != self.is_on_host(tensor):
            # The first of these methods' flags is `non_blocking`.
            flags = (arg for arg in args if isinstance(arg, bool))
            non_blocking = kwargs.get("non_blocking", next(flags, False))
            return self._copy(tensor, destination, next(iter(dtypes), None), non_blocking)
        moved = func(*args, **kwargs)
        # This line may turn out to mean the GPU, and would then fetch the tensor, so it must take the blame alone.
        if destination and other is None:
            moved = self._run_to(destination, partial(torch.clone, moved))
        return moved

    def _type(self, tensor: Tensor, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Any:
        """Run `Tensor.type`. A type such as torch.cuda.FloatTensor, or its name, gives a device as well as a dtype."""
        if dtype is None:
            name = tensor.type()
            is_told_of_gpu = tensor.is_cpu and _caller().is_model and not self.is_on_host(tensor)
            return name.replace("torch.", "torch.cuda.") if is_told_of_gpu else name
        tensor_type = resolve_name(dtype) if isinstance(dtype, str) else dtype
        if not isinstance(getattr(tensor_type, "is_cuda", None), bool):
            return tensor.type(dtype, non_blocking, **options)
        device = "cuda" if tensor_type.is_cuda else "cpu"
        return self._move(Tensor.to, (tensor, device, tensor_type.dtype, non_blocking), options)

    def _keeps_its_size(self, weight: Tensor, new: Tensor) -> bool:
        """Whether `weight.data = new` only swaps a weight for a fake tensor like it, as a moving average does.

        The GPU then holds as much as before, and a real weight cannot take a fake tensor, so the swap is left out.
        """
        is_alike = (weight.shape, weight.dtype, self.is_on_host(weight)) == (new.shape, new.dtype, self.is_on_host(new))
        return isinstance(weight, nn.Parameter) and isinstance(new, FakeTensor) and is_alike

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        if func in _MOVING_METHODS:
            return self._move(func, args, kwargs)
        if func == _SET_DATA and self._keeps_its_size(*args):
            return None
        if func is Tensor.type:
            return self._type(*args, **kwargs)
        if kwargs.get("device") is not None or (func in _device_constructors() and not tensors_in(args)):
            if func in (torch.as_tensor, torch.asarray) and isinstance(args[0], Tensor):
                return self._move(Tensor.to, args[:1], {key: kwargs.get(key) for key in ("device", "dtype")})
            destination = self._destination_for(kwargs.get("device"), _caller())
            if func is torch.tensor and args and isinstance(args[0], Tensor):
                self._note_copy(args[0], destination)
            return self._run_to(destination, partial(func, *args, **kwargs))
        if func in (Tensor.new_tensor, Tensor.new):
            return self._run_to(self._reasons_of(args[0]), partial(func, *args, **kwargs))
        return func(*args, **kwargs)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Watch torch's functions in a `with` block, which must lie inside that of `CudaRules.applied`."""
        with self, running_autograd_code_under(self):
            yield
