"""Expand the ~ that starts a path."""

import os
from pathlib import Path

from framecost.errors import InputError


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Replace ~ or ~USER with the home folder. As in a shell, a file whose own name starts with ~ keeps that name."""
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111  Path.expanduser raises for an unknown user.
    if len(expanded.parts) > 1:
        first = expanded.parts[0]
        if first.startswith("~") and not Path(first).exists():
            raise InputError(
                f"{path} starts with {first}, which is no user's home folder. For your own, start with ~/."
            )
    return expanded
