"""Carry the values in the user's modules from the calling program to the process that measures its models.

A pickle only names a function that comes from a file, and the other process imports that file afresh. Whatever the
program had changed in the module, as by `my.WIDTH = 64`, would be lost. So the values in the module are sent too.
"""

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from io import BytesIO
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import psutil

from framecost.bench.host.user_code import CACHED_FUNCTION, is_users_module
from framecost.errors import InputError

# A key is a module's name, a class's name or "" for the module itself, and an attribute's name. Its value is the
# pickled attribute, and the `_code_fingerprint` of a function whose file may have been edited, or else None.
State = dict[tuple[str, str, str], tuple[bytes, Any]]


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


class _ModuleRecordingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that adds the names of the modules that a value needs to the set `modules`."""

    def __init__(self, file: BytesIO, modules: set[str]) -> None:
        super().__init__(file)
        self._modules = modules

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            # The names in a function's code include the modules that its body imports. The rest are ignored later.
            self._modules.update(value.__code__.co_names)
        if isinstance(value, FunctionType | type | ModuleType):
            self._modules.add(value.__name__ if isinstance(value, ModuleType) else value.__module__)
        # Python pickles a function under `lru_cache` by its name, and the other process has another `__main__`.
        if isinstance(value, CACHED_FUNCTION) and (value.__module__ == "__main__" or "<locals>" in value.__qualname__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def pickled(value: Any, modules: set[str]) -> bytes:
    """Pickle a value, and add the names of the modules that it needs to `modules`."""
    file = BytesIO()
    _ModuleRecordingPickler(file, modules).dump(value)
    return file.getvalue()


def _attributes(module: ModuleType) -> Iterator[tuple[str, str, Any]]:
    """Yield the class's name, the name and the value of each attribute of a module and of the classes it defines.

    Names that Python adds, such as `__file__`, and that pytest adds, such as `@py_builtins`, are skipped.
    """
    for name, value in list(vars(module).items()):
        if not name.isidentifier() or name.startswith("__"):
            continue
        yield "", name, value
        if isinstance(value, type) and value.__module__ == module.__name__:
            for member_name, member in list(vars(value).items()):
                if member_name == "__init__" or not member_name.startswith("_"):
                    yield name, member_name, member


def _code_fingerprint(value: Any) -> Any:
    """Return the parts of a function that change when its source is edited, or None for any other value."""
    if not isinstance(value, FunctionType):
        return None
    code = value.__code__
    constants = [constant for constant in code.co_consts if isinstance(constant, int | float | str)]
    # An object's repr may hold its address, which differs between processes, so the text is cut there.
    defaults = repr(value.__defaults__).partition(" at 0x")[0]
    return code.co_code, code.co_names, constants, defaults


def state_of(modules: set[str]) -> State:
    """Return the values in those of `modules` that are the user's, and in the user's modules that those need."""
    state: State = {}
    done: set[str] = set()
    # Pickling a module's values adds the modules that they need to `modules`, so this repeats until none is new.
    while waiting := sorted(name for name in modules - done if is_users_module(sys.modules.get(name))):
        done.update(waiting)
        for module in (sys.modules[name] for name in waiting):
            file = Path(vars(module)["__file__"])
            may_be_edited = file.exists() and file.stat().st_mtime > psutil.Process().create_time()
            for class_name, name, value in _attributes(module):
                # A value that cannot be pickled, such as a lock or an open file, is not a setting, and is left out.
                with suppress(Exception):
                    fingerprint = _code_fingerprint(value) if may_be_edited else None
                    state[module.__name__, class_name, name] = pickled(value, modules), fingerprint
    return state


def restore(state: State) -> None:
    """Import the modules afresh, and set each attribute whose value in the calling program was different.

    Raises InputError if a function in a file differs from the one that the calling program had imported from it.
    """
    for (module_name, class_name, name), (callers_pickle, callers_fingerprint) in state.items():
        try:
            module = import_module(module_name)
            owner = getattr(module, class_name) if class_name else module
            fresh_pickle = pickled(vars(owner)[name], set()) if name in vars(owner) else None
        except Exception:
            # The model may not need this value. If it does, building it will fail with the cause.
            continue
        if fresh_pickle != callers_pickle:
            with suppress(Exception):
                setattr(owner, name, pickle.loads(callers_pickle))
        elif callers_fingerprint and callers_fingerprint != _code_fingerprint(vars(owner)[name]):
            raise InputError(f"{module_name} has been edited since this program imported it. Reload it, or restart.")
