"""Follow which layer is running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def following_layers(module: nn.Module, enter: Callable[[str], None], leave: Callable[[], None]) -> Iterator[None]:
    """By global hooks, as hooks on the layers would switch off nn.TransformerEncoderLayer's fused path."""
    names = {id(layer): name for name, layer in module.named_modules()}

    def before(layer: nn.Module, args: Any) -> None:
        if id(layer) in names:
            enter(names[id(layer)])

    def after(layer: nn.Module, args: Any, result: Any) -> None:
        if id(layer) in names:
            leave()

    with (
        nn.modules.module.register_module_forward_pre_hook(before),
        nn.modules.module.register_module_forward_hook(after, always_call=True),
    ):
        yield
