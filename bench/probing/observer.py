"""A module made ready for probing: float64, random weights, and a tap on one layer."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from framecost.axes import MOST_FRAMES
from framecost.bench.counting.dispatch import Mode
from framecost.bench.probing.convolution import Convolutions
from framecost.bench.probing.thresholds import Thresholds
from framecost.bench.workload.call import full_layer_name, map_tensors, tensors_in
from framecost.bench.workload.restore import borrowed, tensors_of, uncompiled
from framecost.errors import InputError

_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_STOCKED_ELEMENTS, _STOCK_OFFSETS = range(10_000, 12_000_000), 4096


# Code masks attention by adding -100 or less, which a large enough score would overcome.
_MASKED, _FULLY_MASKED = -50, -1e30
_ADDS_A_MASK = ("aten::add", "aten::add_", "aten::baddbmm", "aten::_scaled_dot_product_flash_attention_for_cpu")
_SHIFTS = ("aten::constant_pad_nd", "aten::replication_pad1d", "aten::replication_pad3d", "aten::roll")
_FEW_VALUES, _ELEMENTS_PER_OPERATOR = 64, 10_000
_CACHED = type(lru_cache(int))


def _hardened(value: Any) -> Any:
    """A mask of zeros and one large negative number, as one that lets nothing through. Anything else as it is."""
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
        self.listener: Callable[[str, list[Tensor], list[Tensor]], None] | None = None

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
        if self.listener:
            self.listener(func.name(), tensors_in(args), tensors_in(result))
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
    """Values in it hide nothing: no zeros, no accidental symmetry, and a signal that keeps its scale."""
    if parameter.dim() > 1 and parameter.numel():
        centre, spread = 0, (3 * parameter.shape[0] / parameter.numel()) ** 0.5
    else:
        centre, spread = (0, 0.1) if "bias" in name.rpartition(".")[2] else (1, 0.5)
    return centre - spread, centre + spread


def _drawn_afresh(module: nn.Module) -> dict[int, str]:
    """The names of the weights, by id. A frozen parameter is structure, such as a mask or a fixed kernel."""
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
    with borrowed(module, restore_values=False), uncompiled():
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


@dataclass(frozen=True)
class Operand:
    """A tensor that no layer need return: an argument of the call of `operator` that has `later_calls` after it."""

    operator: str
    later_calls: int
    position: int


@dataclass(frozen=True)
class Tap:
    """What to watch beside the output. `axes` are the time axes of the operands and then of the layer, where known."""

    layer: str | None = None
    operands: tuple[Operand, ...] = ()
    axes: tuple[int | None, ...] = ()

    @property
    def name(self) -> str | None:
        return "before pooling" if self.operands else self.layer


def observe(module: nn.Module, run: Callable[[], Any], tap: Tap, mode: InFloat64, seed: int = 0) -> list[list[Tensor]]:
    """The tensors of the output and, if there is a tap, of that."""
    calls: list[list[Tensor]] = []
    kept: dict[Operand, deque[list[Tensor]]] = {each: deque(maxlen=each.later_calls + 1) for each in tap.operands}

    def note_layer(_: nn.Module, args: Any, result: Any) -> None:
        # Out of the mode's sight, or these copies would count among the model's operators.
        with _disable_current_modes():
            calls.append([tensor.clone() for tensor in tensors_in(result)])

    def note_operator(name: str, operands: list[Tensor], results: list[Tensor]) -> None:
        for each, latest in kept.items():
            if each.operator == name:
                latest.append(operands[each.position : each.position + 1])

    # A model that draws random numbers in eval mode gets the same ones each time.
    torch.default_generator.manual_seed(seed)
    with ExitStack() as hooks, mode, mode.thresholds.seeing_lists():
        if tap.layer is not None:
            layers = dict(module.named_modules())
            hooks.enter_context(layers[full_layer_name(tap.layer, layers)].register_forward_hook(note_layer))
        if kept:
            hooks.enter_context(patch.object(mode, "listener", note_operator))
        seen = [tensors_in(run())]
    if tap.layer is not None and not calls:
        raise InputError(f"The forward pass never calls {tap.layer!r}. Probe a layer that it calls.")
    if tap.name is not None:
        seen.append([*(tensor for latest in kept.values() for tensor in latest[0]), *_across_calls(calls)])
    if not all(seen):
        raise InputError("The probed output holds no tensor. Return tensors, or name a layer that does.")
    return [[torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors] for tensors in seen]


def _across_calls(calls: list[list[Tensor]]) -> list[Tensor]:
    """A layer called once for each frame gets its calls as a first axis."""
    if len(calls) > 1 and len({tuple(t.shape for t in call) for call in calls}) == 1:
        return [torch.stack(tensors) for tensors in zip(*calls, strict=True)]
    return [tensor for call in calls for tensor in call]


def flattened(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().double() for tensor in tensors])
