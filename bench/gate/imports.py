"""Make each of the gate's two sides import its own revision of the repository, however that code is installed.

An editable install or PYTHONPATH points at the working tree, so without this hook the base would import that too.
"""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import distributions
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from framecost.bench.gate.repository import Repository
from framecost.bench.host.user_code import is_installed
from framecost.errors import InputError

# The environment variable that gives a side's processes `root` and `tree` of `SideImportHook`, as a JSON list.
TREES_VARIABLE = "FRAMECOST_GATE_TREES"


def _is_harness(module: str) -> bool:
    """Whether a module is part of the harness, which both sides share.

    That is all of framecost except its `models` package, which is code under test when the repository is framecost's
    own. The hook does not redirect `models`, as each side is started with a symbolic link to its own copy.
    """
    return f"{module}.".startswith("framecost.") and not f"{module}.".startswith("framecost.models.")


class NamespacePath(list[str]):
    """A namespace package's folders. importlib.resources accepts them only if their repr contains "NamespacePath"."""

    def __repr__(self) -> str:
        return f"NamespacePath({list(self)})"


@dataclass(frozen=True)
class SideImportHook:
    """An import hook that redirects imports from the working tree to this side's files.

    `root` is the working tree. `tree` holds this side's files: it is `root` itself, or a copy of the base revision.
    """

    root: Path
    tree: Path

    @classmethod
    def of_this_side(cls) -> "SideImportHook":
        return cls(*map(Path, json.loads(os.environ[TREES_VARIABLE])))

    def _in_working_tree(self, path: Path) -> bool:
        """Whether a path is the working tree's source. The base's copy or an environment in that tree is not."""
        in_base = self.tree != self.root and path.is_relative_to(self.tree)
        return path.is_relative_to(self.root) and not in_base and not is_installed(path)

    def _on_this_side(self, place: str | Path) -> Path:
        """This side's counterpart of a path in the working tree. Any other path is returned as it is."""
        path = Path(place).resolve()
        return self.tree / path.relative_to(self.root) if self._in_working_tree(path) else Path(place)

    @cached_property
    def _installed_copies(self) -> dict[str, Path]:
        """Packages that `pip install .` copied out of the working tree, each with its project's folder."""
        copies: dict[str, Path] = {}
        for installed in distributions():
            # pip records in direct_url.json where a package came from, if that was not an index.
            origin = json.loads(installed.read_text("direct_url.json") or "{}")
            if not origin.get("url", "").startswith("file:") or origin.get("dir_info", {}).get("editable"):
                continue
            source = Path(url2pathname(urlparse(origin["url"]).path)).resolve()
            # The package was installed from a project's folder, or from an archive in that project's dist/.
            if source.is_relative_to(self.root) and (source.is_dir() or source.parent.name == "dist"):
                project = source if source.is_dir() else source.parent.parent
                names = (file.parts[0].removesuffix(".py") for file in installed.files or () if file.suffix == ".py")
                copies |= dict.fromkeys(names, project)
        return copies

    def install(self) -> None:
        # Listing the installed packages imports modules, which inside the hook would recurse. So they are listed first.
        _ = self._installed_copies
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        """Find a module in this side's files, for Python's import system. None leaves it to the other finders."""
        if name.partition(".")[0] == "framecost":
            return None
        if name in self._installed_copies:
            project = self._on_this_side(self._installed_copies[name])
            spec = PathFinder.find_spec(name, [str(project / "src"), str(project)])
            if spec is None:
                raise ImportError(f"{name} is an installed copy of this repository. Install it with `pip install -e`")
            return spec
        if self.tree == self.root:
            return None

        default_spec = self._spec_of_other_finders(name, path, target)
        if default_spec is None:
            # The working tree lacks the module, but the base may still have it.
            return self._search_this_side(name, path)
        if default_spec.has_location and default_spec.origin:
            file = self._on_this_side(default_spec.origin)
            if file == Path(default_spec.origin):
                return default_spec
            if file.is_file():
                return spec_from_file_location(name, file)
            # The base may have the module in another form, such as a file that has since become a package.
            spec = self._search_this_side(name, path)
            if spec is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            return spec
        # A namespace package has no file, only folders.
        if not default_spec.has_location and default_spec.submodule_search_locations:
            folders = [str(self._on_this_side(folder)) for folder in default_spec.submodule_search_locations]
            default_spec.submodule_search_locations = NamespacePath(folders)
        return default_spec

    def _spec_of_other_finders(self, name: str, path: Sequence[str] | None, target: Any) -> ModuleSpec | None:
        """What Python would import without this hook."""
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    return spec
        return None

    def _search_this_side(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """Search this side's counterparts of the folders on the import path."""
        return PathFinder.find_spec(name, [str(self._on_this_side(entry)) for entry in path or sys.path])

    def _refuse_other_checkouts(self, files: Sequence[Path]) -> None:
        """Refuse code from another checkout, as when the package was installed from a second worktree."""
        for file in files:
            checkout = next((folder for folder in file.parents if (folder / ".git").exists()), self.root)
            is_ours = file.is_relative_to(self.tree) or checkout == self.root or checkout.is_relative_to(self.root)
            also_exists_here = not is_ours and (self.root / file.relative_to(checkout)).exists()
            if also_exists_here and Repository(self.root).is_same_project(Repository(checkout)):
                raise InputError(
                    f"{file.relative_to(checkout)} was imported from another checkout of this repository, {checkout}, "
                    "so both sides would run the same code. Run `pip install -e .` here, or set PYTHONPATH."
                )

    def audit(self) -> dict[str, Any]:
        """Check that this side has imported its own revision, and report what it imported.

        "files" lists this side's imported files, and "own" is their number. "shared" lists the working tree's files
        that the base uses too, because its own tree has only symbolic links to them, as it does for code that git
        ignores.
        """
        file_of_module = {}
        for name, module in list(sys.modules.items()):
            # A lazy module may import more when it is asked for an attribute, so its dictionary is read instead.
            location = getattr(module, "__dict__", {}).get("__file__")
            if not isinstance(location, str) or _is_harness(name):
                continue
            if Path(location).is_absolute() and not is_installed(Path(location)):
                file_of_module[name] = Path(location).resolve()
        files = list(file_of_module.values())
        outside_framecost = [file for name, file in file_of_module.items() if not name.startswith("framecost.")]
        self._refuse_other_checkouts(outside_framecost)
        shared = [file for file in files if self.tree != self.root and self._in_working_tree(file)]
        for file in shared:
            if self._on_this_side(file).resolve() != file:
                raise InputError(
                    f"The base loaded the working tree's {file.relative_to(self.root)}, so the two cannot be compared. "
                    "Import that file by name, or by a path relative to __file__."
                )
        return {
            "own": sum(file.is_relative_to(self.tree) for file in files),
            "files": [str(file) for file in files if file.is_relative_to(self.tree)],
            "shared": [str(file.relative_to(self.root)) for file in shared],
        }
