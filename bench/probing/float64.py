"""Make a module ready for probing: it runs in float64, with random weights and fast convolutions on tiny frames."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framecost.axes import MOST_FRAMES
from framecost.bench.counting.dispatch import Mode
from framecost.bench.probing.thresholds import Thresholds
from framecost.bench.workload.call import map_tensors, tensors_in
from framecost.bench.workload.holdings import restoring_state, tensors_of, uncompiled

# It is given an operator's name, its operands and its results.
Listener = Callable[[str, list[Tensor], list[Tensor]], None]
# Past this, the windows' copy costs more than torch's kernel loses.
_MOST_WINDOW_ELEMENTS = 4_000_000


def _depthwise(x: Tensor, taps: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    """Convolve depthwise as a sum over the taps. torch would run one convolution for each channel."""
    windows = nn.functional.pad(x, [pad for pad in reversed(padding) for _ in range(2)])
    for axis, step in enumerate(stride):
        windows = windows.unfold(axis + 2, taps.shape[axis + 2], step)
    by_channel = (-1, *[1] * len(stride))
    total = x.new_zeros(windows.shape[: x.dim()])
    for tap in product(*map(range, taps.shape[2:])):
        at: Any = (..., *tap)
        total.addcmul_(windows[at], taps[at].view(by_channel))
    return total if bias is None else total + bias.view(by_channel)


class Convolutions:
    """Runs aten::convolution as one matrix product, since torch's own float64 kernel is slow on tiny frames.

    Each parameter is rearranged once, and kept with this object.
    """

    def __init__(self) -> None:
        self._matrices: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        transposed: bool,
        output_padding: Sequence[int],
        groups: int,
    ) -> Any:
        axes, taps, padding = x.dim() - 2, weight, list(padding)
        ordinary = not transposed and len(padding) == len(stride) == axes and set(dilation) == {1}
        for axis, pad in enumerate(padding) if ordinary else ():
            # Along an axis of length 1, all taps but the centre meet zeros.
            if x.shape[axis + 2] == 1 and weight.shape[axis + 2] == 2 * pad + 1:
                taps, padding[axis] = taps.narrow(axis + 2, pad, 1), 0
        fits = all(x.shape[axis + 2] + 2 * pad >= taps.shape[axis + 2] for axis, pad in enumerate(padding))
        small = 0 < x.numel() * taps.shape[2:].numel() <= _MOST_WINDOW_ELEMENTS * torch.Size(stride).numel()
        if ordinary and fits and 1 < groups == x.shape[1] == len(taps):
            return _depthwise(x, taps, bias, stride, padding)
        if not (ordinary and fits and small and x.shape[1] == taps.shape[1] and groups == 1):
            return torch.convolution(x, taps, bias, stride, padding, dilation, transposed, output_padding, groups)

        # With the channels last, a window is copied in long runs.
        windows = nn.functional.pad(x.movedim(1, -1), [0, 0, *(pad for pad in reversed(padding) for _ in range(2))])
        for axis in range(axes):
            windows = windows.unfold(axis + 1, taps.shape[axis + 2], stride[axis])
        rows = windows.movedim(axes + 1, -1).flatten(0, axes).flatten(1)
        # With few rows, BLAS is up to twice as fast in this order as in the other.
        result = rows @ self._matrix(weight, taps).T
        if bias is not None:
            result += bias
        return result.unflatten(0, windows.shape[: axes + 1]).movedim(-1, 1).contiguous()

    def _matrix(self, weight: Tensor, taps: Tensor) -> Tensor:
        if not isinstance(weight, nn.Parameter):
            return taps.movedim(1, -1).flatten(1)
        key = (weight.data_ptr(), weight._version, taps.shape, taps.stride())
        if key not in self._matrices:
            # Holding the data keeps its address from being used again.
            self._matrices[key] = weight.data, taps.movedim(1, -1).flatten(1)
        return self._matrices[key][1]


_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_STOCKED_ELEMENTS, _STOCK_OFFSETS = range(10_000, 12_000_000), 4096


# Code masks attention by adding -100 or less, which a large enough score would overcome.
_MASKED, _FULLY_MASKED = -50, -1e30
_ADDS_A_MASK = ("aten::add", "aten::add_", "aten::baddbmm", "aten::_scaled_dot_product_flash_attention_for_cpu")
_SHIFTS = ("aten::constant_pad_nd", "aten::replication_pad1d", "aten::replication_pad3d", "aten::roll")
_FEW_VALUES, _ELEMENTS_PER_OPERATOR = 64, 10_000
_CACHED = type(lru_cache(int))


def _hardened(value: Any) -> Any:
    """Make a mask of zeros and one large negative number let nothing through. Other values come back unchanged."""
    if type(value) not in (Tensor, nn.Parameter) or not value.is_floating_point() or not value.numel():
        return value
    least, most = value.aminmax()
    is_mask = most == 0 and _FULLY_MASKED < least <= _MASKED and ((value == 0) | (value == least)).all()
    return value.masked_fill(value != 0, _FULLY_MASKED) if is_mask else value


class InFloat64(Mode):
    """Keeps a model in float64. A cast inside it would add rounding that passes for sensitivity to order.

    Unless the model is one of `ours`, its masks are made absolute, and its dropout drops nothing.
    """

    def __init__(self, *, ours: bool = False) -> None:
        super().__init__()
        self.ours, self._convolve = ours, Convolutions()
        self.thresholds, self.used_fft = Thresholds(), False
        # The furthest that a dilated convolution has reached, and a padding or a shift, along any axis.
        self.longest_reach = self.longest_shift = 0
        # Whether a longer clip was left untried for its cost.
        self.declined_a_clip = False
        # Stands for the time of the calls so far, and repeats exactly.
        self.effort = 0
        self._listener: Listener | None = None

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Show every operator in this block to `listener`."""
        earlier = self._listener
        self._listener = listener
        try:
            yield
        finally:
            self._listener = earlier

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self.ours or not hasattr(func, "_schema"):
            result = self._run(func, "", args, kwargs)
        else:
            name = func._schema.name
            self._note_reach(name, args)
            # A table that comes from NumPy or a frozen graph has its own type.
            kept = int(func._schema.is_mutable or func.is_view)
            args = [
                *args[:kept],
                *map_tensors(lambda t: t.double() if t.dtype in _NARROW_FLOATS else t, list(args[kept:])),
            ]
            result = self.thresholds.run(name, args, lambda: self._run(func, name, args, kwargs))
            self.effort += _ELEMENTS_PER_OPERATOR + (
                sum(map(Tensor.numel, tensors_in(result))) if not func.is_view else 0
            )
        if self._listener is not None:
            self._listener(func.name(), tensors_in(args), tensors_in(result))
        return result

    def _note_reach(self, name: str, args: Sequence[Any]) -> None:
        self.used_fft |= name.startswith("aten::_fft")
        # Only on the first clip, since a padding may grow with the clip.
        if not (self.thresholds.watching and self.thresholds.is_from_clip(args[:1])):
            return
        if name in _SHIFTS:
            self.longest_shift = max(self.longest_shift, *map(abs, args[1]))
        # A slice that this clip leaves empty is meant for a longer one.
        elif name == "aten::slice" and len(args) > 2 and args[0].shape[args[1]] < abs(args[2] or 0) < MOST_FRAMES:
            self.longest_shift = max(self.longest_shift, abs(args[2]))

    def _run(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
        if kwargs and kwargs.get("dtype") in _NARROW_FLOATS:
            kwargs = kwargs | {"dtype": torch.float64}
        if func is torch.ops.aten.convolution.default:
            self.longest_reach = max(self.longest_reach, max(args[5]) * (max(args[1].shape[2:]) - 1))
            return self._convolve(*args)
        if name == "aten::bernoulli_" and not tensors_in(args[1:]):
            return args[0].fill_(1)
        if name in _ADDS_A_MASK:
            args = [each if name.endswith("_") and not at else _hardened(each) for at, each in enumerate(args)]
            kwargs = {key: _hardened(each) if key == "attn_mask" else each for key, each in (kwargs or {}).items()}
        elif name.startswith("aten::masked_fill") and args[0].is_floating_point() and args[2] <= _MASKED:
            args = [*args[:2], min(float(args[2]), _FULLY_MASKED)]
        return func(*args, **(kwargs or {}))


def widened(tensor: Tensor) -> Tensor:
    """The tensor in float64 on the CPU, which has that type and repeats its results exactly."""
    tensor = tensor.detach().cpu()
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def _range_for(name: str, parameter: Tensor) -> tuple[float, float]:
    """Choose the range of a random weight: no zeros, no accidental symmetry, and a signal that keeps its scale."""
    if parameter.dim() > 1 and parameter.numel():
        centre, spread = 0, (3 * parameter.shape[0] / parameter.numel()) ** 0.5
    else:
        centre, spread = (0, 0.1) if "bias" in name.rpartition(".")[2] else (1, 0.5)
    return centre - spread, centre + spread


def _drawn_afresh(module: nn.Module) -> dict[int, str]:
    """Name, by id, the parameters to draw again. A frozen one is structure, such as a mask or a fixed kernel."""
    real = {name: p for name, p in module.named_parameters() if p.is_floating_point()}
    if any(parameter.requires_grad for parameter in real.values()):
        # A norm is frozen to be kept as it was trained, and until then may be all zeros.
        norms = (layer for layer in module.modules() if "Norm" in type(layer).__name__)
        scales = {id(p) for norm in norms for p in norm.parameters(recurse=False)}
        return {id(p): name for name, p in real.items() if p.requires_grad or id(p) in scales}

    def looks_made(values: Tensor) -> bool:
        few = len(values.flatten()[: 64 * _FEW_VALUES].unique()) <= _FEW_VALUES
        return bool(values.any()) and (few or bool(values.min() <= _MASKED))

    # A model that is frozen as a whole says nothing by it.
    return {id(p): name for name, p in real.items() if not looks_made(p.detach())}


@lru_cache(maxsize=32)
def _stock(low: float, high: float, elements: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(elements).uniform(low, high, elements + _STOCK_OFFSETS))


def _clear_caches(module: nn.Module) -> None:
    """Empty the `lru_cache`s in the model's own files, as one that holds a mask would hold it in the wrong type."""
    kinds = {kind for kind in map(type, module.modules()) if not kind.__module__.startswith(("torch.", "framecost."))}
    for home in (*kinds, *filter(None, {sys.modules.get(kind.__module__) for kind in kinds})):
        for member in list(vars(home).values()):
            if isinstance(member, _CACHED):
                member.cache_clear()


@contextmanager
def rerandomised(module: nn.Module, seed: int = 0, *, read_only: bool = False) -> Iterator[None]:
    """Give the module random float64 weights. Its own tensors are set aside untouched, and return on exit.

    If its weights are `read_only`, each is a different stretch of numbers that this process has drawn before.
    """
    default_dtype = torch.get_default_dtype()
    with restoring_state(module, restore_values=False), uncompiled():
        generator = np.random.default_rng(seed)
        names = _drawn_afresh(module)
        for position, tensor in enumerate(tensors_of(module)):
            if id(tensor) not in names:
                tensor.data = widened(tensor).clone()
                continue
            low, high = _range_for(names[id(tensor)], tensor)
            if read_only and tensor.numel() in _STOCKED_ELEMENTS:
                stock = _stock(low, high, tensor.numel())
                tensor.data = stock.narrow(0, position % _STOCK_OFFSETS, tensor.numel()).view(tensor.shape)
            else:
                # NumPy draws several times faster than torch.
                tensor.data = torch.from_numpy(generator.uniform(low, high, tuple(tensor.shape)))
        for layer in module.modules():
            # Trained statistics do not fit random weights.
            if isinstance(layer, nn.modules.batchnorm._NormBase):
                layer.reset_running_stats()
        torch.set_default_dtype(torch.float64)
        _clear_caches(module)
        try:
            yield
        finally:
            _clear_caches(module)
            torch.set_default_dtype(default_dtype)
