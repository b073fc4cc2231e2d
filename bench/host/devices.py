"""All that differs between devices: waiting, clocks, memory, precision and description.

MPS has not run on real hardware. Nothing here but `take_workspaces` and below makes a CUDA context, so a
command's own process can ask the rest and leave the GPU to its workers.
"""

import re
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, Literal

import torch

from framecost.bench.host.allowance import memory_bytes
from framecost.errors import InputError, suggest

_LOAD_READINGS, _LOAD_PAUSE_S, _IDLE_PERCENT = 6, 0.25, 10


class Device:
    """The CPU, and what any other device does unless it says otherwise."""

    is_accelerator = False
    peak_method: Literal["allocations", "driver"] = "allocations"
    # What a worker takes before it has a model, on the host and on the device.
    worker_mb = (100, 0)
    # For scratch space and gaps in the heap, which an estimate from shapes does not see.
    scratch_factor = 2.5
    product_sides = (256, 512, 1024)

    def is_present(self) -> bool:
        return True

    def fault(self) -> str | None:
        """Why a device that is present cannot be used."""
        return None

    def is_exclusive(self) -> bool:
        """Whether only one process at a time may use it."""
        return False

    def description(self, cpu: str) -> tuple[str | None, dict[str, str]]:
        """An accelerator's name, and its libraries' versions."""
        return None, {}

    def dtypes(self) -> tuple[str, ...]:
        return ("float32", "bfloat16", "float16")

    def free_bytes(self) -> float:
        return memory_bytes()[1]

    def set_precision(self, dtype: str) -> None:
        """Give convolutions and matrix products the one precision that `dtype` names, whatever a model has set."""
        for operation in ("matmul", "conv", "rnn"):
            if (setting := getattr(torch.backends.mkldnn, operation)).fp32_precision not in ("none", "ieee"):
                setting.fp32_precision = "ieee"

    def settings(self) -> dict[str, Any]:
        """The settings in force that bear on speed."""
        return {}

    def share_in_other_use(self) -> float:
        """The share of the time in which others' work runs on it, while none of ours does."""
        return 0

    def take_workspaces(self) -> int:
        """Have its libraries take the scratch space that they keep for the current stream. Returns the bytes."""
        return 0

    def allocated_bytes(self) -> int:
        return 0

    def peak_bytes(self) -> int:
        return self.allocated_bytes()

    def reset_peak(self) -> None:
        pass

    def limit_memory(self, limit_bytes: float) -> None:
        pass

    def synchronise(self) -> None:
        pass

    def is_broken(self) -> bool:
        """Whether an error has left it unusable for the rest of this process, as most of CUDA's do."""
        try:
            self.synchronise()
        except RuntimeError:
            return True
        return False


class Cuda(Device):
    is_accelerator = True
    worker_mb, scratch_factor, product_sides = (1500, 700), 1.5, (2048, 4096, 8192)

    def is_present(self) -> bool:
        return torch.cuda.is_available()

    def fault(self) -> str | None:
        major, minor = torch.cuda.get_device_capability()
        builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
        # Machine code runs on later minor versions, and intermediate code on any later version.
        if (
            torch.version.hip
            or not builds
            or any(
                (int(a), int(b)) <= (major, minor) and (kind == "compute" or int(a) == major) for kind, a, b in builds
            )
        ):
            return None
        return f"This build of torch has no kernels for the {torch.cuda.get_device_name()} (sm_{major}{minor})."

    @cached_property
    def _handle(self) -> Any:
        """The GPU in NVIDIA's management library, which answers without a context. None where that is missing."""
        import pynvml

        for kind in ("GPU", "MIG"):
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                return pynvml.nvmlDeviceGetHandleByUUID(f"{kind}-{torch.cuda.get_device_properties().uuid}")
        return None

    def _managed(self, question: str) -> Any:
        import pynvml

        with suppress(pynvml.NVMLError):
            return self._handle and getattr(pynvml, f"nvmlDeviceGet{question}")(self._handle)
        return None

    def is_exclusive(self) -> bool:
        # Mode 0 is the default, in which processes share it.
        return bool(self._managed("ComputeMode"))

    def description(self, cpu: str) -> tuple[str | None, dict[str, str]]:
        return torch.cuda.get_device_name(), {
            "cuda": str(torch.version.cuda),
            "cudnn": str(torch.backends.cudnn.version()),
        }

    def dtypes(self) -> tuple[str, ...]:
        return (*super().dtypes(), *(["tf32"] if torch.cuda.get_device_capability() >= (8, 0) else []))

    def free_bytes(self) -> float:
        memory = self._managed("MemoryInfo")
        return float(memory.free if memory else torch.cuda.get_device_properties().total_memory)

    def set_precision(self, dtype: str) -> None:
        # torch has two sets of switches, and raises wherever it reads one that contradicts the other.
        torch.set_float32_matmul_precision("high" if dtype == "tf32" else "highest")
        torch.backends.cudnn.allow_tf32 = dtype == "tf32"
        for setting in self._precisions():
            setting.fp32_precision = "tf32" if dtype == "tf32" else "ieee"

    def _precisions(self) -> list[Any]:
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

    def share_in_other_use(self) -> float:
        # A reading covers up to the last second, in which our own work may have run.
        for _ in range(_LOAD_READINGS):
            if not (rates := self._managed("UtilizationRates")) or rates.gpu <= _IDLE_PERCENT:
                return 0
            time.sleep(_LOAD_PAUSE_S)
        return float(rates.gpu / 100)

    def take_workspaces(self) -> int:
        before = self.allocated_bytes()
        # cuBLAS has one for plain products, one for those with a bias, and more in the backward pass's thread.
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
    is_accelerator, peak_method = True, "driver"
    worker_mb, scratch_factor, product_sides = (300, 300), 1.5, (1024, 2048, 4096)

    def is_present(self) -> bool:
        return torch.backends.mps.is_available()

    def description(self, cpu: str) -> tuple[str | None, dict[str, str]]:
        return f"{cpu} GPU", {}

    def allocated_bytes(self) -> int:
        return torch.mps.driver_allocated_memory()

    def synchronise(self) -> None:
        torch.mps.synchronize()


# The best first.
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
        if not (fault := device.fault()):
            return candidate
        if name:
            raise InputError(f"{fault} Install a build that has, or use `--device cpu`.")
        _warn_once(f"{fault} Using the CPU, as `--device cpu` does.")
    raise InputError(f"torch finds no {name} device on this machine. Use `--device {resolve_device(None)}`.")


def synchroniser(devices: Iterable[torch.device]) -> Callable[[], None]:
    """A function that waits for the work queued on `devices`, which for a caller's own module may be several."""
    queues = {device for device in devices if device.type not in ("cpu", "meta")}

    def synchronise() -> None:
        for device in queues:
            torch.accelerator.synchronize(device)

    return synchronise
