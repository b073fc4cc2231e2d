"""A module with its arguments: the tensors and layers inside them, and the call as a step of training."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from framecost.errors import InputError, UnsupportedError, suggest
from framecost.models.modes import set_training

_SEQUENCES, _SCALARS = (tuple, list), (int, float, bool, str, type(None))


def _is_plain_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def tensors_in(value: Any) -> list[Tensor]:
    # Counting calls this and `map_tensors` several times for each operator. Both handle the usual containers
    # themselves, because with pytree alone a count takes about a tenth longer.
    if isinstance(value, Tensor):
        return [value]
    if type(value) in _SEQUENCES:
        return [tensor for item in value if type(item) not in _SCALARS for tensor in tensors_in(item)]
    if type(value) is dict:
        return tensors_in(list(value.values()))
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, Mapping):
            found += tensors_in(list(leaf.values()))
        elif _is_plain_dataclass(leaf):
            found += tensors_in([getattr(leaf, each.name) for each in dataclasses.fields(leaf)])
    return found


def map_tensors(convert: Callable[[Tensor], Any], value: Any) -> Any:
    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return convert(leaf)
        if _is_plain_dataclass(leaf):
            leaf = copy.copy(leaf)
            for each in dataclasses.fields(leaf):
                object.__setattr__(leaf, each.name, map_tensors(convert, getattr(leaf, each.name)))
        return leaf

    if type(value) in _SEQUENCES:
        return type(value)([item if type(item) in _SCALARS else map_tensors(convert, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(convert, item) for key, item in value.items()}
    return convert(value) if isinstance(value, Tensor) else tree_map(visit, value)


def storages_in(value: Any) -> list[torch.UntypedStorage]:
    """The memory of a value's tensors. A sparse or a jagged tensor has none of its own."""
    return [tensor.untyped_storage() for tensor in tensors_in(value) if tensor.layout == torch.strided]


class Marks:
    """Follows a value, such as the clip, through a call. A mark is on a tensor's memory, so its views share it."""

    def __init__(self, value: Any = ()) -> None:
        self._storages = WeakSet(storages_in(value))

    def add(self, value: Any) -> None:
        self._storages.update(storages_in(value))

    def remove(self, value: Any) -> None:
        self._storages.difference_update(storages_in(value))

    def on_any(self, value: Any) -> bool:
        return any(storage in self._storages for storage in storages_in(value))

    def on_all(self, value: Any) -> bool:
        return all(map(self.on_any, tensors_in(value)))


def full_layer_name(name: str, layers: Iterable[str]) -> str:
    """The shallowest layer whose dotted name ends in `name`."""
    known = list(layers)
    matches = [layer for layer in known if f".{layer}".endswith(f".{name}")]
    if not matches:
        raise InputError(f"The model has no layer {name!r}. {suggest(name, filter(None, known))}")
    depth = min(layer.count(".") for layer in matches)
    nearest = [layer for layer in matches if layer.count(".") == depth]
    if len(nearest) > 1:
        raise InputError(f"Several layers end in {name!r}. Name one of {', '.join(nearest[:4])}.")
    return nearest[0]


def _finished(output: Any) -> Any:
    """Run any generators in an output to their end, since they do their work only when they are read."""
    if type(output) in _SEQUENCES:
        return type(output)([item if isinstance(item, Tensor) else _finished(item) for item in output])
    if type(output) is dict:
        return {key: _finished(item) for key, item in output.items()}
    return list(output) if isinstance(output, Iterator) else output


@dataclass(frozen=True)
class Call:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        output = self.module(*self.args, **self.kwargs)
        return output if type(output) is Tensor else _finished(output)

    def tensors(self) -> list[Tensor]:
        """The tensors among its arguments."""
        return tensors_in((self.args, self.kwargs))

    def mapped(self, convert: Callable[[Tensor], Any]) -> "Call":
        """The call with each of its tensors converted."""
        return Call(self.module, *map_tensors(convert, (self.args, self.kwargs)))

    def get_ready(self) -> None:
        """Do what the next call needs and a clock should not see."""

    def on_copies(self, copy_of: Callable[[Tensor], Tensor] = lambda tensor: tensor.clone()) -> "Call":
        """Make the call on copies of its inputs. A model may change those, as a stream's step may change its state."""
        # A tensor that is passed twice stays one tensor: attention takes another path if its query is its key.
        tensors = {id(tensor): tensor for tensor in self.tensors()}
        copies = {key: copy_of(t).detach().requires_grad_(t.requires_grad) for key, t in tensors.items()}
        return self.mapped(lambda tensor: copies[id(tensor)])


def with_noise(call: Call, seed: int = 0) -> Call:
    """Add noise to a copy of the call's inputs. On zeros, a convolution's weights would make no difference."""
    noisy, generator = call.on_copies(), torch.Generator().manual_seed(seed)
    for tensor in noisy.tensors():
        if tensor.is_floating_point() and not tensor.is_nested:
            tensor += torch.rand(tensor.shape, generator=generator).to(tensor)
    return noisy


class Flat(nn.Module):
    """A call as a module that takes and returns only flat tensors, as tracers and exporters need."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.module, inputs = call.module, (call.args, call.kwargs)
        # In a closure, where an exporter does not take the tensors for the module's own.
        self._inputs: Callable[[], Any] = lambda: inputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        traced = dict(zip(map(id, tensors_in(self._inputs())), tensors, strict=True))
        args, kwargs = map_tensors(lambda tensor: traced[id(tensor)], self._inputs())
        return tuple(tensors_in(Call(self.module, args, kwargs)()))


# Small enough that many steps leave the weights, and so the timing, much as they were.
_LEARNING_RATE = 1e-6


def loss_of(output: Any) -> Tensor:
    """The mean square of the outputs: it suits any model, and costs next to nothing."""
    terms = [tensor.float().square().mean() for tensor in tensors_in(output) if tensor.requires_grad]
    if not terms:
        raise UnsupportedError("No output has a gradient, so there is nothing to train. Use `--mode inference`.")
    return sum(terms[1:], terms[0])


def training_step(call: Call, optimizer: str = "sgd") -> Callable[[], None]:
    """Make a function that runs the call forward and backward, and takes a step of SGD with momentum or AdamW."""
    set_training(call.module, True)
    kind = torch.optim.AdamW if optimizer == "adamw" else partial(torch.optim.SGD, momentum=0.9)
    optimiser = kind(call.module.parameters(), _LEARNING_RATE)

    def step() -> None:
        with torch.enable_grad():
            loss_of(call()).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step
