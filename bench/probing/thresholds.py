"""Find the thresholds behind which a model may hide a branch from random clips, and open them.

A model may take a branch only for a still picture, say, which no random clip is. A probe would then miss what that
branch reads. A threshold is a comparison, a number that Python reads, or a function such as ReLU where it is flat.
An "open" threshold gives a meaningless result that depends on every change in its operands, so that none is hidden.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from framecost.bench.workload.call import MarkedTensors, tensors_in
from framecost.bench.workload.torch_patches import replacing_tolist

_COMPARISONS = {f"aten::{name}" for name in ("lt", "le", "gt", "ge", "eq", "ne", "equal", "allclose")}
# Each of these is constant over some range of its input, exactly or once float64 has rounded it.
_PARTLY_FLAT_FUNCTIONS = {
    f"aten::{name}"
    for names in (
        "relu threshold clamp clamp_min clamp_max maximum minimum hardtanh hardsigmoid hardshrink softshrink",
        "sigmoid tanh gelu silu softplus exp sign heaviside round floor ceil trunc",
    )
    for name in names.split()
}
# A number of this size or more is taken for a mask or for infinity, and is left as it is.
_LARGEST_VALUE = 1e20
# An open comparison is true where the sine of this many times the operands' difference is positive. That sine swings so
# fast that even a small change in an operand may flip the result.
_SINE_FREQUENCY = 1e3
# An open flat function adds this many times the sine of each operand to its result. The sine is nowhere flat, so a
# change in the operand leaks through.
_LEAK = 0.01
# While thresholds are open, a number that Python reads is multiplied or divided by this. It then falls above or below
# any usual limit that it is compared with.
_EXTREME_FACTOR = 1e12
# When Python reads more numbers than this at once, they are taken for data that decides no branch.
_MOST_NUMBERS_READ = 4096


class Thresholds:
    """Follows the values that come from the clip through a call, and finds or opens the thresholds that they meet."""

    def __init__(self) -> None:
        # Whether a threshold was met in a `watched` block.
        self.found = False
        # Whether a `watched` block is running, and whether an `opened` one is.
        self.watching = False
        self.open = False
        # The tensors of the present call that were computed from the clip.
        self._from_clip = MarkedTensors()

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
        """Begin a call on this clip."""
        self._from_clip = MarkedTensors(clip)

    def is_from_clip(self, value: Any) -> bool:
        """Whether any tensor in `value` was computed from the clip."""
        return self._from_clip.contains_any([tensor for tensor in tensors_in(value) if not tensor.is_nested])

    def run(self, name: str, args: Sequence[Any], call: Callable[[], Any]) -> Any:
        """Run the operator `name` through `call`, and find or open it if it is a threshold on values from the clip."""
        if not self.is_from_clip(args):
            return call()
        float_operands = [
            arg for arg in args[:2] if isinstance(arg, Tensor) and arg.is_floating_point() and arg.numel()
        ]
        if not ((self.watching or self.open) and self.is_from_clip(float_operands)):
            result = call()
        elif name == "aten::_local_scalar_dense":
            # This is the operator behind `Tensor.item()`.
            result = self._read_by_python(call())
        elif name in _COMPARISONS:
            result = self._comparison(args[0], args[1], call())
        elif name.removesuffix("_") in _PARTLY_FLAT_FUNCTIONS:
            result = self._partly_flat(float_operands, call)
        else:
            result = call()
        # The result of an operator on values from the clip comes from the clip too.
        self._from_clip.add(result)
        return result

    def _read_by_python(self, numbers: Any) -> Any:
        """Handle numbers that Python reads from a tensor. It may compare them, which no operator would show."""
        if isinstance(numbers, list):
            return list(map(self._read_by_python, numbers))
        self.found |= self.watching
        if not (self.open and math.isfinite(numbers)):
            return numbers
        # The fast sine chooses between a huge and a tiny number, so that a small change in the clip may flip the
        # branch.
        return numbers * (_EXTREME_FACTOR if math.sin(_SINE_FREQUENCY * numbers) > 0 else 1 / _EXTREME_FACTOR)

    @contextmanager
    def watching_tolist(self) -> Iterator[None]:
        """Treat the numbers from `Tensor.tolist` as thresholds too. That method bypasses the dispatcher."""
        plain_tolist = Tensor.tolist

        def tolist(tensor: Tensor) -> Any:
            may_decide_a_branch = tensor.is_floating_point() and tensor.numel() <= _MOST_NUMBERS_READ
            if may_decide_a_branch and self.is_from_clip(tensor):
                return self._read_by_python(plain_tolist(tensor))
            return plain_tolist(tensor)

        with replacing_tolist(tolist):
            yield

    def _comparison(self, first: Tensor, second: Any, result: Any) -> Any:
        """Handle a comparison of `first` with a tensor or a number, whose unaltered `result` is a tensor or a bool."""
        is_number = not isinstance(second, Tensor)
        # Comparing a tensor with itself tests for NaN, and with a huge number for infinity. Neither hides a branch.
        if first is second or (is_number and not abs(second) < _LARGEST_VALUE):
            return result
        # torch.equal on tensors of different shapes is false whatever their values are.
        if not (is_number or isinstance(result, Tensor) or first.shape == second.shape):
            return result
        self.found |= self.watching
        if not self.open:
            return result
        phase = _SINE_FREQUENCY * (first - second)
        return phase.sin() > 0 if isinstance(result, Tensor) else bool(phase.sum().sin() > 0)

    def _partly_flat(self, operands: list[Tensor], call: Callable[[], Tensor]) -> Tensor:
        """Run a function that is flat in places, through `call`.

        It counts as a threshold only if its results take no more than two values, since it was then flat over all of
        this call's input.
        """
        # An in-place function overwrites its operand, so what leaks through is computed before the call.
        leaks = []
        if self.open:
            leaks = [torch.where(operand.abs() < _LARGEST_VALUE, operand.sin(), 0) for operand in operands]
        result = call()
        least, most = result.aminmax()
        self.found |= self.watching and bool(((result == least) | (result == most)).all())
        for leak in leaks:
            result.add_(leak, alpha=_LEAK)
        return result
