"""The table of registered models."""

import fnmatch
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from torch import nn

from framecost.errors import InputError, suggest
from framecost.models.claims import Claim
from framecost.models.entry import Entry

Builder = TypeVar("Builder", bound=Callable[..., Any])

APPROACHES = "framecost.models.approaches"
_entries: dict[str, Entry] = {}


def register(
    name: str,
    *,
    baseline: str | None = None,
    claims: Sequence[Claim] = (),
    time_layer: tuple[str, int] | None = None,
    frames: int = 8,
    size: int = 112,
    classes: int = 400,
    min_frames: int = 1,
) -> Callable[[Builder], Builder]:
    """Register the decorated builder. The first line of its docstring is the model's summary.

    `baseline` names the frame-wise model that it is compared with. `time_layer` is the last
    layer that has a time axis, and that axis. `frames`, `size` and `classes` are its defaults.
    """

    def add(builder: Builder) -> Builder:
        taken = entries().get(name)
        # The same builder may come again, as when a notebook cell is run twice.
        if taken and _origin(taken.builder) != _origin(builder):
            raise InputError(f"{name!r} is registered by {_origin(taken.builder)}. Choose another name.")
        summary = (inspect.getdoc(builder) or "").partition("\n")[0]
        _entries[name] = Entry(
            name, builder, summary, baseline, tuple(claims), time_layer, frames, size, classes, min_frames
        )
        return builder

    return add


def _origin(builder: Callable[..., Any]) -> str:
    return f"{builder.__module__}.{getattr(builder, '__qualname__', '')}"


@cache
def _modules_to_import() -> list[str]:
    found = pkgutil.iter_modules(import_module(APPROACHES).__path__, f"{APPROACHES}.")
    return [module.name for module in found]


def entries() -> dict[str, Entry]:
    # Popping first makes this safe to re-enter from the modules being imported.
    while pending := _modules_to_import():
        import_module(pending.pop())
    return dict(sorted(_entries.items()))


def lookup(name: str) -> Entry:
    known = entries()
    if name not in known:
        raise InputError(f"No model is named {name!r}. {suggest(name, known)} `framecost list` shows all.")
    return known[name]


def select(patterns: Sequence[str]) -> list[Entry]:
    """The entries that names or globs match, each once, in the order asked."""
    names = [name for pattern in patterns for name in fnmatch.filter(entries(), pattern) or [pattern]]
    return [lookup(name) for name in dict.fromkeys(names)]


def create(name: str, **settings: Any) -> nn.Module:
    """Build a model with random weights. Settings are frames, size, classes, backbone and its options."""
    module: nn.Module = lookup(name).build(**settings)
    return module
