"""Undo what a call on shapes leaves in the globals of the user's code, such as a cache of masks.

A worker builds and calls a model many times. Each later call would otherwise find the tensors of those before it, which
may be of other sizes, or have no values.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any, cast

from framecost.bench.host.user_code import is_users_module
from framecost.bench.workload.holdings import SavedContainers
from framecost.bench.workload.reachable import closure_of, is_user_function, is_users_cache, reachable_values

# The modules that define dict, list, deque, SimpleNamespace and their like.
_CONTAINER_MODULES = ("builtins", "collections", "types")


def _globals_behind(value: Any) -> dict[str, Any] | None:
    """The globals of the user's file that a function or a class comes from, or that a module is."""
    # A function from a notebook arrives pickled, with globals that belong to no module.
    if is_user_function(value):
        return cast(dict[str, Any], value.__globals__)
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    return vars(module) if is_users_module(module) else None


def _users_globals(values: list[Any]) -> list[dict[str, Any]]:
    """List the globals of the user's files that these values come from, and of those that they import in turn."""
    # The names in a function's code include the modules that its body imports.
    names = [name for function in filter(is_user_function, values) for name in function.__code__.co_names]
    waiting: list[Any] = [*values, *map(sys.modules.get, names)]
    files: dict[int, dict[str, Any]] = {}
    while waiting:
        value = waiting.pop()
        file = _globals_behind(value.__wrapped__ if is_users_cache(value) else value)
        if file is not None and id(file) not in files:
            files[id(file)] = file
            waiting += file.values()
    return list(files.values())


def _with_contents(value: Any) -> Iterator[Any]:
    """Yield a global or a class attribute, and for the user's function also the values that it carries."""
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    yield value
    if is_user_function(value):
        yield from (*(value.__defaults__ or ()), *closure_of(value), vars(value))


class SavedGlobals:
    """The globals behind a model or a factory, with their classes' attributes and what their functions carry."""

    def __init__(self, holder: Callable[..., Any]) -> None:
        held = list(reachable_values(holder))
        held += {type(value) for value in held}
        files = _users_globals(held)
        names = {file.get("__name__") for file in files}
        values = [value for file in files for value in file.values()]
        self._classes = {
            each: dict(vars(each)) for each in [*values, *held] if isinstance(each, type) and each.__module__ in names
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
