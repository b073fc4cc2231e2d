"""Read a checkpoint as training tools save it, without running any code from the file."""

import argparse
import json
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from framecost.errors import InputError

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
        first, *others = map(_read_file, files_of(Path(file).expanduser()))
    return {key: value for shard in (first, *others) for key, value in shard.items()} if others else first


def mappings_in(saved: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Mapping[Any, Any]]]:
    """The checkpoint and the mappings inside it, each with the keys that lead to it."""
    saved = vars(saved) if isinstance(saved, argparse.Namespace) else saved
    if isinstance(saved, Mapping) and len(place) < _DEEPEST:
        yield place, saved
        for key, value in saved.items():
            yield from mappings_in(value, (*place, str(key)))
