"""A revision's files in a folder of their own. Nothing here writes to the repository."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from framecost.errors import InputError

_SUBMODULE_MODE, _LINK_MODE = "160000", "120000"


def _git(folder: Path, *words: str, index: Path | None = None) -> str:
    # A commit hook points these at the commit in progress.
    environment = {k: v for k, v in os.environ.items() if k not in ("GIT_INDEX_FILE", "GIT_DIR", "GIT_WORK_TREE")}
    environment |= {"GIT_INDEX_FILE": str(index)} if index else {}
    try:
        done = subprocess.run(["git", *words], cwd=folder, env=environment, capture_output=True, check=True)
    except FileNotFoundError:
        raise InputError("The gate needs git, which is not on the PATH. Install it.") from None
    return os.fsdecode(done.stdout).removesuffix("\n")


def _complaint(error: subprocess.CalledProcessError) -> str:
    return " ".join(os.fsdecode(error.stderr).split())


@dataclass(frozen=True)
class Repository:
    root: Path

    @classmethod
    def around(cls, folder: Path) -> "Repository":
        try:
            return cls(Path(_git(folder, "rev-parse", "--show-toplevel")).resolve())
        except subprocess.CalledProcessError as error:
            raise InputError(
                "The gate compares git revisions, and this folder is in no git repository that it can use. "
                f"Run it inside your clone, or `git init` and commit first. git says: {_complaint(error)}"
            ) from None

    def commit(self, revision: str) -> str:
        try:
            named = _git(self.root, "rev-parse", "--verify", "--end-of-options", revision)
            return _git(self.root, "rev-parse", "--verify", f"{named}^{{commit}}")
        except subprocess.CalledProcessError:
            pass
        if _git(self.root, "rev-parse", "--is-shallow-repository") == "true":
            raise InputError(
                f"This is a shallow clone, and it lacks {revision}. Run `git fetch --unshallow`, or "
                "`git fetch origin BRANCH` and then use --base FETCH_HEAD. On GitHub Actions, set fetch-depth: 0."
            )
        remote = _git(self.root, "for-each-ref", "--format=%(refname:short)", f"refs/remotes/*/{revision}").split()
        advice = f"Use --base {remote[0]}." if remote else "Name one that `git log --all` shows, or `git fetch` it."
        raise InputError(f"This repository has no commit, branch or tag {revision!r}. {advice}")

    def is_same_project(self, other: "Repository") -> bool:
        try:
            ours, theirs = (_git(each.root, "rev-list", "--max-parents=0", "HEAD").split() for each in (self, other))
        except subprocess.CalledProcessError:
            return False
        return not set(ours).isdisjoint(theirs)

    def export(self, commit: str, target: Path) -> None:
        """Write out a commit with its submodules, and with links to what git ignores here, such as checkpoints."""
        target.mkdir(parents=True, exist_ok=True)
        # Not `git worktree`, which registers itself, nor `git archive`, which obeys export-ignore.
        with TemporaryDirectory() as scratch:
            index = Path(scratch, "index")
            plain = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false", "-c", "core.fsmonitor=false")
            try:
                _git(self.root, *plain, "read-tree", commit, index=index)
                _git(self.root, *plain, "checkout-index", "--all", f"--prefix={target}/", index=index)
            except subprocess.CalledProcessError as error:
                raise InputError(
                    f"git cannot read commit {commit[:10]} of {self.root.name}: {_complaint(error)}. Fetch it there."
                ) from None
        for line in filter(None, _git(self.root, "ls-tree", "-r", "-z", commit).split("\0")):
            details, _, path = line.partition("\t")
            mode, _, pinned = details.split()
            link = target / path
            if mode == _SUBMODULE_MODE and (self.root / path / ".git").exists():
                Repository(self.root / path).export(pinned, target / path)
            elif mode == _LINK_MODE and link.is_symlink() and (aim := link.readlink()).is_relative_to(self.root):
                link.unlink()
                link.symlink_to(target / aim.relative_to(self.root))
        self._link_ignored(target)

    def _link_ignored(self, target: Path) -> None:
        listed = _git(self.root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        for path in map(Path, filter(None, listed.split("\0"))):
            link = target / path
            if "__pycache__" in path.parts or os.path.lexists(link) or target.is_relative_to(self.root / path):
                continue
            # Inside a folder that only the working tree has, the link would make that folder importable.
            if link.parent.is_dir() and link.parent.resolve().is_relative_to(target):
                link.symlink_to(self.root / path)
