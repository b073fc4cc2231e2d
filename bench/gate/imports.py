"""Make a side import its own revision of the repository's code, however that code is installed."""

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

TREES = "FRAMECOST_GATE_TREES"


def _is_harness(module: str) -> bool:
    """Whether a module is the harness, which both sides share. The registry is code under test."""
    return f"{module}.".startswith("framecost.") and not f"{module}.".startswith("framecost.models.")


class NamespacePath(list[str]):
    """A namespace package's folders. importlib.resources knows them by this name in their repr."""

    def __repr__(self) -> str:
        return f"NamespacePath({list(self)})"


@dataclass(frozen=True)
class OwnImports:
    """An import hook. `root` is the working tree, and `tree` is this side's: the same, or the exported base."""

    root: Path
    tree: Path

    @classmethod
    def of_this_side(cls) -> "OwnImports":
        return cls(*map(Path, json.loads(os.environ[TREES])))

    def _in_working_tree(self, path: Path) -> bool:
        in_base = self.tree != self.root and path.is_relative_to(self.tree)
        return path.is_relative_to(self.root) and not in_base and not is_installed(path)

    def _own(self, place: str | Path) -> Path:
        path = Path(place).resolve()
        return self.tree / path.relative_to(self.root) if self._in_working_tree(path) else Path(place)

    @cached_property
    def _copies(self) -> dict[str, Path]:
        """Packages that `pip install .` copied out of the working tree, each with its project's folder."""
        copies: dict[str, Path] = {}
        for installed in distributions():
            origin = json.loads(installed.read_text("direct_url.json") or "{}")
            if not origin.get("url", "").startswith("file:") or origin.get("dir_info", {}).get("editable"):
                continue
            source = Path(url2pathname(urlparse(origin["url"]).path)).resolve()
            if source.is_relative_to(self.root) and (source.is_dir() or source.parent.name == "dist"):
                project = source if source.is_dir() else source.parent.parent
                names = (file.parts[0].removesuffix(".py") for file in installed.files or () if file.suffix == ".py")
                copies |= dict.fromkeys(names, project)
        return copies

    def install(self) -> None:
        # Reading the installed packages imports modules, which must not come back here.
        _ = self._copies
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] == "framecost":
            return None
        if name in self._copies:
            project = self._own(self._copies[name])
            if own := PathFinder.find_spec(name, [str(project / "src"), str(project)]):
                return own
            raise ImportError(f"{name} is an installed copy of this repository. Install it with `pip install -e`")
        if self.tree == self.root:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        usual = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if usual is None:
            return PathFinder.find_spec(name, [str(self._own(entry)) for entry in path or sys.path])
        if usual.has_location and usual.origin and (file := self._own(usual.origin)) != Path(usual.origin):
            if file.is_file():
                return spec_from_file_location(name, file)
            if own := PathFinder.find_spec(name, [str(self._own(entry)) for entry in path or sys.path]):
                return own
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if not usual.has_location and usual.submodule_search_locations:
            usual.submodule_search_locations = NamespacePath(map(str, map(self._own, usual.submodule_search_locations)))
        return usual

    def _refuse_other_checkouts(self, files: Sequence[Path]) -> None:
        """Refuse code from another checkout, as when the package was installed from a second worktree."""
        for file in files:
            home = next((folder for folder in file.parents if (folder / ".git").exists()), self.root)
            ours = file.is_relative_to(self.tree) or home == self.root or home.is_relative_to(self.root)
            twin = not ours and (self.root / file.relative_to(home)).exists()
            if twin and Repository(self.root).is_same_project(Repository(home)):
                raise InputError(
                    f"{file.relative_to(home)} was imported from another checkout of this repository, {home}, so "
                    "both sides would run the same code. Run `pip install -e .` here, or set PYTHONPATH."
                )

    def audit(self) -> dict[str, Any]:
        """How many imported files are this side's, and which come from the working tree on both sides."""
        named = ((name, getattr(module, "__dict__", {}).get("__file__")) for name, module in list(sys.modules.items()))
        found = {name: Path(file) for name, file in named if isinstance(file, str) and not _is_harness(name)}
        found = {name: file.resolve() for name, file in found.items() if file.is_absolute() and not is_installed(file)}
        files = list(found.values())
        self._refuse_other_checkouts([file for name, file in found.items() if not name.startswith("framecost.")])
        shared = [file for file in files if self.tree != self.root and self._in_working_tree(file)]
        for file in shared:
            if self._own(file).resolve() != file:
                raise InputError(
                    f"The base loaded the working tree's {file.relative_to(self.root)}, so the two cannot be compared. "
                    "Import that file by name, or by a path relative to __file__."
                )
        return {
            "own": sum(file.is_relative_to(self.tree) for file in files),
            "files": [str(file) for file in files if file.is_relative_to(self.tree)],
            "shared": [str(file.relative_to(self.root)) for file in shared],
        }
