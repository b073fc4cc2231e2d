"""Send the calling program's factories and modules to a command, which imports them as `python:NAME`.

A pickle only names a function that comes from a file, and the command imports that file afresh. So what the program
has changed in its own modules, as by `my.WIDTH = 64`, is sent too.
"""

import hashlib
import inspect
import itertools
import os
import pickle
import re
import reprlib
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from io import BytesIO
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import psutil

from framecost.bench.host.user_code import is_users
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


_MODULE = "python"
_REGISTRATION = ("time_layer", "frames", "size", "classes", "min_frames")


class Factory:
    """Stands for a builder that was registered in the calling program."""

    def __init__(self, entry: Any, baseline: str | None) -> None:
        self._builder, self.__signature__ = entry.builder, inspect.Signature(list(entry.parameters.values()))
        self.framecost_registration = {name: getattr(entry, name) for name in _REGISTRATION} | {"baseline": baseline}
        self.__doc__ = entry.summary

    def __call__(self, **settings: Any) -> Any:
        return self._builder(**settings)


class Copies:
    """Stands for a module that is already built, and makes a fresh copy of it for each case."""

    def __init__(self, module: Any) -> None:
        self.modules: set[str] = set()
        self._pickled, self.__doc__ = pickled(module, self.modules), f"A module of the class {type(module).__name__}."

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"modules": None}

    def __call__(self) -> Any:
        return pickle.loads(self._pickled)


def _name_of(model: Any) -> str:
    named = getattr(model, "func", model)
    return str(getattr(named, "__name__", type(named).__name__))


def _is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def _registered_here(model: Any) -> Any:
    """The entry of a name or a builder that this program has registered, and that a command would not know."""
    if not (registry := sys.modules.get("framecost.models.registry")):
        return None
    plugins = {each.module.partition(".")[0] for each in registry.entry_points(group=registry.ENTRY_POINTS)}
    own = (e for e in registry.entries().values() if e.origin == "user")
    named = (e for e in own if e.builder is model or (isinstance(model, str) and e.name == model))
    return next((entry for entry in named if entry.builder.__module__.partition(".")[0] not in plugins), None)


def _formulas() -> list[tuple[Any, Callable[..., int]]]:
    counter = sys.modules.get("framecost.bench.counting.formulas")
    return [*counter.OPERATOR_FORMULAS.items(), *counter.MODULE_FORMULAS.items()] if counter else []


def unpack(file: str) -> Any:
    """Load one object in a worker, with its program's formulas and the state of its modules."""
    from framecost.bench.counting.formulas import register_formula

    data, state = pickle.loads(Path(file).read_bytes())
    restore(state)
    factory, formulas = pickle.loads(data)
    for target, macs in formulas:
        register_formula(target, macs)
    return factory


class Objects:
    """The objects that one call names."""

    def __init__(self) -> None:
        self._names: dict[int | str, str] = {}
        self._pickles: dict[str, bytes] = {}
        self._labels: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._names)

    def reference(self, model: Any, label: str | None = None) -> str:
        """The MODEL that stands for a name, a path, a factory or a module. An object is named after its label."""
        entry = _registered_here(model)
        if isinstance(model, str | os.PathLike) and not entry:
            return str(model)
        if not (entry or callable(model)):
            raise InputError(
                f"{reprlib.repr(model)} is no model. Give a name, a module, or a function that returns one."
            )
        identity = entry.name if entry else id(model)
        if identity not in self._names:
            self._names[identity] = name = self._free_name(entry.name if entry else label or _name_of(model))
            baseline = entry and entry.baseline and self.reference(entry.baseline)
            try:
                factory = Factory(entry, baseline) if entry else Copies(model) if _is_module(model) else model
                modules = factory.modules if isinstance(factory, Copies) else set()
                self._pickles[name] = pickle.dumps((pickled((factory, _formulas()), modules), state_of(modules)))
            except Exception as error:
                raise InputError(
                    f"{name} cannot be sent to the process that measures it: {error}. Give a factory that builds it "
                    "from nothing but its arguments."
                ) from None
        return f"{_MODULE}:{self._names[identity]}"

    def labelled(self, model: Any, label: str | None = None) -> str:
        """NAME=MODEL. An object that is given no label has the one that it had, or else its own name."""
        if isinstance(model, str) and "=" in model and _registered_here(model.rpartition("=")[2]):
            label, _, model = model.rpartition("=")
        reference, entry = self.reference(model, label), _registered_here(model)
        if label is None and reference != str(model):
            label = self._labels.get(reference) or (entry.name if entry else reference.partition(":")[2])
        if label is None:
            return reference
        self._labels[reference] = label
        return f"{label}={reference}"

    def _free_name(self, wanted: str) -> str:
        stem = re.sub(r"[^\w-]+", "_", wanted).strip("_") or "model"
        names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
        return next(name for name in names if name not in self._names.values())

    def write(self, folder: Path) -> None:
        """Write the module that holds the objects. It names their digests, so other objects are other code."""
        files = {name: f"{hashlib.sha256(data).hexdigest()}.pickle" for name, data in self._pickles.items()}
        for name, file in files.items():
            (folder / file).write_bytes(self._pickles[name])
        (folder / f"{_MODULE}.py").write_text(
            f"import os\nfrom {__name__} import unpack\nFILES = {files!a}\n"
            "def __getattr__(name):\n"
            "    if name not in FILES:\n        raise AttributeError(name)\n"
            "    globals()[name] = unpack(os.path.join(os.path.dirname(__file__), FILES[name]))\n"
            "    return globals()[name]\n"
        )
