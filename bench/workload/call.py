"""A module with its arguments, and the tensors and layers inside them."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from framecost.errors import InputError, suggest

_SEQUENCES, _SCALARS = (tuple, list), (int, float, bool, str, type(None))


def _is_plain_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def tensors_in(value: Any) -> list[Tensor]:
    # Counting asks several times for each operator, and pytree is slow at the usual containers.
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
            found += tensors_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return found


def map_tensors(convert: Callable[[Tensor], Any], value: Any) -> Any:
    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return convert(leaf)
        if _is_plain_dataclass(leaf):
            leaf = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                object.__setattr__(leaf, field.name, map_tensors(convert, getattr(leaf, field.name)))
        return leaf

    if type(value) in _SEQUENCES:
        return type(value)([item if type(item) in _SCALARS else map_tensors(convert, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(convert, item) for key, item in value.items()}
    return convert(value) if isinstance(value, Tensor) else tree_map(visit, value)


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


@dataclass(frozen=True)
class Call:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.module(*self.args, **self.kwargs)

    def on_copies(self) -> "Call":
        """The call on copies of its inputs, for a model that may change them, as a stream's step may its state."""
        return Call(self.module, *map_tensors(Tensor.clone, (self.args, self.kwargs)))
