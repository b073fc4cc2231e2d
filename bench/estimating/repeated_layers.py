"""Skip the layers and attention calls that cannot raise a replay's peak memory, as an equal call has already shown.

A replay runs a model on fake tensors, which have shapes but no values. Qwen2.5-VL's vision encoder loops over its
windows in each of 28 equal layers, so a replay of a long clip would otherwise take minutes. The skipped layers' kernels
are not seen, so this serves only where memory alone is asked for.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from framecost.bench.counting.memory import LiveMemory
from framecost.bench.workload.call import storages_in
from framecost.models.outside.zoos import library

_PLAIN_TYPES = (int, float, bool, str, type(None))


class _Call(NamedTuple):
    """A call that has run: the most bytes that it added to the live memory, and the tensor that it returned."""

    needed_bytes: int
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

    @contextmanager
    def skipping_in(self, module: nn.Module) -> Iterator[None]:
        """Skip calls of the layers in the module's lists, and of transformers' attention, in a `with` block.

        This replaces each such layer's `forward`, so the caller must restore the module.
        """
        stacks = (stack for stack in module.modules() if isinstance(stack, nn.ModuleList))
        settings = {layer: self._settings_of(layer) for stack in stacks for layer in stack}
        for layer, own_settings in settings.items():
            vars(layer)["forward"] = partial(self._run, layer.forward, own_settings)
        functions = library("transformers").modeling_utils.ALL_ATTENTION_FUNCTIONS
        attend = functions["sdpa"]

        def attend_or_skip(layer: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
            # The second result would be the attention's weights, which this function never gives.
            return self._run(lambda *args, **kwargs: attend(layer, *args, **kwargs)[0], layer, *args, **kwargs), None

        functions["sdpa"] = attend_or_skip
        try:
            yield
        finally:
            # This removes only the replacement, which lay over transformers' own function.
            del functions["sdpa"]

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
        memory = self._memory
        live_bytes = memory.live_bytes
        # The replay's modes have nothing to change in these few functions, and would double the cost of a skipped call.
        with torch._C.DisableTorchFunction():
            key = (settings, self._describe([args, *kwargs.items()]))
            earlier = self._calls.get(key)
            if earlier is not None and live_bytes + earlier.needed_bytes <= memory.peak_bytes:
                return args[0].new_empty_strided(earlier.shape, earlier.strides, dtype=earlier.dtype)
        outer_peak_bytes = memory.recent_peak_bytes
        memory.recent_peak_bytes = live_bytes
        result = forward(*args, **kwargs)
        needed_bytes = memory.recent_peak_bytes - live_bytes
        # The peak of this call also belongs to any call that it is a part of.
        memory.recent_peak_bytes = max(outer_peak_bytes, memory.recent_peak_bytes)
        if isinstance(result, FakeTensor) and result.untyped_storage() not in storages_in((args, kwargs)):
            # A call that leaves more behind than its result, as one that fills a cache does, is never skipped.
            added_bytes = memory.live_bytes - live_bytes
            if added_bytes == memory.rounded(result.numel() * result.element_size()):
                self._calls[key] = _Call(needed_bytes, result.shape, result.stride(), result.dtype)
        return result
