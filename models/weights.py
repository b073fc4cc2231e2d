"""Read a checkpoint as training tools save it, without running any code from the file, and fit it to a module."""

import argparse
import json
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from framecost.errors import InputError
from framecost.home import expand_home

_DEEPEST, _MOST_UNKNOWN, _LAST_SAFE_PROTOCOL = 4, 50, 3
_SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")


class _Attributes(dict[str, Any]):
    def update(self, state: Any) -> None:  # type: ignore[override]
        super().update(state if isinstance(state, Mapping) else {})


class _UnbuiltMapping:
    """Stands for any class or function that a checkpoint names. Calling it gives a dict that takes any state."""

    def __new__(cls, *args: Any) -> Any:
        holder = OrderedDict[Any, Any]()
        holder.__dict__ = _Attributes()
        return holder


class _UnbuiltList:
    def __new__(cls, *args: Any) -> Any:
        return []


def _plain_data() -> list[Any]:
    """List the harmless types that training scripts save. NumPy 1 and 2 keep the same functions under two names."""
    builders: list[Any] = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
    named = [(each, f"numpy.{core}.multiarray.{each.__name__}") for each in builders for core in ("core", "_core")]
    return [argparse.Namespace, np.dtype, np.ndarray, *{type(np.dtype(code)) for code in np.typecodes["All"]}, *named]


def _check_archive(path: Path) -> None:
    """Read every member, which raises if its checksum is wrong. torch checks none, and can be told to write none."""
    with zipfile.ZipFile(path) as archive:
        pickles = {name.rpartition("/")[2]: name for name in archive.namelist() if name.endswith(".pkl")}
        if "constants.pkl" in pickles:
            raise InputError(f"{path} is a TorchScript model. Name a factory that returns torch.jit.load(FILE).")
        if "data.pkl" in pickles and (protocol := archive.open(pickles["data.pkl"]).read(2)[1]) > _LAST_SAFE_PROTOCOL:
            raise InputError(
                f"{path} has pickle protocol {protocol}, which torch cannot read without running it. If you trust the "
                "file, load it yourself and save it again without `pickle_protocol`."
            )
        for member in (member for member in archive.infolist() if member.CRC):
            with archive.open(member) as contents:
                while contents.read(1 << 20):
                    pass


def _unpickled(path: Path) -> Any:
    unknown, lists = list[str](), set[str]()
    with torch.serialization.safe_globals(_plain_data()):
        if zipfile.is_zipfile(path):
            _check_archive(path)
            unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        # torch's first format shows the unknown names only one at a time.
        for _ in range(_MOST_UNKNOWN):
            lists.update(name for name in unknown if name.endswith("deque"))
            stand_ins = [(_UnbuiltList if name in lists else _UnbuiltMapping, name) for name in unknown]
            try:
                with torch.serialization.safe_globals(list(stand_ins)), warnings.catch_warnings(action="ignore"):
                    return torch.load(path, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError as error:
                if (named := re.search(r"GLOBAL (\S+)", str(error))) and named[1] not in unknown:
                    unknown.append(named[1] if "." in named[1] else f"builtins.{named[1]}")
                elif re.search("Can only (append|extend)", str(error)) and len(unknown) == 1 and not lists:
                    lists.update(unknown)
                elif unknown:
                    break
                else:
                    raise
    raise pickled_code(path, unknown[-1])


def pickled_code(path: Path, name: str = "") -> InputError:
    return InputError(
        f"{path} holds pickled code{f' ({name})' if name else ''}, which framecost never runs. If you trust the file, "
        "load it yourself and save its weights alone: torch.save(model.state_dict(), FILE)."
    )


def files_of(path: Path) -> list[Path]:
    """The files that hold the weights: the one named, or the shards that a folder, an index or a shard leads to."""
    folder = path if path.is_dir() else path.parent
    for index in sorted(folder.glob("*.index.json"), key=lambda file: "safetensors" not in file.name):
        try:
            shards = [folder / name for name in dict.fromkeys(json.loads(index.read_bytes())["weight_map"].values())]
        except (ValueError, KeyError, TypeError, AttributeError):
            if path in (folder, index):
                raise InputError(f"{index} is damaged. Copy it again.") from None
            continue
        if path in (folder, index, *shards):
            return shards
    if not path.is_dir():
        return [path]
    usual = [folder / name for name in _SINGLE_FILES if (folder / name).is_file()]
    found = usual[:1] or [
        file for suffix in ("safetensors", "pt", "pth", "ckpt") for file in folder.glob(f"*.{suffix}")
    ]
    if len(found) != 1:
        raise InputError(f"{folder} holds {'several checkpoints' if found else 'no checkpoint'}. Name one file.")
    return found


def _read_file(path: Path) -> Any:
    try:
        return safetensors.torch.load_file(path) if path.suffix.lower() == ".safetensors" else _unpickled(path)
    except (MemoryError, InputError):
        raise
    except Exception as error:
        cause = "it is missing" if isinstance(error, FileNotFoundError) else getattr(error, "strerror", None)
        raise InputError(
            f"Cannot read the weights {path}: {cause or 'it is damaged, or no checkpoint'}. "
            "Name a .safetensors file or a state dict."
        ) from None


def read_checkpoint(file: str) -> Any:
    with torch.device("cpu"):
        first, *others = map(_read_file, files_of(expand_home(file)))
    return {key: value for shard in (first, *others) for key, value in shard.items()} if others else first


def mappings_in(saved: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Mapping[Any, Any]]]:
    """The checkpoint and the mappings inside it, each with the keys that lead to it."""
    saved = vars(saved) if isinstance(saved, argparse.Namespace) else saved
    if isinstance(saved, Mapping) and len(place) < _DEEPEST:
        yield place, saved
        for key, value in saved.items():
            yield from mappings_in(value, (*place, str(key)))


# Where the trained weights stand, if a checkpoint also holds a moving average or a teacher that fits as well.
_USUAL_PLACES = {"state_dict", "model", "model_state", "model_state_dict", "module", "net", "network"}
# What DataParallel puts in front of every key, and torch.compile in front of a part.
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
_AVERAGE = re.compile(r"(^|_)ema(_|$)")
_MOST_LISTED = 12
_CLASS_KEYS = ("classes", "class_names", "class_to_idx", "idx_to_class", "id2label", "label2id", "categories")
_noted_classes = WeakKeyDictionary[nn.Module, list[Any]]()


class Fit(NamedTuple):
    """One reading of a checkpoint: the tensors under a `place` and a prefix, by the module's keys."""

    place: tuple[str, ...]
    given: dict[str, Tensor]
    problems: dict[str, list[str]]


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def _fit(own: Mapping[str, Tensor], names: dict[str, str], saved: Mapping[str, Tensor], place: tuple[str, ...]) -> Fit:
    given = {key: saved[name] for key, name in names.items() if name in saved}
    # safetensors stores tied weights once, and old checkpoints do not count batches.
    covered = {id(own[key]) for key in given}
    problems = {
        "Missing from the file": [
            names[k] for k in own if id(own[k]) not in covered and not k.endswith("num_batches_tracked")
        ],
        "Not in the model": sorted(saved.keys() - names.values()),
        "Of another shape": [
            f"{names[key]} ({list(value.shape)} in the file, {list(own[key].shape)} in the model)"
            for key, value in given.items()
            if not nn.parameter.is_lazy(own[key]) and value.shape != own[key].shape
        ],
    }
    return Fit(place, given, {kind: keys for kind, keys in problems.items() if keys})


def _fits(own: Mapping[str, Tensor], saved: Any) -> list[Fit]:
    """List every way to read a checkpoint. A model may have been saved without our wrapper, or inside a trainer's."""
    plain = {key: _WRAPPERS.sub("", key) for key in own}
    first = next(iter(plain.values()), "")
    ends = (dot.end() for dot in re.finditer(r"\.", first))
    starts = [0, *(end for end in ends if all(name.startswith(first[:end]) for name in plain.values()))]
    found = []
    for place, mapping in mappings_in(saved):
        tensors = {_WRAPPERS.sub("", str(key)): value for key, value in mapping.items() if isinstance(value, Tensor)}
        for start in starts if tensors else ():
            names = {key: name[start:] for key, name in plain.items()}
            anchors = tuple(f".{name}" for name in list(names.values())[:3])
            prefixes = [key[: -len(anchor) + 1] for key in tensors for anchor in anchors if key.endswith(anchor)]
            for prefix in dict.fromkeys(["", *prefixes]):
                inside = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
                found.append(_fit(own, names, inside, (*place, *filter(None, prefix.split(".")))))
    return found


def load_weights(module: nn.Module, file: str) -> None:
    """Load the file, or list the keys that do not fit. A module on the meta device is only checked."""
    saved = read_checkpoint(file)
    notes = (item for _, mapping in mappings_in(saved) for item in mapping.items())
    _noted_classes[module] = [value for key, value in notes if str(key).lower() in _CLASS_KEYS]
    own = {key: value for key, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    if not (fits := _fits(own, saved)):
        if any("_modules" in getattr(mapping, "__dict__", ()) for _, mapping in mappings_in(saved)):
            raise pickled_code(Path(file))
        holds = f"the keys {_listed(map(str, saved))}" if isinstance(saved, Mapping) else f"a {type(saved).__name__}"
        raise InputError(f"{file} holds {holds}, and no weights. Save them alone, or under `state_dict` or `model`.")
    if not (whole := [fit for fit in fits if not fit.problems]):
        nearest = min(fits, key=lambda fit: (-len(fit.given), sum(map(len, fit.problems.values()))))
        listed = " ".join(f"{kind}: {_listed(keys)}." for kind, keys in nearest.problems.items())
        raise InputError(
            f"The weights {file} do not fit the model. {listed} Build the model as it was trained, with --classes, "
            "--frames, --size, --backbone or --set."
        )
    whole = [fit for fit in whole if not any(map(_AVERAGE.search, fit.place))] or whole
    best, *others = [fit for fit in whole if _USUAL_PLACES.issuperset(fit.place)] or whole
    if any(not tensor.equal(other.given[key]) for other in others for key, tensor in best.given.items()):
        places = _listed(".".join(fit.place) for fit in (best, *others))
        raise InputError(f"{file} holds several sets of weights that fit: {places}. Save the one that you mean alone.")
    if not any(tensor.is_meta for tensor in own.values()):
        module.load_state_dict(best.given, strict=False)


def noted_classes(module: nn.Module) -> list[Any]:
    """What the checkpoint that was loaded into this module says of its classes, in whatever form."""
    return _noted_classes.get(module, [])
