"""The files that a model from outside is made from, and whether they are still as they were."""

import os
import re
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from framecost.bench.host.user_code import is_users
from framecost.bench.planning.digests import Stamp, digest_of_files, stamp_of
from framecost.bench.records.case import Case
from framecost.bench.records.privacy import short_value
from framecost.errors import InputError
from framecost.home import expand_home
from framecost.models import weights
from framecost.models.entry import Entry
from framecost.models.outside.hub import saved_model

# A file in these folders belongs to the system, and is no source of a model.
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib/")
# A record's `sources` map the names of files to their digests. A model may also depend on environment variables. So a
# key with this prefix, such as $net.py, has a digest of the variables that net.py names.
_VARIABLES_PREFIX = "$"

# For each model from outside, the files that importing and building it used, with their stamps at that time.
# A stamp is a file's size and its times of change, so it differs after every write.
_built_from: dict[str, dict[Path, Stamp | None]] = {}


def files_of_modules(modules: Iterable[str]) -> set[Path]:
    files = (getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in modules)
    return {Path(file) for file in files if isinstance(file, str)}


def _start_watching() -> Callable[[], set[Path]]:
    """Start to note the modules that get imported and the user's files that get read. Return a function to list them.

    The watch lasts as long as the process, since Python cannot remove an audit hook.
    """
    known_modules = set(sys.modules)
    read: set[Path] = set()
    written: set[Path] = set()

    def note(event: str, args: tuple[Any, ...]) -> None:
        # The arguments of the event "open" start with the path and the mode, such as "rb".
        if event == "open" and isinstance(args[0], str | os.PathLike) and args[1]:
            (read if args[1].strip("bt") == "r" else written).add(Path(args[0]).absolute())

    def used() -> set[Path]:
        # A file that the model writes, such as a log or a cache, changes in every run and is no source of the model.
        inputs = (path for path in read - written if not str(path).startswith(_SYSTEM_FOLDERS))
        own_inputs = {path for path in inputs if is_users(path) and path.suffix != ".pyc"}
        return own_inputs | files_of_modules(set(sys.modules) - known_modules)

    sys.addaudithook(note)
    return used


# This starts the watch on its first call, and returns the same listing function on every call. A worker needs one watch
# for its whole life, since a module is imported only by the first job that uses it.
watch_worker_files = cache(_start_watching)


@contextmanager
def files_used() -> Iterator[set[Path]]:
    """Collect the modules that get imported and the user's files that get read. This is for a short-lived worker."""
    files: set[Path] = set()
    used = _start_watching()
    try:
        yield files
    finally:
        files |= used()


def with_code_digest(entry: Entry, files: set[Path]) -> Entry:
    """The entry of a model from outside, with a digest of the files that importing and building it used."""
    _built_from[entry.name] = {file: stamp_of(file) for file in files}
    return replace(entry, code=digest_of_files(files))


def weight_files(case: Case) -> list[Path]:
    """The local files that hold a case's weights, with the rest of the folder if transformers saved the model."""
    if not (case.weights and (path := expand_home(case.weights)).exists()):
        return []
    # This is the folder from which transformers loads the weights, or None for any other model.
    saved = saved_model(case.model, case.weights)
    return [*weights.files_of(path), *(Path(saved).iterdir() if saved else ())]


def _variables_digest(file: Path) -> str | None:
    """A digest of the environment variables that a Python file names in quotes, or None if it reads none."""
    text = file.read_text("utf-8", "replace") if file.suffix == ".py" else ""
    if "environ" not in text and "getenv" not in text:
        return None
    # A cluster gives each job its own values of Slurm's variables.
    names = {name for name in re.findall(r"""["'](\w+)["']""", text) if not name.startswith("SLURM_")}
    values = [(name, os.environ[name]) for name in sorted(names & os.environ.keys())]
    # A value may be a secret, which so short a digest does not give away.
    return f"{zlib.crc32(ascii(values).encode()) % 0x10000:04x}"


def edited_during_run_error(file: Path) -> InputError:
    # `short_value` shortens a path, and hides any secret in it.
    return InputError(
        f"{short_value(str(file))} was saved while its model was being measured, so a row would mix two versions. "
        "Run the same command again, and leave the file alone until it ends."
    )


class Sources:
    """The user's files behind some cases, during one command.

    A row's key, the digest by which a later command recognises it, covers the files that building its model used.
    Other files are known only once the model has run, such as an import inside `forward`. A record lists those as its
    `sources`, each with its digest. Their names are relative to the working folder, a folder of the user's code, or
    home. A file that lies elsewhere cannot be found again, and counts as changed.
    """

    def __init__(self, cases: Collection[Case]) -> None:
        built_from = (_built_from.get(model, {}) for model in {case.model for case in cases})
        stamps = {file: stamp for each in built_from for file, stamp in each.items() if is_users(file)}
        code_folders = {file.parent for file in stamps if file.suffix == ".py"}
        searched = code_folders | set(filter(is_users, (Path(folder).absolute() for folder in sys.path)))
        folders = [Path.cwd(), *sorted(searched), Path.home()]
        # Names in `sources` are relative to these folders. A folder above home, such as /, is not used.
        self._folders = [folder for folder in folders if folder not in Path.home().parents]
        self._digest_of = cache(lambda file: digest_of_files([file]))
        self._variables_digest = cache(_variables_digest)
        self._stamps = stamps
        self._watch(stamps)
        for case in {(case.model, case.weights): case for case in cases}.values():
            self._watch(weight_files(case))

    def _watch(self, files: Iterable[Path]) -> None:
        """Note the stamp of each new file, and cache the digest of any that is not code, for `require_unchanged`."""
        for file in files:
            if self._stamps.setdefault(file, stamp_of(file)) and file.suffix != ".py":
                self._digest_of(file)

    def require_unchanged(self) -> None:
        """Refuse to go on if a file has changed since it was first seen, as later stages would run another model."""
        for file, stamp in self._stamps.items():
            if stamp_of(file) == stamp:
                continue
            # A data file may be rewritten with the same contents, as a cache is, so its digest decides. Any write to
            # code counts, since it may have been edited, imported, and changed back.
            if file.suffix == ".py" or not stamp or digest_of_files([file]) != self._digest_of(file):
                raise edited_during_run_error(file)

    def _find(self, name: str) -> Path | None:
        """The file that a name in `sources` stands for: the first of that name in the folders."""
        return next((folder / name for folder in self._folders if (folder / name).is_file()), None)

    def _name(self, file: Path) -> str:
        """A file's name in `sources`: a relative name that leads back to it, or else its shortened path."""
        names = (str(file.relative_to(folder)) for folder in self._folders if file.is_relative_to(folder))
        return next((name for name in names if self._find(name) == file), short_value(str(file)))

    def describe(self, model: str, files: set[Path]) -> dict[str, str]:
        """The `sources` of a record whose model has used these files, which are watched from now on."""
        built_from = set(filter(is_users, _built_from.get(model, ())))
        late_files = sorted(file for file in files - built_from if file.is_file())
        self._watch(late_files)
        sources = {self._name(file): self._digest_of(file) for file in late_files}
        for file in (*sorted(built_from), *late_files):
            if file.is_file() and (digest := self._variables_digest(file)):
                sources[_VARIABLES_PREFIX + self._name(file)] = digest
        return sources

    def are_unchanged(self, sources: Mapping[str, str]) -> bool:
        """Whether a stored record's `sources` still have their digests."""

        def digest_now(name: str) -> str | None:
            if (file := self._find(name.removeprefix(_VARIABLES_PREFIX))) is None:
                return None
            return self._variables_digest(file) if name.startswith(_VARIABLES_PREFIX) else self._digest_of(file)

        return all(digest_now(name) == digest for name, digest in sources.items())
