"""Watching the operators that a forward pass really runs."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

_COMPOSITE = DispatchKey.CompositeImplicitAutograd


@cache
def _is_composite(name: str) -> bool:
    # Not OpOverload.decompose, which prefers Python rewrites that a real run never takes.
    known = torch._C._dispatch_has_kernel(name)
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)


class OperatorWatcher(TorchDispatchMode):
    """Calls `watch` for every operator that is not built from others."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def watch(self, name: str, given: dict[str, Any], run: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        # Inside inference_mode, composites such as linear and lstm arrive whole.
        if _is_composite(func.name()):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        names = (argument.name for argument in func._schema.arguments)
        given = dict(zip(names, args, strict=False)) | kwargs
        return self.watch(func._schema.name, given, lambda: func(*args, **kwargs))
