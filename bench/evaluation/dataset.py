"""The videos to evaluate on, with their classes: from folders, or from a data set's list. Needs no torch."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from framecost.bench.evaluation.class_map import ClassMap, index_files
from framecost.bench.evaluation.lists import FORMS, Entry, read_list, several_classes, split_named
from framecost.bench.video.container import index_of
from framecost.bench.video.folders import videos_in
from framecost.errors import InputError

_NO_VIDEOS = (".txt", ".csv", ".tsv", ".json", ".md", ".xml", ".yaml", ".yml", ".toml", ".srt", ".db", ".ini", ".py")
_SUFFIX = re.compile(r"\.[A-Za-z0-9]{2,4}$")
_NAMED_FILES = 3


class Video(NamedTuple):
    """One video. `name` is its path below the folder, and `label` a class's name or number, if it has one."""

    name: str
    label: str | int | None
    # Why it cannot be used, where that is known without opening it.
    problem: str | None = None


@dataclass(frozen=True)
class Dataset:
    """A folder's videos with their labels. `classes` are all the names, sorted, whether or not they have a video.

    `numbers` are those that its list gives to names, `indexes` the orders of classes that lie beside it, and `notes`
    name whatever is left out.
    """

    folder: Path
    videos: Sequence[Video]
    classes: Sequence[str]
    numbers: Mapping[str, int] = field(default_factory=dict)
    indexes: Sequence[ClassMap] = ()
    notes: Sequence[str] = ()

    @cached_property
    def labels(self) -> set[str | int]:
        return {video.label for video in self.videos if video.label is not None}

    def files(self) -> list[Path]:
        return [self.folder / video.name for video in self.videos if not video.problem]


def _left_out(names: Sequence[str], why: str) -> list[str]:
    more = f" and {len(names) - _NAMED_FILES:,} more" if len(names) > _NAMED_FILES else ""
    return [f"Not scored, as {why}: {', '.join(names[:_NAMED_FILES])}{more}."] if names else []


def _class_folders(folder: Path, names: list[str]) -> set[str]:
    """The folders that stand for classes. An empty one keeps its place, or every later class would move up."""
    folders = (each.name for each in folder.iterdir() if each.is_dir() and not each.name.startswith((".", "__MACOSX")))
    return set(folders) - set(names)


def _by_folder(folder: Path, names: list[str]) -> Dataset:
    if not any("/" in name for name in names):
        return Dataset(folder, [Video(name, None) for name in names], [])
    classes = sorted(_class_folders(folder, names))
    if len(splits := [name for name in classes if split_named(name)]) == len(classes):
        last = max(splits, key=lambda name: split_named(name) != "train")
        raise InputError(
            f"{folder} holds the splits {', '.join(splits)}, and no classes. Name one, as in {folder / last}."
        )
    videos = [Video(name, name.partition("/")[0]) for name in names if "/" in name]
    notes = _left_out([name for name in names if "/" not in name], "they lie outside the classes' folders")
    return Dataset(folder, videos, classes, notes=notes)


def _key(name: str) -> str:
    return name.strip().strip('"').replace("\\", "/").removeprefix("./")


def _may_be(listed: PurePosixPath, found: PurePosixPath) -> bool:
    """Whether their folders agree as far as both name any: cat/1.mp4 is not dog/1.mp4."""
    return all(a == b for a, b in zip(listed.parent.parts[::-1], found.parent.parts[::-1], strict=False))


def _located(entry: Entry, known: Mapping[str, list[str]], label: str | int | None) -> Video:
    keys = list(map(_key, entry.names))
    paths = list(map(PurePosixPath, keys))
    # A list may start from another folder, or name the files before they were converted.
    keys += ["/".join(path.parts[start:]) for path in paths for start in range(1, len(path.parts))]
    keys += [_SUFFIX.sub("", key) for key in keys]
    matches = ([name for name in known.get(key, ()) if _may_be(paths[0], PurePosixPath(name))] for key in keys)
    found = next(filter(None, matches), list[str]())
    if len(found) == 1:
        return Video(found[0], label)
    return Video(keys[0], label, f"It could be any of {', '.join(found[:3])}." if found else "It is not in the folder.")


def _folder_of(name: str) -> str | None:
    """The folder that holds a video."""
    return PurePosixPath(_key(name)).parent.name or None


def _counts_frames(entry: Entry, video: Path) -> bool:
    """Whether the number before a label can be the video's frames, as in the TSN family's lists."""
    with suppress(InputError):
        return bool(entry.frames) and (video.is_dir() or abs(index_of(video).count / (entry.frames or 1) - 1) < 0.1)
    return True


def plain_name(name: str | int) -> str:
    """Return a class's name without what folders and lists spell differently: case, spaces and punctuation."""
    # macOS stores an accent apart from its letter. Unicode counts the vowels of some scripts as marks, which must stay.
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    return "".join(letter for letter in text if letter.isalnum() or unicodedata.category(letter) in ("Mn", "Mc"))


def _with_one_spelling(entries: list[Entry], class_folders: set[str]) -> tuple[list[Entry], list[str]]:
    """Spell each class as its folder does, or else as most entries do. Also returns a note on what was respelled."""
    uses = Counter(entry.label for entry in entries if isinstance(entry.label, str))
    usual: dict[str, str] = {}
    for label in sorted(uses, key=lambda label: (label not in class_folders, -uses[label], label)):
        usual.setdefault(plain_name(label), label)
    # Labels such as + and - have no letters to compare, and two folders are two classes however alike their names.
    spellings = {label: usual[plain_name(label)] for label in uses if plain_name(label) and label not in class_folders}
    changes = [f"{label} as {spelling}" for label, spelling in spellings.items() if label != spelling]
    notes = [f"Some labels are read in their usual spelling, such as {changes[0]}."] if changes else []
    respelled = [e._replace(label=spellings.get(e.label, e.label)) if isinstance(e.label, str) else e for e in entries]
    return respelled, notes


def _by_list(folder: Path, names: list[str], file: Path) -> Dataset:
    known: dict[str, list[str]] = {}
    for name in names:
        path = PurePosixPath(name)
        for key in {name, str(path.with_suffix("")), path.name, path.stem, str(folder.absolute() / name)}:
            known.setdefault(key, []).append(name)
    # Kinetics' files end in their span.
    last_names = {*known, *(re.sub(r"_\d+_\d+$", "", key) for key in known)}

    def is_known(cell: str) -> bool:
        last = _key(cell).rstrip("/").rpartition("/")[2]
        return last in last_names or _SUFFIX.sub("", last) in last_names

    entries, notes = read_list(file, is_known)
    entries, respelled = _with_one_spelling(entries, _class_folders(folder, names))
    notes += respelled
    is_labelled = any(entry.label is not None for entry in entries)
    located = [(each, _located(each, known, each.label)) for each in entries]
    if not is_labelled:
        # UCF101's lists for testing name a video's class only by its folder.
        by_the_list = len({_folder_of(entry.names[0]) for entry in entries}) > 1
        located = [(e, v._replace(label=_folder_of(e.names[0] if by_the_list else v.name))) for e, v in located]
    present = [(entry, video) for entry, video in located if not video.problem]
    if not present:
        first = f"It names {located[0][1].name!r}, and" if located else "It lists none, and"
        raise InputError(f"No video of {file} is in {folder}. {first} the folder's first is {names[0]!r}. {FORMS}")
    if not all(_counts_frames(e, folder / video.name) for e, video in present[:_NAMED_FILES] if e.frames is not None):
        raise several_classes(file)
    videos = list(dict.fromkeys(video for _, video in located))
    notes += _left_out(sorted(set(names).difference(video.name for video in videos)), "the list does not ask for them")
    if any(video.label is not None for video in videos):
        notes += _left_out([video.name for video in videos if video.label is None], "they have no label")
        videos = [video for video in videos if video.label is not None]
    _require_one_label_each(videos, file)
    classes = {video.label for video in videos if isinstance(video.label, str)}
    # A list may be of only some of the classes.
    classes |= folders if classes and classes <= (folders := _class_folders(folder, names)) else set()
    numbers = {
        entry.label: entry.number for entry in entries if isinstance(entry.label, str) and entry.number is not None
    }
    return Dataset(folder, videos, sorted(classes), numbers, notes=notes)


def _require_one_label_each(videos: list[Video], file: Path) -> None:
    if len(kinds := {type(each.label): each for each in videos}) > 1:
        a, b, *_ = kinds.values()
        raise InputError(
            f"{file} labels {a.name} {a.label!r}, and {b.name} {b.label!r}. Give all names, or all numbers."
        )
    labels: dict[str, str | int | None] = {}
    for each in videos:
        if not each.problem and labels.setdefault(each.name, each.label) != each.label:
            raise InputError(f"{file} gives {each.name} two labels, {labels[each.name]} and {each.label}. Keep one.")


def _other_files(folder: Path, videos: set[str]) -> list[str]:
    """The files that are in no video, and are no notes."""
    found, seen = [], set[str]()
    for parent, folders, files in os.walk(folder, followlinks=True):
        inside = Path(parent).relative_to(folder)
        seen.add(os.path.realpath(parent))
        unseen = (name for name in folders if os.path.realpath(Path(parent, name)) not in seen)
        folders[:] = [n for n in unseen if not n.startswith((".", "__MACOSX")) and str(inside / n) not in videos]
        names = (str(inside / n) for n in files if not n.startswith(".") and not n.lower().endswith(_NO_VIDEOS))
        found += [name for name in names if name not in videos]
    return sorted(found)


def _is_video(file: Path) -> bool:
    with suppress(InputError, OSError):
        return index_of(file).count > 1
    return False


def read_dataset(folder: Path, labels: Path | None) -> Dataset:
    if not folder.is_dir():
        raise InputError(f"{folder} is no folder. Name one that holds the videos, or a folder of them for each class.")
    names = {video.relative_to(folder).as_posix() for video in videos_in(folder) if video != folder}
    others = _other_files(folder, names)
    names |= {name for name in others if _is_video(folder / name)}
    if not names:
        raise InputError(f"{folder} holds no video, and no folder of numbered frames. Name another folder.")
    dataset = _by_list(folder, sorted(names), labels) if labels else _by_folder(folder, sorted(names))
    unread = [] if labels else _left_out([name for name in others if name not in names], "they are no videos")
    homes = [folder, folder.absolute().parent, *([labels.parent] if labels else [])]
    return replace(dataset, indexes=index_files(homes), notes=[*dataset.notes, *unread])
