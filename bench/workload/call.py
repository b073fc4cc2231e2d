"""A call, which is a module with its arguments, and the helpers that find its tensors and layers or train on it."""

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

_SEQUENCES = (tuple, list)
_SCALARS = (int, float, bool, str, type(None))


def _is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def tensors_in(value: Any) -> list[Tensor]:
    """List the tensors in a value, which may nest containers and dataclasses."""
    # Counting calls this and `map_tensors` several times for each operator. Both handle the usual containers
    # themselves, because counting takes about a tenth longer if torch's pytree functions handle them all.
    if isinstance(value, Tensor):
        return [value]
    if type(value) in _SEQUENCES:
        return [tensor for item in value if type(item) not in _SCALARS for tensor in tensors_in(item)]
    if type(value) is dict:
        return tensors_in(list(value.values()))
    tensors = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
        elif isinstance(leaf, Mapping):
            tensors += tensors_in(list(leaf.values()))
        elif _is_dataclass_instance(leaf):
            tensors += tensors_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return tensors


def map_tensors(convert: Callable[[Tensor], Any], value: Any) -> Any:
    """Copy a nested value, with each tensor in it replaced by `convert(tensor)`."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return convert(leaf)
        if _is_dataclass_instance(leaf):
            leaf = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                # This also works on a frozen dataclass.
                object.__setattr__(leaf, field.name, map_tensors(convert, getattr(leaf, field.name)))
        return leaf

    if type(value) in _SEQUENCES:
        return type(value)([item if type(item) in _SCALARS else map_tensors(convert, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(convert, item) for key, item in value.items()}
    return convert(value) if isinstance(value, Tensor) else tree_map(visit, value)


def storages_in(value: Any) -> list[torch.UntypedStorage]:
    """List the storages of a value's tensors. A sparse or a jagged tensor has no storage of its own, and is skipped."""
    return [tensor.untyped_storage() for tensor in tensors_in(value) if tensor.layout == torch.strided]


class MarkedTensors:
    """A set of marked tensors, used to follow what is computed from a value, such as the clip, through a call.

    The mark is on a tensor's storage, so all views of a marked tensor are marked too. Each method takes a nested value.
    """

    def __init__(self, value: Any = ()) -> None:
        self._storages = WeakSet(storages_in(value))

    def add(self, value: Any) -> None:
        self._storages.update(storages_in(value))

    def remove(self, value: Any) -> None:
        self._storages.difference_update(storages_in(value))

    def contains_any(self, value: Any) -> bool:
        """Whether any tensor in the value is marked."""
        return any(storage in self._storages for storage in storages_in(value))

    def contains_all(self, value: Any) -> bool:
        """Whether every tensor in the value is marked."""
        return all(map(self.contains_any, tensors_in(value)))


def full_layer_name(name: str, layers: Iterable[str]) -> str:
    """Expand the end of a layer's name, such as "fc", to its whole dotted name among `layers`.

    If several names end in `name`, the least deeply nested one is chosen.
    """
    known = list(layers)
    matches = [layer for layer in known if f".{layer}".endswith(f".{name}")]
    if not matches:
        raise InputError(f"The model has no layer {name!r}. {suggest(name, filter(None, known))}")
    depth = min(layer.count(".") for layer in matches)
    nearest = [layer for layer in matches if layer.count(".") == depth]
    if len(nearest) > 1:
        raise InputError(f"Several layers end in {name!r}. Name one of {', '.join(nearest[:4])}.")
    return nearest[0]


def _with_generators_run(output: Any) -> Any:
    """Replace each generator in an output by a list. A generator does its work only when it is read."""
    if type(output) in _SEQUENCES:
        return type(output)([item if isinstance(item, Tensor) else _with_generators_run(item) for item in output])
    if type(output) is dict:
        return {key: _with_generators_run(item) for key, item in output.items()}
    return list(output) if isinstance(output, Iterator) else output


@dataclass(frozen=True)
class Call:
    """A module with its arguments. Calling it runs the module on them."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        output = self.module(*self.args, **self.kwargs)
        return output if type(output) is Tensor else _with_generators_run(output)

    def tensors(self) -> list[Tensor]:
        """List the tensors among the arguments."""
        return tensors_in((self.args, self.kwargs))

    def mapped(self, convert: Callable[[Tensor], Any]) -> "Call":
        """Make the same call with each tensor among its arguments converted."""
        return Call(self.module, *map_tensors(convert, (self.args, self.kwargs)))

    def get_ready(self) -> None:
        """Do any preparation for the next call that must not be timed.

        A plain call needs none. A subclass may, for example, make fresh inputs here.
        """

    def on_copies(self, copy_of: Callable[[Tensor], Tensor] = lambda tensor: tensor.clone()) -> "Call":
        """Make the call on copies of its inputs. A model may change those, as a stream's step may change its state."""
        # A tensor that is passed twice is copied only once. nn.MultiheadAttention runs other code if its query and its
        # key are the same object, and the copy must do the same.
        tensors = {id(tensor): tensor for tensor in self.tensors()}
        copies = {key: copy_of(tensor).detach().requires_grad_(tensor.requires_grad) for key, tensor in tensors.items()}
        return self.mapped(lambda tensor: copies[id(tensor)])


def with_noise(call: Call, seed: int = 0) -> Call:
    """Make the call on noisy copies of its inputs, for comparing outputs. Inputs of zeros would hide wrong weights."""
    noisy = call.on_copies()
    generator = torch.Generator().manual_seed(seed)
    for tensor in noisy.tensors():
        if tensor.is_floating_point() and not tensor.is_nested:
            tensor += torch.rand(tensor.shape, generator=generator).to(tensor)
    return noisy


class FlatCallModule(nn.Module):
    """A call as a module that takes and returns only tensors, with no nesting, as tracers and exporters need."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.module = call.module
        inputs = (call.args, call.kwargs)
        # An exporter would take tensors in an attribute for the module's own weights. So the inputs are kept in a
        # closure, where the exporter does not see them.
        self._inputs: Callable[[], Any] = lambda: inputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Run the call with `tensors` in the places of its original input tensors, in the same order."""
        replacements = dict(zip(map(id, tensors_in(self._inputs())), tensors, strict=True))
        args, kwargs = map_tensors(lambda tensor: replacements[id(tensor)], self._inputs())
        return tuple(tensors_in(Call(self.module, args, kwargs)()))


# The rate is so small that even many training steps barely change the weights, and so barely change a step's time.
_LEARNING_RATE = 1e-6


def loss_of(output: Any) -> Tensor:
    """Sum the mean squares of the outputs. This loss suits any model, and costs next to nothing."""
    terms = [tensor.float().square().mean() for tensor in tensors_in(output) if tensor.requires_grad]
    if not terms:
        raise UnsupportedError("No output has a gradient, so there is nothing to train. Use `--mode inference`.")
    return sum(terms[1:], terms[0])


def training_step(call: Call, optimizer: str = "sgd") -> Callable[[], None]:
    """Make a function that runs the call forward and backward, and takes a step of SGD with momentum or AdamW."""
    set_training(call.module, training=True)
    make_optimiser = torch.optim.AdamW if optimizer == "adamw" else partial(torch.optim.SGD, momentum=0.9)
    optimiser = make_optimiser(call.module.parameters(), lr=_LEARNING_RATE)

    def step() -> None:
        with torch.enable_grad():
            loss_of(call()).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step
