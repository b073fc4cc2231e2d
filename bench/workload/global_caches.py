"""Undo what a call on shapes leaves in the globals of the user's code, such as a cache of masks.

A worker builds and calls a model many times. Each later call would otherwise find the tensors of those before it, which
may be of other sizes, or have no values.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from framecost.bench.host.user_code import users_modules
from framecost.bench.workload.holdings import SavedContainers
from framecost.bench.workload.reachable import closure_of, is_user_function, is_users_cache, reachable_values

# The modules that define dict, list, deque, SimpleNamespace and their like.
_CONTAINER_MODULES = ("builtins", "collections", "types")


def _users_globals(model: nn.Module | None) -> list[dict[str, Any]]:
    """List the globals of each of the user's files, and of the model's functions."""
    files = [vars(module) for module in users_modules()]
    if model is not None:
        # Code from a notebook or from the calling script arrives pickled, with globals that belong to no module.
        files += [value.__globals__ for value in reachable_values(model) if is_user_function(value)]
    return list({id(file): file for file in files}.values())


def _with_contents(value: Any) -> Iterator[Any]:
    """Yield a global or a class attribute, and for the user's function also the values that it carries."""
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    yield value
    if is_user_function(value):
        yield from (*(value.__defaults__ or ()), *closure_of(value), vars(value))


class SavedGlobals:
    """The globals of the user's code, with its classes' attributes and the values that its functions carry."""

    def __init__(self, model: nn.Module | None = None) -> None:
        files = _users_globals(model)
        names = {file.get("__name__") for file in files}
        values = [value for file in files for value in file.values()]
        layer_types = [] if model is None else map(type, model.modules())
        self._classes = {
            each: dict(vars(each))
            for each in [*values, *layer_types]
            if isinstance(each, type) and each.__module__ in names
        }
        values += [value for attributes in self._classes.values() for value in attributes.values()]
        values = [content for value in values for content in _with_contents(value)]
        # A library's objects, such as a logger or a module that imports lazily, are shared with the whole program.
        own_modules = {*_CONTAINER_MODULES, *names}
        of_libraries = [value for value in values if type(value).__module__ not in own_modules]
        self._containers = SavedContainers([*files, *([value] for value in values)], skipped=of_libraries)
        self._cached_functions = list(filter(is_users_cache, values))

    def restore(self) -> None:
        self._containers.restore()
        for cls, attributes in self._classes.items():
            for name, value in list(vars(cls).items()):
                if name not in attributes:
                    delattr(cls, name)
                elif value is not attributes[name]:
                    setattr(cls, name, attributes[name])
        # Single entries cannot be removed from an `lru_cache`. A call computes those that it needs again.
        for function in self._cached_functions:
            function.cache_clear()
