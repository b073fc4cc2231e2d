"""What this process has of the machine. Nothing that identifies the machine is stored, or sent to anyone."""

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

_SHARE_OF_FREE_MEMORY = 0.8
_LIBRARIES = (
    "framecost",
    "av",
    "fvcore",
    "opencv-python-headless",
    "torchvision",
    "timm",
    "transformers",
    "onnxruntime",
    "openvino",
)


def default_threads() -> int:
    return min(torch.get_num_threads(), usable_cores())


def memory_limit_mb(asked_mb: float | None, device: str) -> float:
    """What was asked for, or else most of what is free."""
    return asked_mb or _SHARE_OF_FREE_MEMORY * DEVICES[device].free_bytes() / 1e6


@cache
def _cpu() -> tuple[str, str]:
    """The CPU's name and model. The model is the numbers that it reports, and the instructions that torch uses."""
    info = cpuinfo.get_cpu_info()
    model = [f"{part} {info[part]}" for part in ("family", "model") if part in info]
    return str(info.get("brand_raw", platform.machine())), " ".join([*model, torch.backends.cpu.get_cpu_capability()])


@cache
def describe_machine(device: str) -> Machine:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: found.version for name in _LIBRARIES for found in list(distributions(name=name))[:1]}
    cpu, cpu_model = _cpu()
    # A caller's own module may be on a kind of device that the commands do not know.
    accelerator, libraries = DEVICES[device].description(cpu) if device in DEVICES else (device, {})
    gigabytes = memory_bytes()[0] / 1e9
    return Machine(
        cpu=cpu,
        cpu_model=cpu_model,
        cores=usable_cores(),
        memory_gb=round(gigabytes, 0 if gigabytes > 4 else 1),
        system=f"{platform.system()} {platform.machine()}",
        accelerator=accelerator,
        versions=versions | libraries,
    )


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Run torch on one thread. Workers build side by side, and their threads would mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def keep_telemetry_off() -> None:
    """Keep ONNX Runtime, OpenVINO and NNCF from reporting to their makers. Importing one is enough to send an event."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # OpenVINO and NNCF use a stub when this import fails. Only their latest releases have a variable to opt out.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
