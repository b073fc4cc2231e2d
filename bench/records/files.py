"""Write files for the user. `OwnFiles` replaces or removes only those that framecost wrote and nobody changed."""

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

# The ledger is a file in each output folder that lists what framecost wrote there, as lines of "DIGEST NAME". The
# digest is a hash of the contents. If a file no longer has its digest, the user has changed it.
LEDGER = ".framecost-files"
# What is to be written: the bytes, or a file that holds them.
Content = bytes | Path


def _opened(content: Content) -> BinaryIO:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def digest_of(content: Content) -> str:
    """The first 16 hexadecimal digits of the contents' SHA-256 hash."""
    with _opened(content) as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), "sha256").hexdigest()[:16]


def _copy_permissions(source: Path, copy: Path) -> None:
    status = source.stat()
    # Only root may change a file's owner. The group is set first, in a call of its own, so that it is copied even if
    # the owner cannot be. Some file systems have neither owners nor modes, and Windows has no chown.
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
    temporary = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with _opened(content) as source, temporary.open("xb") as file:
            if target.exists():
                _copy_permissions(target, temporary)
            shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)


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
    """A file's name without the number that `OwnFiles.write` may have added: report.md for report.2.md."""
    return re.sub(r"\.\d+(?=\.\w+$)", "", name)


class OwnFiles:
    """The files that framecost wrote in a folder, named by their paths within it. The folder's ledger lists them.

    A file of the user's is never overwritten. Each time that one is in the way of a new file, a message for the user is
    added to `kept`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._ledger = folder / LEDGER
        self.kept = list[str]()
        lines = self._ledger.read_text("utf-8", "replace").splitlines() if self._ledger.is_file() else []
        # The digest and the name of each file that the ledger lists.
        self._written: set[tuple[str, str]] = set()
        for line in lines:
            digest, _, name = line.partition(" ")
            # A ledger may have come with someone else's results, so it must not name files outside the folder.
            # Only NAME and SUBFOLDER/NAME are accepted.
            if re.fullmatch(r"(\w[^/]*/)?[^/]+", name):
                self._written.add((digest, name))

    def _digest_now(self, name: str) -> str | None:
        """The digest of a file's present contents, or None if it is missing, unreadable or a link."""
        with suppress(OSError):
            file = self.folder / name
            if file.is_file() and not file.is_symlink():
                return digest_of(file)
        return None

    def matching(self, pattern: str) -> list[str]:
        """framecost's unchanged files whose names, without any added number, match a regular expression."""
        names = sorted({name for _, name in self._written if re.fullmatch(pattern, unnumbered(name))})
        return [name for name in names if (self._digest_now(name), name) in self._written]

    def write(self, wanted_name: str, content: Content) -> str:
        """Write a file, and return its name. If the user's file has that name, ours is numbered: report.2.md."""
        path = PurePosixPath(wanted_name)
        digest = digest_of(content)
        earlier = self.matching(re.escape(wanted_name))
        numbered = (str(path.with_suffix(f".{number}{path.suffix}")) for number in itertools.count(2))
        for name in itertools.chain([wanted_name], numbered):
            # A name can be used if it is framecost's own, or free, or if its file already has these contents.
            if name in earlier or not os.path.lexists(self.folder / name) or self._digest_now(name) == digest:
                break
        if name != wanted_name:
            self.kept.append(f"{self.folder / wanted_name} is yours or was edited, so it stays. The new one is {name}.")
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        # If the ledger is a symlink, appending would change the file that it points at. So a plain file replaces it.
        if self._ledger.is_symlink():
            self._write_ledger()
        # The file is listed before it is written, so that it is known as ours even if this process is killed.
        append_to_file(self._ledger, f"{digest} {name}\n".encode())
        replace_file(self.folder / name, content)
        self._written = {entry for entry in self._written if entry[1] != name} | {(digest, name)}
        self.remove(set(earlier) - {name})
        return name

    def remove(self, names: Iterable[str]) -> None:
        """Remove those of the named files that framecost wrote, and that are unchanged."""
        for name in names:
            digest = self._digest_now(name)
            if digest is not None and (digest, name) in self._written:
                (self.folder / name).unlink()
                self._written.remove((digest, name))
        if self._ledger.exists():
            self._write_ledger()

    def _write_ledger(self) -> None:
        # A ledger that is a symlink may have come with someone else's results, and may point at any file of the
        # user's. The link is removed, so that the file that it points at is not overwritten.
        if self._ledger.is_symlink():
            self._ledger.unlink()
        by_name = sorted((name, digest) for digest, name in self._written)
        replace_file(self._ledger, "".join(f"{digest} {name}\n" for name, digest in by_name).encode())
