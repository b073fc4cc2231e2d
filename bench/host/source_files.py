"""Say which source files hold a model's code, and name them as records do."""

from functools import cache
from pathlib import Path

from framecost.bench.host.user_code import is_users_file, package_folder

# Code in these packages is not the model's, so no cost is ever put down to a line of it.
LIBRARY_PREFIXES = ("torch.", "einops.", "framecost.bench.", "importlib.", "contextlib.", "functools.")


@cache
def short_path(file: str) -> str:
    """Make a path relative, as records hold no absolute path: to the working folder, or to a library's location."""
    path = Path(file)
    if "site-packages" in path.parts:
        return Path(*path.parts[path.parts.index("site-packages") + 1 :]).as_posix()
    root = Path.cwd() if is_users_file(file) else package_folder().parent
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name
