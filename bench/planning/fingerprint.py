"""Tell whether a stored record was made by this code, on this machine, in this way."""

import hashlib
import json
import os
import sys
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from socket import gethostname
from typing import Any
from unittest.mock import patch

from framecost.bench.host.machine import describe_machine
from framecost.bench.host.user_code import is_installed, is_users
from framecost.bench.records.case import PRETRAINED, Case
from framecost.bench.records.files import digest_of
from framecost.bench.records.privacy import is_secret, mark, short_value
from framecost.bench.video.folders import files_of
from framecost.models.entry import Entry
from framecost.models.outside.hub import saved_model
from framecost.models.registry import lookup
from framecost.models.weights import files_of as weight_files

_SMALL_BYTES = 10_000_000
# The variables that change the speed or the kernels of torch and its libraries.
_TUNING_VARIABLES = (
    *("OMP_", "GOMP_", "MKL_", "ONEDNN_", "DNNL_", "OPENBLAS_", "ATEN_", "MALLOC_", "LD_PRELOAD"),
    *("PYTORCH_", "CUDNN_", "CUBLAS_", "CUDA_LAUNCH_BLOCKING", "NVIDIA_TF32_OVERRIDE"),
)
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib/")

# For each outside model, the files that its entry's digest covers.
_built_from: dict[str, set[Path]] = {}


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:16]


@cache
def _contents(path: Path, *changed: int) -> str:
    return digest_of(path)


def digest_of_files(paths: Iterable[Path], *, read: bool = True) -> str:
    """A digest of names and contents, which a moved checkout keeps.

    A library's large files, and any that are not `read`, go by their size and by the time of their last change,
    which no copy can set.
    """

    def content(path: Path) -> str:
        stat = path.stat()
        changed = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        if stat.st_size <= _SMALL_BYTES and read:
            return digest_of(path)
        return _contents(path, *changed) if read and not is_installed(path) else str(changed)

    # The order tells a/net.py from b/net.py.
    files = sorted((path for path in set(paths) if path.is_file()), key=lambda path: (is_installed(path), path))
    return _digest(part for path in files for part in (os.fsencode(path.name), content(path).encode()))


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


@cache
def worker_variables() -> set[str]:
    """The environment variables that the user's code has asked for since this was first called. For a worker."""
    names, look_up = set[str](), type(os.environ).__getitem__

    def noting(environment: Any, name: str) -> Any:
        callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        if is_users(Path(next((file for file in callers if not file.startswith("<frozen")), ""))):
            names.add(os.fsdecode(name))
        return look_up(environment, name)

    patch.object(type(os.environ), "__getitem__", noting).start()
    return names


def _variable_digest(name: str) -> str:
    value = os.environ.get(name, "\0")
    return mark(value) if is_secret(name, value) else _digest([os.fsencode(value)])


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
    """The user's files that only running a model draws in, such as an import inside `forward`, and the
    environment variables that it reads, as $NAME.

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

    def describe(self, model: str, files: set[Path], variables: set[str]) -> dict[str, str]:
        def name(file: Path) -> str:
            names = (str(file.relative_to(folder)) for folder in self._folders if file.is_relative_to(folder))
            return next((each for each in names if self._find(each) == file), short_value(str(file)))

        late = sorted(file for file in files - _built_from.get(model, set()) if file.is_file())
        # A cluster gives each job its own.
        asked = {f"${name}": _variable_digest(name) for name in sorted(variables) if not name.startswith("SLURM_")}
        return {name(file): self._digest_of(file) for file in late} | asked

    def unchanged(self, sources: Mapping[str, str]) -> bool:
        def now(name: str) -> str | None:
            if name.startswith("$"):
                return _variable_digest(name[1:])
            return self._digest_of(file) if (file := self._find(name)) else None

        return all(now(name) == digest for name, digest in sources.items())


@cache
def _own_code() -> str:
    """A digest of the harness and our models. Reports and the command line cannot change a measurement."""
    folders = (Path(import_module(f"framecost.{name}").__path__[0]) for name in ("bench", "models"))
    return digest_of_files(path for folder in folders for path in folder.rglob("*.py"))


@cache
def _plugin_code(package: str) -> str:
    return digest_of_files(_files_of(name for name in list(sys.modules) if name.partition(".")[0] == package))


def _pretrained_digest(name: str) -> str:
    """Of a local folder's files, or the hub's commit, which names the folder of its copy."""
    if (folder := Path(name).expanduser()).is_dir():
        return digest_of_files(folder.iterdir())
    config = import_module("huggingface_hub").try_to_load_from_cache(name, "config.json")
    return Path(config).parent.name if isinstance(config, str) else ""


def code_of(case: Case) -> str:
    entry = lookup(case.model)
    plugin = entry.origin == "user" and entry.code is None
    theirs = _plugin_code(entry.builder.__module__.partition(".")[0]) if plugin else entry.code or ""
    path = Path(case.weights or "").expanduser()
    beside = Path(saved).iterdir() if (saved := saved_model(case.model, case.weights)) and path.exists() else ()
    weights = [digest_of_files([*weight_files(path), *beside]).encode()] if case.weights and path.exists() else []
    weights += [_pretrained_digest(case.model.removeprefix("hf:")).encode()] if case.weights == PRETRAINED else []
    return _digest([_own_code().encode(), theirs.encode(), *weights])


@cache
def _this_machine() -> str:
    """What tells this machine from one with the same description. It goes into a hash, and is never stored."""
    identifier = Path("/etc/machine-id")
    return gethostname() + (identifier.read_text() if identifier.exists() else str(uuid.getnode()))


def video_digest(video: str) -> str:
    """A digest of a video by sizes and times alone, since a folder of videos would take long to read."""
    return digest_of_files(files_of(Path(video)), read=False)


def key_of(case: Case, baseline: Case | None, manner: Any, node: str | None = None) -> str:
    """A digest of all that decides a case's record. `manner` is how it is measured; `node` stands for the machine."""
    parts = [(each.model_dump(), code_of(each)) for each in (case, baseline) if each]
    tuning = {name: value for name, value in os.environ.items() if name.startswith(_TUNING_VARIABLES)}
    described = [parts, manner, node or [describe_machine(case.device).model_dump(), _this_machine(), tuning]]
    return _digest([json.dumps(described, sort_keys=True, default=str).encode()])
