"""Describe the machine without identifying it, choose default threads and memory, and keep libraries' telemetry off."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import distributions

import cpuinfo
import torch

from framecost.bench.host.allowance import memory_bytes, usable_cores
from framecost.bench.host.devices import DEVICES
from framecost.bench.records.record import Machine

# Without --max-memory, a worker may take this share of the free memory.
_SHARE_OF_FREE_MEMORY = 0.8
# A record holds the version of each of these packages, if it is installed.
_LIBRARIES = (
    "framecost",
    "av",
    "fvcore",
    "opencv-python-headless",
    "torchvision",
    "timm",
    "transformers",
    "diffusers",
    "onnxruntime",
    "openvino",
)


def default_threads() -> int:
    return min(torch.get_num_threads(), usable_cores())


def memory_limit_mb(asked_mb: float | None, device: str) -> float:
    """A worker's limit on memory: what the user asked for, or else most of what is free."""
    if asked_mb is not None:
        return asked_mb
    return _SHARE_OF_FREE_MEMORY * DEVICES[device].free_bytes() / 1e6


@cache
def _cpu() -> tuple[str, str]:
    """The CPU's name and model. The model is its family and model numbers, and the instruction set that torch uses."""
    info = cpuinfo.get_cpu_info()
    model = [f"{part} {info[part]}" for part in ("family", "model") if part in info]
    return str(info.get("brand_raw", platform.machine())), " ".join([*model, torch.backends.cpu.get_cpu_capability()])


@cache
def describe_machine(device: str) -> Machine:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in _LIBRARIES:
        installed = list(distributions(name=name))
        if installed:
            versions[name] = installed[0].version
    cpu, cpu_model = _cpu()
    # DEVICES has the CPU, CUDA and MPS. A module that is passed to `framecost.measure` may be on another kind of
    # device, whose name then serves as its description.
    # The CPU's name is passed because Apple's GPU is named after its processor.
    accelerator, library_versions = DEVICES[device].description(cpu) if device in DEVICES else (device, {})
    total_bytes, _free_bytes = memory_bytes()
    gigabytes = total_bytes / 1e9
    return Machine(
        cpu=cpu,
        cpu_model=cpu_model,
        cores=usable_cores(),
        # Whole gigabytes are precise enough, except on a small machine.
        memory_gb=round(gigabytes, 0 if gigabytes > 4 else 1),
        system=f"{platform.system()} {platform.machine()}",
        accelerator=accelerator,
        versions=versions | library_versions,
    )


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Run torch on one thread. When several workers run at once, more threads would mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def keep_telemetry_off() -> None:
    """Keep ONNX Runtime, OpenVINO and NNCF (OpenVINO's library for quantising) from sending usage data to their makers.

    Importing one of them is enough to send some, so call this first.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # Only the latest releases of OpenVINO and NNCF have an environment variable to opt out. But every release sends
    # nothing if the package openvino_telemetry cannot be imported, and None in sys.modules makes that import fail.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
