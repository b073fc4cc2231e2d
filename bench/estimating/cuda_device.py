"""Tell a model that its tensors are on a GPU, so that it takes the branches that it would take there.

The tensors stay on the CPU, and torch itself is always told so. The model's code reads "cuda:0" as their device, and
whenever it names a CUDA device to torch, the CPU is put in its place.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from framecost.bench.host.user_code import is_installed
from framecost.bench.workload.torch_patches import (
    entering_in_backward,
    replacing_cuda_functions,
    replacing_named_devices,
    replacing_tensor_properties,
)

_GPU = torch.device("cuda", 0)
# These packages get the true device. They are torch, the harness, and libraries that look for a GPU in order to load
# its kernels, and that remember what they found.
_TOLD_THE_TRUTH = (
    "torch.",
    "framecost.bench.",
    "accelerate.",
    "bitsandbytes.",
    "diffusers.utils.",
    "torchao.",
    "transformers.utils.",
    "triton.",
)
# torch.amp.custom_fwd, which is in this module, converts only the inputs that are on the device that it was given. A
# model gives it "cuda", so this one module of torch's is told what the model is told.
_CUSTOM_FWD_MODULE = "torch.amp.autocast_mode"
# The compute capabilities of NVIDIA's Ampere GPUs, and of the Turing GPUs that came before them.
_AMPERE = (8, 0)
_TURING = (7, 5)


@cache
def _is_model_module(name: str) -> bool:
    return name == _CUSTOM_FWD_MODULE or not f"{name}.".startswith(_TOLD_THE_TRUTH)


def is_model_code(frame: FrameType) -> bool:
    """Whether the code that runs in a stack frame is the model's, and so is told that there is a GPU."""
    if not _is_model_module(frame.f_globals.get("__name__", "")):
        return False
    # An installed library's top-level code runs once, on import, and would keep a pretended answer for good.
    return frame.f_code.co_name != "<module>" or not is_installed(Path(frame.f_code.co_filename))


def _cpu_for_cuda(device: Any) -> Any:
    """Replace a value that names a CUDA device, as "cuda:0" and 0 do. Any other value is returned as it is."""
    is_named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return "cpu" if is_named or type(device) is int else device


class _CudaArgumentsToCpu(TorchFunctionMode):
    """Puts the CPU in the place of a CUDA device among the arguments of torch's functions."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.cuda or func is Tensor.pin_memory:
            return args[0]
        if func is Tensor.to and len(args) > 1:
            args = (args[0], _cpu_for_cuda(args[1]), *args[2:])
        # `torch.device("cuda")` only makes a name, which is replaced when it is used.
        if not kwargs or func is torch.device:
            return func(*args, **(kwargs or {}))
        if "device" in kwargs:
            kwargs = kwargs | {"device": _cpu_for_cuda(kwargs["device"])}
        if "pin_memory" in kwargs:
            kwargs = kwargs | {"pin_memory": False}
        return func(*args, **kwargs)


class _IdleEvent:
    """Stands in for torch.cuda.Event, with which a model may time its own parts."""

    def __init__(self, wait: Callable[[], None], *args: Any, **kwargs: Any) -> None:
        self.synchronize = wait

    def record(self, stream: Any = None) -> None:
        pass

    def elapsed_time(self, end: Any) -> float:
        # A model may divide by this time, so it is not 0.
        return 1.0


def _for_the_model(stand_in: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function or a class that runs `stand_in` if the model calls it, and otherwise `real`."""

    def function(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if is_model_code(sys._getframe(1)) else real)(*args, **kwargs)

    if not isinstance(real, type):
        return function

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return (stand_in if is_model_code(sys._getframe(1)) else real)(*args, **kwargs)

    # A class must stay one, because a library that is imported meanwhile may name it in an annotation.
    return type(real.__name__, (real,), {"__new__": new})


def _returning(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


class CudaDevice:
    """A GPU as a model's Python code sees it."""

    def __init__(self, *, is_ampere_or_later: bool) -> None:
        self._is_ampere_or_later = is_ampere_or_later
        # Whether the model has asked for the compute capability, by which it may have chosen its layers or its dtype.
        # If it has, the caller knows that an estimate for one GPU may not hold for an older or a newer one.
        self.capability_was_read = False
        # The caller may replace this, to say which tensors the model would keep in the host's memory even if it had a
        # GPU. Such a tensor gives its true device.
        self.is_on_host: Callable[[Tensor], bool] = lambda tensor: False
        # The caller may replace this too, to be told each time that the host waits for the GPU outside any operator.
        self.note_sync: Callable[[str], None] = lambda name: None

    def wait(self, device: Any = None) -> None:
        """Stand in for `torch.cuda.synchronize`, and for the method of that name of a stream or an event."""
        self.note_sync("synchronize")

    def _capability(self, device: Any = None) -> tuple[int, int]:
        self.capability_was_read = True
        return _AMPERE if self._is_ampere_or_later else _TURING

    def _has_bfloat16(self, including_emulation: bool = True) -> bool:
        # Any GPU can emulate bfloat16, but only Ampere and later ones have it in hardware.
        return including_emulation or self._capability() >= _AMPERE

    def _property(self, answer: Any, real: Callable[[Tensor], Any]) -> property:
        """Make a property of tensors. It gives the model `answer` for a tensor that would be on the GPU."""

        def read(tensor: Tensor) -> Any:
            if is_model_code(sys._getframe(1)) and tensor.is_cpu and not self.is_on_host(tensor):
                return answer
            return real(tensor)

        return property(read)

    def _cuda_functions(self) -> dict[str, Callable[..., Any]]:
        """Map names in `torch.cuda` to their replacements. Any other function there fails without a real GPU."""
        stand_ins: dict[str, Callable[..., Any]] = {
            "is_available": _returning(True),
            "device_count": _returning(1),
            "current_device": _returning(0),
            "get_device_name": _returning("NVIDIA GPU"),
            "get_device_capability": self._capability,
            "is_bf16_supported": self._has_bfloat16,
            "is_current_stream_capturing": _returning(False),
            "set_device": _returning(None),
            "synchronize": self.wait,
            "current_stream": _returning(SimpleNamespace(synchronize=self.wait)),
            "reset_peak_memory_stats": _returning(None),
            "device": _returning(nullcontext()),
            "Event": partial(_IdleEvent, self.wait),
        }
        return {name: _for_the_model(stand_in, getattr(torch.cuda, name)) for name, stand_in in stand_ins.items()}

    @contextmanager
    def pretended(self) -> Iterator[None]:
        """Tell the model's code in a `with` block that it runs on this GPU."""
        answers = {"device": _GPU, "is_cuda": True, "is_cpu": False}
        properties = {name: partial(self._property, answer) for name, answer in answers.items()}
        mode = _CudaArgumentsToCpu()
        with (
            # Each of `properties` is called with the getter of the real property, and returns its replacement.
            replacing_tensor_properties(properties),
            replacing_cuda_functions(self._cuda_functions()),
            # This covers the devices that are given to `torch.Generator` and `torch.load`, which `mode` does not see.
            replacing_named_devices(_cpu_for_cuda),
            # Checkpointing runs the model's code again in the backward pass, so `mode` is entered there too.
            entering_in_backward(mode),
            mode,
        ):
            yield
