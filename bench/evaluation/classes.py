"""List the ways in which a data set's labels may correspond to a model's outputs.

A class map lists class names in the order of the outputs. It can come from the user, from the model, or from an index
file that ships with the data set. Without one, the labels' numbers or their sorted order are tried.

A map's `source` is a file's name, or an `Origin` if it comes with the model: MODEL for names that the model itself
holds, and ZOO for those that torchvision lists for it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from framecost.bench.evaluation.class_map import ClassMap, Origin
from framecost.bench.evaluation.dataset import Dataset, plain_name
from framecost.errors import InputError, suggest

# A class's name or number, as the data set gives it.
Label = str | int
GIVE_A_MAP = "Give --class-map FILE, with the model's classes in its own order."
# The data set UCF101 names its files like v_Archery_g01_c01.avi.
_UCF101_FILE = re.compile(r"v_\w+_g\d\d_c\d\d")


class Matching(NamedTuple):
    """One way to assign the labels to the model's outputs."""

    # The index of each label's output.
    outputs: dict[Label, int]
    # What the matching goes by, in the report's words, such as "sorted order".
    how: str
    # Whether neither the user nor the model has stated this order. It then holds unless the predictions refute it.
    is_guess: bool = False
    # Whether the labels' own numbers give the outputs.
    is_by_number: bool = False


class WrongClassCount(InputError):
    """The model has more or fewer outputs than the labels or a class map need."""


class Unmatched(Exception):
    """The accuracy must be withheld. The message says why, and what the user can do."""


def _unbracketed(name: str) -> str:
    """Drop square brackets, as in "Opening [something]".

    The data set Something-Something sorts its classes without their brackets.
    """
    return name.replace("[", "").replace("]", "")


def _natural_sort_key(name: str) -> list[Any]:
    """Make a key by which class_2 sorts before class_10."""
    # With a group in its pattern, `split` puts the numbers at the odd positions.
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


# The orders in which training code may have sorted the class names, each with its sort key.
_SORT_ORDERS: dict[str, Callable[[str], Any]] = {
    "sorted order": _unbracketed,
    "sorted order, ignoring case": lambda name: _unbracketed(name).casefold(),
    "sorted order, with numbers by value": lambda name: _natural_sort_key(_unbracketed(name)),
}


def by_names_from(source: str) -> str:
    """What a record stores as `matched_by`, when the labels were matched with the names from this source."""
    return "name" if source is Origin.MODEL else f"name, from {source}"


def _by_name(labels: set[Label], class_map: ClassMap) -> Matching:
    """Match each label with the class of exactly that name, or else one that differs in case, spaces or punctuation."""
    by_exact_name: dict[str, list[int]] = {}
    by_plain_name: dict[str, list[int]] = {}
    for output, name in enumerate(class_map.names):
        by_exact_name.setdefault(name, []).append(output)
        # A plain name ignores case, spaces and punctuation.
        by_plain_name.setdefault(plain_name(name), []).append(output)
    outputs = {}
    for label in sorted(labels):
        candidates = by_exact_name.get(str(label)) or by_plain_name.get(plain_name(label), [])
        if len(candidates) != 1:
            problem = "several classes" if candidates else "no class"
            remedy = f"{suggest(str(label), class_map.names)} {GIVE_A_MAP}"
            raise InputError(f"{class_map.source} has {problem} named {label!r}. {remedy}")
        outputs[label] = candidates[0]
    return Matching(outputs, by_names_from(class_map.source))


def _has_every_label(class_map: ClassMap, labels: set[Label]) -> bool:
    """Whether the map has a class for every label, apart from case, spaces and punctuation."""
    return set(map(plain_name, labels)) <= set(map(plain_name, class_map.names))


def _by_folders(dataset: Dataset, class_maps: Sequence[ClassMap]) -> Matching | None:
    """Match by the folders' names, if each label has a folder of its own and one of the maps has those names."""
    # A video has a `problem` if its file is missing or ambiguous.
    labels_and_folders = {
        (video.label, PurePosixPath(video.name).parent.name)
        for video in dataset.videos
        if video.label is not None and not video.problem
    }
    folders: set[Label] = {folder for _, folder in labels_and_folders}
    if not len(labels_and_folders) == len(dataset.labels) == len(folders):
        return None
    for class_map in class_maps:
        if _has_every_label(class_map, folders):
            of_folders = _by_name(folders, class_map)
            return Matching({label: of_folders.outputs[folder] for label, folder in labels_and_folders}, of_folders.how)
    return None


def _is_ucf101_own_list(dataset: Dataset) -> bool:
    """Whether every video is listed as in UCF101's own lists, below its class's folder."""
    return all("/" in video.name and _UCF101_FILE.match(PurePosixPath(video.name).name) for video in dataset.videos)


def _by_number(dataset: Dataset, numbers: Mapping[Label, int], output_count: int, first: int | None) -> list[Matching]:
    """Match labels whose `numbers` count from 0, or from 1.

    Both remain possible, unless the numbers rule one out, or a class map has given the `first` class's number.
    """
    lowest = min(numbers.values())
    highest = max(numbers.values())
    starts = [start for start in (0, 1) if start <= lowest and highest - start < output_count]
    if not starts:
        raise WrongClassCount(f"The labels go up to {highest}, and the model has {output_count} outputs.")
    # UCF101's own lists count from 1, and the lists that toolboxes make of them from 0.
    if first is None and _is_ucf101_own_list(dataset):
        first = 1
    if first is not None and first in starts:
        starts = [first]
    matchings = []
    for start in starts:
        outputs = {label: number - start for label, number in numbers.items()}
        matchings.append(Matching(outputs, f"number, from {start}", is_guess=True, is_by_number=True))
    return matchings


def _by_sorting(classes: Sequence[str], output_count: int) -> list[Matching]:
    """Match the classes in each of the sorted orders. That needs exactly one class for each output."""
    if len(classes) > output_count:
        raise WrongClassCount(f"There are {len(classes)} classes, and the model has {output_count} outputs.")
    if len(classes) < output_count:
        raise Unmatched(
            f"Its accuracy is withheld, as {len(classes)} classes have {output_count} outputs. {GIVE_A_MAP}"
        )
    return [
        Matching({name: output for output, name in enumerate(sorted(classes, key=key))}, how, is_guess=True)
        for how, key in _SORT_ORDERS.items()
    ]


def possible_matchings(
    dataset: Dataset, output_count: int, class_map: ClassMap | None, model_class_maps: Sequence[ClassMap] = ()
) -> list[Matching]:
    """List the ways in which the labels may match the outputs.

    For labels that are names, the first of these that applies decides: the user's `class_map`, the model's own names,
    the numbers that the data set lists beside the labels, its index files, and sorted order. Labels that are numbers go
    by name if `class_map` has them as names, or else by their folders' names, or else by their values.
    """
    labels = dataset.labels
    if class_map and len(class_map.names) != output_count:
        raise WrongClassCount(
            f"{class_map.source} names {len(class_map.names)} classes, and the model has {output_count} outputs."
        )
    indexes = [index for index in dataset.index_files if len(index.names) == output_count]
    # These are the maps that the user or the model has stated. An index file is less certain, since it was only found
    # near the videos.
    stated_maps = [class_map] if class_map else [each for each in model_class_maps if len(each.names) == output_count]
    # A map's `first` is the number of its first class, 0 or 1, if the map numbers its classes.
    first = next((known.first for known in (*stated_maps, *indexes) if known.first is not None), None)

    numbers: dict[Label, int] = {label: label for label in labels if isinstance(label, int)}
    if numbers:
        # The classes' names may themselves be numbers.
        if class_map and _has_every_label(class_map, labels):
            return [_by_name(labels, class_map)]
        by_folders = _by_folders(dataset, stated_maps) or _by_folders(dataset, indexes)
        if by_folders:
            return [by_folders._replace(is_guess=not stated_maps)]
        by_number = _by_number(dataset, numbers, output_count, first)
        return [matching._replace(is_guess=class_map is None) for matching in by_number]

    for stated in stated_maps:
        # A zoo's names do not apply to a model that was fine-tuned on other classes, so they are used only if they fit.
        # With any other stated map, a label that does not fit is an error.
        if _has_every_label(stated, labels) or stated.source is not Origin.ZOO:
            return [_by_name(labels, stated)]
    # `dataset.numbers` has each class name's number, if the data set lists both.
    if labels <= dataset.numbers.keys():
        return _by_number(dataset, dict(dataset.numbers.items()), output_count, first)
    fitting_indexes = [index for index in indexes if _has_every_label(index, labels)]
    if fitting_indexes:
        return [_by_name(labels, index)._replace(is_guess=True) for index in fitting_indexes]
    return _by_sorting(dataset.classes, output_count)
