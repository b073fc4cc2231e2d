"""A revision's files in a folder of their own. Nothing here writes to the repository."""

import hashlib
import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from framecost.errors import InputError, quoted, suggest

_SUBMODULE_MODE, _LINK_MODE = "160000", "120000"
# Git LFS would download, which needs a server and credentials.
_SETTINGS = ["core.sparseCheckout=false", "core.splitIndex=false", "core.fsmonitor=false"]
_SETTINGS += ["filter.lfs.smudge=", "filter.lfs.process=", "filter.lfs.required=false"]
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+oid sha256:([0-9a-f]{64})\s+size (\d+)\s*")
_LONGEST_POINTER = 1024
_COPIED_BYTES, _MOST_COPIED_FILES, _CODE = 400_000_000, 1000, (".py", ".pyc", ".so", ".dylib")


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
    return quoted(os.fsdecode(error.stderr))


@dataclass
class Lacking:
    """The parts of a commit that this clone could not write out, though the working tree has its own."""

    large_files: list[str] = field(default_factory=list)
    submodules: list[str] = field(default_factory=list)

    def advice(self, commit: str) -> str:
        said = {
            f"This clone has only Git LFS pointers for {{}}. Run `git lfs fetch origin {commit}`.": self.large_files,
            "This clone lacks its submodule {}. Check that commit out once, with `git submodule update --init`.": (
                self.submodules
            ),
        }
        return " ".join(sentence.format(", ".join(names[:3])) for sentence, names in said.items() if names)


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
        refs = _git(self.root, "for-each-ref", "--format=%(refname:short)").split()
        advice = f"For a branch that is not here, run `git fetch origin {revision}` and use --base FETCH_HEAD."
        if remote := [ref for ref in refs if ref.partition("/")[2] == revision]:
            advice = f"Use --base {remote[0]}."
        elif _git(self.root, "rev-parse", "--is-shallow-repository") == "true":
            # A shallow clone follows one branch, so --unshallow brings no other.
            advice += " This is a shallow clone, so for an earlier commit run `git fetch --unshallow`."
            advice += " On GitHub Actions, set fetch-depth: 0."
        else:
            advice = f"{suggest(revision, refs)} {advice}" if refs else "Commit first, and use --base HEAD."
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

    def export(self, commit: str, target: Path) -> Lacking:
        """Write out a commit with its submodules, and with what git ignores here, such as checkpoints."""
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
        lacking = Lacking()
        for line in filter(None, _git(self.root, "ls-tree", "-r", "-l", "-z", commit).split("\0")):
            details, _, path = line.partition("\t")
            mode, _, pinned, size = details.split()
            link = target / path
            if mode == _SUBMODULE_MODE:
                self._export_submodule(path, pinned, target, lacking)
            elif mode == _LINK_MODE and link.is_symlink() and (aim := link.readlink()).is_relative_to(self.root):
                link.unlink()
                link.symlink_to(target / aim.relative_to(self.root))
            elif mode.startswith("100") and int(size) < _LONGEST_POINTER and not self._fill_in(link, self.root / path):
                lacking.large_files.append(path)
        self._share_ignored(target)
        return lacking

    def _export_submodule(self, path: str, commit: str, target: Path, lacking: Lacking) -> None:
        """Write out a submodule. If it has been moved or removed since, git still keeps its history."""
        own = self.root / path
        if own.is_dir() and not any(own.iterdir()):
            return
        listed = (line.partition("\t") for line in _git(self.root, "ls-files", "--stage", "-z").split("\0"))
        checkouts = [own, *(self.root / name for details, _, name in listed if details.startswith(_SUBMODULE_MODE))]
        stores = (self.root / _git(self.root, "rev-parse", "--git-path", "modules")).glob("**/objects")
        homes = [*(each for each in checkouts if (each / ".git").exists()), *(each.parent for each in stores)]
        with TemporaryDirectory() as scratch:
            for home in homes:
                with suppress(subprocess.CalledProcessError):
                    if not (home / ".git").exists():
                        # A store whose checkout has gone cannot be entered, so an empty repository borrows it.
                        _git(Path(scratch), "init", "--quiet")
                        Path(scratch, ".git/objects/info/alternates").write_bytes(os.fsencode(home / "objects"))
                    source = Repository(home if (home / ".git").exists() else Path(scratch))
                    _git(source.root, "cat-file", "-e", commit)
                    inner = source.export(commit, target / path)
                    lacking.large_files += [f"{path}/{name}" for name in inner.large_files]
                    lacking.submodules += [f"{path}/{name}" for name in inner.submodules]
                    return
        lacking.submodules.append(path)

    def _fill_in(self, file: Path, own: Path) -> bool:
        """Replace a Git LFS pointer from the clone's store or the tree's `own` file. Returns False if it is lacking."""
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

    def _share_ignored(self, target: Path) -> None:
        """Give the base copies of what git ignores, so that it cannot write to the user's files.

        Code, large files and large folders are linked, as copying them would take long.
        """
        room_bytes = _COPIED_BYTES

        def share(source: Path, link: Path) -> None:
            nonlocal room_bytes
            is_plain = not source.is_symlink()
            if is_plain and source.is_dir() and next(islice(source.rglob("*"), _MOST_COPIED_FILES, None), None) is None:
                link.mkdir()
                for member in source.iterdir():
                    share(member, link / member.name)
            elif (
                is_plain
                and source.is_file()
                and source.suffix not in _CODE
                and source.stat().st_size <= room_bytes // 4
            ):
                room_bytes -= source.stat().st_size
                shutil.copy2(source, link)
            else:
                link.symlink_to(source)

        listed = _git(self.root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        for path in map(Path, filter(None, listed.split("\0"))):
            link = target / path
            if "__pycache__" in path.parts or os.path.lexists(link) or target.is_relative_to(self.root / path):
                continue
            # Inside a folder that only the working tree has, the link would make that folder importable.
            if link.parent.is_dir() and link.parent.resolve().is_relative_to(target):
                with suppress(PermissionError):
                    share(self.root / path, link)
