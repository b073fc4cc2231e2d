"""Read a git repository's history, and write out a revision's files to a folder. The repository is never changed."""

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

# The modes by which git marks a submodule and a symbolic link. Those of ordinary files start with 100.
_SUBMODULE_MODE = "160000"
_LINK_MODE = "120000"
# These settings make git write every file, whatever the user's configuration says about their own checkout.
_CHECKOUT_SETTINGS = ["core.sparseCheckout=false", "core.splitIndex=false", "core.fsmonitor=false"]
# Git LFS would download large files, which needs a server and credentials, so it is switched off.
_CHECKOUT_SETTINGS += ["filter.lfs.smudge=", "filter.lfs.process=", "filter.lfs.required=false"]
# In place of a large file, Git LFS commits a pointer: a short text with the file's digest and size.
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+oid sha256:([0-9a-f]{64})\s+size (\d+)\s*")
# A pointer has fewer bytes than this.
_LONGEST_POINTER = 1024
# Limits on copying the files that git ignores: the bytes in all, and the entries of one folder.
_COPY_BUDGET_BYTES = 400_000_000
_MOST_COPIED_FILES = 1000
_CODE_SUFFIXES = (".py", ".pyc", ".so", ".dylib")


def _git(folder: Path, *words: str, index: Path | None = None) -> str:
    """Run git in `folder`, and return its output. `index` is a file to use in place of the repository's index."""
    # In a commit hook, git points these variables at the commit in progress, which would misdirect these commands.
    environment = dict(os.environ)
    for name in ("GIT_INDEX_FILE", "GIT_DIR", "GIT_WORK_TREE"):
        environment.pop(name, None)
    if index is not None:
        environment["GIT_INDEX_FILE"] = str(index)
    try:
        process = subprocess.run(["git", *words], cwd=folder, env=environment, capture_output=True, check=True)
    except FileNotFoundError:
        raise InputError("The gate needs git, which is not on the PATH. Install it.") from None
    return os.fsdecode(process.stdout).removesuffix("\n")


def _git_message(error: subprocess.CalledProcessError) -> str:
    """What git printed, marked as a quotation. The terminal shows a quotation, and records leave it out."""
    return quoted(os.fsdecode(error.stderr))


def _has_few_entries(folder: Path) -> bool:
    """Whether a folder has few enough entries to be copied. A huge folder is not listed to its end."""
    entries = islice(folder.rglob("*"), _MOST_COPIED_FILES + 1)
    return len(list(entries)) <= _MOST_COPIED_FILES


@dataclass
class MissingParts:
    """The parts of a commit that this clone could not write out, though the working tree has a version of each."""

    large_files: list[str] = field(default_factory=list)
    submodules: list[str] = field(default_factory=list)

    def advice(self, commit: str) -> str:
        """Tell the user what is missing, and how to fetch it. The text is empty if nothing is missing."""
        sentences = []
        if self.large_files:
            names = ", ".join(self.large_files[:3])
            sentences.append(f"This clone has only Git LFS pointers for {names}. Run `git lfs fetch origin {commit}`.")
        if self.submodules:
            names = ", ".join(self.submodules[:3])
            sentences.append(
                f"This clone lacks its submodule {names}. "
                "Check that commit out once, with `git submodule update --init`."
            )
        return " ".join(sentences)


@dataclass(frozen=True)
class Repository:
    root: Path

    @classmethod
    def around(cls, folder: Path) -> "Repository":
        """The repository that contains a folder."""
        try:
            return cls(Path(_git(folder, "rev-parse", "--show-toplevel")).resolve())
        except subprocess.CalledProcessError as error:
            raise InputError(
                "The gate compares git revisions, and this folder is in no git repository that it can use. "
                f"Run it inside your clone, or `git init` and commit first. git says: {_git_message(error)}"
            ) from None

    def commit(self, revision: str) -> str:
        """The hash of the commit that a revision, such as a branch or a tag, names."""
        try:
            # --end-of-options keeps a revision that starts with a dash from being read as a flag. The suffix ^{commit}
            # then follows a tag to its commit.
            named = _git(self.root, "rev-parse", "--verify", "--end-of-options", revision)
            return _git(self.root, "rev-parse", "--verify", f"{named}^{{commit}}")
        except subprocess.CalledProcessError:
            pass
        refs = _git(self.root, "for-each-ref", "--format=%(refname:short)").split()
        advice = f"For a branch that is not here, run `git fetch origin {revision}` and use --base FETCH_HEAD."
        if remote := [ref for ref in refs if ref.partition("/")[2] == revision]:
            advice = f"Use --base {remote[0]}."
        elif _git(self.root, "rev-parse", "--is-shallow-repository") == "true":
            # A shallow clone follows only one branch, and --unshallow fetches no other, so both hints are needed.
            advice += " This is a shallow clone, so for an earlier commit run `git fetch --unshallow`."
            advice += " On GitHub Actions, set fetch-depth: 0."
        else:
            advice = f"{suggest(revision, refs)} {advice}" if refs else "Commit first, and use --base HEAD."
        raise InputError(f"This repository has no commit, branch or tag {revision!r}. {advice}")

    def is_same_project(self, other: "Repository") -> bool:
        """Whether two repositories have a first commit in common, as clones and worktrees of one project do."""
        try:
            first_commits = _git(self.root, "rev-list", "--max-parents=0", "HEAD").split()
            other_first_commits = _git(other.root, "rev-list", "--max-parents=0", "HEAD").split()
        except subprocess.CalledProcessError:
            return False
        return not set(first_commits).isdisjoint(other_first_commits)

    def require_shared_history(self, base: str) -> None:
        if not self.commit_path(base, "HEAD"):
            raise InputError(
                f"No history leads from {base[:10]} to HEAD, so there are no commits to search. In a shallow clone, "
                "run `git fetch --unshallow`, or on GitHub Actions set fetch-depth: 0."
            )

    def commit_path(self, base: str, tip: str) -> list[str]:
        """A path of commits from the merge base of `base` and `tip` to `tip`, oldest first.

        It takes first parents where it can, and is empty if the two share no history.
        """
        try:
            start = _git(self.root, "merge-base", base, tip)
        except subprocess.CalledProcessError:
            return []
        listed = _git(self.root, "rev-list", "--parents", "--ancestry-path", f"{start}..{tip}", "--")
        parents = {commit: its_parents for commit, *its_parents in map(str.split, listed.splitlines())}
        path = [self.commit(tip)]
        while path[-1] != start:
            path.append(next(parent for parent in parents[path[-1]] if parent == start or parent in parents))
        return path[::-1]

    def parents(self, commit: str) -> list[str]:
        # In git's syntax, ^@ stands for all of a commit's parents.
        return _git(self.root, "rev-parse", f"{commit}^@").split()

    def distance(self, base: str, commit: str) -> int:
        """The number of commits in the history of `commit` that `base` lacks."""
        return int(_git(self.root, "rev-list", "--count", f"{base}..{commit}", "--"))

    def subject(self, commit: str) -> str:
        subject = _git(self.root, "log", "-1", "--no-show-signature", "--encoding=UTF-8", "--format=%s", commit, "--")
        return "".join(letter if letter.isprintable() else " " for letter in subject)

    def write_out(self, commit: str, target: Path) -> MissingParts:
        """Write out a commit to `target` with its submodules, and add the files that git ignores, such as checkpoints.

        Returns the parts that could not be written.
        """
        target.mkdir(parents=True, exist_ok=True)
        # `git worktree` would register itself in the repository, and `git archive` would leave out the files that are
        # marked export-ignore. So the files are checked out through a temporary index.
        with TemporaryDirectory() as scratch:
            index = Path(scratch, "index")
            config_options = [word for setting in _CHECKOUT_SETTINGS for word in ("-c", setting)]
            try:
                _git(self.root, *config_options, "read-tree", commit, index=index)
                _git(self.root, *config_options, "checkout-index", "--all", f"--prefix={target}/", index=index)
            except subprocess.CalledProcessError as error:
                raise InputError(
                    f"git cannot read commit {commit[:10]} of {self.root.name}: {_git_message(error)}. Fetch it there."
                ) from None
        missing = MissingParts()
        for line in filter(None, _git(self.root, "ls-tree", "-r", "-l", "-z", commit).split("\0")):
            details, _, path = line.partition("\t")
            mode, _, object_hash, size = details.split()
            file = target / path
            if mode == _SUBMODULE_MODE:
                self._write_out_submodule(path, object_hash, target, missing)
            elif mode == _LINK_MODE and file.is_symlink():
                # An absolute link into the working tree is redirected to the commit's own copy of that file.
                destination = file.readlink()
                if destination.is_relative_to(self.root):
                    file.unlink()
                    file.symlink_to(target / destination.relative_to(self.root))
            # An ordinary file that is this small may be a Git LFS pointer.
            elif mode.startswith("100") and int(size) < _LONGEST_POINTER:
                is_available = self._resolve_lfs_pointer(file, self.root / path)
                if not is_available:
                    missing.large_files.append(path)
        self._add_ignored_files(target)
        return missing

    def _write_out_submodule(self, path: str, commit: str, target: Path, missing: MissingParts) -> None:
        """Write out a submodule at `commit`, or add it to `missing`.

        The submodule may since have been moved or removed. The commit is therefore sought in every current submodule,
        and in the history that git keeps of former ones.
        """
        in_working_tree = self.root / path
        # The working tree has not checked this submodule out either, so it is not needed.
        if in_working_tree.is_dir() and not any(in_working_tree.iterdir()):
            return
        listed = (line.partition("\t") for line in _git(self.root, "ls-files", "--stage", "-z").split("\0"))
        checkouts = [
            in_working_tree,
            *(self.root / name for details, _, name in listed if details.startswith(_SUBMODULE_MODE)),
        ]
        # git keeps the history of each submodule under .git/modules.
        object_folders = (self.root / _git(self.root, "rev-parse", "--git-path", "modules")).glob("**/objects")
        repositories = [checkout for checkout in checkouts if (checkout / ".git").exists()]
        repositories += [folder.parent for folder in object_folders]
        with TemporaryDirectory() as scratch:
            for repository in repositories:
                with suppress(subprocess.CalledProcessError):
                    if not (repository / ".git").exists():
                        # git cannot run in a submodule's history once its checkout has gone. So an empty repository is
                        # made, which reads the objects from there.
                        _git(Path(scratch), "init", "--quiet")
                        Path(scratch, ".git/objects/info/alternates").write_bytes(os.fsencode(repository / "objects"))
                    source = Repository(repository if (repository / ".git").exists() else Path(scratch))
                    # This raises if that repository lacks the commit, and the next repository is then tried.
                    _git(source.root, "cat-file", "-e", commit)
                    inner = source.write_out(commit, target / path)
                    missing.large_files += [f"{path}/{name}" for name in inner.large_files]
                    missing.submodules += [f"{path}/{name}" for name in inner.submodules]
                    return
        missing.submodules.append(path)

    def _resolve_lfs_pointer(self, file: Path, in_working_tree: Path) -> bool:
        """If `file` is a Git LFS pointer, replace it with its contents, from the clone's store or the working tree.

        Returns False if the contents cannot be found. If the working tree has only a pointer too, nothing counts as
        missing, and the result is True.
        """
        pointer = _LFS_POINTER.fullmatch(file.read_bytes())
        if pointer is None:
            return True
        digest = pointer[1].decode()
        size = int(pointer[2])
        # This is the .git folder that all the clone's worktrees share.
        common = self.root / _git(self.root, "rev-parse", "--git-common-dir")
        store = common / _git(self.root, "config", "--default", "lfs", "--get", "lfs.storage")
        # Git LFS files an object under the first two pairs of its digest's digits.
        source = store / "objects" / digest[:2] / digest[2:4] / digest
        if not source.is_file() and in_working_tree.is_file() and in_working_tree.stat().st_size == size:
            with in_working_tree.open("rb") as contents:
                if hashlib.file_digest(contents, "sha256").hexdigest() == digest:
                    source = in_working_tree
        if source.is_file():
            shutil.copyfile(source, file)
            return True
        return (
            in_working_tree.is_file()
            and in_working_tree.stat().st_size < _LONGEST_POINTER
            and bool(_LFS_POINTER.match(in_working_tree.read_bytes()))
        )

    def _add_ignored_files(self, target: Path) -> None:
        """Put the working tree's ignored files into `target`, where a revision has been written out.

        They are copied, so that the revision's code cannot write to the user's files. Large files and large folders
        would take long to copy, so they get symbolic links. Files of code get links too.
        """
        budget_bytes = _COPY_BUDGET_BYTES

        def copy_or_link(source: Path, destination: Path) -> None:
            nonlocal budget_bytes
            if source.is_symlink():
                destination.symlink_to(source)
            elif source.is_dir() and _has_few_entries(source):
                destination.mkdir()
                for member in source.iterdir():
                    copy_or_link(member, destination / member.name)
            # No single file may take more than a quarter of the budget that is left.
            elif (
                source.is_file() and source.suffix not in _CODE_SUFFIXES and source.stat().st_size <= budget_bytes // 4
            ):
                budget_bytes -= source.stat().st_size
                shutil.copy2(source, destination)
            else:
                destination.symlink_to(source)

        listed = _git(self.root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
        for path in map(Path, filter(None, listed.split("\0"))):
            link = target / path
            if "__pycache__" in path.parts or os.path.lexists(link) or target.is_relative_to(self.root / path):
                continue
            # If the revision lacks the file's folder, creating that folder would make it importable as a package.
            if link.parent.is_dir() and link.parent.resolve().is_relative_to(target):
                with suppress(PermissionError):
                    copy_or_link(self.root / path, link)
