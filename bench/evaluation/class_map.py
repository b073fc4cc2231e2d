"""Read a class map, which lists class names in the order of a model's outputs, from a file or from a checkpoint.

This module does not import torch.
"""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from framecost.bench.evaluation.tables import lines_of, split_by, text_of, whole_number
from framecost.errors import InputError

_ACCEPTED_FORMS = "Write a name on each line, or `INDEX NAME`, or a JSON list or object."
# Lines such as `3 jumping` and `jumping,3`. A spreadsheet may quote the number, or write it as 3.0.
_NUMBER_THEN_NAME = r"(?P<number>[0-9]+(\.0+)?)\"?[\s,;:]+(?P<name>.+)"
_NAME_THEN_NUMBER = r"(?P<name>.+?)[\s,;:]+\"?(?P<number>[0-9]+(\.0+)?)"
# The spaces, quotes and separators that are stripped from the ends of a line or a name.
_STRIPPED_CHARACTERS = ' \t",;'
# A file may begin with a title, and then a header that names its columns. Both are looked for in this many lines.
_HEADER_LINES = 3
# A line that consists only of column titles, such as `id,name`.
_HEADER = re.compile(r"\W*((id|index|idx|names?|labels?|class(es)?|category|action|number)[\W_]*)+", re.IGNORECASE)
# These two match the title of a column of class numbers, and that of a column of class names.
_NUMBER_TITLE = re.compile(r"((class|label)[ _]?)?(id|index|idx|no|number)", re.IGNORECASE)
_NAME_TITLE = re.compile(r"((class|label)[ _]?)?(name|label|class)", re.IGNORECASE)
# An index file is the class map that a data set or a toolbox ships. These are the usual names and subfolders of one.
_INDEX_FILE = re.compile(r"(classind|(.*[-_])?labels|(.*[-_])?categor(y|ies)|label_map.*|classes)\.(txt|csv|json)")
_INDEX_FOLDERS = ("", "ucfTrainTestlist", "labels", "annotations")
# A file of this size or more is not read as an index file, whatever its name.
_LARGEST_INDEX_BYTES = 1_000_000


class Origin(StrEnum):
    """The origin of a model's own class names, and not of the model. The values appear in messages and records."""

    MODEL = "The model"
    CHECKPOINT = "the checkpoint"
    ZOO = "torchvision"


class ClassMap(NamedTuple):
    """Class names in the order of a model's outputs."""

    names: list[str]
    # An `Origin`, or the name of a file.
    source: str
    # The first class's number, 0 or 1, if the source numbers its classes.
    first: int | None = None


def _from_numbered(numbers_and_names: Iterable[tuple[Any, Any]], source: str) -> ClassMap | None:
    """Put numbered names in order. Returns None unless the numbers count up from 0 or from 1 without a gap."""
    pairs = [(whole_number(str(number)), str(name).strip(_STRIPPED_CHARACTERS)) for number, name in numbers_and_names]
    if not pairs:
        return None
    numbers = {number for number, _ in pairs}
    for first in (0, 1):
        if numbers == set(range(first, first + len(pairs))):
            return ClassMap([name for _, name in sorted(pairs)], source, first)
    return None


def class_map_in(value: Any, source: str) -> ClassMap | None:
    """Read the classes from a list of names, or from a mapping between names and numbers, in either direction."""
    if isinstance(value, Mapping):
        # A configuration, such as a Hugging Face config.json, holds its classes under one of these keys.
        inner = next((value[key] for key in ("id2label", "label2id", "classes", "labels") if key in value), None)
        if isinstance(inner, Mapping | list):
            return class_map_in(inner, source)
        swapped = [(number, name) for name, number in value.items()]
        return _from_numbered(value.items(), source) or _from_numbered(swapped, source)
    if isinstance(value, list | tuple) and len(value) > 1 and all(isinstance(name, str | int) for name in value):
        return ClassMap(list(map(str, value)), source)
    return None


def _column_titled(title: re.Pattern[str], header: Sequence[str]) -> int | None:
    return next((column for column, cell in enumerate(header) if title.fullmatch(cell)), None)


def _from_table(lines: Sequence[str], source: str) -> ClassMap | None:
    """Read the classes from a table whose header says which columns hold the numbers and the names."""
    for separator in ",;\t":
        rows = split_by(separator, lines)
        for position, header in enumerate(rows[:_HEADER_LINES]):
            number_column = _column_titled(_NUMBER_TITLE, header)
            name_column = _column_titled(_NAME_TITLE, header)
            body = rows[position + 1 :]
            if number_column is not None and name_column is not None and all(len(row) == len(header) for row in body):
                return _from_numbered(((row[number_column], row[name_column]) for row in body), source)
    return None


def _numbered_lines(pattern: str, lines: Sequence[str]) -> list[tuple[str, str]]:
    """Split each line into its number and its name. Returns nothing unless all lines, and at least two, fit."""
    matches = [re.fullmatch(pattern, line) for line in lines]
    # A title and a header have no number, so the list starts at the first line that has one.
    start = next((position for position, match in enumerate(matches[:_HEADER_LINES]) if match), 0)
    matches = matches[start:]
    if len(matches) < 2 or not all(matches):
        return []
    return [(match["number"], match["name"]) for match in matches if match]


def _from_text(text: str, source: str) -> ClassMap | None:
    """Read the classes from a table, from numbered lines, or from lines that each hold a name."""
    # Empty lines, comments, Markdown's fences and Excel's `sep=` line are dropped.
    lines = [
        line
        for line in lines_of(text)
        if line.strip(_STRIPPED_CHARACTERS) and not line.startswith(("#", "```", "sep="))
    ]
    if class_map := _from_table(lines, source):
        return class_map
    lines = [line.strip(_STRIPPED_CHARACTERS) for line in lines]
    if pairs := _numbered_lines(_NUMBER_THEN_NAME, lines):
        return _from_numbered(pairs, source)
    class_map = _from_numbered(_numbered_lines(_NAME_THEN_NUMBER, lines), source)
    # Taking the last number for the class's index is right only if no name then repeats.
    # Otherwise the numbers belong to the names, as in `level 1`, `level 2`.
    if class_map and len(set(class_map.names)) == len(class_map.names):
        return class_map
    header_positions = [position for position, line in enumerate(lines[:_HEADER_LINES]) if _HEADER.fullmatch(line)]
    start = header_positions[-1] + 1 if header_positions else 0
    return class_map_in(lines[start:], source)


def read_class_map(file: Path) -> ClassMap:
    """Read a class map from a JSON, CSV or plain text file."""
    text = text_of(file, purpose="a class map")
    class_map = None
    try:
        class_map = class_map_in(json.loads(text), file.name)
    except ValueError:
        # A text that starts with a brace is broken JSON, whose lines must not be taken for names.
        if not text.startswith("{"):
            with suppress(csv.Error):
                class_map = _from_text(text, file.name)
    if class_map is None:
        raise InputError(f"{file} is no list of classes, or its numbers have a gap. {_ACCEPTED_FORMS}")
    return class_map


def index_files(folders: Sequence[Path]) -> list[ClassMap]:
    """Read the index files in these folders and in their usual subfolders. Unreadable ones are skipped."""
    searched = dict.fromkeys((folder / subfolder).resolve() for folder in folders for subfolder in _INDEX_FOLDERS)
    class_maps = []
    for folder in filter(Path.is_dir, searched):
        with suppress(OSError):
            for file in sorted(folder.iterdir()):
                if _INDEX_FILE.fullmatch(file.name.lower()) and file.stat().st_size < _LARGEST_INDEX_BYTES:
                    with suppress(InputError):
                        class_maps.append(read_class_map(file))
    return class_maps
