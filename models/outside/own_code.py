"""Import the user's own code, and make the entry for a factory that returns a model."""

import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from framecost.errors import Advice, InputError, suggest
from framecost.home import expand_home
from framecost.models.entry import Entry
from framecost.models.layouts import is_pair
from framecost.models.outside.frames_argument import taking_frames

_IMPORTABLE = "Run from the folder that holds it, add that folder to PYTHONPATH, or install it."


def load_object(reference: str) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    if not source or not name or source.endswith(":"):
        raise InputError(f"{reference} names no function or class. Write FILE.py:NAME or package.module:NAME.")
    # A script that parses its arguments on import must not see framecost's.
    arguments, sys.argv = sys.argv, [source]
    try:
        _search_first(Path.cwd())
        module = _import_file(expand_home(source)) if source.endswith(".py") else _import_module(source)
    except ModuleNotFoundError as error:
        error.add_note(Advice(_IMPORTABLE))
        raise
    finally:
        sys.argv = arguments
    found = getattr(module, name, None)
    if not callable(found):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        own = [key for key in own if inspect.isroutine(vars(module)[key]) or inspect.isclass(vars(module)[key])]
        raise InputError(f"{source} has no function or class {name!r}. {suggest(name, own)}")
    return found  # type: ignore[no-any-return]


def _search_first(folder: Path) -> None:
    if str(folder) in sys.path:
        sys.path.remove(str(folder))
    sys.path.insert(0, str(folder))


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"There is no module {name!r}. {_IMPORTABLE} Or name its file, as in FILE.py:NAME.") from None


def _existing(file: Path) -> Path:
    if not file.is_file():
        nearby = [str(path) for path in file.parent.glob("*.py")]
        raise InputError(f"There is no file {file}. {suggest(str(file), nearby) if nearby else 'Check its path.'}")
    return file.resolve()


def factories_in(file: Path) -> list[str]:
    """A file's public functions and then its classes, found without running it."""
    text = _existing(file).read_text(errors="replace")
    return [name for kind in ("def", "class") for name in re.findall(rf"(?m)^{kind} (?!_|main\b)(\w+)", text)]


def _import_file(given: Path) -> ModuleType:
    """Import a file so that it finds both its siblings, as under `python FILE`, and the rest of its package."""
    path = _existing(given)
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    _search_first(path.parent)
    _search_first(root)
    if root != path.parent:
        return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
    # A folder without __init__.py is still a package to a file that imports from `.`.
    inside = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else Path(path.name)
    name = ".".join(inside.with_suffix("").parts)
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def summary_of(thing: Any) -> str:
    return (thing.__doc__ or "").strip().partition("\n")[0]


def factory_entry(reference: str) -> Entry:
    """Make the entry for a factory. Its own defaults for frames, size and classes come before framecost's."""
    factory = load_object(reference)
    if isinstance(factory, nn.Module):
        raise InputError(f"{reference} is a module that is already built. Name a function that returns it.")
    builder = taking_frames(factory)
    parameters = inspect.signature(builder).parameters
    shape = {name: parameters[name].default for name in ("frames", "size", "classes") if name in parameters}
    defaults: dict[str, Any] = {name: int(value) for name, value in shape.items() if isinstance(value, Integral)}
    if is_pair(shape.get("size")):
        height, width = map(int, shape["size"])
        defaults |= {"size": height, "frame_width": None if width == height else width}
    # A builder that a notebook registered comes with what it was registered with.
    registration = getattr(factory, "framecost_registration", {})
    if "size" in registration:
        defaults.pop("frame_width", None)
    defaults |= registration
    return Entry(reference, builder, summary_of(factory), origin="user", layout="BCTHW", **defaults)
