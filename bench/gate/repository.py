"""A revision's files in a folder of their own. Nothing here writes to the repository."""

import hashlib
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from framecost.errors import InputError

_SUBMODULE_MODE, _LINK_MODE = "160000", "120000"
# Git LFS would download, which needs a server and credentials.
_SETTINGS = ["core.sparseCheckout=false", "core.splitIndex=false", "core.fsmonitor=false"]
_SETTINGS += ["filter.lfs.smudge=", "filter.lfs.process=", "filter.lfs.required=false"]
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+oid sha256:([0-9a-f]{64})\s+size (\d+)\s*")
_LONGEST_POINTER = 1024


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


def lacking_large_files(commit: str, pointers: list[str]) -> str:
    return f"This clone has only Git LFS pointers for {', '.join(pointers[:3])}. Run `git lfs fetch origin {commit}`."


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

    def require_shared_history(self, base: str) -> None:
        if not self.line(base, "HEAD"):
            raise InputError(
                f"No history leads from {base[:10]} to HEAD, so there are no commits to search. In a shallow clone, "
                "run `git fetch --unshallow`, or on GitHub Actions set fetch-depth: 0."
            )

    def line(self, base: str, tip: str) -> list[str]:
        """A path of commits to `tip` from the last one that `base` has too. It takes first parents where it can."""
        try:
            start = _git(self.root, "merge-base", base, tip)
        except subprocess.CalledProcessError:
            return []
        listed = _git(self.root, "rev-list", "--parents", "--ancestry-path", f"{start}..{tip}", "--")
        parents = {commit: own for commit, *own in map(str.split, listed.splitlines())}
        path = [self.commit(tip)]
        while path[-1] != start:
            path.append(next(each for each in parents[path[-1]] if each == start or each in parents))
        return path[::-1]

    def parents(self, commit: str) -> list[str]:
        return _git(self.root, "rev-parse", f"{commit}^@").split()

    def distance(self, base: str, commit: str) -> int:
        return int(_git(self.root, "rev-list", "--count", f"{base}..{commit}", "--"))

    def subject(self, commit: str) -> str:
        subject = _git(self.root, "log", "-1", "--no-show-signature", "--encoding=UTF-8", "--format=%s", commit, "--")
        return "".join(letter if letter.isprintable() else " " for letter in subject)

    def export(self, commit: str, target: Path) -> list[str]:
        """Write out a commit with its submodules, and with links to what git ignores here, such as checkpoints.

        Returns the files of Git LFS whose contents this clone lacks, though it has the working tree's.
        """
        target.mkdir(parents=True, exist_ok=True)
        # Not `git worktree`, which registers itself, nor `git archive`, which obeys export-ignore.
        with TemporaryDirectory() as scratch:
            index = Path(scratch, "index")
            plain = [word for setting in _SETTINGS for word in ("-c", setting)]
            try:
                _git(self.root, *plain, "read-tree", commit, index=index)
                _git(self.root, *plain, "checkout-index", "--all", f"--prefix={target}/", index=index)
            except subprocess.CalledProcessError as error:
                raise InputError(
                    f"git cannot read commit {commit[:10]} of {self.root.name}: {_complaint(error)}. Fetch it there."
                ) from None
        pointers = []
        for line in filter(None, _git(self.root, "ls-tree", "-r", "-l", "-z", commit).split("\0")):
            details, _, path = line.partition("\t")
            mode, _, pinned, size = details.split()
            link = target / path
            if mode == _SUBMODULE_MODE and (self.root / path / ".git").exists():
                pointers += [f"{path}/{name}" for name in Repository(self.root / path).export(pinned, target / path)]
            elif mode == _LINK_MODE and link.is_symlink() and (aim := link.readlink()).is_relative_to(self.root):
                link.unlink()
                link.symlink_to(target / aim.relative_to(self.root))
            elif mode.startswith("100") and int(size) < _LONGEST_POINTER and not self._fill_in(link, self.root / path):
                pointers.append(path)
        self._link_ignored(target)
        return pointers

    def _fill_in(self, file: Path, own: Path) -> bool:
        """Replace a Git LFS pointer from the clone's store or the working tree's `own` file. False if that is owed."""
        if not (pointer := _LFS_POINTER.fullmatch(file.read_bytes())):
            return True
        digest, size = pointer[1].decode(), int(pointer[2])
        common = self.root / _git(self.root, "rev-parse", "--git-common-dir")
        store = common / _git(self.root, "config", "--default", "lfs", "--get", "lfs.storage")
        source = store / "objects" / digest[:2] / digest[2:4] / digest
        if not source.is_file() and own.is_file() and own.stat().st_size == size:
            with own.open("rb") as contents:
                source = own if hashlib.file_digest(contents, "sha256").hexdigest() == digest else source
        if source.is_file():
            shutil.copyfile(source, file)
            return True
        return own.is_file() and own.stat().st_size < _LONGEST_POINTER and bool(_LFS_POINTER.match(own.read_bytes()))

    def _link_ignored(self, target: Path) -> None:
        listed = _git(self.root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        for path in map(Path, filter(None, listed.split("\0"))):
            link = target / path
            if "__pycache__" in path.parts or os.path.lexists(link) or target.is_relative_to(self.root / path):
                continue
            # Inside a folder that only the working tree has, the link would make that folder importable.
            if link.parent.is_dir() and link.parent.resolve().is_relative_to(target):
                link.symlink_to(self.root / path)
