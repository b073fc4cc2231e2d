"""Load a checkpoint into a module, without running any code from the file."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from framecost.errors import InputError

_NESTED_UNDER = ("state_dict", "model", "model_state", "model_state_dict", "module")
# What DataParallel and torch.compile put in front of every key.
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")
# Plain data that training scripts save beside the weights.
_HARMLESS: list[Any] = [argparse.Namespace, PosixPath, np.dtype, np.ndarray]
_HARMLESS += [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
_HARMLESS += [type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64", "uint32", "bool")]
_MOST_LISTED = 12


def _check_archive(path: Path) -> None:
    """Read every member, which raises if its checksum is wrong. torch checks none, and can be told to write none."""
    with zipfile.ZipFile(path) as archive:
        for member in (member for member in archive.infolist() if member.CRC):
            with archive.open(member) as contents:
                while contents.read(1 << 20):
                    pass


def _read(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if zipfile.is_zipfile(path):
            _check_archive(path)
        with torch.serialization.safe_globals(_HARMLESS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{path} holds pickled code ({named[1]}), which framecost never runs. If you trust the file, load it "
                "yourself and save its weights alone: torch.save(model.state_dict(), FILE)."
            ) from None
        cause = error.strerror if isinstance(error, OSError) and error.strerror else "it is damaged, or no checkpoint"
        raise InputError(
            f"Cannot read the weights {path}: {cause}. Name a .safetensors file or a state dict."
        ) from None


def _tensors_in(saved: Any, path: Path) -> dict[str, Tensor]:
    while isinstance(saved, Mapping) and (
        key := next((k for k in _NESTED_UNDER if isinstance(saved.get(k), Mapping)), None)
    ):
        saved = saved[key]
    items = saved.items() if isinstance(saved, Mapping) else ()
    if not (tensors := {_WRAPPERS.sub("", str(key)): value for key, value in items if isinstance(value, Tensor)}):
        holds = f"the keys {_listed(map(str, saved))}" if isinstance(saved, Mapping) else f"a {type(saved).__name__}"
        raise InputError(f"{path} holds {holds}, and no weights. Save them alone, or under `state_dict` or `model`.")
    return tensors


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:_MOST_LISTED]) + (
        f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    )


def _keys_in_file(own: Iterable[str], saved: Mapping[str, Tensor]) -> dict[str, str]:
    """The file's name for each of the module's keys. A library's model may have been saved without our wrapper."""
    plain = {key: _WRAPPERS.sub("", key) for key in own}
    first = next(iter(plain.values()), "")
    ends = (dot.end() for dot in re.finditer(r"\.", first))
    starts = [0, *(end for end in ends if all(name.startswith(first[:end]) for name in plain.values()))]
    start = max(starts, key=lambda start: sum(name[start:] in saved for name in plain.values()))
    return {key: name[start:] for key, name in plain.items()}


def load_weights(module: nn.Module, file: str) -> None:
    """Load the file, or list the keys that do not fit. A module on the meta device is only checked."""
    path = Path(file).expanduser()
    with torch.device("cpu"):
        saved = _tensors_in(_read(path), path)
    own = {key: value for key, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    names = _keys_in_file(own, saved)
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
    if listed := " ".join(f"{kind}: {_listed(keys)}." for kind, keys in problems.items() if keys):
        raise InputError(
            f"The weights {path} do not fit the model. {listed} Build the model as it was trained, with --classes, "
            "--frames, --size, --backbone or --set."
        )
    if not any(tensor.is_meta for tensor in own.values()):
        module.load_state_dict(given, strict=False)
