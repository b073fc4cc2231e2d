"""A model's classes in its own order, from a file or from a checkpoint's notes. Needs no torch."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from framecost.bench.evaluation.lists import split_by, text_of, whole_number
from framecost.errors import InputError

_FORMS = "Write a name on each line, or `INDEX NAME`, or a JSON list or object."
_INDEX_FIRST, _INDEX_LAST = (
    r"(?P<at>[0-9]+(\.0+)?)\"?[\s,;:]+(?P<name>.+)",
    r"(?P<name>.+?)[\s,;:]+\"?(?P<at>[0-9]+(\.0+)?)",
)
_HEADER = re.compile(r"\W*((id|index|idx|names?|labels?|class(es)?|category|action|number)[\W_]*)+", re.IGNORECASE)
_TITLES = [
    re.compile(form, re.IGNORECASE)
    for form in (r"((class|label)[ _]?)?(id|index|idx|no|number)", r"((class|label)[ _]?)?(name|label|class)")
]
# The names under which data sets and toolboxes ship their order.
_INDEX_FILE = re.compile(r"(classind|(.*[-_])?labels|(.*[-_])?categor(y|ies)|label_map.*|classes)\.(txt|csv|json)")
_INDEX_FOLDERS = ("", "ucfTrainTestlist", "labels", "annotations")
_LARGEST_INDEX_BYTES = 1_000_000


class Origin(StrEnum):
    """Where a model's own names for its classes are from, in the words of messages and records."""

    MODEL = "The model"
    CHECKPOINT = "the checkpoint"
    ZOO = "torchvision"


class ClassMap(NamedTuple):
    """Classes in order. `source` is an `Origin` or a file's name, and `first` the first one's number, if it has one."""

    names: list[str]
    source: str
    first: int | None = None


def _ordered(numbered: Iterable[tuple[Any, Any]], source: str) -> ClassMap | None:
    """Put numbered names in order. Returns None unless the numbers count up from 0 or from 1."""
    pairs = [(whole_number(str(at)), str(name).strip(' \t",;')) for at, name in numbered]
    for first in (0, 1) if pairs else ():
        if {at for at, _ in pairs} == set(range(first, first + len(pairs))):
            return ClassMap([name for _, name in sorted(pairs)], source, first)
    return None


def class_map_in(value: Any, source: str) -> ClassMap | None:
    """Read the classes from a list of names, or from a mapping between names and numbers."""
    if isinstance(value, Mapping):
        inner = next((value[key] for key in ("id2label", "label2id", "classes", "labels") if key in value), None)
        if isinstance(inner, Mapping | list):
            return class_map_in(inner, source)
        return _ordered(value.items(), source) or _ordered(((at, name) for name, at in value.items()), source)
    is_names = isinstance(value, list | tuple) and len(value) > 1 and all(isinstance(each, str | int) for each in value)
    return ClassMap(list(map(str, value)), source) if is_names else None


def _from_columns(lines: Sequence[str], source: str) -> ClassMap | None:
    """Read the classes from a table whose header says which columns hold the numbers and the names."""
    for separator in ",;\t":
        rows = split_by(separator, lines)
        for at, header in enumerate(rows[:3]):
            index, name = (
                next((c for c, title in enumerate(header) if form.fullmatch(title)), None) for form in _TITLES
            )
            if index is not None and name is not None and all(len(row) == len(header) for row in rows[at:]):
                return _ordered(((row[index], row[name]) for row in rows[at + 1 :]), source)
    return None


def _from_lines(text: str, source: str) -> ClassMap | None:
    lines = [line for line in text.splitlines() if line.strip(' \t",;') and not line.startswith(("#", "```", "sep="))]
    if table := _from_columns(lines, source):
        return table
    lines = [line.strip(' \t",;') for line in lines]
    for form in (_INDEX_FIRST, _INDEX_LAST):
        found = [re.fullmatch(form, line) for line in lines]
        # A title and a header have no number.
        rows = found[next((at for at, row in enumerate(found[:3]) if row), 0) :]
        if len(rows) > 1 and all(rows):
            numbered = _ordered(((row["at"], row["name"]) for row in rows if row), source)
            # In `level 1` and `level 2`, the numbers are a part of the names.
            if numbered and (form == _INDEX_FIRST or len(set(numbered.names)) == len(rows)):
                return numbered
            if form == _INDEX_FIRST:
                return None
    headers = [at for at, line in enumerate(lines[:3]) if _HEADER.fullmatch(line)]
    return class_map_in(lines[headers[-1] + 1 :] if headers else lines, source)


def read_class_map(file: Path) -> ClassMap:
    text, found = text_of(file, "a class map"), None
    try:
        found = class_map_in(json.loads(text), file.name)
    except ValueError:
        with suppress(csv.Error):
            found = None if text.startswith("{") else _from_lines(text, file.name)
    if found is None:
        raise InputError(f"{file} is no list of classes, or its numbers have a gap. {_FORMS}")
    return found


def index_files(homes: Sequence[Path]) -> list[ClassMap]:
    """Whatever lies in these folders under a name that data sets give to their order of classes."""
    folders = dict.fromkeys((home / inner).resolve() for home in homes for inner in _INDEX_FOLDERS)
    found = []
    for folder in filter(Path.is_dir, folders):
        with suppress(OSError):
            for file in sorted(each for each in folder.iterdir() if _INDEX_FILE.fullmatch(each.name.lower())):
                with suppress(InputError):
                    found += [read_class_map(file)] if file.stat().st_size < _LARGEST_INDEX_BYTES else []
    return found
