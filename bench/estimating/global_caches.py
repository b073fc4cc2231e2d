"""Undo what a replay leaves in the globals of the user's files, such as a cache with a mask for each clip length.

A search replays a model at many sizes in one process. Each replay would otherwise hold the masks of all before it.
"""

from collections.abc import Iterator
from types import FunctionType
from typing import Any

from framecost.bench.host.user_code import users_modules
from framecost.bench.workload.holdings import SavedContainers
from framecost.bench.workload.reachable import is_users_cache

# The modules that define dict, list, deque, SimpleNamespace and their like.
_CONTAINER_MODULES = ("builtins", "collections", "types")


def _definitions(file_globals: dict[str, Any]) -> Iterator[Any]:
    """Yield a file's globals, and the attributes of the classes that it defines."""
    for value in list(file_globals.values()):
        yield value
        if isinstance(value, type) and value.__module__ == file_globals["__name__"]:
            attributes = vars(value).values()
            yield from (each.__func__ if isinstance(each, staticmethod | classmethod) else each for each in attributes)


class SavedGlobals:
    """The globals, class attributes and default arguments of the user's files that are imported now."""

    def __init__(self) -> None:
        files = [vars(module) for module in users_modules()]
        values = [value for file in files for value in _definitions(file)]
        values += [each for value in values if isinstance(value, FunctionType) for each in value.__defaults__ or ()]
        # A library's objects, such as a logger or a module that imports lazily, are shared with the whole program.
        own_modules = {*_CONTAINER_MODULES, *(file["__name__"] for file in files)}
        of_libraries = [value for value in values if type(value).__module__ not in own_modules]
        self._containers = SavedContainers([*files, *([value] for value in values)], skipped=of_libraries)
        self._cached_functions = list(filter(is_users_cache, values))

    def restore(self) -> None:
        self._containers.restore()
        # Single entries cannot be removed from an `lru_cache`. A call computes those that it needs again.
        for function in self._cached_functions:
            function.cache_clear()
