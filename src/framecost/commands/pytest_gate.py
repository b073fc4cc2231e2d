"""`pytest --benchmark --framecost-base REV`: run the gate on the benchmarks, and fail the tests that it fails.

All benchmarks are compared together before the first test runs, so they share the gate's time and its error rate.
"""

import re
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pytest

from framecost.bench.gate.pytest_comparison import Invocation, PytestComparison, PytestSettings
from framecost.bench.gate.repository import Repository
from framecost.bench.host.system import require_supported
from framecost.bench.records.gate import GATE_UNDER_PYTEST
from framecost.bench.records.journal import Journal, locked
from framecost.bench.records.record import Record
from framecost.commands.destination import describe_run
from framecost.commands.terminal import progress_bar
from framecost.errors import InputError, refuse_if_empty
from framecost.reports.formats.exports import write_report
from framecost.reports.pages.gate import case_lines, summary, tally

# The flags of `framecost gate` that its messages name. pytest has the first two, and reads the others as settings.
_OPTION = re.compile(r"(?<![\w-])--(base|accept)(?![\w-])")
_SETTING = re.compile(r"(?<![\w-])--(max-time|timeout|max-memory|base-python|gpu)(?![\w-])")


def _for_pytest(message: str) -> str:
    """Rewrite a message of the gate for a user of pytest."""
    message = _OPTION.sub(r"--framecost-\1", message)
    return _SETTING.sub(r"\1 under [tool.framecost.gate]", message)


@contextmanager
def _as_usage_error() -> Iterator[None]:
    """Have pytest print an InputError without a traceback, and exit with 4."""
    try:
        yield
    except InputError as error:
        raise pytest.UsageError(f"--framecost-base: {_for_pytest(str(error))}") from None


def _invocation(config: pytest.Config, tests: dict[str, Path]) -> Invocation:
    folder = config.invocation_params.dir
    options = [word for word in map(str, config.invocation_params.args) if word != "--"]
    # An option's value may be the same word as a path, as in `--cov tests tests`, so only the last such word goes.
    options.reverse()
    for path in config.option.file_or_dir:
        if path in options:
            options.remove(path)
    options.reverse()
    # pytest-cov would trace every timed call.
    if hasattr(config.option, "no_cov"):
        options.append("--no-cov")
    return Invocation(
        tests=tests,
        options=options,
        paths=[(folder / path.partition("::")[0]).resolve() for path in config.args],
        rootdir=config.rootpath.resolve(),
        ini_file=config.inipath.resolve() if config.inipath else None,
        folder=folder.resolve(),
        imports_from_folder=str(folder) in sys.path or "" in sys.path,
    )


def _lines(record: Record) -> list[str]:
    """What the gate says of a test, with any message that the record does not store."""
    lines = [*case_lines(record), *(f"In full: {message}" for message in record.full_messages)]
    return list(map(_for_pytest, lines))


class BenchmarkGate:
    """The pytest plugin that compares. Making it refuses a folder, a revision or settings that cannot be used."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        # Each test's comparison, by the test's id.
        self.records: dict[str, Record] = {}
        # The comparisons of the tests that have since made their benchmark's call in this process.
        self.reported: dict[str, Record] = {}
        with _as_usage_error():
            require_supported("gate")
            refuse_if_empty("The revision", config.option.framecost_base)
            self.repository = Repository.around(config.rootpath)
            self.repository.commit(config.option.framecost_base)
            settings, _ = self._settings(tests=[]).read()
        self.fails_if_inconclusive = settings.on_inconclusive == "fail"

    def _settings(self, tests: list[str]) -> PytestSettings:
        option = self.config.option
        given = {"base": option.framecost_base}
        rootdir = self.config.rootpath.resolve()
        return PytestSettings(given, self.repository.root, rootdir, tests, option.framecost_accept)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        """Compare the selected benchmarks. pytest's own loop then runs the tests."""
        option = self.config.option
        stops_at_errors = session.testsfailed and not option.continue_on_collection_errors
        benchmarks = [item for item in session.items if "benchmark_module" in getattr(item, "fixturenames", ())]
        if option.collectonly or stops_at_errors or not benchmarks:
            return
        tests = {item.nodeid: item.path.resolve() for item in benchmarks}
        invocation = _invocation(self.config, tests)
        run = describe_run(GATE_UNDER_PYTEST, "", ["pytest", *map(str, self.config.invocation_params.args)])
        with _as_usage_error(), ExitStack() as stack:
            scratch = stack.enter_context(TemporaryDirectory(prefix="framecost-", ignore_cleanup_errors=True))
            comparison = PytestComparison(
                self.repository, self._settings(list(tests)), Path(scratch).resolve(), invocation
            )
            stack.callback(comparison.stop)
            records = comparison.run(run, stack.enter_context(progress_bar()))
            comparison.leave_tests()
        self.records = dict(zip(tests, records, strict=True))

    def _fails(self, record: Record) -> bool:
        gate = record.gate
        assert gate is not None
        if gate.verdict == "inconclusive":
            return self.fails_if_inconclusive and not gate.accepted
        # The test has run here. If the gate's workers could not run it, it must not pass as if it had been compared.
        return gate.fails() or gate.lacks_required_comparison() or gate.verdict == "unsupported"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Once a test's own assertions have passed, fail it if the gate does."""
        try:
            result = yield
        finally:
            benchmark = getattr(item, "funcargs", {}).get("benchmark")
            if item.nodeid in self.records and "framecost" in getattr(benchmark, "extra_info", {}):
                self.reported[item.nodeid] = self.records[item.nodeid]
        record = self.reported.get(item.nodeid)
        if record is not None and self._fails(record):
            pytest.fail("\n".join(_lines(record)), pytrace=False)
        return result

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """Count the verdicts, and give each but "unchanged" its sentence."""
        if not self.reported:
            return
        terminalreporter.section("framecost gate", sep="-")
        terminalreporter.write_line(tally(list(self.reported.values())))
        for record in self.reported.values():
            lines = _lines(record)
            if self._fails(record):
                # The test's failure has the other lines.
                terminalreporter.write_line(lines[0], red=True)
            elif record.gate and record.gate.verdict != "unchanged":
                terminalreporter.write_line(" ".join(lines), yellow=record.gate.verdict == "inconclusive")

    def store(self, folder: Path, say: Callable[[str], None]) -> None:
        """Keep the gate's records and its report in `folder`, in place of any earlier ones."""
        records = list(self.reported.values())
        if not records:
            return
        with locked(folder):
            journal = Journal(folder, say)
            journal.require_only(GATE_UNDER_PYTEST)
            journal.retire(journal.records)
            journal.add(records)
            report, warnings = write_report(summary(records), folder, changed=True)
        say("\n".join([*warnings, f"framecost gate report: {report}"]))
