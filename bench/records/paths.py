"""Shorten local paths, since they can reveal the names of people and machines.

A path within the working folder or the home folder becomes relative to that folder. In any other absolute path a hash
replaces the folders, so that /mnt/lab/alice/clip.mp4 becomes something like 3f2a.../clip.mp4.
"""

import re
import zlib
from pathlib import Path, PurePosixPath

# The usual names of a folder whose subfolders are named after people.
_PARENT_OF_HOMES = re.compile(r"homes?\d*|u|users?|people|scratch|work", re.IGNORECASE)

# A Windows path such as C:\data\clip.mp4 or \\server\data, up to the next quote. In a repr, backslashes are doubled.
_WINDOWS_PATH = re.compile(r"""(?<![\w\\])(?:[A-Za-z]:\\|\\\\)\\*[^\\'"`{\n]+\\(?:[^'"`\n]|'(?=\w))*""")
# The start of an absolute path: "/" or "~name/", but not a slash within a word, a URL or a relative path.
_PATH_START = r"(?<![\w.~/)\]])(?:~[A-Za-z][\w.-]*)?/(?![/\s])"
# One word of a file's or a folder's name. It may contain an apostrophe.
_WORD = r"""[^\s/'"`,:]+(?:'\w[^\s/'"`,:]*)?"""
# A folder's name of up to four words, with its slash. A word with an extension, as in clip.mp4, ends the path.
_FOLDER = rf"(?:(?![^\s/]*\.\w+\.? ){_WORD} ){{0,3}}{_WORD}/"
# A path in a message: all that is between two quotes, or else some folders and the name that follows them.
_IN_TEXT = re.compile(rf"""(?<=['"]){_PATH_START}[^'"\n]+(?=['"](?!\w))|{_PATH_START}(?:{_FOLDER})+(?:{_WORD})?""")
# A path in a value that the user typed: up to the value's end, or in a list up to the next path.
_IN_VALUE = re.compile(rf"""{_PATH_START}.*?(?=["']?,\s*["']?[/~]|["']\]$|$)""", re.DOTALL)


def _short_hash(text: str) -> str:
    """Four hexadecimal digits: enough to tell folders apart, and too few to reveal one."""
    return f"{zlib.crc32(text.encode()) % 0x10000:04x}"


def _hashed(match: re.Match[str]) -> str:
    """Replace a matched path's folders with a short hash. Its final part stays, unless that may name a person."""
    path = PurePosixPath(match[0])
    if path.parent == PurePosixPath("/"):
        return match[0]
    # A path as short as /data/alice may be a home folder, whatever its parent is called. It has 3 parts, with the root.
    may_be_a_home = _PARENT_OF_HOMES.fullmatch(path.parent.name) or len(path.parts) <= 3
    is_file = re.search(r"\.(py|pth?|bin|ckpt|safetensors|onnx|json|ya?ml|toml|txt|mp4|m[ko]v|webm|avi)\b", path.name)
    if path.name == Path.home().name or (may_be_a_home and not is_file):
        return f"{_short_hash(str(path))}..."
    return f"{_short_hash(f'{path.parent}/')}.../{path.name}"


def _shortened(text: str, paths: re.Pattern[str]) -> str:
    """Make the text's paths relative to the working folder or to home, and hash the others that `paths` matches."""
    text = _WINDOWS_PATH.sub(lambda match: re.sub(r"\\+", "/", match[0]), text)
    if "/" not in text:
        return text
    # In file://host/path, the host's name is dropped.
    text = re.sub(r"(?<=\bfile:)//[\w.-]*(?=/)", "", text)
    for folder, prefix_for_contents, name_for_folder in ((Path.cwd(), "", "."), (Path.home(), "~/", "~")):
        # If the folder is / or /home, a path relative to it would still contain a person's name. Paths are then left
        # absolute, to be hashed below.
        if folder != folder.parent and folder != Path.home().parent:
            start = rf"(?<![\w.~/]){re.escape(folder.as_posix())}"
            text = re.sub(rf"""{start}/?(?=$|[,:'"])""", name_for_folder, text)
            text = re.sub(f"{start}/", prefix_for_contents, text)
    return paths.sub(_hashed, text)


def short_paths_in_value(value: str) -> str:
    """Shorten the paths in a value that the user typed. Such a path runs to the value's end, and may hold spaces."""
    return _shortened(value, _IN_VALUE)


def short_paths_in_message(message: str) -> str:
    return _shortened(message, _IN_TEXT)
