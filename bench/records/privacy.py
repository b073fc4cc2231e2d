"""Keep local paths, secrets and lines of source out of records, which people commit and share."""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any

from framecost.bench.records import credentials

# The fields that hold what the user typed, where a path runs to the end of the value whatever it contains.
_TYPED = ("model", "baseline", "backbone", "video", "weights", "options", "default_options")
# The fields that may repeat any text.
_MESSAGES = ("error", "notes", "doubts", "gate", "run", "summary", "evaluation")
_SOURCE_LINE = re.compile(r"([^\s/]+, line \d+), `([^`]*)`(?=: )")
_SHORTEST_REPEATED = 6
_HOLDS_HOMES = re.compile(r"homes?\d*|u|users?|people|scratch|work", re.IGNORECASE)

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
    # A file's name need not be UTF-8, and JSON must be.
    text = credentials.hidden_in(text.encode(errors="replace").decode())
    if "/" not in text:
        return text
    text = re.sub(r"(?<=\bfile:)//[\w.-]*(?=/)", "", text)
    for folder, inside, itself in ((Path.cwd(), "", "."), (Path.home(), "~/", "~")):
        # From /home, a relative path would start with a name.
        if folder != folder.parent and folder != Path.home().parent:
            start = rf"(?<![\w.~/]){re.escape(str(folder))}"
            text = re.sub(rf"""{start}/?(?=$|[,:'"])""", itself, text)
            text = re.sub(f"{start}/", inside, text)
    return paths.sub(_hashed, text)


def short_value(value: str) -> str:
    """One value or word of a command, with its paths relative to the working folder or to home, or else hashed."""
    return _shortened(value, _IN_VALUE)


def _map_texts(convert: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_texts(convert, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(convert, item) for item in value]
    return convert(value) if isinstance(value, str) else value


def short_command(words: Sequence[str]) -> list[str]:
    """A command's words without paths and secrets."""
    return [short_value(credentials.hidden_in_word(word, before)) for before, word in pairwise(["", *words])]


def source_line_in(message: str) -> str | None:
    found = _SOURCE_LINE.search(message)
    return found and f"{found[1]}: {found[2]}"


def without_private(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A record's fields with every path shortened and every secret hidden, in messages as well."""
    secrets = credentials.in_environment()
    options = {name: credentials.hidden_options(fields.get(name), secrets) for name in ("options", "default_options")}
    fields = {name: options.get(name, value) for name, value in fields.items()}
    typed: dict[str, str] = {}
    _map_texts(lambda value: typed.setdefault(value, short_value(value)), [fields.get(name) for name in _TYPED])
    paths = sorted((value for value, short in typed.items() if value != short), key=len, reverse=True)

    def shorten(text: str) -> str:
        for path in paths:
            text = re.sub(rf"(?<![\w.~/]){re.escape(path)}(?![\w-])", lambda found: typed[found[0]], text)
        return _shortened(text, _IN_TEXT)

    def redact(message: str) -> str:
        for secret in sorted(secrets, key=len, reverse=True):
            message = (
                message.replace(secret, credentials.mark(secret)) if len(secret) >= _SHORTEST_REPEATED else message
            )
        return shorten(_SOURCE_LINE.sub(r"\1", message))

    return {name: _map_texts(redact if name in _MESSAGES else shorten, value) for name, value in fields.items()}
