"""Watching the operators that a forward pass really runs."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

_COMPOSITE = DispatchKey.CompositeImplicitAutograd


@cache
def _is_composite(name: str) -> bool:
    # Not OpOverload.decompose, which prefers Python rewrites that a real run never takes.
    known = torch._C._dispatch_has_kernel(name)
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)


def by_name(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


class OperatorWatcher(Mode):
    """Calls `watch` for every operator that is not built from others."""

    def watch(self, name: str, given: dict[str, Any], run: partial[Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        run = partial(func, *args, **kwargs)
        if isinstance(func, HigherOrderOperator):
            given = dict(zip(("query", "key", "value"), args, strict=False))
            return self.watch(f"higher_order::{func.name()}", given if func.name() == "flex_attention" else {}, run)
        if any(kind is not FakeTensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            # A tensor that wraps others, as a jagged one does, comes back as operators on those.
            return NotImplemented
        if func.namespace == "prim":
            return run()
        # Inside inference_mode, composites such as linear and lstm arrive whole.
        if _is_composite(func.name()):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        return self.watch(func._schema.name, by_name(func, args, kwargs), run)
