"""Factories and modules of the calling program, pickled so that a command can import them as `python:NAME`."""

import hashlib
import inspect
import itertools
import os
import pickle
import re
import reprlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from framecost.calls.state import pickled, restore, state_of
from framecost.errors import InputError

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
    counter = sys.modules.get("framecost.bench.counting.arithmetic")
    return [*counter.OPERATOR_FORMULAS.items(), *counter.MODULE_FORMULAS.items()] if counter else []


def unpack(file: str) -> Any:
    """Load one object in a worker, with its program's formulas and the state of its modules."""
    from framecost.bench.counting.arithmetic import register_formula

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
