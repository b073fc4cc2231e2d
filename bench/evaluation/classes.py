"""Which of a model's outputs each of a data set's labels stands for."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from framecost.bench.evaluation.dataset import Dataset
from framecost.errors import InputError, suggest

_UCF101 = re.compile(r"v_\w+_g\d\d_c\d\d")


class Matching(NamedTuple):
    """`how` goes into the report, and so does any `doubt`."""

    outputs: dict[str | int, int]
    how: str | None
    doubt: str | None = None


def _plain(name: str) -> str:
    """A name without what folders and lists spell differently: case, spaces, underscores and brackets."""
    return "".join(letter for letter in name.casefold() if letter.isalnum())


def _unbracketed(name: str) -> str:
    """Something-Something's templates are numbered as they sort without their brackets."""
    return name.replace("[", "").replace("]", "")


def _by_name(labels: set[str], names: Sequence[str], model: str) -> Matching:
    outputs: dict[str | int, int] = {}
    for label in sorted(labels):
        exact = [at for at, name in enumerate(names) if name == label]
        found = exact or [at for at, name in enumerate(names) if _plain(name) == _plain(label)]
        if len(found) != 1:
            problem = "several classes" if found else "no class"
            raise InputError(
                f"{model} has {problem} named {label!r}. {suggest(label, names)} Or give numbers, with --labels."
            )
        outputs[label] = found[0]
    return Matching(outputs, "name")


def _by_number(dataset: Dataset, labels: set[int], outputs: int, model: str) -> Matching:
    is_ucf101 = all(_UCF101.match(PurePosixPath(video.name).name) for video in dataset.videos)
    has_folders = all("/" in video.name for video in dataset.videos)
    listed = [video.label for video in dataset.videos if isinstance(video.label, int)]
    # UCF101's own lists count from 1, and the lists that toolboxes make of them from 0.
    first = int(min(listed) > 0 and (max(listed) == outputs or (is_ucf101 and has_folders)))
    if max(labels) - first >= outputs:
        raise InputError(f"The labels go up to {max(labels)}, and {model} has {outputs} outputs. Correct --classes.")
    is_open = min(listed) > 0 and max(listed) < outputs
    doubt = f"No label is 0 or {outputs}, so the list may count from 0 or from 1. It was read as from {first}."
    return Matching({label: label - first for label in labels}, f"number, from {first}", doubt if is_open else None)


def match_classes(dataset: Dataset, outputs: int, names: Sequence[str] | None, model: str) -> Matching:
    """By number if the labels are numbers, by name if the model has names, and otherwise in sorted order."""
    labels = {video.label for video in dataset.videos if video.label is not None and not video.problem}
    if not labels:
        return Matching({}, None)
    if numbers := {label for label in labels if isinstance(label, int)}:
        return _by_number(dataset, numbers, outputs, model)
    if names:
        return _by_name(set(map(str, labels)), names, model)
    classes = sorted(dataset.classes, key=_unbracketed)
    if len(classes) > outputs:
        raise InputError(f"There are {len(classes)} classes, and {model} has {outputs} outputs. Correct --classes.")
    doubts = [f"The {len(classes)} classes were taken for the first of its {outputs} outputs."] * (
        len(classes) < outputs
    )
    if all(map(str.isdecimal, classes)) and classes != sorted(classes, key=int):
        doubts.append("The classes were sorted as text, which puts 10 before 2. --labels can give them as numbers.")
    whatever_the_case = sorted(classes, key=lambda name: _unbracketed(name).casefold())
    if moved := [a for a, b in zip(classes, whatever_the_case, strict=True) if a != b]:
        doubts.append(f"Capitals were sorted first, which decides where {moved[0]} stands. --labels can give numbers.")
    return Matching({name: at for at, name in enumerate(classes)}, "sorted order", " ".join(doubts) or None)
