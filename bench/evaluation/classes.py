"""Which of a model's outputs each of a data set's labels stands for."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom

from framecost.bench.evaluation.class_map import ClassMap, Origin
from framecost.bench.evaluation.dataset import Dataset, plain_name
from framecost.errors import InputError, suggest

Label = str | int
# How many videos of each label got each output.
Answers = Mapping[tuple[Label, int], int]
_UCF101 = re.compile(r"v_\w+_g\d\d_c\d\d")
_GIVE_A_MAP = "Give --class-map FILE, with the model's classes in its own order."
_GIVE_NUMBERS = "Give --class-map FILE, with a line `NUMBER NAME` for each output, numbered as the labels are."
_CHANCE, _FEWEST_DECIDING, _STEADY = 0.01, 4, 0.8
_SMALL_SET, _DEALS = 500, 200


class Matching(NamedTuple):
    """Each label's output. `how` is for the report. A `guess` holds only if the model's answers do not refute it."""

    outputs: dict[Label, int]
    how: str
    guess: bool = False
    is_by_number: bool = False


class WrongClassCount(InputError):
    """The model has more or fewer outputs than the labels or a class map need."""


class Unmatched(Exception):
    """The accuracy must be withheld. The message says why, and what to give."""


def _unbracketed(name: str) -> str:
    """Drop square brackets. Something-Something's templates are numbered as they sort without them."""
    return name.replace("[", "").replace("]", "")


def _naturally(name: str) -> list[Any]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name.casefold()))]


_ORDERS: dict[str, Callable[[str], Any]] = {
    "sorted order": _unbracketed,
    "sorted order, ignoring case": lambda name: _unbracketed(name).casefold(),
    "sorted order, with numbers by value": lambda name: _naturally(_unbracketed(name)),
}


def by_names_from(source: str) -> str:
    """What a record stores as `matched_by`, when the labels were matched with the names from this source."""
    return "name" if source is Origin.MODEL else f"name, from {source}"


def _by_name(labels: set[Label], classes: ClassMap) -> Matching:
    places: dict[str, list[int]] = {}
    for at, name in enumerate(classes.names):
        for key in {name, plain_name(name)}:
            places.setdefault(key, []).append(at)
    outputs = {}
    for label in sorted(labels):
        exact = [at for at in places.get(str(label), ()) if classes.names[at] == str(label)]
        if len(found := exact or places.get(plain_name(label), [])) != 1:
            problem = "several classes" if found else "no class"
            advice = f"{suggest(str(label), classes.names)} {_GIVE_A_MAP}"
            raise InputError(f"{classes.source} has {problem} named {label!r}. {advice}")
        outputs[label] = found[0]
    return Matching(outputs, by_names_from(classes.source))


def _covers(classes: ClassMap, labels: set[Label]) -> bool:
    return set(map(plain_name, labels)) <= set(map(plain_name, classes.names))


def _by_folders(dataset: Dataset, maps: Sequence[ClassMap]) -> Matching | None:
    """Match by the folders' names, if each label's videos lie in one folder and a map has those names."""
    pairs = {
        (v.label, PurePosixPath(v.name).parent.name) for v in dataset.videos if v.label is not None and not v.problem
    }
    labels, folders = dataset.labels, {folder for _, folder in pairs}
    for classes in maps if len(pairs) == len(labels) == len(folders) else ():
        if _covers(classes, set(folders)):
            named = _by_name(set(folders), classes)
            return named._replace(outputs={label: named.outputs[folder] for label, folder in pairs})
    return None


def _by_number(dataset: Dataset, numbers: Mapping[Label, int], outputs: int, first: int | None) -> list[Matching]:
    """Match labels that count from 0, or from 1. Both remain possible unless the numbers or `first` say which."""
    firsts = [each for each in (0, 1) if each <= min(numbers.values()) and max(numbers.values()) - each < outputs]
    if not firsts:
        raise WrongClassCount(f"The labels go up to {max(numbers.values())}, and the model has {outputs} outputs.")
    # UCF101's own lists count from 1, and the lists that toolboxes make of them from 0.
    if first is None and all("/" in v.name and _UCF101.match(PurePosixPath(v.name).name) for v in dataset.videos):
        first = 1
    firsts = [first] if first is not None and first in firsts else firsts
    return [
        Matching({k: n - each for k, n in numbers.items()}, f"number, from {each}", guess=True, is_by_number=True)
        for each in firsts
    ]


def possible_matchings(
    dataset: Dataset, outputs: int, class_map: ClassMap | None, own: Sequence[ClassMap] = ()
) -> list[Matching]:
    """The ways in which the labels may match the outputs.

    The first of these that applies decides: a map that was given, the model's `own` names, the labels' numbers, the
    data set's index, and sorted order.
    """
    labels = dataset.labels
    if class_map and len(class_map.names) != outputs:
        raise WrongClassCount(
            f"{class_map.source} names {len(class_map.names)} classes, and the model has {outputs} outputs."
        )
    indexes = [each for each in dataset.indexes if len(each.names) == outputs]
    named = [class_map] if class_map else [each for each in own if len(each.names) == outputs]
    first = next((each.first for each in (*named, *indexes) if each.first is not None), None)
    numbers: dict[Label, int] = {label: label for label in labels if isinstance(label, int)}
    if numbers:
        if class_map and _covers(class_map, labels):
            return [_by_name(labels, class_map)]
        if by_folders := _by_folders(dataset, named) or _by_folders(dataset, indexes):
            return [by_folders._replace(guess=not named)]
        return [each._replace(guess=not class_map) for each in _by_number(dataset, numbers, outputs, first)]
    for classes in named:
        if _covers(classes, labels) or classes.source is not Origin.ZOO:
            return [_by_name(labels, classes)]
    if labels <= dataset.numbers.keys():
        return _by_number(dataset, dict(dataset.numbers.items()), outputs, first)
    if by_index := [_by_name(labels, each)._replace(guess=True) for each in indexes if _covers(each, labels)]:
        return by_index
    if len(dataset.classes) > outputs:
        raise WrongClassCount(f"There are {len(dataset.classes)} classes, and the model has {outputs} outputs.")
    if len(dataset.classes) < outputs:
        raise Unmatched(
            f"Its accuracy is withheld, as {len(dataset.classes)} classes have {outputs} outputs. {_GIVE_A_MAP}"
        )
    return [
        Matching({name: at for at, name in enumerate(sorted(dataset.classes, key=key))}, how, guess=True)
        for how, key in _ORDERS.items()
    ]


def _hits(outputs: Mapping[Label, int], answers: Answers) -> int:
    return sum(count for (label, output), count in answers.items() if outputs.get(label) == output)


def _is_clearly_better(better: Mapping[Label, int], worse: Mapping[Label, int], answers: Answers) -> bool:
    """Whether one matching beats another, in a sign test on the videos that only one of them gets right."""
    differing = {key: count for key, count in answers.items() if better.get(key[0]) != worse.get(key[0])}
    won, lost = _hits(better, differing), _hits(worse, differing)
    return won == sum(differing.values()) >= _FEWEST_DECIDING or binom.sf(won - 1, won + lost, 0.5) < _CHANCE


def _best_assignment(answers: Answers) -> dict[Label, int]:
    labels, outputs = (list(dict.fromkeys(side)) for side in zip(*answers, strict=True))
    rows, columns = ({key: at for at, key in enumerate(keys)} for keys in (labels, outputs))
    counts = np.zeros((len(labels), len(outputs)))
    for (label, output), count in answers.items():
        counts[rows[label], columns[output]] = count
    return {labels[row]: outputs[column] for row, column in zip(*linear_sum_assignment(-counts), strict=True)}


def _beats_chance(answers: Answers, hits: int) -> bool:
    """Whether so many hits are more than the best order gets from the same answers, dealt out at random."""
    labels, outputs = zip(*Counter(answers).elements(), strict=True)
    random = np.random.default_rng(0)
    dealt = (Counter(zip(labels, random.permutation(outputs).tolist(), strict=True)) for _ in range(_DEALS))
    return sum(_hits(_best_assignment(each), each) >= hits for each in dealt) < 2 * _CHANCE * _DEALS


def _is_refuted(matching: Matching, halves: Sequence[Counter[tuple[Label, int]]]) -> bool:
    """Whether the classes go steadily to other outputs than the matching says.

    The best order is fitted to half of the videos and tested on the other half, unless it explains nearly all of them.
    """
    answers = halves[0] + halves[1]
    best_order = _best_assignment(answers)
    own, best = _hits(matching.outputs, answers), _hits(best_order, answers)
    is_steady = own < best and (best == answers.total() or 2 * own <= best >= _STEADY * answers.total())
    if is_steady and not matching.is_by_number and len({label for label, _ in answers}) > 1:
        return True
    # Halves of a small set are too small to tell.
    if 2 * own <= best and answers.total() <= _SMALL_SET and _beats_chance(answers, best):
        return True
    won = lost = 0
    for fitted, tested in (halves, halves[::-1]) if all(halves) else ():
        other = _best_assignment(fitted)
        differing = {key: count for key, count in tested.items() if other.get(key[0]) != matching.outputs[key[0]]}
        won, lost = won + _hits(other, differing), lost + _hits(matching.outputs, differing)
    # A model that gives one answer to all gains as much for the largest class.
    gaining = {label for label, output in best_order.items() if output != matching.outputs[label]}
    return len(gaining) > 1 and bool(binom.sf(won - 1, won + lost, 0.5) < _CHANCE)


def settled(possible: Sequence[Matching], halves: Sequence[Counter[tuple[Label, int]]]) -> Matching:
    """The one matching that holds, given the answers for two halves of each class's videos."""
    answers = halves[0] + halves[1]
    best = max(possible, key=lambda each: _hits(each.outputs, answers))
    rivals = [each for each in possible if any(each.outputs[label] != best.outputs[label] for label, _ in answers)]
    if open_ones := [each for each in rivals if not _is_clearly_better(best.outputs, each.outputs, answers)]:
        ways = f"by {best.how} or by {open_ones[0].how}"
        advice = _GIVE_NUMBERS if best.is_by_number else _GIVE_A_MAP
        raise Unmatched(f"Its accuracy is withheld, as the classes may go {ways}. {advice}")
    if best.guess and _is_refuted(best, halves):
        raise Unmatched(
            f"Its accuracy is withheld, as its answers do not follow the classes by {best.how}. {_GIVE_A_MAP}"
        )
    return best._replace(how=f"{best.how} (as its answers show)") if rivals else best
