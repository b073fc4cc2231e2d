"""Whose code a file is. Needs no torch."""

import inspect
import sysconfig
from functools import cache
from pathlib import Path

from framecost.errors import InputError


def package_folder() -> Path:
    return Path(inspect.getfile(InputError)).parent


def is_installed(path: Path) -> bool:
    """Whether a file is in the standard library, or in an environment's packages."""
    in_packages = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(in_packages) or path.is_relative_to(sysconfig.get_path("stdlib"))


@cache
def _our_folders() -> list[Path]:
    return [package_folder(), *(link.resolve() for link in package_folder().iterdir() if link.is_symlink())]


def is_users(path: Path) -> bool:
    return path.is_absolute() and not is_installed(path) and not any(map(path.is_relative_to, _our_folders()))
