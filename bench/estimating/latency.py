"""Estimate a call's time on a GPU, from the kernels that it launches and the GPU's data sheet.

This is a roofline model. A kernel's time follows from its macs and its bytes at the data sheet's peak rates, each
slowed by a factor that was fitted to measured times for its kind of kernel.

The kinds of convolution are "depthwise", "grouped", "pointwise" for a 1 × 1 kernel, and plain "convolution". A
"product" is a matrix product, and a "transposition" is an elementwise kernel that reads its input out of order.
A `Gpu` holds one GPU's data sheet: its TFLOPS at each precision, its memory's bandwidth and its power limit.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from framecost.bench.counting.flex_attention import FLEX_ATTENTION
from framecost.bench.counting.formulas import bytes_read, bytes_written
from framecost.bench.planning.gpus import Gpu
from framecost.bench.records.measurement import Interval
from framecost.bench.workload.call import tensors_in

Precision = Literal["half", "tf32", "float32"]

# The kind of kernel that takes one step of a recurrent layer. cuDNN launches these, so they do not wait for Python.
RECURRENT_STEP = "recurrent step"


class Kernel(NamedTuple):
    """One launch on the GPU. `kind` picks its factors in SLOWDOWNS, and `bytes` is what it reads and writes."""

    kind: str
    macs: int
    bytes: int
    precision: Precision = "float32"


# Each factor says how many times slower than the data sheet a kind of kernel is. "KIND macs" applies to its computing,
# and "KIND bytes" to its memory traffic. A factor that is not listed is 1. A 3D convolution takes the factors of its
# kind in 2D, and its computing is slowed again: by "3D depthwise macs" if it is depthwise, and otherwise by "3D
# convolution macs". "power" scales the loss of clock speed under load. benchmarks/gpu_estimates.py fits these
# constants.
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
# The relative energy of a mac, which is assumed to double with each step in precision.
_ENERGY: dict[Precision, int] = {"half": 1, "tf32": 2, "float32": 4}
# The true time is expected between these multiples of the estimate. The narrow range is for the GPUs and kernels on
# which published times have confirmed it, and the wide one is for all others.
CONFIRMED_RANGE = (0.72, 1.43)
WIDE_RANGE = (0.6, 1.78)
# Kernels whose time is hard to predict are ignored as a risk up to this share of a call's time on the GPU. Beyond it,
# unconfirmed kernels give the call the wide range, and `trains_3d_convolutions` tells the caller to give no estimate.
_NOTICEABLE_SHARE = 0.1
# Every kernel is assumed to take this long on top of its work, however small it is.
_KERNEL_OVERHEAD_MS = 0.003
# Python and torch take this long to launch a kernel: typically, and at the least and the most. A Xeon server took 19 to
# 37 µs, and a desktop's cores are faster.
_LAUNCH_MS = 0.024
_LAUNCH_RANGE_MS = (0.013, 0.039)
# Tensor cores work on whole tiles of this many input and output channels.
_INPUT_TILE = 8
_OUTPUT_TILE = 32
# An operator without macs gets its kind from the first of these regular expressions that is found in its name.
_KINDS_BY_NAME = {
    "batch_norm_backward": "norm backward",
    "pool|upsample": "pooling",
    "softmax|group_norm|::(sum|mean|var|std|amax|linalg_vector_norm)$": "reduction",
}


def _convolution(arguments: Mapping[str, Any], macs: int) -> tuple[str, int]:
    """Return a convolution's kind of kernel, and its macs.

    Unless it is depthwise or in float32, the macs include the padding of its channels to the tensor cores' tiles.
    """
    out_channels, in_channels_per_group, *kernel_size = arguments["weight"].shape
    groups = arguments["groups"]
    # Only the operator of the backward pass has this argument.
    is_backward = "grad_output" in arguments
    prefix = "3D " if len(kernel_size) == 3 else ""
    if in_channels_per_group == 1 and groups > 1:
        return prefix + ("depthwise backward" if is_backward else "depthwise"), macs

    if arguments["weight"].dtype != torch.float32:
        for channels, tile in ((in_channels_per_group, _INPUT_TILE), (out_channels // groups, _OUTPUT_TILE)):
            macs = macs * math.ceil(channels / tile) * tile // channels
    if is_backward:
        kind = "convolution backward"
    elif groups > 1:
        kind = "grouped"
    elif max(kernel_size) == 1:
        kind = "pointwise"
    else:
        kind = "convolution"
    return prefix + kind, macs


def _transposes(inputs: list[Tensor], output: Tensor) -> bool:
    """Whether elements that are neighbours in the output's memory lie apart in an input's, which makes reading slow."""
    long_axes = [axis for axis in range(output.dim()) if output.shape[axis] > 1]
    if not long_axes:
        return False
    innermost = min(long_axes, key=output.stride)
    return any(
        tensor.dim() == output.dim() and tensor.shape[innermost] > 1 and tensor.stride(innermost) > 1
        for tensor in inputs
    )


def _kind_without_macs(name: str, inputs: list[Tensor], output: Tensor) -> str:
    for pattern, kind in _KINDS_BY_NAME.items():
        if re.search(pattern, name):
            return kind
    return "transposition" if _transposes(inputs, output) else "elementwise"


def kernel_of(name: str, arguments: Mapping[str, Any], result: Any, macs: int, *, tf32: bool) -> Kernel:
    """Describe the kernel that an operator launches. `tf32` says whether float32 products may use TF32."""
    inputs = tensors_in(dict(arguments))
    outputs = tensors_in(result)
    traffic_bytes = bytes_read(inputs) + bytes_written(outputs)
    if not macs:
        return Kernel(_kind_without_macs(name, inputs, outputs[0]), 0, traffic_bytes)

    # Only convolutions have an argument named "groups".
    if "groups" in arguments:
        kind, macs = _convolution(arguments, macs)
    elif name.startswith(FLEX_ATTENTION):
        kind = "flex attention"
    else:
        kind = "attention" if "attention" in name else "product"

    precision: Precision
    if "depthwise" in kind:
        # A depthwise convolution cannot use tensor cores, so it runs at float32's rate whatever its dtype.
        precision = "float32"
    elif inputs[0].element_size() == 2:
        # float16 and bfloat16 both take two bytes.
        precision = "half"
    else:
        precision = "tf32" if tf32 else "float32"
    return Kernel(kind, macs, traffic_bytes, precision)


def kernel_ms(kernel: Kernel, gpu: Gpu, slowdowns: Mapping[str, float] = SLOWDOWNS) -> float:
    """Estimate a kernel's time. Computing and moving bytes overlap, so the longer of the two decides most of it."""
    kind_in_2d = kernel.kind.removeprefix("3D ")
    is_depthwise = "depthwise" in kernel.kind
    tflops = getattr(gpu, f"{kernel.precision}_tflops")
    if tflops is None:
        # GPUs from before Ampere have no TF32.
        tflops = gpu.float32_tflops

    # A mac is two floating-point operations, and one TFLOPS is 1e9 of those in a millisecond.
    computing_ms = 2 * kernel.macs / tflops / 1e9 * slowdowns.get(f"{kind_in_2d} macs", 1)
    if kernel.kind.startswith("3D "):
        computing_ms *= slowdowns["3D depthwise macs" if is_depthwise else "3D convolution macs"]
    if not is_depthwise:
        # A GPU whose peak rate is high for its power limit lowers its clock under load. With `hypot`, the slowdown is
        # near 1 while the power that is needed is small, and grows in proportion to that power once it is large.
        computing_ms *= math.hypot(1, slowdowns["power"] * _ENERGY[kernel.precision] * tflops / gpu.watts)
    # One GB a second is 1e6 bytes in a millisecond.
    moving_ms = kernel.bytes / gpu.gb_per_s / 1e6 * slowdowns.get(f"{kind_in_2d} bytes", 1)

    # This is a smooth maximum of the two times.
    overlapped_ms: float = (computing_ms**2 + moving_ms**2) ** 0.5
    # A GPU that has been measured has a factor that corrects its data sheet.
    if gpu.time_factor is not None:
        overlapped_ms *= gpu.time_factor
    return overlapped_ms + _KERNEL_OVERHEAD_MS


class Latency(NamedTuple):
    """An estimated time with its range, and whether launching the kernels takes longer than running them."""

    ms: float
    range: Interval
    waits_for_launches: bool


def trains_3d_convolutions(kernels: Counter[Kernel], gpu: Gpu) -> bool:
    """Whether the backward pass of 3D convolutions is a noticeable part of the call.

    Its time cannot be estimated, as it depends on which kernel cuDNN chooses.
    """
    times = {kernel: calls * kernel_ms(kernel, gpu) for kernel, calls in kernels.items()}
    backward_ms = sum(ms for kernel, ms in times.items() if re.fullmatch("3D .* backward", kernel.kind))
    return backward_ms > _NOTICEABLE_SHARE * sum(times.values())


def _is_unconfirmed(kernel: Kernel) -> bool:
    """Whether there is no published time against which the estimate for this kind of kernel was checked.

    The published times are for 2D networks in half precision. Those networks include depthwise convolutions, and
    kernels without macs.
    """
    if kernel.kind.startswith(("3D", "flex", RECURRENT_STEP)):
        return True
    return kernel.macs > 0 and kernel.precision != "half" and "depthwise" not in kernel.kind


def latency_of(kernels: Counter[Kernel], gpu: Gpu, slowdowns: Mapping[str, float] = SLOWDOWNS) -> Latency:
    """Estimate the time of a call: that of running its kernels, or of launching them if that takes longer."""
    times = {kernel: calls * kernel_ms(kernel, gpu, slowdowns) for kernel, calls in kernels.items()}
    busy_ms = sum(times.values())
    launches = sum(calls for kernel, calls in kernels.items() if kernel.kind != RECURRENT_STEP)
    launching_ms = launches * _LAUNCH_MS

    unconfirmed_ms = sum(ms for kernel, ms in times.items() if _is_unconfirmed(kernel))
    # A GPU has a `time_factor` only if its times were measured. `keeps_wide_range` is set if too few models were
    # measured on it to trust the narrow range.
    is_confirmed_gpu = gpu.time_factor is not None and not gpu.keeps_wide_range
    is_confirmed = is_confirmed_gpu and unconfirmed_ms < _NOTICEABLE_SHARE * busy_ms
    low_factor, high_factor = CONFIRMED_RANGE if is_confirmed else WIDE_RANGE
    fastest_launch_ms, slowest_launch_ms = _LAUNCH_RANGE_MS
    low_ms = max(low_factor * busy_ms, launches * fastest_launch_ms)
    high_ms = max(high_factor * busy_ms, launches * slowest_launch_ms)
    return Latency(max(busy_ms, launching_ms), (low_ms, high_ms), waits_for_launches=launching_ms > busy_ms)
