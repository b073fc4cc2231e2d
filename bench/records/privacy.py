"""Keep local paths, secrets and lines of source out of records, which people commit and share.

A secret is recognised by its name or its form, and a mark takes its place. A mark still tells two secrets apart.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any

_MARK = re.compile(r"hidden-[0-9a-f]{4}")
# Names are compared as lower-case words that are joined by underscores.
_PASSWORD = re.compile(
    r"(.*_)?(\w*passwords?|passwd|pwd?|passphrase|\w*secrets?|credentials?|authorization|cookies?|bearer|"
    r"(api|access|secret|private|account|licen[sc]e|subscription)_?keys?)(_(?!(len|length|size|dim|file|path)$).*)?"
)
# These also name parts of models, as in pool_token=cls and feature_key=pooler_output.
_TOKEN = re.compile(r"(.*_)?(\w*tokens?|auth|signature|sig|sas|pat|jwt|pass|keys?)(_.*)?")
_SURE_TOKEN = re.compile(r"((.*_)?(hf|hub|api|access|auth|refresh|session|bot|git\w*|wandb)_?)?tokens?|auth")
_WORDS = re.compile(r"([A-Za-z][a-z]{1,14}\d{0,3}|\d{1,3}[a-z]?|[a-z])([_.-]([A-Za-z]?[a-z]{0,14}\d{0,3}[a-z]?))*")
_PUBLIC_DIGEST = re.compile(r"(.*_)?(revision|rev|commit|sha\d*|md5|hash|checksum|digest)")
_SHORTEST_TOKEN = 6

_KNOWN_FORMS = re.compile(
    r"(?<![\w-])(?:hf_[A-Za-z0-9]{20,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|AIza)[\w-]{20,}|"
    r"A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{10,}\.[\w.-]+)|(?<=\bBearer )[\w.~+/=-]{8,}|"
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
)
_USER_OF_URL = re.compile(r"(?<=://)([^/\s:]+:(?!\d+/)\S+|[^/\s]+)@")
_PATH_OF_HOOK = re.compile(r"""(\w://(hooks?\.[^/\s]+|[^\s?]*?/webhook\w*)/)([^\s'"`]*[^\s'"`.,:)])""")
_QUERY_OF_URL = re.compile(r"""(\w://[^\s?#'"`]*[?#]|/[^\s?'"`]*\?(?=[\w-]+=))([^\s'"`]*[^\s'"`.,:)])""")
_NAMED = re.compile(
    r"""(?<![\w-])(--)?(?P<name>[A-Za-z][\w-]*)(["']?\s*=\s*|["']:\s*|(?P<in_prose>:\s+|(?(1) |(?!))))"""
    r"""(?=(?P<value>"[^"]*"|'[^']*'|[^\s,'"`)\]}]*[\w=]))"""
)
_LONG_RUN = re.compile(r"[A-Za-z0-9]{24,}")
# In a random text, at least two characters in five start a new word or number. In a name, under one in four do.
_WORDS_IN_RANDOM_TEXT = 0.3


def mark(secret: str) -> str:
    """So short a digest fits one in 65,536 of all texts, so it does not give the secret away."""
    if _MARK.fullmatch(secret):
        return secret
    return f"hidden-{hashlib.sha256(secret.encode(errors='replace')).hexdigest()[:4]}"


@lru_cache(maxsize=1024)
def _words(name: str) -> str:
    return "_".join(re.findall(r"[A-Z]+(?![a-z])\d*|[A-Za-z][a-z\d]*", name)).lower()


def is_secret(name: str, value: Any) -> bool:
    """Whether the name says that the value is a secret."""
    if isinstance(value, bool) or not isinstance(value, str | int) or value in ("", "None", "none", "true", "false"):
        return False
    if _PASSWORD.fullmatch(name := _words(name)):
        # A point-wise convolution is `pw` too.
        return not (re.search(r"(^|_)pw(_|$)", name) and (isinstance(value, int) or _WORDS.fullmatch(value)))
    if not isinstance(value, str) or len(value) < _SHORTEST_TOKEN or re.fullmatch(r"<.*|\[\w*\]|[\d.e-]+", value):
        return False
    return bool(_SURE_TOKEN.fullmatch(name) or (_TOKEN.fullmatch(name) and not _WORDS.fullmatch(value)))


def hidden_in(text: str) -> str:
    """Any text without tokens of known forms, a URL's user and query, and values that are named as secrets."""
    if len(text) < _SHORTEST_TOKEN:
        return text
    text = _QUERY_OF_URL.sub(lambda found: found[1] + mark(found[2]), _USER_OF_URL.sub("", text))
    text = _PATH_OF_HOOK.sub(lambda found: found[1] + mark(found[3]), text)
    text = _KNOWN_FORMS.sub(lambda found: mark(found[0]), text)
    for found in reversed(list(_NAMED.finditer(text))):
        value = found["value"].strip("'\"")
        is_prose = found["in_prose"] and (_WORDS.fullmatch(value) or re.fullmatch(r"[A-Z_]+|-.*", value))
        if is_secret(found["name"], value) and not is_prose:
            text = text[: found.end()] + text[found.end() :].replace(value, mark(value), 1)
    return text


def _random_runs(name: str, value: str) -> list[str]:
    runs = [] if _PUBLIC_DIGEST.fullmatch(_words(name)) else _LONG_RUN.findall(value)
    runs = [run for run in runs if 2 * sum(map(len, re.findall(r"[A-Z][a-z]{3,}", run))) < len(run)]
    return [run for run in runs if len(re.findall(r"\d+|[A-Z]+[a-z]*|[a-z]+", run)) > _WORDS_IN_RANDOM_TEXT * len(run)]


def hidden_options(value: Any, found: set[str], name: str = "") -> Any:
    """A model's options without their secrets, which are added to those that were `found` before."""
    if isinstance(value, dict):
        inherited = name if _PASSWORD.fullmatch(_words(name)) else ""
        return {key: hidden_options(item, found, inherited or str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hidden_options(item, found, name) for item in value]
    if is_secret(name, value) or (isinstance(value, str) and value in found):
        found.add(str(value))
        return mark(str(value))
    if not isinstance(value, str):
        return value
    value = hidden_in(value)
    for run in _random_runs(name, value):
        found.add(run)
        value = value.replace(run, mark(run))
    return value


def hidden_in_word(word: str, before: str) -> str:
    """One word of a command. That after --set may give an option several values."""
    flag = "--set=" if word.startswith("--set=") else ""
    name, equals, text = word.removeprefix(flag).partition("=")
    if not (equals and (flag or before == "--set")):
        return word
    if is_secret(name, whole := text.strip('"')):
        return f"{flag}{name}={mark(whole)}"
    values = re.sub(r'[^,"]+', lambda value: hidden_options(value[0], set(), name), hidden_in(text))
    return f"{flag}{name}={values}"


def secrets_in_environment() -> set[str]:
    """The secrets among the environment's variables, which an option's default or a message may repeat."""
    return {value for name, value in os.environ.items() if name not in ("PWD", "OLDPWD") and is_secret(name, value)}


# The fields that hold what the user typed, where a path runs to the end of the value whatever it contains.
_TYPED = ("model", "baseline", "backbone", "video", "weights", "export_folder", "options", "default_options")
# The fields that may repeat any text.
_MESSAGES = ("error", "notes", "doubts", "gate", "run", "summary", "evaluation", "tried")
_SOURCE_LINE = re.compile(r"([^\s/]+, line \d+), `([^`]*)`(?=: )")
_SHORTEST_REPEATED = 6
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
    # A file's name need not be UTF-8, and JSON must be.
    text = hidden_in(text.encode(errors="replace").decode())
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
    return [short_value(hidden_in_word(word, before)) for before, word in pairwise(["", *words])]


def source_line_in(message: str) -> str | None:
    found = _SOURCE_LINE.search(message)
    return found and f"{found[1]}: {found[2]}"


def without_private(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A record's fields with every path shortened and every secret hidden, in messages as well."""
    secrets = secrets_in_environment()
    options = {name: hidden_options(fields.get(name), secrets) for name in ("options", "default_options")}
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
            message = message.replace(secret, mark(secret)) if len(secret) >= _SHORTEST_REPEATED else message
        return shorten(_SOURCE_LINE.sub(r"\1", message))

    return {name: _map_texts(redact if name in _MESSAGES else shorten, value) for name, value in fields.items()}
