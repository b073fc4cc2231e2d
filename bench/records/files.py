"""The one place that writes for the user. It replaces or removes only what it wrote and nobody has changed since."""

import hashlib
import io
import itertools
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO, cast

LEDGER = ".framecost-files"
# The contents, or the file that holds them.
Content = bytes | Path


def _opened(content: Content) -> BinaryIO:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def digest_of(content: Content) -> str:
    with _opened(content) as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()[:16]


def _copy_permissions(source: Path, copy: Path) -> None:
    status = source.stat()
    # Only root may give a file away, and some file systems have neither owners nor modes. Windows has no chown.
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(copy, -1, status.st_gid)
            os.chown(copy, status.st_uid, -1)
    with suppress(OSError):
        shutil.copymode(source, copy)


def replace_file(path: Path, content: Content) -> None:
    """Write a file so that it appears whole or not at all, and any earlier contents stay until then.

    An existing file keeps its permissions. If the path is a link, the link stays and its target is replaced.
    """
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with _opened(content) as source, draft.open("xb") as file:
            if target.exists():
                _copy_permissions(target, draft)
            shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def append_to_file(path: Path, data: bytes) -> None:
    """Append so that all of the data reaches the disk, or none."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise


def unnumbered(name: str) -> str:
    """The name that was asked for: report.md for report.2.md."""
    return re.sub(r"\.\d+(?=\.\w+$)", "", name)


class OwnFiles:
    """framecost's files in a folder, by their paths within it. A ledger there lists them with their digests.

    `kept` has a sentence for each file of the user's that stood in the way.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._ledger = folder / LEDGER
        self.kept = list[str]()
        lines = self._ledger.read_text("utf-8", "replace").splitlines() if self._ledger.is_file() else []
        listed = ((digest, name) for digest, _, name in (line.partition(" ") for line in lines))
        # A ledger may have come with someone else's results.
        self._written = {(digest, name) for digest, name in listed if re.fullmatch(r"(\w[^/]*/)?[^/]+", name)}

    def _digest_now(self, name: str) -> str | None:
        with suppress(OSError):
            if (file := self.folder / name).is_file() and not file.is_symlink():
                return digest_of(file)
        return None

    def matching(self, pattern: str) -> list[str]:
        """Its unchanged files that were asked for under a name that matches a regular expression."""
        names = sorted({name for _, name in self._written if re.fullmatch(pattern, unnumbered(name))})
        return [name for name in names if (self._digest_now(name), name) in self._written]

    def write(self, wanted: str, content: Content) -> str:
        """Write a file, and return its name. If the user's file has that name, it gets a number, as in report.2.md."""
        path = PurePosixPath(wanted)
        digest = digest_of(content)
        earlier = self.matching(re.escape(wanted))
        names = itertools.chain([wanted], (str(path.with_suffix(f".{n}{path.suffix}")) for n in itertools.count(2)))
        name = next(
            n for n in names if n in earlier or not os.path.lexists(self.folder / n) or self._digest_now(n) == digest
        )
        if name != wanted:
            self.kept.append(f"{self.folder / wanted} is yours or was edited, so it stays. The new one is {name}.")
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        if self._ledger.is_symlink():
            self._write_ledger()
        # Listed first, so that it is known after a kill.
        append_to_file(self._ledger, f"{digest} {name}\n".encode())
        replace_file(self.folder / name, content)
        self._written = {entry for entry in self._written if entry[1] != name} | {(digest, name)}
        self.remove(set(earlier) - {name})
        return name

    def remove(self, names: Iterable[str]) -> None:
        """Remove those of the files that are its own and unchanged."""
        for name in names:
            if (entry := (self._digest_now(name) or "", name)) in self._written:
                (self.folder / name).unlink()
                self._written.remove(entry)
        if self._ledger.exists():
            self._write_ledger()

    def _write_ledger(self) -> None:
        # A link may have come with someone else's results, and may point at any file of the user's.
        if self._ledger.is_symlink():
            self._ledger.unlink()
        entries = sorted(self._written, key=lambda entry: entry[::-1])
        replace_file(self._ledger, "".join(f"{digest} {name}\n" for digest, name in entries).encode())
