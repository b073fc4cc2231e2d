"""Read a list of videos with their labels, as data sets ship it and as spreadsheets save it. Needs no torch."""

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from framecost.bench.video.folders import has_video_suffix
from framecost.errors import InputError

_LARGEST_BYTES = 200_000_000
FORMS = "Write a line such as `videos/a.mp4 3` or `a.mp4,jumping` for each video, or give a data set's own list."
# The first that a header has is taken.
_NAME_COLUMNS = ["template", "label_name", "class_name", "classname", "label", "labels", "ground_truth", "gt", "class"]
_NAME_COLUMNS += ["action", "activity", "gesture", "category", "tag", "target", "y"]
_NUMBER_COLUMN = re.compile(r"(label|class|action|category|target)_?(id|idx|index|num|number)")
_OTHER_COLUMN = re.compile(
    r"unnamed.*|#|no|row|index|idx|(.*_)?(id|start|end|frames?|duration|length|fps|width|height|time|size)|is_cc|"
    r"video|path|file|filename|(video|file|clip)_?(name|path)"
)
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval", "holdout"), "validation")
_HMDB51 = re.compile(r"(.+)_test_split(\d)\.txt")
_NO_LABEL = ("", "nan", "na", "n/a", "#n/a", "null", "none")
Row = list[str]
Known = Callable[[str], bool]


class Entry(NamedTuple):
    """A video under each name that its file may have. `number` is its class's, where a list has both."""

    names: list[str]
    label: str | int | None
    number: int | None = None
    # What stood before the label. It is a count of frames, unless the list gives several classes to a video.
    frames: int | None = None


def text_of(file: Path, what: str) -> str:
    try:
        if file.stat().st_size > _LARGEST_BYTES:
            raise InputError(f"{file} is over {_LARGEST_BYTES // 10**6} MB, which is too large for {what}.")
        return file.read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def split_named(name: str) -> str | None:
    return _SPLITS.get(name.lower())


def whole_number(cell: str) -> int | None:
    """Read a whole number, also as a spreadsheet or pandas writes one."""
    found = re.fullmatch(r"'?\+?([0-9]{1,9}([.,]0+|(\.[0-9]+)?[eE]\+0[0-8])?)", cell)
    number = Decimal(found[1].replace(",", ".")) if found else None
    return int(number) if number is not None and number == int(number) else None


def split_by(separator: str, lines: Sequence[str]) -> list[Row]:
    # Line by line, so that a stray quote cannot swallow the lines after it.
    rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines)
    return [[cell.strip() for cell in row] for row in rows]


def _split_after_the_file(line: str, is_known: Known) -> Row:
    """Split a line at spaces. A file's name may hold some, so the videos that exist decide where it ends."""
    cuts = [found.start() for found in re.finditer(r"\s|$", line)]
    ends = (cut for fits in (is_known, has_video_suffix) for cut in cuts if fits(line[:cut].strip('"')))
    cut = next(ends, cuts[0])
    rest = line[cut:].split()
    is_name = any(whole_number(word) is None and word.lower() not in _SPLITS for word in rest)
    return [line[:cut].strip('"'), *([" ".join(rest).strip('"')] if is_name else rest)]


def _flattened(entry: dict[str, Any]) -> dict[str, Any]:
    inner = (_flattened(value) for value in entry.values() if isinstance(value, dict))
    own = {key: value for key, value in entry.items() if not isinstance(value, dict)}
    return {key: value for each in (*inner, own) for key, value in each.items()}


def _rows_of_json(text: str) -> list[Row]:
    """Read JSON as a table: a list of objects, an object on each line, or one object with a key for each video."""
    is_one_on_each_line = re.match(r"\{.*\}\s*\n\{", text)
    listed = list(map(json.loads, filter(str.strip, text.splitlines()))) if is_one_on_each_line else json.loads(text)
    if isinstance(listed, dict):
        listed = [{"video": name, "label": label} for name, label in listed.items()]
    listed = list(map(_flattened, listed))
    header = list(dict.fromkeys(key for entry in listed for key in entry))
    return [header, *([str(each.get(key, "")).strip() for key in header] for each in listed)]


def _rows(text: str, is_known: Known) -> list[Row]:
    if text.startswith(("[", "{")):
        return _rows_of_json(text)
    lines = [line.strip(" ") for line in text.splitlines() if line.strip(" \t,;") and not line.startswith("#")]

    def readings() -> Iterator[list[Row]]:
        yield from (split_by(separator, lines) for separator in ",;\t|" if separator in text)
        yield [_split_after_the_file(line.strip(), is_known) for line in lines]
        yield [line.split() for line in lines]

    return max(readings(), key=lambda rows: sum(any(map(is_known, row)) for row in rows))


def _word(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower())


def _header_and_data(rows: list[Row], at: int, is_known: Known) -> tuple[Row, list[Row]]:
    """Find the header and the data among titles and footers. A row whose video is missing is data all the same."""
    present = [row for row in rows if is_known(row[at])]
    have_suffixes = all(has_video_suffix(row[at]) for row in present)
    forms = {tuple(whole_number(cell) is None for cell in row) for row in present}
    cells = {cell for row in present for cell in row if cell and cell.lower() not in _SPLITS}

    def is_surely_data(row: Row) -> bool:
        form = tuple(whole_number(cell) is None for cell in row)
        is_alike = not have_suffixes and ((form in forms and not all(form)) or not cells.isdisjoint(row))
        return is_known(row[at]) or has_video_suffix(row[at]) or is_alike

    first = next(number for number, row in enumerate(rows) if is_surely_data(row))
    titled = [n for n, row in enumerate(rows[:first]) if any(_is_about_labels(_word(cell)) for cell in row)]
    header = rows[titled[0]] if titled else rows[first - 1] if first else []
    is_footer = re.compile(r"(total|sum|count)\b.*|`+|", re.IGNORECASE).fullmatch
    data = [r for r in rows[first:] if is_surely_data(r) or not (have_suffixes or r == header or is_footer(r[at]))]
    return list(map(_word, header)), data


def _is_about_labels(word: str) -> bool:
    return word in _NAME_COLUMNS or bool(_NUMBER_COLUMN.fullmatch(word))


def _of_one_split(data: list[Row], at: int, is_known: Known) -> tuple[list[Row], list[int], list[str]]:
    """The rows to score, the column of splits if there is one, and what to say of the others."""
    for column in range(len(data[0])):
        splits = [split_named(row[column]) for row in data]
        if 2 * splits.count(None) < len(data):
            present = {split for split, row in zip(splits, data, strict=True) if is_known(row[at])}
            chosen = next((name for name in ("test", "validation") if name in present), "train")
            kept = [row for split, row in zip(splits, data, strict=True) if split == chosen]
            said = [f"Only the list's {len(kept):,} {chosen} rows are scored."] if len(kept) < len(data) else []
            return kept, [column], said
    return data, [], []


def _label_columns(
    header: Row, data: list[Row], taken: list[int], file: Path
) -> tuple[int | None, int | None, int | None]:
    """The columns of the labels, of their numbers and of a count of frames, as far as there are any."""
    free = [column for column in range(len(data[0])) if column not in taken and any(row[column] for row in data)]
    titles = {column: header[column] for column in free if column < len(header)}
    numbers = next((column for column, title in titles.items() if _NUMBER_COLUMN.fullmatch(title)), None)
    named = next((column for name in _NAME_COLUMNS for column, title in titles.items() if title == name), numbers)
    if named is not None:
        return named, None if named == numbers else numbers, None
    # What comes before the file numbers the rows.
    free = [
        c for c in free if not _OTHER_COLUMN.fullmatch(titles.get(c) or "?") and (c > taken[0] or free[-1] < taken[0])
    ]
    if len(free) < 2:
        return (free[0] if free else None), None, None
    if not all(whole_number(row[column]) is not None for row in data for column in free if row[column]):
        shown = ", ".join(titles.get(column) or repr(data[0][column]) for column in free)
        raise InputError(f"{file} has several columns that may be the label: {shown}. Head the right one `label`.")
    if len(free) > 2 or not all(row[column] for row in data for column in free):
        raise several_classes(file)
    return free[1], None, free[0]


def several_classes(file: Path) -> InputError:
    return InputError(f"{file} gives a video several classes, and top-1 needs one. Keep one label for each video.")


def _names(row: Row, at: int, header: Row) -> list[str]:
    """The names that a row's file may have. Kinetics' files are named in several ways."""
    ends = [row[header.index(name)].replace(",", ".") for name in ("time_start", "time_end") if name in header]
    span = [int(float(end)) for end in ends if re.fullmatch(r"[\d.]+", end) and math.isfinite(float(end))]
    forms = ("{}_{:06d}_{:06d}", "{}_{}_{}") if len(span) == 2 else ()
    return [*(form.format(row[at], *span) for form in forms), row[at]]


def _signs(labels: set[str], file: Path) -> dict[str, str]:
    """What -1 stands for: no label if all have it, and the first of two classes beside +1."""
    minus = {label for label in labels if label.startswith("-") and whole_number(label[1:]) == 1}
    others = {whole_number(label) for label in labels - minus if label.lower() not in _NO_LABEL}
    if minus and others - {1}:
        raise InputError(f"{file} has the label -1, which may be a class or none. Number from 0, or leave it empty.")
    return dict.fromkeys(minus, "0" if others else "")


def _entries(rows: list[Row], is_known: Known, file: Path) -> tuple[list[Entry], list[str]]:
    matches = Counter(column for row in rows for column, cell in enumerate(row) if is_known(cell))
    if not matches:
        return [Entry(row[:1], None) for row in rows[-1:]], []
    width = max(map(len, rows))
    rows = [row + [""] * (width - len(row)) for row in rows]
    # A column that numbers the rows may match videos that are named by numbers.
    at = max(matches, key=lambda column: (sum(has_video_suffix(r[column]) for r in rows) > 0, matches[column], -column))
    header, data = _header_and_data(rows, at, is_known)
    data, split, notes = _of_one_split(data, at, is_known)
    labels, numbers, frames = _label_columns(header, data, [at, *split], file)
    entries, signs = [], _signs({row[labels] for row in data}, file) if labels is not None else {}
    for row in data:
        label = "" if labels is None else " ".join(signs.get(row[labels], row[labels]).split())
        if re.fullmatch(r"\[?\d+([\s;|]+\d+|(, ?\d+)+(?<!,0))+\]?", label) and whole_number(label) is None:
            raise several_classes(file)
        own: str | int | None = label if (number := whole_number(label)) is None else number
        beside = (None if column is None else whole_number(row[column]) for column in (numbers, frames))
        entries.append(Entry(_names(row, at, header), None if label.lower() in _NO_LABEL else own, *beside))
    return entries, notes


def _of_hmdb51(files: list[Path]) -> tuple[list[Entry], list[str]]:
    """Read HMDB51's lists. There is one for each class and split, in which 2 marks a video for testing."""
    named = {file: found for file in files if (found := _HMDB51.fullmatch(file.name))}
    split = min(found[2] for found in named.values())
    entries = [
        Entry([f"{found[1]}/{line[1]}"], found[1])
        for file, found in named.items()
        if found[2] == split
        for line in re.finditer(r"(?m)^(\S.*?)[\s,;]+2\s*$", text_of(file, "a list"))
    ]
    return entries, [f"The test videos of split {split} are scored."]


def read_list(source: Path, is_known: Known) -> tuple[list[Entry], list[str]]:
    """A list's entries, and what to say of how it was read. `is_known` says whether a text names one of the videos."""
    files = sorted(
        source.iterdir() if source.is_dir() else [source] if source.exists() else source.parent.glob(source.name)
    )
    if any(_HMDB51.fullmatch(file.name) for file in files):
        return _of_hmdb51(files)
    text = text_of(source, "a list of labels")
    try:
        return _entries(_rows(text, is_known), is_known, source)
    except InputError:
        raise
    except (ValueError, AttributeError, TypeError, csv.Error):
        raise InputError(f"{source} is no list of videos with their labels. {FORMS}") from None
