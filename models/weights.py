"""Fit a checkpoint's weights to a module."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from framecost.errors import InputError
from framecost.models.checkpoints import mappings_in, pickled_code, read_checkpoint

# Where the trained weights stand, if a checkpoint also holds a moving average or a teacher that fits as well.
_USUAL_PLACES = {"state_dict", "model", "model_state", "model_state_dict", "module", "net", "network"}
# What DataParallel puts in front of every key, and torch.compile in front of a part.
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
_AVERAGE = re.compile(r"(^|_)ema(_|$)")
_MOST_LISTED = 12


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
