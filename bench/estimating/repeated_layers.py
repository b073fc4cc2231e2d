"""Skip the layers of a stack that cannot raise a replay's peak memory, because an equal layer has already run.

A replay runs a model on fake tensors, which have shapes but no values. Qwen2.5-VL's vision encoder loops over its
windows in each of 28 equal layers, so a replay of a long clip would otherwise take minutes. The skipped layers' kernels
are not seen, so this serves only where memory alone is asked for.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from framecost.bench.counting.memory import LiveMemory
from framecost.bench.workload.call import storages_in

_PLAIN_TYPES = (int, float, bool, str, type(None))


class _Call(NamedTuple):
    """A call that has run: the bytes that were allocated before it, and the tensor that it returned."""

    live_bytes: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class RepeatedLayers:
    """Remembers the calls of a model's layers during one call of the model, whose tensors `memory` follows."""

    def __init__(self, memory: LiveMemory) -> None:
        self._memory = memory
        self._calls: dict[Hashable, _Call] = {}
        # The objects that are described by their id stay alive, so that no other object can get that id.
        self._identified: list[Any] = []

    def skip_in(self, module: nn.Module) -> None:
        """Replace `forward` on each layer in the module's lists of layers. The caller must restore the module."""
        stacks = (stack for stack in module.modules() if isinstance(stack, nn.ModuleList))
        settings = {layer: self._settings_of(layer) for stack in stacks for layer in stack}
        for layer, own_settings in settings.items():
            vars(layer)["forward"] = partial(self._run, layer.forward, own_settings)

    def _describe(self, value: Any) -> tuple[Any, ...]:
        """Describe a value, so that two with one description lead to the same operators."""
        if isinstance(value, _PLAIN_TYPES):
            return type(value), value
        if isinstance(value, list | tuple):
            return tuple(map(self._describe, value))
        if isinstance(value, FakeTensor):
            return value.shape, value.stride(), value.dtype
        self._identified.append(value)
        # A real tensor's version rises whenever it is written to.
        return id(value), value._version if isinstance(value, Tensor) else None

    def _settings_of(self, layer: nn.Module) -> Hashable:
        """Describe the class, the weights and the public attributes of the layer and of each layer in it."""
        attributes = [
            (type(part), self._describe([item for item in vars(part).items() if not item[0].startswith("_")]))
            for part in layer.modules()
        ]
        return *attributes, self._describe([*layer.named_parameters(), *layer.named_buffers()])

    def _run(self, forward: Callable[..., Any], settings: Hashable, /, *args: Any, **kwargs: Any) -> Any:
        if not args or not isinstance(args[0], FakeTensor):
            return forward(*args, **kwargs)
        key = (settings, self._describe([args, *kwargs.items()]))
        live_bytes = self._memory.live_bytes
        earlier = self._calls.get(key)
        # The equal call allocated the same tensors, on top of at least as many bytes.
        if earlier is not None and live_bytes <= earlier.live_bytes:
            return args[0].new_empty_strided(earlier.shape, earlier.strides, dtype=earlier.dtype)
        result = forward(*args, **kwargs)
        if isinstance(result, FakeTensor) and result.untyped_storage() not in storages_in((args, kwargs)):
            # A call that leaves more behind than its result, as one that fills a cache does, is never skipped.
            added_bytes = self._memory.live_bytes - live_bytes
            if added_bytes == self._memory.rounded(result.numel() * result.element_size()):
                self._calls[key] = _Call(live_bytes, result.shape, result.stride(), result.dtype)
        return result
