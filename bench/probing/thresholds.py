"""Find the thresholds behind which a model may hide a branch from random clips, and open them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from framecost.bench.workload.call import Marks, tensors_in
from framecost.bench.workload.torch_patches import replacing_tolist

_COMPARISONS = {f"aten::{name}" for name in ("lt", "le", "gt", "ge", "eq", "ne", "equal", "allclose")}
_FLAT_IN_PLACES = {
    f"aten::{name}"
    for names in (
        "relu threshold clamp clamp_min clamp_max maximum minimum hardtanh hardsigmoid hardshrink softshrink",
        "sigmoid tanh gelu silu softplus exp sign heaviside round floor ceil trunc",
    )
    for name in names.split()
}
# Masks lie beyond this, and stay masks.
_LARGEST_VALUE = 1e20
_FLIPS_PER_UNIT, _LEAK, _FAR = 1e3, 0.01, 1e12
# More numbers than this are data, and decide no branch.
_MOST_READ = 4096


class Thresholds:
    """Follows the clip through a call. `found` says whether it met a comparison, or a function that was flat for all
    its values, while `watching`. Once they are `open`, each of those responds to every change in its operands."""

    def __init__(self) -> None:
        self.found = False
        self.watching = False
        self.open = False
        self._from_clip = Marks()

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Look for thresholds in the calls of this block."""
        self.watching = True
        try:
            yield
        finally:
            self.watching = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Let every change through the thresholds in the calls of this block."""
        was_open = self.open
        self.open = True
        try:
            yield
        finally:
            self.open = was_open

    def start(self, clip: Tensor) -> None:
        self._from_clip = Marks(clip)

    def is_from_clip(self, value: Any) -> bool:
        return self._from_clip.on_any([tensor for tensor in tensors_in(value) if not tensor.is_nested])

    def run(self, name: str, args: Sequence[Any], call: Callable[[], Any]) -> Any:
        if not self.is_from_clip(args):
            return call()
        real = [each for each in args[:2] if isinstance(each, Tensor) and each.is_floating_point() and each.numel()]
        if not ((self.watching or self.open) and self.is_from_clip(real)):
            result = call()
        elif name == "aten::_local_scalar_dense":
            result = self.handed_out(call())
        elif name in _COMPARISONS:
            result = self._compared(args[0], args[1], call())
        else:
            result = self._flattened(real, call) if name.removesuffix("_") in _FLAT_IN_PLACES else call()
        self._from_clip.add(result)
        return result

    def handed_out(self, numbers: Any) -> Any:
        """Note numbers that Python reads, and may compare unseen. When `open`, each becomes far smaller or larger."""
        if isinstance(numbers, list):
            return list(map(self.handed_out, numbers))
        self.found |= self.watching
        if not (self.open and math.isfinite(numbers)):
            return numbers
        return numbers * (_FAR if math.sin(_FLIPS_PER_UNIT * numbers) > 0 else 1 / _FAR)

    @contextmanager
    def seeing_lists(self) -> Iterator[None]:
        """Watch `tolist` too, which bypasses the dispatcher."""
        plain = Tensor.tolist

        def tolist(tensor: Tensor) -> Any:
            is_few = tensor.is_floating_point() and tensor.numel() <= _MOST_READ
            return self.handed_out(plain(tensor)) if is_few and self.is_from_clip(tensor) else plain(tensor)

        with replacing_tolist(tolist):
            yield

    def _compared(self, first: Tensor, second: Any, result: Any) -> Any:
        is_number = not isinstance(second, Tensor)
        # Tests for NaN and infinity hide nothing.
        if first is second or (is_number and not abs(second) < _LARGEST_VALUE):
            return result
        if not (is_number or isinstance(result, Tensor) or first.shape == second.shape):
            return result
        self.found |= self.watching
        if not self.open:
            return result
        gap = _FLIPS_PER_UNIT * (first - second)
        return gap.sin() > 0 if isinstance(result, Tensor) else bool(gap.sum().sin() > 0)

    def _flattened(self, operands: list[Tensor], call: Callable[[], Tensor]) -> Tensor:
        # First, as the function may overwrite its operand.
        leaks = [torch.where(each.abs() < _LARGEST_VALUE, each.sin(), 0) for each in operands] if self.open else []
        result = call()
        least, most = result.aminmax()
        self.found |= self.watching and bool(((result == least) | (result == most)).all())
        for leak in leaks:
            result.add_(leak, alpha=_LEAK)
        return result
