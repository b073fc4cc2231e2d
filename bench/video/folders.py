"""Find the videos in a folder, and read a folder of numbered images as one video."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from framecost.bench.video.container import OnFrame, Picture
from framecost.errors import InputError

_VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".flv", ".wmv"}
_VIDEO_SUFFIXES |= {".ogv", ".3gp", ".3g2", ".m2ts", ".m2v", ".vob", ".mxf", ".asf"}
_VIDEO_SUFFIXES |= {".ivf", ".y4m", ".gif", ".qt", ".f4v", ".divx", ".dv"}
_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp"}
# The start of the name of an optical-flow image, such as flow_x_0001.jpg or u_0001.jpg.
_FLOW_NAME = re.compile(r"flow|[xyuv]_\d", re.IGNORECASE)
# Splits a name into the text before its last number, that number, and the text after it.
_LAST_NUMBER = re.compile(r"(.*?)(\d+)(\D*)")


class _NumberedImage(NamedTuple):
    file: Path
    number: int
    # The file's stem with * in place of the number, such as img_*.
    series: str


def _visible_entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def has_video_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _VIDEO_SUFFIXES


def is_frames(path: Path) -> bool:
    """Whether the path names frames: a folder, or a pattern such as FOLDER/flow_x_*.jpg for one series in a folder."""
    return path.is_dir() or ("*" in path.name and not path.exists() and path.parent.is_dir())


def files_of(path: Path) -> list[Path]:
    """List the files that make up one video: the video file itself, or the files of a folder or a pattern."""
    if not is_frames(path):
        return [path]
    if path.is_dir():
        return _visible_entries(path)
    return [file for file in _visible_entries(path.parent) if file.match(path.name)]


def _numbered_images(frames: Path) -> list[_NumberedImage]:
    images = []
    for file in files_of(frames):
        match = _LAST_NUMBER.fullmatch(file.stem)
        if match and file.suffix.lower() in _IMAGE_SUFFIXES:
            before, number, after = match.groups()
            images.append(_NumberedImage(file, int(number), f"{before}*{after}"))
    return images


def videos_in(path: Path, ancestors: tuple[Path, ...] = ()) -> list[Path]:
    """List every video at or below the path. A folder of numbered images counts as one video.

    `ancestors` are the resolved folders through which the recursion has come.
    """
    if not path.is_dir():
        return [path]
    ancestors = (*ancestors, path.resolve())
    video_files = []
    videos_below = []
    for entry in _visible_entries(path):
        if not entry.is_dir():
            if has_video_suffix(entry.name):
                video_files.append(entry)
            continue
        # A dataset's split is often made of symbolic links, and a link to a folder above would recurse for ever.
        leads_back_up = any(ancestor.is_relative_to(entry.resolve()) for ancestor in ancestors)
        # A zip file made on a Mac holds a __MACOSX folder of metadata.
        if entry.name != "__MACOSX" and not leads_back_up:
            videos_below += videos_in(entry, ancestors)
    # A single image beside folders of videos is taken for an illustration, and not for a video of one frame.
    fewest_frames = 2 if videos_below else 1
    if not video_files and len(_numbered_images(path)) >= fewest_frames:
        return [path, *videos_below]
    return video_files + videos_below


def _read_image(file: Path) -> Picture:
    try:
        with Image.open(file, formats=("PNG", "JPEG", "BMP", "TIFF", "WEBP")) as image:
            ImageOps.exif_transpose(image, in_place=True)
            # Pillow's modes that start with I hold grey in more than 8 bits.
            if image.mode.startswith("I"):
                # Depth cameras write 16-bit grey, which Pillow's `convert` would clip at 255. Keep the high byte.
                high_bytes = (np.asarray(image) >> 8).astype(np.uint8)
                return np.array(Image.fromarray(high_bytes).convert("RGB"))
            return np.array(image.convert("RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        raise InputError(f"{file} is not a readable image. Replace it or remove it.") from None


class FrameFolder:
    """A video that is stored as numbered images. It has the same attributes and `read` method as `VideoFile`."""

    # How the frames are read, for the record. A video file has "seeking" here if it jumps to the wanted frames, and
    # "sequence" if it decodes from its start.
    decoded_by = "files"
    # Images have no frame rate, so the duration is unknown.
    duration_s = None
    # An unreadable image raises an error, so a folder is never read in part, as a damaged video file can be.
    damaged = False

    def __init__(self, path: Path) -> None:
        images = _numbered_images(path)
        if not images:
            raise InputError(f"{path} holds no numbered images, such as 0001.jpg. Name a video or a folder of frames.")
        # Datasets keep a video's optical flow beside its frames. The flow is read only if there is nothing else.
        without_flow = [image for image in images if not _FLOW_NAME.match(image.file.name)]
        if without_flow:
            images = without_flow
        series = sorted({image.series for image in images})
        if len(series) > 1:
            raise InputError(
                f"{path} holds several series of frames: {', '.join(series[:4])}. "
                f"Choose one, in quotes, as in '{path / series[0]}{images[0].file.suffix}'."
            )
        if len({image.number for image in images}) < len(images):
            raise InputError(f"{path} holds two images with the same number. Keep one of each.")
        self.files = [image.file for image in sorted(images, key=lambda image: image.number)]
        self.frame_count = len(self.files)
        self.codec = self.files[0].suffix.lower().lstrip(".")

    def read(self, wanted: Collection[int], on_frame: OnFrame) -> bool:
        """Pass the frames with the `wanted` indices to `on_frame`, in order.

        The result says whether `frame_count` proved right. For a folder it always does.
        """
        shapes = set()
        for index in sorted(set(wanted)):
            picture = _read_image(self.files[index])
            shapes.add(picture.shape)
            if len(shapes) > 1:
                raise InputError(f"{self.files[index]} has another size than the frames before it. Resize it.")
            on_frame(index, picture)
        return True
