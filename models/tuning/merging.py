"""Find the layers whose output goes to one other layer alone, merge them, and guard against another path."""

import dis
import gc
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from itertools import pairwise, takewhile
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from framecost.errors import InputError
from framecost.models.parts.shifts import is_being_recorded

_DESCRIPTIONS = ("shape", "ndim", "dtype", "device", "is_nested", "requires_grad")
READS_NO_VALUES = {Tensor.dim, Tensor.size, *(getattr(Tensor, name).__get__ for name in _DESCRIPTIONS)}


@cache
def _may_read_weights(code: CodeType) -> bool:
    """Whether a function reads a layer's weights on any of its paths, taken or not."""
    names = [each.argval if each.opname == "LOAD_ATTR" else None for each in dis.get_instructions(code)]
    reads = (name for name, after in pairwise(names) if after not in _DESCRIPTIONS)
    return not {"weight", "bias", "running_mean", "running_var"}.isdisjoint(reads)


class Dataflow(TorchFunctionMode):
    """Makes the call, and notes which layers read each layer's output and weights."""

    def __init__(self, module: nn.Module, call: Callable[[], Any]) -> None:
        super().__init__()
        self.called: set[nn.Module] = set()
        # The layers whose weights are also read elsewhere, and so must stay as they are.
        self.lending: set[nn.Module] = set()
        # The layers whose callers may read their weights for some other input.
        self.mentioned: set[nn.Module] = set()
        self._owners: dict[int, set[nn.Module]] = defaultdict(set)
        self._running: list[nn.Module | None] = [None]
        self._maker = WeakTensorKeyDictionary()
        self._readers: dict[nn.Module, set[nn.Module | None]] = defaultdict(set)
        self._sources: dict[nn.Module, set[nn.Module | None]] = defaultdict(set)
        with ExitStack() as hooks:
            for layer in module.modules():
                for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
                    self._owners[id(tensor)].add(layer)
                # A layer with hooks of its own may show or change its output, and is left alone.
                if not (any(layer.children()) or layer._forward_hooks or layer._forward_pre_hooks):
                    hooks.enter_context(layer.register_forward_pre_hook(self._enter))
                    hooks.enter_context(layer.register_forward_hook(self._leave))
            with self:
                output = call()
        gc.collect()
        # What is still alive was returned or stored.
        for maker in self._maker.values():
            self._readers[maker].add(None)
        del output

    def _enter(self, layer: nn.Module, args: Sequence[Any]) -> None:
        first = args[0] if args and isinstance(args[0], Tensor) else None
        self.called.add(layer)
        self._running.append(layer)
        callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        for frame in takewhile(lambda frame: frame.f_code is not Dataflow.__init__.__code__, callers):
            is_ours = frame.f_globals.get("__name__", "").startswith(("torch.", "framecost."))
            if not is_ours and _may_read_weights(frame.f_code):
                self.mentioned.add(layer)
        self._sources[layer].add(None if first is None else self._maker.get(first))

    def _leave(self, layer: nn.Module, args: Sequence[Any], output: Any) -> None:
        self._running.pop()
        # An Identity hands on another layer's tensor, which may still have other readers.
        if isinstance(output, Tensor) and (output not in self._maker or type(layer) is nn.ReLU):
            self._maker[output] = layer

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func not in READS_NO_VALUES:
            for tensor in tree_leaves((args, kwargs)):
                if isinstance(tensor, Tensor) and tensor in self._maker:
                    self._readers[self._maker[tensor]].add(self._running[-1])
                self.lending.update(
                    owner for owner in self._owners.get(id(tensor), ()) if owner is not self._running[-1]
                )
        return func(*args, **(kwargs or {}))

    def only_reader(self, layer: nn.Module) -> nn.Module | None:
        """The layer that reads all of this one's outputs, if it reads nothing else and nothing else reads them."""
        reader, *others = self._readers[layer] or [None]
        is_alone = reader is not None and not others and self._sources[reader] == {layer}
        return reader if is_alone and reader not in self.lending else None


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
