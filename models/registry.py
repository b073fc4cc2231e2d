"""Find a model by its name: in the table of registered ones, or outside it."""

import fnmatch
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from framecost.errors import InputError, did_you_mean, in_keywords
from framecost.home import expand_home
from framecost.models.claims import Claim, Growth
from framecost.models.entry import SHARED_SETTINGS, Entry, Publication
from framecost.models.outside import zoos
from framecost.models.outside.blocks import block_entry
from framecost.models.outside.hub import transformers_entry
from framecost.models.outside.onnx_file import onnx_entry
from framecost.models.outside.own_code import factories_in, factory_entry

_PREFIXES: dict[str, Callable[[str], Entry]] = {
    "torchvision": zoos.torchvision_entry,
    "timm": zoos.timm_entry,
    "hf": transformers_entry,
    "residual": partial(block_entry, "residual"),
    "features": partial(block_entry, "features"),
    "blocks": partial(block_entry, "blocks"),
}
Builder = TypeVar("Builder", bound=Callable[..., Any])

ENTRY_POINTS = "framecost.models"
_entries: dict[str, Entry] = {}
_outside: dict[tuple[Path, str], Entry] = {}


def outside_entry(reference: str) -> Entry:
    """Make the entry for a model outside the registry. This imports the code that the reference names."""
    if reference.lower().endswith(".onnx"):
        return onnx_entry(reference)
    prefix, _, rest = reference.partition(":")
    # A user's module may be called `features`: a block's reference has a second colon.
    is_own_module = prefix in ("residual", "features", "blocks") and ":" not in rest
    return _PREFIXES[prefix](rest) if prefix in _PREFIXES and not is_own_module else factory_entry(reference)


def register(
    name: str,
    *,
    baseline: str | None = None,
    claims: Sequence[Claim] = (),
    growth: Growth | None = None,
    time_layer: tuple[str, int] | None = None,
    frames: int = 8,
    size: int = 112,
    classes: int = 400,
    min_frames: int = 1,
) -> Callable[[Builder], Builder]:
    """Register the decorated builder. The first line of its docstring is the model's summary.

    `baseline` names the frame-wise model that it is compared with. `growth` is how its cost should
    scale. `time_layer` is the last layer that has a time axis, and that axis.
    `frames`, `size` and `classes` are its defaults.
    """
    defaults = {"frames": frames, "size": size, "classes": classes, "min_frames": min_frames}
    return _registering(name, baseline=baseline, claims=tuple(claims), growth=growth, time_layer=time_layer, **defaults)


def modern(name: str, **fields: Any) -> Callable[[Builder], Builder]:
    """Register an approach of `--preset modern`, with the arguments of `register`."""
    return _registering(name, is_modern=True, **fields)


def published(name: str, publication: Publication, **fields: Any) -> Callable[[Builder], Builder]:
    """Register a published architecture. It takes the arguments of `register`, and other fields of `Entry`."""
    return _registering(name, publication=publication, origin="zoo" if "needs" in fields else "ours", **fields)


def _registering(name: str, **fields: Any) -> Callable[[Builder], Builder]:
    def decorate(builder: Builder) -> Builder:
        if is_outside(name):
            raise InputError(f"A colon or .onnx marks {name!r} as outside the registry. Choose another name.")
        ours = builder.__module__.startswith("framecost.")
        taken = (_entries if ours else entries()).get(name)
        # The same builder may come again, as when a notebook cell is run twice.
        if taken and _origin(taken.builder) != _origin(builder):
            raise InputError(f"{name!r} is registered by {_origin(taken.builder)}. Choose another name.")
        entry = Entry(name, builder, (inspect.getdoc(builder) or "").partition("\n")[0], **fields)
        _entries[name] = entry if ours else replace(entry, origin="user", layout="BCTHW")
        return builder

    return decorate


def _origin(builder: Callable[..., Any]) -> str:
    return f"{builder.__module__}.{getattr(builder, '__qualname__', '')}"


@cache
def _loaders() -> list[Callable[[], Any]]:
    packages = [import_module(f"framecost.models.{name}") for name in ("approaches", "published")]
    names = [
        found.name for package in packages for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    ]
    return [
        *(partial(import_module, name) for name in names),
        *(partial(_load_plugin, p) for p in entry_points(group=ENTRY_POINTS)),
    ]


def _load_plugin(plugin: EntryPoint) -> None:
    try:
        plugin.load()
    except Exception as error:  # one broken package must not take every command down
        print(f"warning: the models of {plugin.value} are missing: {type(error).__name__}: {error}", file=sys.stderr)


def entries() -> dict[str, Entry]:
    # Popping first makes this safe to re-enter from the modules being imported.
    while pending := _loaders():
        pending.pop(0)()
    return dict(sorted(_entries.items()))


def is_outside(name: str) -> bool:
    return ":" in name or name.lower().endswith(".onnx")


def remember(entry: Entry) -> None:
    """Keep an outside entry. Its name may be a relative path."""
    _outside[Path.cwd(), entry.name] = entry


def lookup(name: str) -> Entry:
    if is_outside(name):
        if (Path.cwd(), name) not in _outside:
            remember(outside_entry(name))
        return _outside[Path.cwd(), name]
    known = entries()
    if name not in known:
        raise InputError(f"No model is named {name!r}. {_instead_of(name)}")
    return known[name]


def _instead_of(name: str) -> str:
    module, _, factory = name.rpartition(".")
    if name.endswith(".py") or Path(f"{module}.py").is_file():
        file, named = (name, []) if name.endswith(".py") else (f"{module}.py", [factory])
        if found := [each for each in factories_in(expand_home(file)) if each in named or not named]:
            return f"Name a factory in it: {' or '.join(f'{file}:{each}' for each in found[:4])}."
    if name.lower().endswith((".py", ".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".xml")):
        return "Name a function that returns it, as FILE.py:NAME, or an ONNX file. --weights loads a checkpoint."
    if "," in name or name.isdigit():
        return "Put spaces between models, and commas between the values of an option."
    others = "`framecost list` shows ours. Others are torchvision:NAME, timm:NAME, hf:NAME or FILE.py:NAME."
    return f"{did_you_mean(name, entries())} {others}".strip()


def _names_matching(pattern: str) -> list[str]:
    """The names that a glob selects. Generators cost a thousand times more, so they match only if nothing else does."""
    names = fnmatch.filter(entries(), pattern)
    return [name for name in names if not lookup(name).is_generator] or names


def select(patterns: Sequence[str]) -> list[Entry]:
    """The entries that names or globs match, each once, in the order asked."""
    names = [name for pattern in patterns for name in _names_matching(pattern) or [pattern]]
    return [lookup(name) for name in dict.fromkeys(names)]


def create(name: str, **settings: Any) -> nn.Module:
    """Build a model with random weights. Settings are frames, size, channels, classes, backbone and its options."""
    with in_keywords((*SHARED_SETTINGS, "channels")):
        built = lookup(name).build(**settings)
    module: nn.Module = built[0] if isinstance(built, tuple) else built
    return module
