"""Read a list of videos with their labels, as data sets ship it and as spreadsheets save it.

The list's layout is not given. The column of videos is the one that names existing videos, and the other columns are
recognised by their titles and their contents. This module does not import torch.

A label here is a video's class, and a `Row` is a list of cells as text. `split_named` returns "train", "validation" or
"test" for a word that names such a split, and `whole_number` a cell's number. Both return None for anything else.
"""

import csv
import math
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from framecost.bench.evaluation.tables import IsVideoName, Row, rows_of, split_named, text_of, whole_number
from framecost.bench.video.folders import has_video_suffix
from framecost.errors import InputError

ACCEPTED_FORMS = (
    "Write a line such as `videos/a.mp4 3` or `a.mp4,jumping` for each video, or give a data set's own list."
)
# The titles of a column of labels. If a header has several of them, the one that comes first here is taken.
_LABEL_TITLES = ["template", "label_name", "class_name", "classname", "label", "labels", "ground_truth", "gt", "class"]
_LABEL_TITLES += ["action", "activity", "gesture", "category", "tag", "target", "y"]
# This matches the title of a column of class numbers, such as `label_id`.
_CLASS_NUMBER_TITLE = re.compile(r"(label|class|action|category|target)_?(id|idx|index|num|number)")
# The titles of columns that never hold a label. `is_cc` is a column about the licence in the data set Kinetics.
_OTHER_TITLE = re.compile(
    r"unnamed.*|#|no|row|index|idx|(.*_)?(id|start|end|frames?|duration|length|fps|width|height|time|size)|is_cc|"
    r"video|path|file|filename|(video|file|clip)_?(name|path)"
)
# What a row below the data has in the column of videos: a total, a Markdown fence, or nothing.
_FOOTER = re.compile(r"(total|sum|count)\b.*|`+|", re.IGNORECASE)
# Several class numbers in one cell, such as `3 5` or `[3, 5]`. `3,0` is one number with a decimal comma.
_SEVERAL_NUMBERS = re.compile(r"\[?\d+([\s;|]+\d+|(, ?\d+)+(?<!,0))+\]?")
# The data set HMDB51 ships a list for each class and each of its numbered splits, with a file name of this form.
_HMDB51_LIST = re.compile(r"(?P<label>.+)_test_split(?P<split>\d)\.txt")
# A line of such a list that gives a video the number 2, which marks it for testing.
_HMDB51_TEST_LINE = re.compile(r"(?m)^(?P<video>\S.*?)[\s,;]+2\s*$")
# The ways in which spreadsheets and pandas write a missing value.
_NO_LABEL = ("", "nan", "na", "n/a", "#n/a", "null", "none")


class ListedVideo(NamedTuple):
    """One row of a list."""

    # The names that the video's file may have.
    names: list[str]
    label: str | int | None
    # The class's number, if the list gives one beside the class's name.
    number: int | None = None
    # A number that stood before the label. It is a count of frames, unless the list gives several classes to a video.
    frames: int | None = None


class _Columns(NamedTuple):
    """The indices of the columns that give a listed video's `label`, `number` and `frames`, where a table has them."""

    label: int | None = None
    number: int | None = None
    frames: int | None = None


def several_classes_error(file: Path) -> InputError:
    return InputError(f"{file} gives a video several classes, and top-1 needs one. Keep one label for each video.")


def _snake_case(title: str) -> str:
    return re.sub(r"[\s-]+", "_", title.lower())


def _is_label_title(cell: str) -> bool:
    title = _snake_case(cell)
    return title in _LABEL_TITLES or bool(_CLASS_NUMBER_TITLE.fullmatch(title))


def _number_pattern(row: Row) -> tuple[bool, ...]:
    """Say for each cell whether it is a number."""
    return tuple(whole_number(cell) is not None for cell in row)


def _header_and_data(rows: list[Row], video_column: int, is_video_name: IsVideoName) -> tuple[Row, list[Row]]:
    """Find the header, in snake case, and the rows of data. Titles above them and footers below them are dropped.

    A row whose video does not exist is still data, so that the video is reported as missing.
    """
    existing = [row for row in rows if is_video_name(row[video_column])]
    names_have_suffixes = all(has_video_suffix(row[video_column]) for row in existing)
    number_patterns = {_number_pattern(row) for row in existing}
    data_cells = {cell for row in existing for cell in row if cell and not split_named(cell)}

    def is_surely_data(row: Row) -> bool:
        if is_video_name(row[video_column]) or has_video_suffix(row[video_column]):
            return True
        if names_have_suffixes:
            return False
        # Without suffixes, a missing video's row is known only by its likeness to the rows of existing videos: it has
        # numbers in the same columns, or shares a cell with one of them.
        pattern = _number_pattern(row)
        return (any(pattern) and pattern in number_patterns) or not data_cells.isdisjoint(row)

    start = next(position for position, row in enumerate(rows) if is_surely_data(row))
    rows_above = rows[:start]
    # The header is the first row that has a label's title, or else the row just above the data.
    header = next((row for row in rows_above if any(map(_is_label_title, row))), None)
    if header is None:
        header = rows_above[-1] if rows_above else []

    def may_be_data(row: Row) -> bool:
        return not names_have_suffixes and row != header and not _FOOTER.fullmatch(row[video_column])

    data = [row for row in rows[start:] if is_surely_data(row) or may_be_data(row)]
    return [_snake_case(title) for title in header], data


def _split_column(data: list[Row]) -> int | None:
    """Find the first column in which most rows name a split, such as train or test."""
    for column in range(len(data[0])):
        if 2 * sum(split_named(row[column]) is not None for row in data) > len(data):
            return column
    return None


def _rows_of_one_split(
    data: list[Row], split_column: int, video_column: int, is_video_name: IsVideoName
) -> tuple[list[Row], list[str]]:
    """Keep one split's rows: test if any of its videos exist, else validation, else train. Also returns a note."""
    existing = {split_named(row[split_column]) for row in data if is_video_name(row[video_column])}
    chosen = next((split for split in ("test", "validation") if split in existing), "train")
    kept = [row for row in data if split_named(row[split_column]) == chosen]
    notes = [f"Only the list's {len(kept):,} {chosen} rows are scored."] if len(kept) < len(data) else []
    return kept, notes


def _label_columns(header: Row, data: list[Row], video_column: int, split_column: int | None, file: Path) -> _Columns:
    """Find the column of labels: by its title, or else as the only one that can hold them."""
    candidates = [
        column
        for column in range(len(data[0]))
        if column not in (video_column, split_column) and any(row[column] for row in data)
    ]
    titles = {column: header[column] for column in candidates if column < len(header)}
    number_column = next((column for column, title in titles.items() if _CLASS_NUMBER_TITLE.fullmatch(title)), None)
    for label_title in _LABEL_TITLES:
        for column, title in titles.items():
            if title == label_title:
                return _Columns(label=column, number=number_column)
    if number_column is not None:
        return _Columns(label=number_column)

    # If any candidate comes after the column of videos, those before that column are taken to number the rows.
    after_video = [column for column in candidates if column > video_column]
    if after_video:
        candidates = after_video
    candidates = [column for column in candidates if not (column in titles and _OTHER_TITLE.fullmatch(titles[column]))]
    if not candidates:
        return _Columns()
    if len(candidates) == 1:
        return _Columns(label=candidates[0])
    cells = [row[column] for row in data for column in candidates]
    if any(cell and whole_number(cell) is None for cell in cells):
        shown = ", ".join(titles.get(column) or repr(data[0][column]) for column in candidates)
        raise InputError(f"{file} has several columns that may be the label: {shown}. Head the right one `label`.")
    if len(candidates) > 2 or not all(cells):
        raise several_classes_error(file)
    # Two full columns of numbers are read as PATH FRAMES LABEL, the form that Temporal Segment Networks' code uses.
    return _Columns(frames=candidates[0], label=candidates[1])


def _file_names(row: Row, video_column: int, header: Row) -> list[str]:
    """List the names that a row's file may have.

    The data set Kinetics names a file ID_START_END, by the clip's start and end in seconds, with or without
    leading zeros.
    """
    name = row[video_column]
    times = []
    for title in ("time_start", "time_end"):
        if title in header:
            time = row[header.index(title)].replace(",", ".")
            if re.fullmatch(r"[\d.]+", time) and math.isfinite(float(time)):
                times.append(int(float(time)))
    if len(times) < 2:
        return [name]
    start, end = times
    return [f"{name}_{start:06d}_{end:06d}", f"{name}_{start}_{end}", name]


def _replacements_for_minus_one(labels: set[str], file: Path) -> dict[str, str]:
    """Map each spelling of the label -1 to its meaning.

    It is class 0 if the only other label is +1, and means "no label" if there is no other. Any other mix is refused.
    """
    minus_ones = {label for label in labels if label.startswith("-") and whole_number(label[1:]) == 1}
    others = {whole_number(label) for label in labels - minus_ones if label.lower() not in _NO_LABEL}
    if minus_ones and others - {1}:
        raise InputError(f"{file} has the label -1, which may be a class or none. Number from 0, or leave it empty.")
    return dict.fromkeys(minus_ones, "0" if others else "")


def _parse_label(cell: str, file: Path) -> str | int | None:
    """Read a cell as a class's number, as its name, or as no label."""
    text = " ".join(cell.split())
    number = whole_number(text)
    if number is not None:
        return number
    if _SEVERAL_NUMBERS.fullmatch(text):
        raise several_classes_error(file)
    return None if text.lower() in _NO_LABEL else text


def _number_in(row: Row, column: int | None) -> int | None:
    return None if column is None else whole_number(row[column])


def _read_table(rows: list[Row], is_video_name: IsVideoName, file: Path) -> tuple[list[ListedVideo], list[str]]:
    videos_by_column = Counter(column for row in rows for column, cell in enumerate(row) if is_video_name(cell))
    if not videos_by_column:
        # The caller reports that none of the videos exists. Its message quotes one listed name, so the last row is
        # returned, as that row is surely not a header.
        return [ListedVideo(names=row[:1], label=None) for row in rows[-1:]], []
    width = max(map(len, rows))
    rows = [row + [""] * (width - len(row)) for row in rows]

    def rank_as_video_column(column: int) -> tuple[bool, int, int]:
        # If videos have numbers as names, a column of row numbers matches them too. So a column with file
        # suffixes wins, then the one that names most videos, and then the leftmost.
        has_suffixes = any(has_video_suffix(row[column]) for row in rows)
        return has_suffixes, videos_by_column[column], -column

    video_column = max(videos_by_column, key=rank_as_video_column)
    header, data = _header_and_data(rows, video_column, is_video_name)
    notes: list[str] = []
    split_column = _split_column(data)
    if split_column is not None:
        data, notes = _rows_of_one_split(data, split_column, video_column, is_video_name)
    columns = _label_columns(header, data, video_column, split_column, file)
    label_cells = ["" if columns.label is None else row[columns.label] for row in data]
    replacements = _replacements_for_minus_one(set(label_cells), file)
    videos = [
        ListedVideo(
            label=_parse_label(replacements.get(cell, cell), file),
            names=_file_names(row, video_column, header),
            number=_number_in(row, columns.number),
            frames=_number_in(row, columns.frames),
        )
        for row, cell in zip(data, label_cells, strict=True)
    ]
    return videos, notes


def _read_hmdb51(files: list[Path]) -> tuple[list[ListedVideo], list[str]]:
    """Read the test videos of the first split among HMDB51's lists. There is a list for each class and split."""
    lists = []
    for file in files:
        if match := _HMDB51_LIST.fullmatch(file.name):
            lists.append((file, match["label"], match["split"]))
    first_split = min(split for _, _, split in lists)
    videos = []
    for file, label, split in lists:
        if split == first_split:
            for line in _HMDB51_TEST_LINE.finditer(text_of(file, purpose="a list")):
                videos.append(ListedVideo([f"{label}/{line['video']}"], label))
    return videos, [f"The test videos of split {first_split} are scored."]


def read_list(source: Path, is_video_name: IsVideoName) -> tuple[list[ListedVideo], list[str]]:
    """Read a list's videos. Also returns notes for the report on how the list was read.

    `source` is a file, or for HMDB51 a folder or a glob pattern. `is_video_name` says whether a text names a video.
    """
    if source.is_dir():
        files = sorted(source.iterdir())
    elif source.exists():
        files = [source]
    else:
        files = sorted(source.parent.glob(source.name))
    if any(_HMDB51_LIST.fullmatch(file.name) for file in files):
        return _read_hmdb51(files)
    text = text_of(source, purpose="a list of labels")
    try:
        return _read_table(rows_of(text, is_video_name), is_video_name, source)
    except InputError:
        # An InputError names its own cause, which the general message below must not replace.
        raise
    except (ValueError, AttributeError, TypeError, csv.Error):
        raise InputError(f"{source} is no list of videos with their labels. {ACCEPTED_FORMS}") from None
