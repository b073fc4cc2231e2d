"""Short digests of files, which show whether they have changed."""

import hashlib
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from framecost.bench.host.user_code import is_installed
from framecost.bench.records.files import digest_of

# A file of up to this size is cheap enough to read again each time that its digest is needed.
_SMALL_BYTES = 10_000_000
# A file's size, and the times at which its contents and its attributes last changed.
Stamp = tuple[int, int, int]


def digest_of_parts(parts: Iterable[bytes]) -> str:
    """A digest of 16 hexadecimal digits. Each part is hashed by itself first, so that their boundaries count."""
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:16]


def stamp_of(path: Path) -> Stamp | None:
    """A file's stamp, which changes at every write, even of the same contents. A missing file has none."""
    if not path.is_file():
        return None
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@cache
def _digest_of_large_file(path: Path, stamp: Stamp | None) -> str:
    """Read a large file only once, unless it changes. `stamp` is unused, except as a part of the cache's key."""
    return digest_of(path)


def digest_of_files(paths: Iterable[Path], *, read: bool = True) -> str:
    """A digest of the files' names and contents. It stays the same if their checkout is moved.

    A stamp stands in for the contents of an installed library's large files, and of every file if `read` is false.
    """

    def content(path: Path) -> str:
        if read and path.stat().st_size <= _SMALL_BYTES:
            return digest_of(path)
        if read and not is_installed(path):
            return _digest_of_large_file(path, stamp_of(path))
        return str(stamp_of(path))

    # Only a file's name is digested, and not its folder. Files of one name, such as a/net.py and b/net.py, are told
    # apart by their order. Installed files go last, so that the order does not depend on where the checkout lies.
    files = sorted((path for path in set(paths) if path.is_file()), key=lambda path: (is_installed(path), path))
    return digest_of_parts(part for path in files for part in (os.fsencode(path.name), content(path).encode()))
