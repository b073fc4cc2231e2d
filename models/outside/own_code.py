"""The user's own code: a factory that returns a model, or a temporal block to insert into our backbone."""

import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from framecost.errors import Advice, InputError, suggest
from framecost.home import expand_home
from framecost.models.backbones.catalog import ResNetName, ViTName, image_network, resnet, vit_config
from framecost.models.entry import SHARED_SETTINGS, Entry
from framecost.models.layouts import Size, from_layout, to_layout
from framecost.models.parts.framewise import Framewise
from framecost.models.parts.timesformer import TimeSformer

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
    parameters = inspect.signature(factory).parameters
    shape = {name: parameters[name].default for name in ("frames", "size", "classes") if name in parameters}
    defaults: dict[str, Any] = {name: value for name, value in shape.items() if isinstance(value, int)}
    # A builder that a notebook registered comes with what it was registered with.
    defaults |= getattr(factory, "framecost_registration", {})
    return Entry(reference, factory, summary_of(factory), origin="user", layout="BCTHW", **defaults)


_TIME_LAYERS = {"features": "temporal", "residual": "features", "blocks": "patch_tokens"}


class Inserted(nn.Module):
    """Hands the block a contiguous tensor in its layout. The harness sets `layout`."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        if not isinstance(block, nn.Module):
            raise InputError(f"A temporal block must be an nn.Module, not {type(block).__name__}.")
        self.block = block
        self.layout = "BCTHW"

    def forward(self, x: Tensor, frames: int | None = None) -> Tensor:
        """Run the block on (B*T, C, H, W) maps if `frames` is given, and otherwise on (B, T, C) features."""
        clip = (x[..., None, None] if frames is None else x.reshape(-1, frames, *x.shape[1:])).transpose(1, 2)
        given = to_layout(clip, self.layout).contiguous()
        try:
            result = self.block(given)
        except Exception as error:
            error.add_note(Advice(f"The block was fed {tuple(given.shape)} ({self.layout})."))
            raise
        if not isinstance(result, Tensor) or result.shape != given.shape:
            got = tuple(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise InputError(f"The block was fed {tuple(given.shape)} and returned {got}. Return the same shape.")
        return from_layout(result, self.layout, clip.shape[2]).transpose(1, 2).reshape(x.shape)


class WithBlocks(TimeSformer):
    """A frame-wise ViT whose patch tokens pass through a temporal block before each of its own."""

    temporal: nn.ModuleList

    def through_blocks(self, tokens: Tensor, frames: int) -> Tensor:
        for temporal, block in zip(self.temporal, self.blocks, strict=True):
            maps = tokens[:, 1:].transpose(1, 2).unflatten(2, self.grid)
            tokens = block(torch.cat([tokens[:, :1], temporal(maps, frames).flatten(2).transpose(1, 2)], 1))
        return tokens


def block_entry(insert: str, reference: str) -> Entry:
    """Make the entry for a user's block. It gets its channels as its first argument, and `frames` if it names that."""
    make = load_object(reference)
    named = [p for p in inspect.signature(make).parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    takes_frames = any(p.name == "frames" for p in named)
    own = [p for p in named if p.name not in SHARED_SETTINGS]
    channels = next(
        (p for p in own if p.name == "channels"), own[0] if own and own[0].default is own[0].empty else None
    )

    def build(*, frames: int, size: Size, classes: int, backbone: str = "resnet18", **options: Any) -> nn.Module:
        def block(width: int) -> Inserted:
            given = ({channels.name: width} if channels else {}) | ({"frames": frames} if takes_frames else {})
            return Inserted(make(**given, **options))

        if insert == "features":
            network, width = image_network(backbone, size)
            return Framewise(network, width, classes, temporal=block(width))
        if insert == "blocks":
            vit = WithBlocks(vit_config(backbone), "space", frames=frames, size=size, classes=classes)
            vit.temporal = nn.ModuleList(block(vit.num_features) for _ in vit.blocks)
            return vit
        residual_network = resnet(backbone)
        for residual in residual_network.blocks():
            residual.temporal = block(residual.in_channels)
        return Framewise(residual_network, residual_network.num_features, classes)

    # The entry reads its options from the builder's signature, so the block's take the place of **options.
    *shared, backbone, _ = inspect.signature(build).parameters.values()
    if insert == "residual":
        backbone = backbone.replace(annotation=ResNetName)
    elif insert == "blocks":
        backbone = backbone.replace(annotation=ViTName, default="vit-s16")
    options = [p.replace(kind=p.KEYWORD_ONLY) for p in own if p is not channels]
    build.__signature__ = inspect.Signature([*shared, backbone, *options])  # type: ignore[attr-defined]
    return Entry(
        f"{insert}:{reference}",
        build,
        summary_of(make),
        baseline="attention-space" if insert == "blocks" else "pool-avg",
        time_layer=(_TIME_LAYERS[insert], 1),
        has_our_backbone=True,
        origin="user",
        layout="BCTHW",
    )
