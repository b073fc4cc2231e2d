"""The gate on pytest's benchmarks: each test that uses `benchmark_module` is a case, named by the test's id.

The gate's two sides are the base revision and the working tree, which is called `now`. Each side runs its own version
of a test, with its own conftest.py files, in every worker that needs the case. `pytest_worker.py` does that.
"""

import fnmatch
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framecost.bench.gate import matching
from framecost.bench.gate.comparison import Comparison
from framecost.bench.gate.matching import Match, SidePlan
from framecost.bench.gate.repository import Repository
from framecost.bench.gate.settings import Settings, SettingsFiles
from framecost.bench.gate.side import Side
from framecost.bench.records.case import Case
from framecost.bench.workers.terms import CaseFailure

_NO_BENCHMARK = CaseFailure("unsupported", "Run by itself, the test does not call benchmark_module.")


@dataclass(frozen=True)
class Invocation:
    """How the user ran pytest, so that a side can run it alike. Paths are absolute, and those of the working tree."""

    # The files of the tests to compare, by the tests' ids.
    tests: Mapping[str, Path]
    # pytest's arguments: its options, and the files and folders in which it looked for tests.
    options: Sequence[str]
    paths: Sequence[Path]
    rootdir: Path
    ini_file: Path | None
    # The folder in which pytest was run, and whether that is on the import path, as under `python -m pytest`.
    folder: Path
    imports_from_folder: bool


@dataclass(frozen=True)
class PytestSettings(SettingsFiles):
    """Reads the gate's settings for a comparison of the `tests`. `accept` has the ids or globs that the user gave."""

    tests: Sequence[str] = ()
    accept: Sequence[str] = ()

    def read(self, tree: Path | None = None) -> tuple[Settings, Path]:
        # Once a model is named, the project's own models and axes no longer apply. This name stands for the tests.
        settings, folder = SettingsFiles({**self.given, "models": ["tests"]}, self.root, self.folder).read(tree)
        # The project's `accept` may also name the models of `framecost gate`, which are no cases here.
        of_tests = [name for name in settings.accept or () if name in self.tests or fnmatch.filter(self.tests, name)]
        return settings.model_copy(update={"accept": [*of_tests, *self.accept], "find_commit": False}), folder


class PytestSide(Side):
    """A side whose worker enters a case's test before its first job on that case, and leaves it before it ends."""

    def __init__(self, invocation: Invocation, root: Path, tree: Path, scratch: Path, python: Path | None) -> None:
        super().__init__(root, tree, invocation.rootdir, scratch, python)
        self.invocation = invocation
        # The ids of the tests that this side has been found to lack.
        self.absent: set[str] = set()
        self._is_in_test = False

    def _on_this_side(self, path: Path) -> Path:
        return self.tree / path.relative_to(self.root) if path.is_relative_to(self.root) else path

    def _option_on_this_side(self, word: str) -> str:
        """Point an option's value at this side, if it is a path that would lead into the working tree.

        pytest loads the conftest.py files along any word that is a path, before it knows which words are values.
        """
        path = (self._on_this_side(self.invocation.folder) / word).resolve()
        leads_to_other_side = path.is_relative_to(self.root) and not path.is_relative_to(self.tree)
        return str(self._on_this_side(path)) if leads_to_other_side else word

    def _arguments(self, file: Path) -> list[str]:
        """pytest's arguments for a test of this side's `file`. Of two values for one option, pytest takes the later."""
        invocation = self.invocation
        arguments = list(map(self._option_on_this_side, invocation.options))
        arguments.append(f"--rootdir={self._on_this_side(invocation.rootdir)}")
        if invocation.ini_file and self._on_this_side(invocation.ini_file).is_file():
            arguments += ["-c", str(self._on_this_side(invocation.ini_file))]
        # The import hook that rewrites assertions would come before the one that finds this side's files.
        arguments.append("--assert=plain")
        arguments += [f"--basetemp={self.scratch / 'pytest'}", "-o", f"cache_dir={self.scratch / 'pytest-cache'}"]
        # Only the file is collected. The other paths are there for the options that their conftest.py files add.
        return [*arguments, *(str(self._on_this_side(path)) for path in invocation.paths), str(file)]

    def enter_test(self, name: str) -> Case:
        """Have the worker run a test up to its benchmark. Returns the case that describes the benchmark's call."""
        file = self._on_this_side(self.invocation.tests[name])
        test = {
            "name": name,
            "file": str(file),
            "arguments": self._arguments(file),
            "folder": str(self._on_this_side(self.invocation.folder)),
            "imports_from_folder": self.invocation.imports_from_folder,
        }
        fields = super().call("enter_test", test)
        if fields is None:
            self.absent.add(name)
            raise _NO_BENCHMARK
        self._is_in_test = True
        return Case(**fields)

    def leave_test(self) -> None:
        """Let the fixtures of the worker's test clean up, if it is in one."""
        if self._is_in_test:
            self._is_in_test = False
            with suppress(CaseFailure):
                super().call("leave_test")

    def replace_worker(self, threads: int = 1, device: str = "cpu") -> None:
        self.leave_test()
        super().replace_worker(threads, device)

    def call(self, job: str, *args: Any) -> Any:
        # A job's first argument may be a case, as a dictionary.
        if not self._is_in_test and args and isinstance(args[0], dict) and "model" in args[0]:
            device = self.enter_test(args[0]["model"]).device
            if device != args[0]["device"]:
                raise CaseFailure("error", f"The test runs on {device}, and not on {args[0]['device']}.")
        return super().call(job, *args)


class PytestComparison(Comparison):
    """Both sides of a gate whose cases are the tests of a run of pytest."""

    base: PytestSide
    now: PytestSide

    def __init__(self, repository: Repository, settings: PytestSettings, scratch: Path, invocation: Invocation) -> None:
        self.invocation = invocation
        super().__init__(repository, settings, scratch)

    def _make_side(self, tree: Path, scratch: Path, python: Path | None) -> Side:
        return PytestSide(self.invocation, self.root, tree, scratch, python)

    def leave_tests(self) -> None:
        self.base.leave_test()
        self.now.leave_test()

    def _start(self, sides: Sequence[Side]) -> None:
        self.leave_tests()
        super()._start(sides)

    def _case_of(self, test: str) -> Case:
        """The case of a test in the working tree. It runs on one thread and keeps freed pages, as the gate's do."""
        self.now.replace_worker()
        try:
            return self.now.enter_test(test).but(threads=1, allocator="keep")
        except CaseFailure:
            # Counting this placeholder meets the same failure, and reports it.
            return Case(model=test, frames=1, size=1)

    def _match(self) -> list[Match]:
        cases = list(map(self._case_of, self.invocation.tests))
        return matching.match(self.sides, base=SidePlan(), now=SidePlan(cases))

    def _note_if_absent(self, match: Match) -> None:
        match.is_new_model = match.case.model in self.base.absent
