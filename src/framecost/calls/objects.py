"""Factories and modules of the calling program, pickled so that a command can import them as `python:NAME`."""

import hashlib
import inspect
import itertools
import os
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from framecost.errors import InputError

_MODULE = "python"
_REGISTRATION = ("baseline", "time_layer", "frames", "size", "classes", "min_frames")


class Factory:
    """Stands for a builder that was registered in the calling program."""

    def __init__(self, entry: Any) -> None:
        self._builder, self.__signature__ = entry.builder, inspect.Signature(list(entry.parameters.values()))
        self.framecost_registration = {name: getattr(entry, name) for name in _REGISTRATION}
        self.__doc__ = entry.summary

    def __call__(self, **settings: Any) -> Any:
        return self._builder(**settings)


class Copies:
    """Stands for a module that is already built, and makes a fresh copy of it for each case."""

    def __init__(self, module: Any) -> None:
        self._pickled, self.__doc__ = cloudpickle.dumps(module), f"A module of the class {type(module).__name__}."

    def __call__(self) -> Any:
        return pickle.loads(self._pickled)


def _is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def _registered_here(name: str) -> Any:
    """The entry of a model that this program has registered, and that a command would therefore not know."""
    registry = sys.modules.get("framecost.models.registry")
    entry = registry.entries().get(name) if registry else None
    plugins = registry.entry_points(group=registry.ENTRY_POINTS) if registry and entry else ()
    is_plugins = any(entry.builder.__module__.split(".")[0] == each.module.split(".")[0] for each in plugins if entry)
    return entry if entry and entry.origin == "user" and not is_plugins else None


def _formulas() -> list[tuple[Any, Callable[..., int]]]:
    counter = sys.modules.get("framecost.bench.counting.arithmetic")
    return [*counter.OPERATOR_FORMULAS.items(), *counter.MODULE_FORMULAS.items()] if counter else []


def unpack(file: str) -> Any:
    """Load one object in a worker, with the formulas that its program had registered."""
    from framecost.bench.counting.arithmetic import register_formula

    factory, formulas = pickle.loads(Path(file).read_bytes())
    for target, macs in formulas:
        register_formula(target, macs)
    return factory


class Objects:
    """The objects that one call names."""

    def __init__(self) -> None:
        self._names: dict[int | str, str] = {}
        self._pickles: dict[str, bytes] = {}

    def reference(self, model: Any) -> str:
        """The MODEL that stands for a name, a path, a factory or a module."""
        entry = _registered_here(model) if isinstance(model, str) else None
        if isinstance(model, str | os.PathLike) and not entry:
            return str(model)
        if not (entry or callable(model)):
            raise InputError(f"{model!r} is no model. Give a name, a function that returns a module, or a module.")
        identity = model if entry else id(model)
        if identity not in self._names:
            self._names[identity] = name = self._free_name(model)
            try:
                factory = Factory(entry) if entry else Copies(model) if _is_module(model) else model
                self._pickles[name] = cloudpickle.dumps((factory, _formulas()))
            except Exception as error:
                raise InputError(
                    f"{name} cannot be sent to the process that measures it: {error}. Give a factory that builds it "
                    "from nothing but its arguments."
                ) from None
        return f"{_MODULE}:{self._names[identity]}"

    def labelled(self, model: Any) -> str:
        """The MODEL, labelled with the object's own name if that is its first mention."""
        if isinstance(model, str) and "=" in model and _registered_here(model.rpartition("=")[2]):
            label, _, name = model.rpartition("=")
            return f"{label}={self.reference(name)}"
        is_new = (model if isinstance(model, str) else id(model)) not in self._names
        reference = self.reference(model)
        return f"{reference.partition(':')[2]}={reference}" if is_new and reference != str(model) else reference

    def _free_name(self, model: Any) -> str:
        named = getattr(model, "func", model)
        own = model if isinstance(model, str) else getattr(named, "__name__", type(named).__name__)
        stem = re.sub(r"[^\w-]", "", own.replace("<lambda>", "model")) or "model"
        names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
        return next(name for name in names if name not in self._pickles)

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
