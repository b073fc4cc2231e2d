"""All that differs between devices: waiting, clocks, memory, precision and description.

The code for MPS, Apple's GPU backend, has not run on real hardware.

A process's CUDA context, the state that CUDA keeps for it, takes memory on the GPU. Of the methods of `Device`, only
`take_workspaces` and those after it create a context. A command's own process can therefore call the earlier methods,
and still leave the whole GPU to its workers.
"""

import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, Literal

import torch

from framecost.bench.host.allowance import memory_bytes
from framecost.bench.host.clock import Clock, clock_from
from framecost.errors import InputError, suggest

# A GPU's load is read up to this many times, with this pause between the readings.
_LOAD_READINGS = 6
_LOAD_PAUSE_S = 0.25
# A GPU whose load is at most this counts as idle.
_IDLE_PERCENT = 10


class Device:
    """The CPU. It is also the base class of the other devices, which override what differs."""

    is_accelerator = False
    # Whether torch's profiler can time the device's kernels.
    traces_kernels = False
    # Whether the peak memory is that of torch's allocations, or is what the device's driver reports.
    peak_method: Literal["allocations", "driver"] = "allocations"
    # The memory that a worker takes before it has a model: on the host, and on the device.
    worker_mb = (100, 0)
    # An estimate of memory from shapes is multiplied by this, to allow for scratch space and gaps in the heap.
    scratch_factor = 2.5
    # The sizes of the square matrices whose products are timed, to find the device's highest rate of arithmetic.
    product_sides = (256, 512, 1024)

    def is_present(self) -> bool:
        return True

    def fault(self) -> str | None:
        """The reason why a device that is present cannot be used, or None if it works."""
        return None

    def is_exclusive(self) -> bool:
        """Whether only one process at a time may use the device."""
        return False

    def description(self, cpu: str) -> tuple[str | None, dict[str, str]]:
        """An accelerator's name, and its libraries' versions. `cpu` is the processor's name."""
        return None, {}

    def dtypes(self) -> tuple[str, ...]:
        return ("float32", "bfloat16", "float16")

    def free_bytes(self) -> float:
        _total, free = memory_bytes()
        return free

    def set_precision(self, dtype: str) -> None:
        """Give convolutions and matrix products the one precision that `dtype` names, whatever a model has set."""
        for operation in ("matmul", "conv", "rnn"):
            # mkldnn is torch's library of CPU kernels. "ieee" is full float32, and "none" is torch's default.
            setting = getattr(torch.backends.mkldnn, operation)
            if setting.fp32_precision not in ("none", "ieee"):
                setting.fp32_precision = "ieee"

    def settings(self) -> dict[str, Any]:
        """The settings in force that bear on speed."""
        return {}

    def apply_settings(self, settings: Mapping[str, Any]) -> None:
        """Put in force the settings that another process read with its `Device.settings` method."""

    def set_tuning(self, is_on: bool) -> None:
        """Choose whether the device's library tries several algorithms for each convolution, and keeps the fastest."""

    def clock(self) -> Clock | None:
        """The device's clock frequency at this moment and whether it is throttled, or None if it cannot be read."""
        return None

    def share_in_other_use(self) -> float:
        """The share of the time in which other programs use the device. Call it while none of our work runs."""
        return 0

    def take_workspaces(self) -> int:
        """Make the device's libraries allocate their workspaces, the scratch memory that they keep between calls.

        Returns the bytes that this added. Each CUDA stream, which is a queue of kernels, has its own workspaces. This
        call covers the current stream.
        """
        return 0

    def allocated_bytes(self) -> int:
        """The memory that this process holds on an accelerator."""
        return 0

    def peak_bytes(self) -> int:
        return self.allocated_bytes()

    def reset_peak(self) -> None:
        pass

    def limit_memory(self, limit_bytes: float) -> None:
        """Make the device's allocator refuse to go beyond this size, if it can."""

    def synchronise(self) -> None:
        pass

    def is_broken(self) -> bool:
        """Whether an error has left the device unusable for the rest of this process, as most CUDA errors do."""
        try:
            self.synchronise()
        except RuntimeError:
            return True
        return False


class Cuda(Device):
    """A GPU that torch drives through CUDA. `Device` explains the attributes and the methods."""

    is_accelerator = True
    traces_kernels = True
    worker_mb = (1500, 700)
    scratch_factor = 1.5
    product_sides = (2048, 4096, 8192)

    def is_present(self) -> bool:
        return torch.cuda.is_available()

    def fault(self) -> str | None:
        major, minor = torch.cuda.get_device_capability()
        # torch lists the GPU architectures that it was compiled for, such as sm_86 for compute capability 8.6.
        builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
        # A build for AMD's GPUs (HIP), or one that lists no architectures, cannot be checked this way.
        if torch.version.hip or not builds:
            return None
        for kind, built_major, built_minor in builds:
            # Machine code (sm) runs on later minor versions, and intermediate code (compute) on any later version.
            is_new_enough = (major, minor) >= (int(built_major), int(built_minor))
            if is_new_enough and (kind == "compute" or int(built_major) == major):
                return None
        return f"This build of torch has no kernels for the {torch.cuda.get_device_name()} (sm_{major}{minor})."

    @cached_property
    def _nvml_handle(self) -> Any:
        """The GPU's handle in NVML, NVIDIA's management library, which needs no context. None without NVML."""
        import pynvml

        # The device is either a whole GPU or a partition of one, which NVIDIA calls MIG (multi-instance GPU).
        for kind in ("GPU", "MIG"):
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                return pynvml.nvmlDeviceGetHandleByUUID(f"{kind}-{torch.cuda.get_device_properties().uuid}")
        return None

    def _query_nvml(self, quantity: str, *arguments: Any) -> Any:
        """Call NVML's function nvmlDeviceGet<quantity>. Returns None if NVML cannot answer."""
        import pynvml

        if self._nvml_handle is None:
            return None
        with suppress(pynvml.NVMLError):
            return getattr(pynvml, f"nvmlDeviceGet{quantity}")(self._nvml_handle, *arguments)
        return None

    def is_exclusive(self) -> bool:
        # Compute mode 0 is the default, in which processes share the GPU.
        return bool(self._query_nvml("ComputeMode"))

    def description(self, cpu: str) -> tuple[str | None, dict[str, str]]:
        return torch.cuda.get_device_name(), {
            "cuda": str(torch.version.cuda),
            "cudnn": str(torch.backends.cudnn.version()),
        }

    def dtypes(self) -> tuple[str, ...]:
        # TF32 is NVIDIA's faster, less precise format for float32 products. It came with compute capability 8.0.
        has_tf32 = torch.cuda.get_device_capability() >= (8, 0)
        return (*super().dtypes(), "tf32") if has_tf32 else super().dtypes()

    def free_bytes(self) -> float:
        memory = self._query_nvml("MemoryInfo")
        return float(memory.free if memory else torch.cuda.get_device_properties().total_memory)

    def set_precision(self, dtype: str) -> None:
        # torch has an old and a new set of switches for TF32, and raises if they disagree. So both are set.
        torch.set_float32_matmul_precision("high" if dtype == "tf32" else "highest")
        torch.backends.cudnn.allow_tf32 = dtype == "tf32"
        for setting in self._precisions():
            setting.fp32_precision = "tf32" if dtype == "tf32" else "ieee"

    def _precisions(self) -> list[Any]:
        """The objects that hold torch's `fp32_precision` for matrix products, convolutions and recurrent layers."""
        cudnn: Any = torch.backends.cudnn
        return [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]

    def settings(self) -> dict[str, Any]:
        products, convolutions, _ = (setting.fp32_precision == "tf32" for setting in self._precisions())
        return {
            "matmul_tf32": products,
            "cudnn_tf32": convolutions,
            "cudnn_benchmark": torch.backends.cudnn.benchmark,
            "cudnn_deterministic": torch.backends.cudnn.deterministic,
        }

    def apply_settings(self, settings: Mapping[str, Any]) -> None:
        torch.set_float32_matmul_precision("high" if settings["matmul_tf32"] else "highest")
        torch.backends.cudnn.allow_tf32 = settings["cudnn_tf32"]
        torch.backends.cudnn.deterministic = settings["cudnn_deterministic"]
        self.set_tuning(settings["cudnn_benchmark"])

    def set_tuning(self, is_on: bool) -> None:
        torch.backends.cudnn.benchmark = is_on

    def clock(self) -> Clock | None:
        import pynvml

        # SM stands for the streaming multiprocessors, which run the kernels.
        mhz = self._query_nvml("ClockInfo", pynvml.NVML_CLOCK_SM)
        if mhz is None:
            return None
        default_mhz = self._query_nvml("DefaultApplicationsClock", pynvml.NVML_CLOCK_SM)
        return clock_from(mhz, default_mhz, self._query_nvml("CurrentClocksThrottleReasons"))

    def share_in_other_use(self) -> float:
        # A reading covers up to the last second, in which our own work may have run. So only a load that lasts
        # through all the readings is someone else's.
        for _ in range(_LOAD_READINGS):
            rates = self._query_nvml("UtilizationRates")
            if rates is None or rates.gpu <= _IDLE_PERCENT:
                return 0
            time.sleep(_LOAD_PAUSE_S)
        return float(rates.gpu / 100)

    def take_workspaces(self) -> int:
        before = self.allocated_bytes()
        # cuBLAS keeps one workspace for plain products, one for those with a bias, and more for the thread that runs
        # the backward pass. This small calculation uses them all.
        with torch.enable_grad():
            square = torch.ones(32, 32, device="cuda", requires_grad=True)
            torch.addmm(square[0], square @ square, square).sum().backward()
        del square
        return self.allocated_bytes() - before

    def allocated_bytes(self) -> int:
        return torch.cuda.memory_allocated()

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated()

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats()

    def limit_memory(self, limit_bytes: float) -> None:
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, limit_bytes / torch.cuda.get_device_properties().total_memory)
        )

    def synchronise(self) -> None:
        torch.cuda.synchronize()


class Mps(Device):
    """Apple's GPU. `Device` explains the attributes and the methods."""

    is_accelerator = True
    peak_method = "driver"
    worker_mb = (300, 300)
    scratch_factor = 1.5
    product_sides = (1024, 2048, 4096)

    def is_present(self) -> bool:
        return torch.backends.mps.is_available()

    def description(self, cpu: str) -> tuple[str | None, dict[str, str]]:
        return f"{cpu} GPU", {}

    def allocated_bytes(self) -> int:
        return torch.mps.driver_allocated_memory()

    def synchronise(self) -> None:
        torch.mps.synchronize()


# The devices in order of preference.
DEVICES: dict[str, Device] = {"cuda": Cuda(), "mps": Mps(), "cpu": Device()}


@cache
def _warn_once(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def resolve_device(name: str | None) -> str:
    """The device asked for, or the best one that works."""
    if name is not None and name not in DEVICES:
        raise InputError(f"No device is named {name!r}. {suggest(name, DEVICES)}")
    for candidate in [name] if name else DEVICES:
        device = DEVICES[candidate]
        if not device.is_present():
            continue
        fault = device.fault()
        if fault is None:
            return candidate
        if name:
            raise InputError(f"{fault} Install a build that has, or use `--device cpu`.")
        _warn_once(f"{fault} Using the CPU, as `--device cpu` does.")
    raise InputError(f"torch finds no {name} device on this machine. Use `--device {resolve_device(None)}`.")


def synchroniser(devices: Iterable[torch.device]) -> Callable[[], None]:
    """A function that waits for the work queued on `devices`. A user's module may be spread over several."""
    accelerators = {device for device in devices if device.type not in ("cpu", "meta")}

    def synchronise() -> None:
        for device in accelerators:
            torch.accelerator.synchronize(device)

    return synchronise
