"""Folders: one of numbered frames is a video, and any other holds several."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from framecost.bench.video.container import Picture, Take
from framecost.errors import InputError

_VIDEOS = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".flv", ".wmv", ".ogv"}
_VIDEOS |= {".3gp", ".3g2", ".m2ts", ".m2v", ".vob", ".mxf", ".asf"}
_VIDEOS |= {".ivf", ".y4m", ".gif", ".qt", ".f4v", ".divx", ".dv"}
_IMAGES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp"}
_FLOW = re.compile(r"flow|[xyuv]_\d", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"(.*?)(\d+)(\D*)")


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def has_video_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _VIDEOS


def is_frames(path: Path) -> bool:
    """Whether it names frames: a folder, or a pattern such as FOLDER/flow_x_*.jpg for one series in it."""
    return path.is_dir() or ("*" in path.name and not path.exists() and path.parent.is_dir())


def files_of(path: Path) -> list[Path]:
    if not is_frames(path):
        return [path]
    return _visible(path) if path.is_dir() else [file for file in _visible(path.parent) if file.match(path.name)]


def _numbered(frames: Path) -> list[tuple[re.Match[str], Path]]:
    images = (path for path in files_of(frames) if path.suffix.lower() in _IMAGES)
    return [(match, path) for path in images if (match := _LAST_NUMBER.fullmatch(path.stem))]


def videos_in(path: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """The file or the folder of frames itself, or else every video below the folder."""
    if not path.is_dir():
        return [path]
    inside = _visible(path)
    files = [each for each in inside if has_video_suffix(each.name) and not each.is_dir()]
    # A split is often made of links, and one of them may lead back up.
    above = (*above, path.resolve())
    folders = [each for each in inside if each.is_dir() and each.name != "__MACOSX"]
    folders = [each for each in folders if not any(parent.is_relative_to(each.resolve()) for parent in above)]
    below = [video for each in folders for video in videos_in(each, above)]
    # One image beside folders of videos is a figure, and no video.
    holds_frames = not files and len(_numbered(path)) > (1 if below else 0)
    return ([path] if holds_frames else files) + below


def _picture_in(file: Path) -> Picture:
    try:
        with Image.open(file, formats=("PNG", "JPEG", "BMP", "TIFF", "WEBP")) as image:
            ImageOps.exif_transpose(image, in_place=True)
            # Converting would clip 16 bits of grey, as depth cameras write them, to their lowest 8.
            narrow = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if image.mode[0] == "I" else image
            return np.array(narrow.convert("RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        raise InputError(f"{file} is not a readable image. Replace it or remove it.") from None


class FrameFolder:
    decoded_by, duration_s, damaged = "files", None, False

    def __init__(self, path: Path) -> None:
        numbered = _numbered(path)
        if not numbered:
            raise InputError(f"{path} holds no numbered images, such as 0001.jpg. Name a video or a folder of frames.")
        # Datasets keep a video's optical flow beside its frames.
        numbered = [(match, file) for match, file in numbered if not _FLOW.match(file.name)] or numbered
        series = sorted({f"{match[1]}*{match[3]}" for match, _ in numbered})
        if len(series) > 1:
            raise InputError(
                f"{path} holds several series of frames: {', '.join(series[:4])}. "
                f"Choose one, in quotes, as in '{path / series[0]}{numbered[0][1].suffix}'."
            )
        self.files = [file for _, file in sorted(numbered, key=lambda pair: int(pair[0][2]))]
        if len({int(match[2]) for match, _ in numbered}) < len(numbered):
            raise InputError(f"{path} holds two images with the same number. Keep one of each.")
        self.frame_count, self.codec = len(self.files), self.files[0].suffix.lower().lstrip(".")

    def read(self, wanted: Collection[int], take: Take) -> bool:
        shapes = set()
        for index in sorted(set(wanted)):
            picture = _picture_in(self.files[index])
            shapes.add(picture.shape)
            if len(shapes) > 1:
                raise InputError(f"{self.files[index]} has another size than the frames before it. Resize it.")
            take(index, picture)
        return True
