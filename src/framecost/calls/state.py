"""Carry what a program has changed in its own modules, as by `my.WIDTH = 64`, to the process that measures.

A pickle only names a function that comes from a file, and that process imports the file afresh.
"""

import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from io import BytesIO
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import psutil

from framecost.bench.host.user_files import is_users
from framecost.errors import InputError

# For each module, class and name: the pickled value, and a function's instructions if its file may have been edited.
State = dict[tuple[str, str, str], tuple[bytes, Any]]


def _is_own(module: Any) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and module.__name__ != "__main__" and is_users(Path(file))


class _Noting(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the modules that a value needs, those that its functions import included."""

    def __init__(self, file: BytesIO, modules: set[str]) -> None:
        super().__init__(file)
        self._modules = modules

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            self._modules.update(value.__code__.co_names)
        if isinstance(value, FunctionType | type | ModuleType):
            self._modules.add(value.__name__ if isinstance(value, ModuleType) else value.__module__)
        return super().reducer_override(value)


def pickled(value: Any, modules: set[str]) -> bytes:
    _Noting(file := BytesIO(), modules).dump(value)
    return file.getvalue()


def _members(module: ModuleType) -> Iterator[tuple[str, str, Any]]:
    """Its names and those of its classes, without Python's own and test runners'."""
    for name, value in list(vars(module).items()):
        if name.isidentifier() and not name.startswith("__"):
            yield "", name, value
            if isinstance(value, type) and value.__module__ == module.__name__:
                plain = {key: each for key, each in vars(value).items() if key == "__init__" or not key.startswith("_")}
                yield from ((name, key, each) for key, each in plain.items())


def _instructions(value: Any) -> Any:
    code = value.__code__ if isinstance(value, FunctionType) else None
    constants = code and [each for each in code.co_consts if isinstance(each, int | float | str)]
    return code and (code.co_code, code.co_names, constants, repr(value.__defaults__).partition(" at 0x")[0])


def state_of(modules: set[str]) -> State:
    """The values in those of the modules that are the user's, and in any others of the user's that they need."""
    state: State = {}
    done: set[str] = set()
    while waiting := sorted(name for name in modules - done if _is_own(sys.modules.get(name))):
        done.update(waiting)
        for module in (sys.modules[name] for name in waiting):
            file = Path(module.__file__ or "")
            may_be_edited = file.exists() and file.stat().st_mtime > psutil.Process().create_time()
            for owner, name, value in _members(module):
                # A lock or an open file is no setting.
                with suppress(Exception):
                    instructions = _instructions(value) if may_be_edited else None
                    state[module.__name__, owner, name] = pickled(value, modules), instructions
    return state


def restore(state: State) -> None:
    """Give freshly imported modules the values in which the caller's differ."""
    for (module, owner, name), (data, instructions) in state.items():
        try:
            home = getattr(import_module(module), owner) if owner else import_module(module)
            own = pickled(vars(home)[name], set()) if name in vars(home) else None
        except Exception:  # the model may not need what cannot be imported here
            continue
        if own != data:
            with suppress(Exception):
                setattr(home, name, pickle.loads(data))
        elif instructions and instructions != _instructions(vars(home)[name]):
            raise InputError(f"{module} has been edited since this program imported it. Reload it, or restart.")
