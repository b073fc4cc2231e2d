"""Tell whether a stored record was made by this code, on this machine, in this way."""

import hashlib
import json
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from socket import gethostname
from typing import Any

from framecost.bench.host.machine import describe_machine
from framecost.bench.host.user_files import is_installed, is_users
from framecost.bench.records.case import PRETRAINED, Case
from framecost.bench.records.privacy import short_value
from framecost.bench.video.folders import files_of
from framecost.models.entry import Entry
from framecost.models.registry import lookup

_LARGEST_HASHED_BYTES = 10_000_000
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib/")

# For each outside model, the files that its entry's digest covers.
_built_from: dict[str, set[Path]] = {}


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:16]


def digest_of_files(paths: Iterable[Path], largest_read: int = _LARGEST_HASHED_BYTES) -> str:
    """A digest of names and contents, which a moved checkout keeps. Large files go by their size and time."""

    def content(path: Path) -> bytes:
        stat = path.stat()
        return f"{stat.st_size} {stat.st_mtime}".encode() if stat.st_size > largest_read else path.read_bytes()

    # The order tells a/net.py from b/net.py.
    files = sorted((path for path in set(paths) if path.is_file()), key=lambda path: (is_installed(path), path))
    return _digest(part for path in files for part in (os.fsencode(path.name), content(path)))


def _start_watching() -> Callable[[], set[Path]]:
    """Returns a function that lists the modules imported and the user's files read since. It cannot be stopped."""
    known, opened = set(sys.modules), set()

    def note(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(args[0], str | os.PathLike) and "r" in (args[1] or ""):
            opened.add(args[0])

    def used() -> set[Path]:
        read = (Path(name).absolute() for name in list(opened) if not str(name).startswith(_SYSTEM_FOLDERS))
        return {path for path in read if is_users(path) and path.suffix != ".pyc"} | _files_of(set(sys.modules) - known)

    sys.addaudithook(note)
    return used


# One watch for the life of a worker, since a module is imported only by the first job that needs it.
worker_files = cache(_start_watching)


@contextmanager
def files_used() -> Iterator[set[Path]]:
    """Collect the modules that get imported and the user's files that get read. For a short-lived worker."""
    files, used = set[Path](), _start_watching()
    try:
        yield files
    finally:
        files |= used()


def _files_of(modules: Iterable[str]) -> set[Path]:
    files = (getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in modules)
    return {Path(file) for file in files if isinstance(file, str)}


def with_code(entry: Entry, files: set[Path]) -> Entry:
    """The outside entry with a digest of the files that importing and building it used."""
    _built_from[entry.name] = files
    return replace(entry, code=digest_of_files(files))


class Sources:
    """The user's files that only running a model draws in, such as an import inside `forward`.

    A key cannot cover them, as they are not known beforehand. So a record names them, relative to the first folder
    here that holds them, with their digests. One that lies elsewhere cannot be found again, and counts as changed.
    """

    def __init__(self, models: Iterable[str]) -> None:
        code = (file for model in set(models) for file in _built_from.get(model, ()) if file.suffix == ".py")
        searched = [*(file.parent for file in code), *(Path(entry).absolute() for entry in sys.path)]
        folders = [Path.cwd(), *sorted(filter(is_users, set(searched))), Path.home()]
        self._folders = [folder for folder in folders if folder not in Path.home().parents]
        self._digest_of = cache(lambda file: digest_of_files([file]))

    def _find(self, name: str) -> Path | None:
        return next((folder / name for folder in self._folders if (folder / name).is_file()), None)

    def describe(self, model: str, files: set[Path]) -> dict[str, str]:
        def name(file: Path) -> str:
            names = (str(file.relative_to(folder)) for folder in self._folders if file.is_relative_to(folder))
            return next((each for each in names if self._find(each) == file), short_value(str(file)))

        late = sorted(file for file in files - _built_from.get(model, set()) if file.is_file())
        return {name(file): self._digest_of(file) for file in late}

    def unchanged(self, sources: Mapping[str, str]) -> bool:
        return all((file := self._find(name)) and self._digest_of(file) == digest for name, digest in sources.items())


@cache
def _own_code() -> str:
    """A digest of the harness and our models. Reports and the command line cannot change a measurement."""
    folders = (Path(import_module(f"framecost.{name}").__path__[0]) for name in ("bench", "models"))
    return digest_of_files(path for folder in folders for path in folder.rglob("*.py"))


@cache
def _plugin_code(package: str) -> str:
    return digest_of_files(_files_of(name for name in list(sys.modules) if name.partition(".")[0] == package))


@cache
def _weights_digest(path: Path, changed_at: int) -> str:
    return digest_of_files([path])


def _pretrained_digest(name: str) -> str:
    """Of a local folder's files, or the hub's commit, which names the folder of its copy."""
    if (folder := Path(name).expanduser()).is_dir():
        return _digest(
            _weights_digest(f, f.stat().st_mtime_ns).encode() for f in sorted(folder.iterdir()) if f.is_file()
        )
    config = import_module("huggingface_hub").try_to_load_from_cache(name, "config.json")
    return Path(config).parent.name if isinstance(config, str) else ""


def code_of(case: Case) -> str:
    entry = lookup(case.model)
    plugin = entry.origin == "user" and entry.code is None
    theirs = _plugin_code(entry.builder.__module__.partition(".")[0]) if plugin else entry.code or ""
    weights = (
        [_weights_digest(path, path.stat().st_mtime_ns).encode()]
        if (path := Path(case.weights or "").expanduser()).is_file()
        else []
    )
    weights += [_pretrained_digest(case.model.removeprefix("hf:")).encode()] if case.weights == PRETRAINED else []
    return _digest([_own_code().encode(), theirs.encode(), *weights])


@cache
def _this_machine() -> str:
    """What tells this machine from one with the same description. It goes into a hash, and is never stored."""
    identifier = Path("/etc/machine-id")
    return gethostname() + (identifier.read_text() if identifier.exists() else str(uuid.getnode()))


def video_digest(video: str) -> str:
    """A digest of a video by sizes and times alone, since a folder of videos would take long to read."""
    return digest_of_files(files_of(Path(video)), largest_read=0)


def key_of(case: Case, baseline: Case | None, manner: Any, node: str | None = None) -> str:
    """A digest of all that decides a case's record. `manner` is how it is measured; `node` stands for the machine."""
    parts = [(each.model_dump(), code_of(each)) for each in (case, baseline) if each]
    described = [parts, manner, node or [describe_machine(case.device).model_dump(), _this_machine()]]
    return _digest([json.dumps(described, sort_keys=True, default=str).encode()])
