"""Tell whether a stored record was made by this code, on this machine, in this way."""

import hashlib
import json
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from socket import gethostname
from typing import Any

from framecost.bench.host.machine import describe_machine
from framecost.bench.host.user_files import is_users
from framecost.bench.records.case import Case
from framecost.models.registry import lookup

_LARGEST_HASHED_BYTES = 10_000_000


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(part).digest() for part in parts))).hexdigest()[:16]


def digest_of_files(paths: Iterable[Path]) -> str:
    """By content, so that a moved checkout is the same code. Checkpoints go by size and time."""

    def content(path: Path) -> bytes:
        stat = path.stat()
        return f"{stat.st_size} {stat.st_mtime}".encode() if stat.st_size > _LARGEST_HASHED_BYTES else path.read_bytes()

    return _digest(content(path) for path in set(paths) if path.is_file())


@contextmanager
def files_used() -> Iterator[set[Path]]:
    """Collects the modules that get imported and the user's files that get read. For a short-lived worker."""
    used: set[Path] = set()
    known, opened = set(sys.modules), set()

    def note(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(args[0], str) and "r" in (args[1] or ""):
            opened.add(args[0])

    sys.addaudithook(note)
    try:
        yield used
    finally:
        read = (Path(name).absolute() for name in list(opened) if not name.startswith(("/proc/", "/sys/", "/dev/")))
        used.update(path for path in read if is_users(path) and path.suffix != ".pyc")
        used.update(_files_of(set(sys.modules) - known))


def _files_of(modules: Iterable[str]) -> list[Path]:
    files = (getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in modules)
    return [Path(file) for file in files if isinstance(file, str)]


@cache
def _own_code() -> str:
    """Reports and the command line cannot change a measurement."""
    folders = (Path(import_module(f"framecost.{name}").__path__[0]) for name in ("bench", "models"))
    return digest_of_files(path for folder in folders for path in folder.rglob("*.py"))


@cache
def _plugin_code(package: str) -> str:
    return digest_of_files(_files_of(name for name in list(sys.modules) if name.partition(".")[0] == package))


def code_of(case: Case) -> str:
    entry = lookup(case.model)
    plugin = entry.origin == "user" and entry.code is None
    theirs = _plugin_code(entry.builder.__module__.partition(".")[0]) if plugin else entry.code or ""
    return _digest([_own_code().encode(), theirs.encode()])


@cache
def _this_machine() -> str:
    """Two machines can share a description. This goes into the key's hash, and is never stored."""
    identifier = Path("/etc/machine-id")
    return gethostname() + (identifier.read_text() if identifier.exists() else str(uuid.getnode()))


@cache
def _video_digest(video: str) -> str:
    return digest_of_files(Path(video).iterdir() if Path(video).is_dir() else [Path(video)])


def key_of(case: Case, baseline: Case | None, manner: str, place: str | None = None) -> str:
    """`manner` is the effort, or that only counts were asked for. `place` stands in for this machine."""
    parts = [(each.model_dump(), code_of(each)) for each in (case, baseline) if each]
    parts += [({}, _video_digest(case.video))] if case.video else []
    described = [parts, manner, place or [describe_machine(case.device).model_dump(), _this_machine()]]
    return _digest([json.dumps(described, sort_keys=True, default=str).encode()])
