"""Split the text of a label file into rows and cells, whether it is CSV, JSON or separated by spaces.

This module does not import torch.
"""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from framecost.bench.video.folders import has_video_suffix
from framecost.errors import InputError

_MAX_FILE_BYTES = 200_000_000
_SEPARATORS = ",;\t|"
# The words for a data set's splits, each with the split that it means.
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval", "holdout"), "validation")
# A whole number as spreadsheets and pandas write one: 3, '3, +3, 3.0, 3,0 or 3.0e+00.
_WHOLE_NUMBER = re.compile(r"'?\+?([0-9]{1,9}([.,]0+|(\.[0-9]+)?[eE]\+0[0-8])?)")

Row = list[str]
# Says whether a text names one of the videos that exist.
IsVideoName = Callable[[str], bool]


def text_of(file: Path, purpose: str) -> str:
    """Read a UTF-8 file. `purpose`, such as "a class map", is for the error message."""
    try:
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{file} is over {_MAX_FILE_BYTES // 10**6} MB, which is too large for {purpose}.")
        return file.read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def split_named(word: str) -> str | None:
    """Return "train", "validation" or "test" if the word names such a split of a data set."""
    return _SPLITS.get(word.lower())


def whole_number(cell: str) -> int | None:
    """Read a whole number that is not negative. Returns None if the cell holds anything else."""
    match = _WHOLE_NUMBER.fullmatch(cell)
    if match is None:
        return None
    number = Decimal(match[1].replace(",", "."))
    return int(number) if number == int(number) else None


def _lines_in_row(lines: Sequence[str], start: int, separator: str) -> int:
    """Count the lines of the CSV row that begins at `start`. A quote that is not properly closed spans no lines."""
    following = (lines[position] for position in range(start, len(lines)))
    reader = csv.reader(following, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        next(reader)
    except csv.Error:
        return 1
    return reader.line_num


def lines_of(text: str) -> list[str]:
    """Split a text into one line for each row. A line break inside a quoted CSV cell becomes a space."""
    lines = text.splitlines()
    joined = []
    start = 0
    while start < len(lines):
        count = 1
        if '"' in lines[start] and not lines[start].startswith("#"):
            count = max(_lines_in_row(lines, start, separator) for separator in _SEPARATORS)
        joined.append(" ".join(lines[start : start + count]))
        start += count
    return joined


def split_by(separator: str, lines: Sequence[str]) -> list[Row]:
    """Parse the result of `lines_of` as CSV. Each line is parsed alone, so that a stray quote swallows no other."""
    rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines)
    return [[cell.strip() for cell in row] for row in rows]


def _end_of_file_name(line: str, is_video_name: IsVideoName) -> int:
    """Find where the file's name ends, in a line that starts with one. The name may contain spaces.

    The name is the shortest run of words that names an existing video, or else the shortest that ends in a video's
    suffix, or else the first word.
    """
    word_ends = [match.start() for match in re.finditer(r"\s|$", line)]
    for is_file_name in (is_video_name, has_video_suffix):
        for end in word_ends:
            if is_file_name(line[:end].strip('"')):
                return end
    return word_ends[0]


def _split_after_file_name(line: str, is_video_name: IsVideoName) -> Row:
    """Split a line such as `my video.mp4 air drumming`, in which the file's name and the label may contain spaces."""
    end = _end_of_file_name(line, is_video_name)
    file_name = line[:end].strip('"')
    words = line[end:].split()
    if all(whole_number(word) is not None or split_named(word) for word in words):
        return [file_name, *words]
    return [file_name, " ".join(words).strip('"')]


def _flattened(json_object: dict[str, Any]) -> dict[str, Any]:
    """Move the keys of nested objects to the top. Where keys clash, the outer one wins."""
    nested: dict[str, Any] = {}
    outer = {}
    for key, value in json_object.items():
        if isinstance(value, dict):
            nested |= _flattened(value)
        else:
            outer[key] = value
    return nested | outer


def _rows_of_json(text: str) -> list[Row]:
    """Read JSON as a table: a list of objects, an object on each line, or one object with a key for each video."""
    is_json_lines = re.match(r"\{.*\}\s*\n\{", text)
    parsed = [json.loads(line) for line in text.splitlines() if line.strip()] if is_json_lines else json.loads(text)
    if isinstance(parsed, dict):
        parsed = [{"video": name, "label": label} for name, label in parsed.items()]
    objects = [_flattened(json_object) for json_object in parsed]
    header = list(dict.fromkeys(key for json_object in objects for key in json_object))
    rows = [header]
    for json_object in objects:
        rows.append([str(json_object.get(key, "")).strip() for key in header])
    return rows


def rows_of(text: str, is_video_name: IsVideoName) -> list[Row]:
    """Split a text into rows. Unless it is JSON, each separator is tried, and the one that finds most videos wins."""
    if text.startswith(("[", "{")):
        return _rows_of_json(text)
    lines = [line.strip(" ") for line in lines_of(text) if line.strip(" \t,;") and not line.startswith("#")]

    def candidate_tables() -> Iterator[list[Row]]:
        yield from (split_by(separator, lines) for separator in _SEPARATORS if separator in text)
        yield [_split_after_file_name(line.strip(), is_video_name) for line in lines]
        yield [line.split() for line in lines]

    def rows_with_a_video(rows: list[Row]) -> int:
        return sum(any(map(is_video_name, row)) for row in rows)

    return max(candidate_tables(), key=rows_with_a_video)
