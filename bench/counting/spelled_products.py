"""Products that torch runs as elementwise multiplication, so that the dispatcher sees no product."""

from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from framecost.bench.structures import tensors_in

if TYPE_CHECKING:
    from framecost.bench.counting.tally import Tally


def _einsum(args: Sequence[Any], factors: list[Tensor], result: Tensor) -> int:
    """An outer product, or a sum over an index of length one. Scaling by a broadcast factor is elementwise."""
    inputs, arrow, output = args[0].replace(" ", "").partition("->")
    left, right = (set(term) - {"."} for term in inputs.split(","))
    kept = set(output) if arrow else left ^ right
    return result.numel() if (left & right) - kept or ((left - right) & kept and (right - left) & kept) else 0


def _dot_products(args: Sequence[Any], factors: list[Tensor], result: Tensor) -> int:
    return prod(torch.broadcast_shapes(*(factor.shape for factor in factors)))


_FORMULAS: dict[Any, Callable[[Sequence[Any], list[Tensor], Tensor], int]] = {
    torch.einsum: _einsum,
    torch.linalg.vecdot: _dot_products,
    **dict.fromkeys(
        [torch.outer, torch.ger, Tensor.outer, Tensor.ger], lambda args, factors, result: int(result.numel())
    ),
}


class SpelledProducts(TorchFunctionMode):
    def __init__(self, tally: "Tally") -> None:
        self.tally = tally

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        before = self.tally.macs
        result = func(*args, **(kwargs or {}))
        if func in _FORMULAS and self.tally.macs == before:
            factors = tensors_in((args, {k: v for k, v in (kwargs or {}).items() if k != "out"}))
            name = f"aten::{func.__name__.removeprefix('linalg_')}"
            if len(factors) == 2 and not torch._C._functorch.is_batchedtensor(result):
                self.tally.add(name, macs=_FORMULAS[func](args, factors, result))
            elif len(factors) > 1 and not self.tally.in_formula:
                self.tally.uncounted.add(name)
        return result
