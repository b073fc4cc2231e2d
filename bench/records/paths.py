"""Shorten local paths, which name people and machines. A path becomes relative, or a hash replaces its folders."""

import re
import zlib
from pathlib import Path, PurePosixPath

_HOLDS_HOMES = re.compile(r"homes?\d*|u|users?|people|scratch|work", re.IGNORECASE)

# A path with a folder on a drive or on a server, up to the next quote. A repr doubles its backslashes.
_WINDOWS_PATH = re.compile(r"""(?<![\w\\])(?:[A-Za-z]:\\|\\\\)\\*[^\\'"`{\n]+\\(?:[^'"`\n]|'(?=\w))*""")
_START = r"(?<![\w.~/)\]])(?:~[A-Za-z][\w.-]*)?/(?![/\s])"
_WORD = r"""[^\s/'"`,:]+(?:'\w[^\s/'"`,:]*)?"""
# A folder's name may have several words, but it does not go on after a file's suffix.
_FOLDER = rf"(?:(?![^\s/]*\.\w+\.? ){_WORD} ){{0,3}}{_WORD}/"
_IN_TEXT = re.compile(rf"""(?<=['"]){_START}[^'"\n]+(?=['"](?!\w))|{_START}(?:{_FOLDER})+(?:{_WORD})?""")
_IN_VALUE = re.compile(rf"""{_START}.*?(?=["']?,\s*["']?[/~]|["']\]$|$)""", re.DOTALL)


def _hashed(found: re.Match[str]) -> str:
    """A short hash takes the place of the folders. The last name stays, unless it may be someone's home."""
    path = PurePosixPath(found[0])
    if path.parent == PurePosixPath("/"):
        return found[0]
    holds_homes = _HOLDS_HOMES.fullmatch(path.parent.name) or len(path.parts) <= 3
    is_file = re.search(r"\.(py|pth?|bin|ckpt|safetensors|onnx|json|ya?ml|toml|txt|mp4|m[ko]v|webm|avi)\b", path.name)
    if path.name == Path.home().name or (holds_homes and not is_file):
        return f"{zlib.crc32(str(path).encode()) % 0x10000:04x}..."
    return f"{zlib.crc32(f'{path.parent}/'.encode()) % 0x10000:04x}.../{path.name}"


def _shortened(text: str, paths: re.Pattern[str]) -> str:
    text = _WINDOWS_PATH.sub(lambda found: re.sub(r"\\+", "/", found[0]), text)
    if "/" not in text:
        return text
    text = re.sub(r"(?<=\bfile:)//[\w.-]*(?=/)", "", text)
    for folder, inside, itself in ((Path.cwd(), "", "."), (Path.home(), "~/", "~")):
        # From /home, a relative path would start with a name.
        if folder != folder.parent and folder != Path.home().parent:
            start = rf"(?<![\w.~/]){re.escape(folder.as_posix())}"
            text = re.sub(rf"""{start}/?(?=$|[,:'"])""", itself, text)
            text = re.sub(f"{start}/", inside, text)
    return paths.sub(_hashed, text)


def short_paths_in_value(value: str) -> str:
    """Shorten the paths in a value that the user typed. Such a path runs to the value's end, and may hold spaces."""
    return _shortened(value, _IN_VALUE)


def short_paths_in_message(message: str) -> str:
    return _shortened(message, _IN_TEXT)
