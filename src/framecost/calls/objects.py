"""Send the calling program's factories and modules to a command, which imports them as `python:NAME`.

Each object is pickled to a temporary folder, beside a generated module named `python` that loads it on demand. So the
command treats `python:NAME` like any other `module:factory`.
"""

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

from framecost.calls.module_state import pickled, restore, state_of
from framecost.errors import InputError, quoted

# The name of the generated module.
_MODULE = "python"
# The arguments of `framecost.register` that are sent with a builder, beside its baseline.
_REGISTRATION_FIELDS = ("time_layer", "frames", "size", "classes", "min_frames")


class RegisteredBuilder:
    """A factory for a builder that the calling program registered, and that the command's registry therefore lacks.

    The command reads the builder's signature and `framecost_registration` from it, to make the same entry again.
    """

    def __init__(self, entry: Any, baseline: str | None) -> None:
        self._builder = entry.builder
        self.__signature__ = inspect.Signature(list(entry.parameters.values()))
        self.framecost_registration = {name: getattr(entry, name) for name in _REGISTRATION_FIELDS} | {
            "baseline": baseline
        }
        self.__doc__ = entry.summary

    def __call__(self, **settings: Any) -> Any:
        return self._builder(**settings)


class ModuleCopier:
    """A factory for a torch module that is already built. It returns a fresh copy of the module for each case."""

    def __init__(self, module: Any) -> None:
        # The names of the Python modules that the torch module needs.
        self.modules: set[str] = set()
        self._pickled = pickled(module, self.modules)
        self.__doc__ = f"A module of the class {type(module).__name__}."

    def __getstate__(self) -> dict[str, Any]:
        # A set's order varies between runs, and would give the same module another digest. Only the caller needs it.
        return vars(self) | {"modules": None}

    def __call__(self) -> Any:
        return pickle.loads(self._pickled)


def _name_of(model: Any) -> str:
    """Return the name of a function, of the function inside a `functools.partial`, or else of the object's class."""
    named = getattr(model, "func", model)
    return str(getattr(named, "__name__", type(named).__name__))


def _is_module(value: Any) -> bool:
    """Whether the value is a torch module. It cannot be one if torch is not imported, so torch is not imported here."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def _registered_here(model: Any) -> Any:
    """Return the entry for a name or a builder that this program has registered itself, or None.

    An entry from an installed plugin does not count, because the command's process loads that plugin too.
    """
    registry = sys.modules.get("framecost.models.registry")
    if registry is None:
        return None
    plugin_packages = {point.module.partition(".")[0] for point in registry.entry_points(group=registry.ENTRY_POINTS)}
    for entry in registry.entries().values():
        is_match = entry.builder is model or (isinstance(model, str) and entry.name == model)
        if entry.origin == "user" and is_match and entry.builder.__module__.partition(".")[0] not in plugin_packages:
            return entry
    return None


def _formulas() -> list[tuple[Any, Callable[..., int]]]:
    """Return the formulas for macs that this program has, which include any from `framecost.register_formula`."""
    formulas = sys.modules.get("framecost.bench.counting.formulas")
    return [*formulas.USER_OPERATOR_FORMULAS.items(), *formulas.USER_MODULE_FORMULAS.items()] if formulas else []


def _packed(model: Any, entry: Any, baseline: str | None) -> bytes:
    """Pickle a model as a factory, with all else that `unpack` needs. `entry` is None unless it is registered."""
    modules: set[str] = set()
    factory: Any = model
    if entry:
        factory = RegisteredBuilder(entry, baseline)
    elif _is_module(model):
        factory = ModuleCopier(model)
        modules = factory.modules
    # This adds to `modules`, so it comes before their state is taken.
    data = pickled((factory, _formulas()), modules)
    return pickle.dumps((data, state_of(modules)))


def unpack(file: str) -> Any:
    """Load one object in a worker, with the calling program's formulas and the values in its Python modules."""
    from framecost.bench.counting.formulas import register_formula

    data, state = pickle.loads(Path(file).read_bytes())
    restore(state)
    try:
        factory, formulas = pickle.loads(data)
    except AttributeError as error:
        # The generated module's `__getattr__` calls this, so this error would read as if the model did not exist.
        raise InputError(
            f"The model needs an object that cannot be sent to the process that measures it: {quoted(str(error))}. "
            "Define that object in a file, and import it."
        ) from None
    for target, macs in formulas:
        register_formula(target, macs)
    return factory


class Objects:
    """The factories and modules that one call names, each under the NAME that it has in `python:NAME`."""

    def __init__(self) -> None:
        # The NAME of each object, under its id(), or under the name that it was registered with.
        self._names: dict[int | str, str] = {}
        # The pickle for each NAME.
        self._pickles: dict[str, bytes] = {}
        # The latest label of each MODEL.
        self._labels: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._names)

    def reference(self, model: Any, label: str | None = None) -> str:
        """Return the command line's MODEL for a name, a path, a factory or a module. An object is pickled once."""
        entry = _registered_here(model)
        if isinstance(model, str | os.PathLike) and not entry:
            return str(model)
        if not (entry or callable(model)):
            raise InputError(
                f"{reprlib.repr(model)} is no model. Give a name, a module, or a function that returns one."
            )
        identity = entry.name if entry else id(model)
        if identity not in self._names:
            name = self._free_name(entry.name if entry else label or _name_of(model))
            self._names[identity] = name
            baseline = self.reference(entry.baseline) if entry and entry.baseline else None
            try:
                self._pickles[name] = _packed(model, entry, baseline)
            except Exception as error:
                raise InputError(
                    f"{name} cannot be sent to the process that measures it: {error}. Give a factory that builds it "
                    "from nothing but its arguments."
                ) from None
        return f"{_MODULE}:{self._names[identity]}"

    def labelled(self, model: Any, label: str | None = None) -> str:
        """Return LABEL=MODEL, or MODEL alone for a plain name. An object keeps its last label, or else has its name."""
        if isinstance(model, str) and "=" in model and _registered_here(model.rpartition("=")[2]):
            label, _, model = model.rpartition("=")
        reference = self.reference(model, label)
        entry = _registered_here(model)
        if label is None and reference != str(model):
            own_name = entry.name if entry else reference.partition(":")[2]
            label = self._labels.get(reference) or own_name
        if label is None:
            return reference
        self._labels[reference] = label
        return f"{label}={reference}"

    def _free_name(self, wanted: str) -> str:
        """Turn `wanted` into a NAME that has only safe characters, and that no other object has."""
        stem = re.sub(r"[^\w-]+", "_", wanted).strip("_") or "model"
        names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
        return next(name for name in names if name not in self._names.values())

    def write(self, folder: Path) -> None:
        """Write the pickles, and the module that loads them.

        The module's source holds the digests of the pickles. So when an object changes, the command sees changed
        code, and reuses no stored row for it.
        """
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
