"""The videos to evaluate on, with their classes: from folders, or from a data set's list. Needs no torch."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from framecost.bench.video.folders import videos_in
from framecost.errors import InputError

_LARGEST_LIST_BYTES = 200_000_000
_FORMS = "Write a line such as `videos/a.mp4 3` or `a.mp4,jumping` for each video, or give a data set's own list."
_FILE_COLUMNS = ("youtube_id", "video", "path", "file", "filename", "id")
_LABEL_COLUMNS = ("template", "label", "class", "tag", "category")


class Video(NamedTuple):
    """`name` is its path below the folder. Its `label` is a class's name or number, if it has one."""

    name: str
    label: str | int | None
    # Why it cannot be used, where that is known without opening it.
    problem: str | None = None


@dataclass(frozen=True)
class Dataset:
    """`classes` are the names of all classes, sorted, whether or not they have a video."""

    folder: Path
    videos: Sequence[Video]
    classes: Sequence[str]

    def files(self) -> list[Path]:
        return [self.folder / video.name for video in self.videos if not video.problem]


def _by_folder(folder: Path, names: list[str]) -> Dataset:
    if not any("/" in name for name in names):
        return Dataset(folder, [Video(name, None) for name in names], [])
    videos = [
        Video(name, name.partition("/")[0])
        if "/" in name
        else Video(name, None, "It lies outside the classes' folders.")
        for name in names
    ]
    # An empty folder keeps its place, or every later class would move up by one.
    folders = (each.name for each in folder.iterdir() if each.is_dir() and not each.name.startswith((".", "__MACOSX")))
    return Dataset(folder, videos, sorted(set(folders) - set(names)))


def _from_table(rows: Iterator[dict[str, object]]) -> Iterator[tuple[list[str], str | None]]:
    """Kinetics' CSV and Something-Something's JSON. Kinetics' files are named in several ways."""
    for row in rows:
        fields = {str(key).strip().lower(): str(value).strip() for key, value in row.items() if value is not None}
        name = next((fields[key] for key in _FILE_COLUMNS if fields.get(key)), None)
        if name is None:
            continue
        span = [int(float(fields[key])) for key in ("time_start", "time_end") if fields.get(key)]
        timed = ["{}_{:06d}_{:06d}".format(name, *span), "{}_{}_{}".format(name, *span)] if len(span) == 2 else []
        yield [*timed, name], next((fields[key] for key in _LABEL_COLUMNS if fields.get(key)), None)


def _from_line(line: str, known: dict[str, list[str]]) -> tuple[list[str], str | None]:
    """`FILE`, `FILE LABEL`, `FILE,LABEL`, `ID;LABEL`, or TSN's `FOLDER FRAMES NUMBER`."""
    # A file's name may hold any of the separators, so the videos that exist decide where it ends.
    cuts = [found.start() for found in re.finditer(r"[\s,;]|$", line)]
    cut = next((cut for cut in reversed(cuts) if _key(line[:cut]) in known), None)
    if cut is None:
        cut = next((found.end() for found in re.finditer(r"\.\w{2,4}\"?(?=[\s,;]|$)", line)), cuts[0])
    label = line[cut:].strip(" \t,;").strip('"')
    return [line[:cut]], label.split()[1] if re.fullmatch(r"\d+\s+\d+", label) else label or None


def _key(name: str) -> str:
    return name.strip().strip('"').replace("\\", "/").removeprefix("./")


def _listed(file: Path, known: dict[str, list[str]]) -> list[tuple[list[str], str | None]]:
    """Each entry's possible names, and its label."""
    try:
        if file.stat().st_size > _LARGEST_LIST_BYTES:
            raise InputError(
                f"{file} is over {_LARGEST_LIST_BYTES // 10**6} MB, which is too large for a list of labels."
            )
        text = file.read_text(encoding="utf-8-sig").strip()
        if text.startswith(("[", "{")):
            return list(_from_table(iter(json.loads(text))))
        lines = [line.strip() for line in text.splitlines() if line.strip(" \t,;")]
        for separator in ",;\t" if lines else "":
            header = {cell.strip().lower() for cell in next(csv.reader(lines, delimiter=separator))}
            if len(header) > 1 and not header.isdisjoint(_FILE_COLUMNS):
                return list(_from_table(csv.DictReader(lines, delimiter=separator, skipinitialspace=True)))
        entries = [_from_line(line, known) for line in lines if not line.startswith("#")]
        # A header may call the files' column anything.
        has_header = any(_key(n[0]) not in known and str(label).lower() in _LABEL_COLUMNS for n, label in entries[:1])
        return entries[has_header:]
    except OSError as error:
        raise InputError(f"Cannot read the labels {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, AttributeError, TypeError, csv.Error):
        raise InputError(f"{file} is no list of videos with their labels. {_FORMS}") from None


def _may_be(listed: PurePosixPath, found: PurePosixPath) -> bool:
    """Whether their folders agree as far as both name any: cat/1.mp4 is not dog/1.mp4."""
    return all(a == b for a, b in zip(listed.parent.parts[::-1], found.parent.parts[::-1], strict=False))


def _by_list(folder: Path, names: list[str], file: Path) -> Dataset:
    known: dict[str, list[str]] = {}
    for name in names:
        path = PurePosixPath(name)
        for key in {name, str(path.with_suffix("")), path.name, path.stem, str(folder.absolute() / name)}:
            known.setdefault(key, []).append(name)

    def video(candidates: list[str], label: str | None) -> Video:
        keys = list(map(_key, candidates))
        paths = list(map(PurePosixPath, keys))
        # A list may start from another folder, or name the files before they were converted.
        keys += ["/".join(path.parts[start:]) for path in paths for start in range(1, len(path.parts))]
        keys += [str(path.with_suffix("")) for path in paths if path.name]
        own = label if label is not None else paths[0].parent.name or None
        number = int(own) if own and label and own.isdecimal() else own
        matches = ([name for name in known.get(key, ()) if _may_be(paths[0], PurePosixPath(name))] for key in keys)
        found = next(filter(None, matches), list[str]())
        if len(found) == 1:
            return Video(found[0], number)
        return Video(
            keys[0], number, f"It could be any of {', '.join(found[:3])}." if found else "It is not in the folder."
        )

    videos = list(dict.fromkeys(video(*entry) for entry in _listed(file, known)))
    if all(each.problem for each in videos):
        first = f"Its first is {videos[0].name!r}, and" if videos else "It lists none, and"
        raise InputError(f"No video of {file} is in {folder}. {first} the folder's first is {names[0]!r}. {_FORMS}")
    if len(kinds := {type(each.label): each for each in videos if not each.problem}) > 1:
        a, b, *_ = kinds.values()
        raise InputError(
            f"{file} labels {a.name} {a.label!r}, and {b.name} {b.label!r}. Give all names, or all numbers."
        )
    labels: dict[str, str | int | None] = {}
    for each in videos:
        if not each.problem and labels.setdefault(each.name, each.label) != each.label:
            raise InputError(f"{file} gives {each.name} two labels, {labels[each.name]} and {each.label}. Keep one.")
    return Dataset(folder, videos, sorted({each.label for each in videos if isinstance(each.label, str)}))


def read_dataset(folder: Path, labels: Path | None) -> Dataset:
    if not folder.is_dir():
        raise InputError(f"{folder} is no folder. Name one that holds the videos, or a folder of them for each class.")
    # A class's folder may be a link.
    linked = [each for each in sorted(folder.iterdir()) if each.is_dir() and each.is_symlink()]
    found = [*videos_in(folder), *(video for each in linked for video in videos_in(each))]
    names = sorted(video.relative_to(folder).as_posix() for video in found if video != folder)
    if not names:
        raise InputError(f"{folder} holds no video, and no folder of numbered frames. Name another folder.")
    return _by_list(folder, names, labels) if labels else _by_folder(folder, names)
