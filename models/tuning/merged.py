"""Guards for layers that were merged because one call passed a result from each straight to the next."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from framecost.errors import InputError
from framecost.models.parts.shifts import is_being_recorded
from framecost.models.tuning.dataflow import READS_NO_VALUES


def _another_path() -> InputError:
    return InputError(
        "The model takes another path than it did for the example that it was tuned on, and layers that were merged "
        "for that path would give a wrong answer here. Keep it in eval mode, and tune it on an input like this one."
    )


class _Early(Tensor):
    """A result that already holds the work of the layers that are `due`. Only they may take it."""

    due: Sequence["Merged"]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func not in READS_NO_VALUES:
            raise _another_path()
        return func(*tree_map_only(_Early, _plain, args), **(kwargs or {}))


def _plain(early: _Early) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return early.as_subclass(Tensor)


class _Boxed:
    """An `_Early` for a tracer or a compiler, which cannot follow a subclass of Tensor."""

    def __init__(self, result: Tensor, due: Sequence["Merged"]) -> None:
        self.result, self.due = result, due

    @classmethod
    def __torch_function__(cls, *_: Any) -> Any:
        raise _another_path()

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "size", "dim", "ndim", "dtype", "device"):
            raise AttributeError(str(_another_path()))
        return getattr(self.result, name)


def _handed_to(due: Sequence["Merged"], result: Tensor) -> Any:
    if due and is_being_recorded():
        return _Boxed(result, due)
    if not due or type(result) is not Tensor:
        return result
    early = result.as_subclass(_Early)
    early.due = due
    return early


class Merged(nn.Identity):
    """Stands where a layer was whose work an earlier one now does."""

    def forward(self, input: Any) -> Any:
        if isinstance(input, (_Early, _Boxed)) and input.due[0] is self and not self.training:
            return _handed_to(input.due[1:], input.result if isinstance(input, _Boxed) else _plain(input))
        if is_being_recorded() or type(input) in (Tensor, _Early, _Boxed):
            raise _another_path()
        return input


class _HandOn:
    def __init__(self, due: Sequence[Merged]) -> None:
        self.due = due

    def __call__(self, layer: nn.Module, args: Any, result: Tensor) -> Any:
        return _handed_to(self.due, result)


def merge(module: nn.Module, followers: dict[nn.Module, list[nn.Module]]) -> None:
    """Remove each layer's followers, whose work it has taken over."""
    stand_ins = {follower: Merged().eval() for each in followers.values() for follower in each}
    for layer, own in followers.items():
        layer.register_forward_hook(_HandOn([stand_ins[follower] for follower in own]))
    for parent in list(module.modules()):
        for name, child in parent._modules.items():
            if child in stand_ins:
                parent._modules[name] = stand_ins[child]
