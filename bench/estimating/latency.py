"""Estimate a call's time on a GPU, from the kernels that it launches and the GPU's data sheet."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from framecost.bench.counting.formulas import bytes_read, bytes_written
from framecost.bench.planning.gpus import Gpu
from framecost.bench.records.measurement import Interval
from framecost.bench.workload.call import tensors_in

Precision = Literal["half", "tf32", "float32"]


# cuDNN launches these itself, so they do not wait for Python.
RECURRENT_STEP = "recurrent step"


class Kernel(NamedTuple):
    kind: str
    macs: int
    bytes: int
    precision: Precision = "float32"


# How many times longer than at the data sheet's rates a kind of kernel takes to compute, and to move its bytes.
# benchmarks/gpu_estimates.py fits these constants.
SLOWDOWNS: dict[str, float] = {
    "convolution macs": 1.22,
    "convolution bytes": 3.84,
    "pointwise macs": 1.37,
    "pointwise bytes": 1.87,
    "grouped macs": 1.58,
    "grouped bytes": 5.52,
    "depthwise macs": 22.75,
    "convolution backward macs": 2.14,
    "convolution backward bytes": 2.35,
    "depthwise backward macs": 25.43,
    "depthwise backward bytes": 11.76,
    "product bytes": 2.01,
    "norm backward bytes": 3.02,
    "pooling bytes": 1.87,
    "reduction bytes": 1.43,
    "transposition bytes": 2.13,
    "power": 0.91,
    "3D convolution macs": 1.88,
    "3D depthwise macs": 1.53,
}
# Assumed: the energy of a mac doubles with each step in precision.
_ENERGY: dict[Precision, int] = {"half": 1, "tf32": 2, "float32": 4}
# The range, as factors of the estimate, where published times have confirmed it, and anywhere else.
CONFIRMED_RANGE, WIDE_RANGE = (0.72, 1.43), (0.6, 1.78)
_NOTICEABLE_SHARE = 0.1
# Assumed: what a kernel takes however small it is.
_SHORTEST_KERNEL_MS = 0.003
# What Python and torch take to launch one. A Xeon server took 19 to 37 µs, and a desktop's cores are faster.
_LAUNCH_MS, _LAUNCH_RANGE_MS = 0.024, (0.013, 0.039)
# Tensor cores work on whole tiles of input and output channels.
_INPUT_TILE, _OUTPUT_TILE = 8, 32
_KINDS_BY_NAME = {
    "batch_norm_backward": "norm backward",
    "pool|upsample": "pooling",
    "softmax|group_norm|::(sum|mean|var|std|amax|linalg_vector_norm)$": "reduction",
}


def _convolution(given: Mapping[str, Any], macs: int) -> tuple[str, int]:
    """The kind of a convolution, and its macs with those that only fill a tile."""
    outputs, inputs, *window = given["weight"].shape
    groups, backward = given["groups"], " backward" if "grad_output" in given else ""
    prefix = "3D " if len(window) == 3 else ""
    if inputs == 1 and groups > 1:
        return f"{prefix}depthwise{backward}", macs
    if given["weight"].dtype != torch.float32:
        for channels, tile in ((inputs, _INPUT_TILE), (outputs // groups, _OUTPUT_TILE)):
            macs = macs * math.ceil(channels / tile) * tile // channels
    if backward:
        return f"{prefix}convolution backward", macs
    return prefix + ("grouped" if groups > 1 else "pointwise" if max(window) == 1 else "convolution"), macs


def _transposes(inputs: list[Tensor], output: Tensor) -> bool:
    """Whether neighbours in the output's memory lie apart in an input's."""
    axes = [axis for axis in range(output.dim()) if output.shape[axis] > 1]
    inner = min(axes, key=output.stride, default=None)
    return inner is not None and any(t.dim() == output.dim() and t.shape[inner] > 1 < t.stride(inner) for t in inputs)


def kernel_of(name: str, given: Mapping[str, Any], result: Any, macs: int, *, tf32: bool) -> Kernel:
    """The kernel that an operator launches."""
    inputs, outputs = tensors_in(dict(given)), tensors_in(result)
    moved = bytes_read(inputs) + bytes_written(outputs)
    if not macs:
        named = (kind for pattern, kind in _KINDS_BY_NAME.items() if re.search(pattern, name))
        return Kernel(next(named, "transposition" if _transposes(inputs, outputs[0]) else "elementwise"), 0, moved)
    kind = "attention" if "attention" in name else "product"
    if "groups" in given:
        kind, macs = _convolution(given, macs)
    if "depthwise" in kind:
        # It has no use for tensor cores.
        return Kernel(kind, macs, moved)
    return Kernel(kind, macs, moved, "half" if inputs[0].element_size() == 2 else "tf32" if tf32 else "float32")


def kernel_ms(kernel: Kernel, gpu: Gpu, slowdowns: Mapping[str, float] = SLOWDOWNS) -> float:
    """A kernel's time. Computing and moving overlap, so the longer of the two decides most of it."""
    kind, is_depthwise = kernel.kind.removeprefix("3D "), "depthwise" in kernel.kind
    tflops = getattr(gpu, f"{kernel.precision}_tflops") or gpu.float32_tflops
    computing_ms = 2 * kernel.macs / tflops / 1e9 * slowdowns.get(f"{kind} macs", 1)
    if kind != kernel.kind:
        computing_ms *= slowdowns["3D depthwise macs" if is_depthwise else "3D convolution macs"]
    if not is_depthwise:
        # A GPU that computes much for each watt lowers its clock under load.
        computing_ms *= math.hypot(1, slowdowns["power"] * _ENERGY[kernel.precision] * tflops / gpu.watts)
    moving_ms = kernel.bytes / gpu.gb_per_s / 1e6 * slowdowns.get(f"{kind} bytes", 1)
    overlapped_ms: float = (computing_ms**2 + moving_ms**2) ** 0.5
    return overlapped_ms * (gpu.time_factor or 1) + _SHORTEST_KERNEL_MS


class Latency(NamedTuple):
    ms: float
    range: Interval
    waits_for_launches: bool


def trains_3d_convolutions(kernels: Counter[Kernel], gpu: Gpu) -> bool:
    """Whether their backward pass is a noticeable part of the call. Its time depends on cuDNN's choice of kernel."""
    times = {kernel: calls * kernel_ms(kernel, gpu) for kernel, calls in kernels.items()}
    backward_ms = sum(ms for kernel, ms in times.items() if re.fullmatch("3D .* backward", kernel.kind))
    return backward_ms > _NOTICEABLE_SHARE * sum(times.values())


def latency_of(kernels: Counter[Kernel], gpu: Gpu, slowdowns: Mapping[str, float] = SLOWDOWNS) -> Latency:
    """The time of a call: that of its kernels, or of launching them if that takes longer."""
    times = {kernel: calls * kernel_ms(kernel, gpu, slowdowns) for kernel, calls in kernels.items()}
    busy_ms, launches = (
        sum(times.values()),
        sum(calls for kernel, calls in kernels.items() if kernel.kind != RECURRENT_STEP),
    )

    def is_unconfirmed(kernel: Kernel) -> bool:
        in_full_precision = bool(kernel.macs) and kernel.precision != "half" and "depthwise" not in kernel.kind
        return kernel.kind.startswith(("3D", RECURRENT_STEP)) or in_full_precision

    unconfirmed_ms = sum(ms for kernel, ms in times.items() if is_unconfirmed(kernel))
    is_confirmed = gpu.time_factor and not gpu.keeps_wide_range and unconfirmed_ms < _NOTICEABLE_SHARE * busy_ms
    low, high = CONFIRMED_RANGE if is_confirmed else WIDE_RANGE
    fastest_launch, slowest_launch = _LAUNCH_RANGE_MS
    return Latency(
        max(busy_ms, launches * _LAUNCH_MS),
        (max(low * busy_ms, launches * fastest_launch), max(high * busy_ms, launches * slowest_launch)),
        waits_for_launches=launches * _LAUNCH_MS > busy_ms,
    )
