"""A factory in the user's own code: file.py:name or package.module:name."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from framecost.errors import InputError, suggest
from framecost.models.entry import Entry

_IMPORTABLE = "Run from the folder that holds it, add that folder to PYTHONPATH, or install it."


def load_object(reference: str) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise InputError(f"{reference} names no function or class. Write FILE.py:NAME or package.module:NAME.")
    # A script that parses its arguments on import must not see framecost's.
    arguments, sys.argv = sys.argv, [source]
    try:
        _search_first(Path.cwd())
        module = _import_file(Path(source).expanduser()) if source.endswith(".py") else _import_module(source)
    except ModuleNotFoundError as error:
        error.add_note(_IMPORTABLE)
        raise
    finally:
        sys.argv = arguments
    found = getattr(module, name, None)
    if not callable(found):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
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


def _import_file(given: Path) -> ModuleType:
    """As `python FILE` would see its siblings, and as a member of its package would see the others."""
    if not given.is_file():
        nearby = [str(path) for path in given.parent.glob("*.py")]
        raise InputError(f"There is no file {given}. {suggest(str(given), nearby) if nearby else 'Check its path.'}")
    path = given.resolve()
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
    """The factory's own defaults for frames, size and classes come before framecost's."""
    factory = load_object(reference)
    if isinstance(factory, nn.Module):
        raise InputError(f"{reference} is a module that is already built. Name a function that returns it.")
    parameters = inspect.signature(factory).parameters
    shape = {name: parameters[name].default for name in ("frames", "size", "classes") if name in parameters}
    defaults: dict[str, Any] = {name: value for name, value in shape.items() if isinstance(value, int)}
    # A builder that a notebook registered comes with what it was registered with.
    defaults |= getattr(factory, "framecost_registration", {})
    return Entry(reference, factory, summary_of(factory), origin="user", layout="BCTHW", **defaults)
