"""Find the videos to evaluate on, and label them by their folders or by a list file. This does not import torch.

A list file has a row for each video, with its label. An entry here is one such row, and not the glossary's recipe for a
model. Its `names` are those that the video's file may have. A label is a video's class, by its name or its number.
An entry's `number` is its class's number, if the list gives one beside the name.
"""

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
from framecost.bench.evaluation.lists import ACCEPTED_FORMS, ListedVideo, read_list, several_classes_error
from framecost.bench.evaluation.tables import split_named
from framecost.bench.video.container import index_of
from framecost.bench.video.folders import videos_in
from framecost.errors import InputError

# Files with these suffixes are annotations or code. They are neither tried as videos nor reported as left out.
_TEXT_SUFFIXES = (
    ".txt",
    ".csv",
    ".tsv",
    ".json",
    ".md",
    ".xml",
    ".yaml",
    ".yml",
    ".toml",
    ".srt",
    ".db",
    ".ini",
    ".py",
)
# Folders whose names have these prefixes are skipped: hidden ones, and the metadata in a zip file made on a Mac.
_IGNORED_FOLDERS = (".", "__MACOSX")
# This matches a file name's extension.
_SUFFIX = re.compile(r"\.[A-Za-z0-9]{2,4}$")
# A message names this many files as examples.
_EXAMPLE_FILES = 3
# A list file may give each video's number of frames. That is checked on this many videos, and may be off by this share.
_CHECKED_FRAME_COUNTS = 3
_FRAME_COUNT_TOLERANCE = 0.1


class Video(NamedTuple):
    """One video. `name` is its path below the folder, and `label` a class's name or number, if it has one."""

    name: str
    label: str | int | None
    # Why the video cannot be used, if that is known without opening it.
    problem: str | None = None


@dataclass(frozen=True)
class Dataset:
    """A folder's videos with their labels."""

    folder: Path
    videos: Sequence[Video]
    # All class names, sorted, including those that have no video.
    classes: Sequence[str]
    # Each class name's number, if the list file gives both.
    numbers: Mapping[str, int] = field(default_factory=dict)
    # The files near the folder that list class names in order, such as UCF101's classInd.txt.
    index_files: Sequence[ClassMap] = ()
    # Sentences for the report on how the data set was read, and on what was left out.
    notes: Sequence[str] = ()

    @cached_property
    def labels(self) -> set[str | int]:
        return {video.label for video in self.videos if video.label is not None}

    def files(self) -> list[Path]:
        """List the paths of the videos that have no known problem."""
        return [self.folder / video.name for video in self.videos if not video.problem]


def _left_out_note(names: Sequence[str], reason: str) -> list[str]:
    """Make a note that these files are not scored. Returns no note if there are no files."""
    if not names:
        return []
    more = f" and {len(names) - _EXAMPLE_FILES:,} more" if len(names) > _EXAMPLE_FILES else ""
    return [f"Not scored, as {reason}: {', '.join(names[:_EXAMPLE_FILES])}{more}."]


def _class_folders(folder: Path, video_names: list[str]) -> set[str]:
    """Name the subfolders that stand for classes, which are those that are not themselves videos of numbered frames.

    An empty folder counts too. Without it, every later class in sorted order would get the wrong index.
    """
    subfolders = {
        path.name for path in folder.iterdir() if path.is_dir() and not path.name.startswith(_IGNORED_FOLDERS)
    }
    return subfolders - set(video_names)


def _labelled_by_folders(folder: Path, video_names: list[str]) -> Dataset:
    """Label each video with its top subfolder. If no video is in a subfolder, the data set has no labels."""
    if not any("/" in name for name in video_names):
        return Dataset(folder, [Video(name, label=None) for name in video_names], classes=[])
    classes = sorted(_class_folders(folder, video_names))
    # `split_named` recognises the names of a data set's splits, such as "train" and "val".
    if all(map(split_named, classes)):
        # Any split other than the training one is suggested, if there is one.
        suggested = max(classes, key=lambda name: split_named(name) != "train")
        raise InputError(
            f"{folder} holds the splits {', '.join(classes)}, and no classes. Name one, as in {folder / suggested}."
        )
    videos = [Video(name, name.partition("/")[0]) for name in video_names if "/" in name]
    outside = [name for name in video_names if "/" not in name]
    return Dataset(folder, videos, classes, notes=_left_out_note(outside, "they lie outside the classes' folders"))


def _normalised_path(listed: str) -> str:
    return listed.strip().strip('"').replace("\\", "/").removeprefix("./")


def _folders_agree(listed: PurePosixPath, actual: PurePosixPath) -> bool:
    """Whether two paths have the same innermost folders, as far as both have any: cat/1.mp4 is not dog/1.mp4."""
    pairs = zip(reversed(listed.parent.parts), reversed(actual.parent.parts), strict=False)
    return all(listed_folder == actual_folder for listed_folder, actual_folder in pairs)


class _VideoFinder:
    """Finds a folder's videos by the names that a list file may use for them."""

    def __init__(self, folder: Path, video_names: list[str]) -> None:
        self._videos_by_alias: dict[str, list[str]] = {}
        for name in video_names:
            path = PurePosixPath(name)
            for alias in {name, str(path.with_suffix("")), path.name, path.stem, str(folder.absolute() / name)}:
                self._videos_by_alias.setdefault(alias, []).append(name)
        # The data set Kinetics lists a video by its YouTube id, and names its file ID_START_END, with two times.
        without_times = {re.sub(r"_\d+_\d+$", "", alias) for alias in self._videos_by_alias}
        self._known_names = self._videos_by_alias.keys() | without_times

    def is_video_name(self, cell: str) -> bool:
        """Whether a cell of the list ends in the name of one of the videos."""
        file_name = _normalised_path(cell).rstrip("/").rpartition("/")[2]
        return file_name in self._known_names or _SUFFIX.sub("", file_name) in self._known_names

    def locate(self, listed: ListedVideo) -> Video:
        """Find the listed video's file. The result has a `problem` if there is no such file, or more than one."""
        aliases = [_normalised_path(name) for name in listed.names]
        paths = [PurePosixPath(alias) for alias in aliases]
        # The list's paths may start from a higher folder, so they are also tried without their first folders.
        aliases += ["/".join(path.parts[start:]) for path in paths for start in range(1, len(path.parts))]
        # The files may have been converted to another format since, so the names are also tried without a suffix.
        aliases += [_SUFFIX.sub("", alias) for alias in aliases]
        for alias in aliases:
            candidates = self._videos_by_alias.get(alias, ())
            matches = [name for name in candidates if _folders_agree(paths[0], PurePosixPath(name))]
            if len(matches) == 1:
                return Video(matches[0], listed.label)
            if matches:
                return Video(aliases[0], listed.label, f"It could be any of {', '.join(matches[:_EXAMPLE_FILES])}.")
        return Video(aliases[0], listed.label, "It is not in the folder.")


def _parent_folder(name: str) -> str | None:
    """Name the folder that directly holds a video, if its path has one."""
    return PurePosixPath(_normalised_path(name)).parent.name or None


def _labelled_by_parent_folders(entries: list[ListedVideo], videos: list[Video]) -> list[Video]:
    """Label the videos of a list that has no labels. UCF101's test lists give a class only as the video's folder.

    If the list's paths name several folders, those are the labels. Otherwise the folders that hold the files are.
    """
    folders = [_parent_folder(entry.names[0]) for entry in entries]
    if len(set(folders)) <= 1:
        folders = [_parent_folder(video.name) for video in videos]
    return [video._replace(label=folder) for video, folder in zip(videos, folders, strict=True)]


def _may_be_frame_count(number: int, video: Path) -> bool:
    """Whether a number can be the video's count of frames, as in list files of the form PATH FRAMES LABEL."""
    if number == 0:
        return False
    # A video that is a folder of frames is not checked.
    if video.is_dir():
        return True
    try:
        # `index_of` counts the frames without decoding them.
        return abs(index_of(video).count / number - 1) < _FRAME_COUNT_TOLERANCE
    except InputError:
        # An unreadable video is no evidence against the list.
        return True


def plain_name(name: str | int) -> str:
    """Return a class's name without what folders and lists spell differently: case, spaces and punctuation."""
    # macOS stores an accent apart from its letter, and NFKC joins the two. The vowels of some scripts are not letters
    # to Unicode, but marks (the categories Mn and Mc), so marks are kept too.
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    return "".join(letter for letter in text if letter.isalnum() or unicodedata.category(letter) in ("Mn", "Mc"))


def _with_one_spelling(entries: list[ListedVideo], class_folders: set[str]) -> tuple[list[ListedVideo], list[str]]:
    """Spell each class as its folder does, or else as most list rows do. Also returns a note on what was respelled."""
    uses = Counter(entry.label for entry in entries if isinstance(entry.label, str))
    usual: dict[str, str] = {}
    for label in sorted(uses, key=lambda label: (label not in class_folders, -uses[label], label)):
        usual.setdefault(plain_name(label), label)
    # Labels such as + and - have no letters to compare, and two folders are two classes however alike their names.
    spellings = {label: usual[plain_name(label)] for label in uses if plain_name(label) and label not in class_folders}
    changes = [f"{label} as {spelling}" for label, spelling in spellings.items() if label != spelling]
    notes = [f"Some labels are read in their usual spelling, such as {changes[0]}."] if changes else []
    respelled = []
    for entry in entries:
        if isinstance(entry.label, str) and entry.label in spellings:
            entry = entry._replace(label=spellings[entry.label])
        respelled.append(entry)
    return respelled, notes


def _labelled_by_list(folder: Path, video_names: list[str], file: Path) -> Dataset:
    """Make the data set of those videos that the list file names, with the list's labels."""
    finder = _VideoFinder(folder, video_names)
    class_folders = _class_folders(folder, video_names)
    entries, notes = read_list(file, finder.is_video_name)
    entries, spelling_notes = _with_one_spelling(entries, class_folders)
    notes += spelling_notes
    videos = [finder.locate(entry) for entry in entries]
    if all(entry.label is None for entry in entries):
        videos = _labelled_by_parent_folders(entries, videos)

    present = [(entry, video) for entry, video in zip(entries, videos, strict=True) if not video.problem]
    if not present:
        first = f"It names {videos[0].name!r}, and" if videos else "It lists none, and"
        raise InputError(
            f"No video of {file} is in {folder}. {first} the folder's first is {video_names[0]!r}. {ACCEPTED_FORMS}"
        )
    for entry, video in present[:_CHECKED_FRAME_COUNTS]:
        # `entry.frames` is a number that stood before the label. If it is no count of frames, it is a second label.
        if entry.frames is not None and not _may_be_frame_count(entry.frames, folder / video.name):
            raise several_classes_error(file)

    videos = list(dict.fromkeys(videos))
    unlisted = sorted(set(video_names) - {video.name for video in videos})
    notes += _left_out_note(unlisted, "the list does not ask for them")
    if any(video.label is not None for video in videos):
        notes += _left_out_note([video.name for video in videos if video.label is None], "they have no label")
        videos = [video for video in videos if video.label is not None]
    _require_one_label_each(videos, file)

    classes = {video.label for video in videos if isinstance(video.label, str)}
    # The list may cover only some classes. If its classes all have folders, the other folders are classes too.
    if classes and classes <= class_folders:
        classes = class_folders
    numbers = {
        entry.label: entry.number for entry in entries if isinstance(entry.label, str) and entry.number is not None
    }
    return Dataset(folder, videos, sorted(classes), numbers, notes=notes)


def _require_one_label_each(videos: list[Video], file: Path) -> None:
    """Refuse a list that mixes names and numbers as labels, or that gives one video two labels."""
    example_by_type = {type(video.label): video for video in videos}
    if len(example_by_type) > 1:
        one, other, *_ = example_by_type.values()
        raise InputError(
            f"{file} labels {one.name} {one.label!r}, and {other.name} {other.label!r}. Give all names, or all numbers."
        )
    labels: dict[str, str | int | None] = {}
    for video in videos:
        if video.problem:
            continue
        first_label = labels.setdefault(video.name, video.label)
        if first_label != video.label:
            raise InputError(f"{file} gives {video.name} two labels, {first_label} and {video.label}. Keep one.")


def _other_files(folder: Path, video_names: set[str]) -> list[str]:
    """List the files below the folder that are neither known videos, nor their frames, nor hidden, nor text."""
    others = []
    # Links are followed, so the folders that have been visited are remembered, to avoid a cycle.
    visited = set[str]()
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        relative = Path(parent).relative_to(folder)
        visited.add(os.path.realpath(parent))
        # os.walk enters only the folders that are left in this list.
        subfolders[:] = [
            name
            for name in subfolders
            if os.path.realpath(Path(parent, name)) not in visited
            and not name.startswith(_IGNORED_FOLDERS)
            and str(relative / name) not in video_names
        ]
        for name in files:
            is_ignored = name.startswith(".") or name.lower().endswith(_TEXT_SUFFIXES)
            if not is_ignored and str(relative / name) not in video_names:
                others.append(str(relative / name))
    return sorted(others)


def _is_video(file: Path) -> bool:
    """Whether FFmpeg finds more than one frame in the file."""
    with suppress(InputError, OSError):
        return index_of(file).count > 1
    return False


def read_dataset(folder: Path, labels: Path | None) -> Dataset:
    """Read the videos below `folder`. Their labels come from the list file `labels`, or else from their subfolders."""
    if not folder.is_dir():
        raise InputError(f"{folder} is no folder. Name one that holds the videos, or a folder of them for each class.")
    names = {video.relative_to(folder).as_posix() for video in videos_in(folder) if video != folder}
    # `videos_in` goes by suffixes. A video with an unusual suffix, or none, is found by opening it.
    others = _other_files(folder, names)
    names |= {name for name in others if _is_video(folder / name)}
    if not names:
        raise InputError(f"{folder} holds no video, and no folder of numbered frames. Name another folder.")
    index_folders = [folder, folder.absolute().parent]
    if labels is None:
        dataset = _labelled_by_folders(folder, sorted(names))
        notes = _left_out_note([name for name in others if name not in names], "they are no videos")
    else:
        dataset = _labelled_by_list(folder, sorted(names), labels)
        notes = []
        index_folders.append(labels.parent)
    # `index_files` reads those files in the folders that list class names in order.
    return replace(dataset, index_files=index_files(index_folders), notes=[*dataset.notes, *notes])
