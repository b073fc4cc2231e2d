"""A module together with the arguments that it is measured on."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from framecost.bench.structures import map_tensors


@dataclass(frozen=True)
class Call:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.module(*self.args, **self.kwargs)

    def on_copies(self) -> "Call":
        """For a model that may change its inputs, as a stream's step may its state."""
        return Call(self.module, *map_tensors(Tensor.clone, (self.args, self.kwargs)))
