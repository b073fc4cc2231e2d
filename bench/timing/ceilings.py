"""Measure how fast this machine multiplies matrices and copies memory, on torch's current threads.

A `Sampler` times a call. Its `synchroniser` waits for the device to finish before the clock is read.
"""

from collections.abc import Callable
from functools import cache, partial
from statistics import median
from typing import Any

import cpuinfo
import torch

from framecost.bench.host.devices import DEVICES, synchroniser
from framecost.bench.records.profiles import Transfer
from framecost.bench.timing.stopwatch import Sampler

# Once a product takes this long, no larger one is tried. Without hardware for the dtype, it could take seconds.
_SLOW_PRODUCT_S = 0.02
# This is assumed where the processor reports no plausible last-level cache.
_USUAL_CACHE_BYTES = 32 << 20
_SMALLEST_PLAUSIBLE_CACHE_BYTES = 4 << 20
_LARGEST_COPY_BYTES = 1 << 30
_FLOAT32_BYTES = 4


def _seconds(call: Callable[[], Any], device: str, *, for_s: float = 0.03) -> float:
    """The median time of a call, over samples that take `for_s` in all."""
    sampler = Sampler(call, synchroniser([torch.device(device)]))
    # `block` is the number of calls in a sample, which is chosen to take about half a millisecond.
    sampler.block = max(1, int(0.0005 / _best_seconds(call, device)))
    return median(sampler.samples_ms(for_s)) / 1000


def _best_seconds(call: Callable[[], Any], device: str) -> float:
    """The shortest of a few calls, so that one stall cannot choose the wrong product."""
    sampler = Sampler(call, synchroniser([torch.device(device)]))
    # When asked to sample for no time at all, the sampler takes one sample.
    return min(sample for _ in range(3) for sample in sampler.samples_ms(seconds=0)) / 1000


def _products(side: int, dtype: torch.dtype, device: str) -> list[Callable[[], Any]]:
    """The ways to multiply two square matrices of this side."""
    left, right = torch.randn(2, side, side, device=device).to(dtype)
    ways: list[Callable[[], Any]] = [partial(torch.mm, left, right, out=torch.empty_like(left))]
    if device == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # Convolutions run on oneDNN, which on some processors is much faster than the BLAS behind torch.mm.
        # Its linear layer takes a weight that is packed in oneDNN's own layout, for a batch of `side` rows.
        packed = torch.ops.mkldnn._reorder_linear_weight(right, side)
        bias = None
        # The layer can apply an activation, given by its name, its scalar arguments and its algorithm.
        no_activation: tuple[str, list[float], str] = ("none", [], "")
        ways.append(partial(torch.ops.mkldnn._linear_pointwise, left, packed, bias, *no_activation))
    return ways


@cache
def _fastest_product(dtype: str, device: str) -> tuple[int, Callable[[], Any]]:
    """Try several sizes and ways. Returns the macs and the function of the product with the highest rate."""
    tensor_type = torch.float32 if dtype == "tf32" else getattr(torch, dtype)
    rates: dict[tuple[int, Callable[[], Any]], float] = {}
    # Each kind of device lists the sides of the matrices to try on it, from the smallest up.
    for side in DEVICES[device].product_sides:
        macs = side**3
        seconds = {product: _best_seconds(product, device) for product in _products(side, tensor_type, device)}
        rates |= {(macs, product): macs / taken for product, taken in seconds.items()}
        if min(seconds.values()) > _SLOW_PRODUCT_S:
            break
    return max(rates, key=rates.__getitem__)


def product_gmacs_per_s(dtype: str, device: str) -> float:
    """The typical rate, at this moment, of the fastest square matrix product. The device stays set to `dtype`."""
    DEVICES[device].set_precision(dtype)
    macs, product = _fastest_product(dtype, device)
    return macs / _seconds(product, device) / 1e9


def cache_bytes(device: str) -> int:
    """The size of the last-level cache: a CUDA GPU's own, and otherwise the processor's."""
    if device == "cuda":
        return int(torch.cuda.get_device_properties(0).L2_cache_size)
    reported = cpuinfo.get_cpu_info().get("l3_cache_size")
    if isinstance(reported, int) and reported > _SMALLEST_PLAUSIBLE_CACHE_BYTES:
        return reported
    return _USUAL_CACHE_BYTES


def _copy_gb_per_s(size: int, device: str) -> float:
    """The rate of a copy of `size` bytes, in bytes read plus bytes written."""
    source, target = torch.ones(2, size // _FLOAT32_BYTES, device=device)
    return 2 * size / _seconds(partial(target.copy_, source), device, for_s=0.1) / 1e9


def copy_rates(cache: int, device: str) -> tuple[float, float]:
    """Two rates of copying, in GB/s: the best for data that fits in `cache` bytes, and that for far larger data."""
    outside = _copy_gb_per_s(min(4 * cache, _LARGEST_COPY_BYTES), device)
    sizes_that_fit = [cache // divisor for divisor in (4, 16, 32, 64, 128)]
    return max(outside, *(_copy_gb_per_s(size, device) for size in sizes_that_fit)), outside


def transfers(shape: tuple[int, ...], device: str) -> list[Transfer]:
    """Time the copying of a clip of this shape from the host to an accelerator. Only CUDA has pinned memory."""
    found = []
    for dtype in ("uint8", "float32") if device != "cpu" else ():
        for pinned in (False, True) if device == "cuda" else (False,):
            clip = torch.ones(shape, dtype=getattr(torch, dtype), pin_memory=pinned)
            seconds = _seconds(partial(clip.to, device, non_blocking=pinned), device, for_s=0.1)
            found.append(Transfer(dtype=dtype, pinned=pinned, bytes=clip.nbytes, ms=1000 * seconds))
    return found
