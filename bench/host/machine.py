"""What this machine has, described without anything that identifies it."""

import math
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import cpuinfo
import psutil
import torch

from framecost.bench.records.record import Machine
from framecost.errors import InputError, suggest

_SHARE_OF_FREE_MEMORY = 0.8
_LIBRARIES = ("framecost", "av", "fvcore", "opencv-python-headless", "torchvision", "timm", "transformers")
_CGROUP = Path("/sys/fs/cgroup")


def _present() -> dict[str, bool]:
    return {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}


def resolve_device(name: str | None) -> str:
    """The device asked for, or the best one present."""
    devices = _present()
    usable = [device for device, present in devices.items() if present]
    if name is None:
        return usable[0]
    if name not in devices:
        raise InputError(f"No device is named {name!r}. {suggest(name, devices)}")
    if name not in usable:
        raise InputError(f"torch finds no {name} device on this machine. Use --device {usable[0]}.")
    return name


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads() -> int:
    return min(torch.get_num_threads(), usable_cores())


def _free_in_container() -> float:
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no container, or no limit
        return math.inf
    return limit - int(usage["anon"])


def memory_limit_mb(asked_mb: float | None, device: str) -> float:
    """What was asked for, or else most of what is free."""
    if asked_mb:
        return asked_mb
    if device == "cuda":
        return _SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info()[0] / 1e6
    return _SHARE_OF_FREE_MEMORY * float(min(psutil.virtual_memory().available, _free_in_container())) / 1e6


@cache
def _cpu_name() -> str:
    return str(cpuinfo.get_cpu_info().get("brand_raw", platform.machine()))


@cache
def describe_machine(device: str) -> Machine:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: found.version for name in _LIBRARIES for found in list(distributions(name=name))[:1]}
    accelerator = None
    if device == "cuda":
        accelerator = torch.cuda.get_device_name()
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    elif device == "mps":
        accelerator = f"{_cpu_name()} GPU"
    return Machine(
        cpu=_cpu_name(),
        cores=usable_cores(),
        memory_gb=round(psutil.virtual_memory().total / 1e9),
        system=f"{platform.system()} {platform.machine()}",
        accelerator=accelerator,
        versions=versions,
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


def synchroniser(devices: Iterable[torch.device]) -> Callable[[], None]:
    """A function that waits for the work queued on `devices`."""
    queues = {device for device in devices if device.type not in ("cpu", "meta")}

    def synchronise() -> None:
        for device in queues:
            torch.accelerator.synchronize(device)

    return synchronise
