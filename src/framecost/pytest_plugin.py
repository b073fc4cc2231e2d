"""`pytest --benchmark` and the `benchmark_module` fixture.

Turn it on with `pytest_plugins = ["framecost.pytest_plugin"]` in the top conftest.py. It has no entry point, so
installing framecost changes no one's pytest, and it imports torch only when a benchmark runs.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from framecost.errors import InputError, missing_extra

# Where pytest's config keeps the statistics of each benchmark that has finished.
_FINISHED = pytest.StashKey[list[dict[str, Any]]]()
# With --framecost-base, the plugin of this name compares the benchmarks with the base.
_GATE_PLUGIN = "framecost-gate"
# That comparison runs pytest again in its workers. There, the plugin of this name takes over the benchmark's call.
_WORKER_PLUGIN = "framecost-worker"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("framecost")
    group.addoption("--framecost-out", metavar="DIR", type=Path, help="The folder for the benchmarks' report.")
    group.addoption(
        "--framecost-base", metavar="REV", help="Fail a benchmark that is slower or larger than at this git revision."
    )
    group.addoption(
        "--framecost-accept", metavar="TEST", action="append", default=[], help="An intended change: an id or a glob."
    )
    # A project may define --benchmark itself, and pytest refuses a second definition. The project's option then turns
    # these benchmarks on too. pytest has no public list of the options that are defined.
    existing = [option for option_group in (parser._anonymous, *parser._groups) for option in option_group.options]
    if not any("--benchmark" in option.names() for option in existing):
        group.addoption("--benchmark", action="store_true", dest="framecost_alone", help="Run the benchmarks alone.")


def _is_on(config: pytest.Config) -> bool:
    """Whether benchmarks are to run, by --benchmark or by pytest-benchmark's own option for running only benchmarks."""
    return bool(config.getoption("--benchmark") or config.getoption("benchmark_only", False))


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    """Turn off the parallel workers of pytest-xdist when only benchmarks are to run, or when they are compared."""
    only_benchmarks = config.getoption("framecost_alone", False) or config.getoption("benchmark_only", False)
    if (only_benchmarks or config.getoption("framecost_base") is not None) and hasattr(config.option, "numprocesses"):
        # Under xdist, pytest-benchmark would time nothing.
        config.option.numprocesses = 0
        config.option.dist = "no"
        config.option.tx = []


def pytest_configure(config: pytest.Config) -> None:
    """Refuse a missing pytest-benchmark, or an option of ours that cannot be used, before any test runs."""
    config.stash[_FINISHED] = []
    if _is_on(config) and not hasattr(config.option, "benchmark_only"):
        raise pytest.UsageError(str(missing_extra("--benchmark", "pytest-benchmark", "pytest")))
    folder = config.getoption("framecost_out")
    if _is_on(config) and folder:
        from framecost.bench.records.journal import Journal
        from framecost.bench.records.store import require_writable

        try:
            require_writable(folder)
            Journal(folder, lambda message: None).require_only("pytest")
        except InputError as error:
            raise pytest.UsageError(str(error).replace("--out", "--framecost-out")) from None
    if config.getoption("framecost_base") is not None:
        if not _is_on(config):
            raise pytest.UsageError("--framecost-base compares the benchmarks, which are off. Add --benchmark.")
        from framecost.commands.pytest_gate import BenchmarkGate

        config.pluginmanager.register(BenchmarkGate(config), _GATE_PLUGIN)
    elif config.getoption("framecost_accept"):
        raise pytest.UsageError("--framecost-accept has no comparison to apply to. Add --framecost-base REV.")


def _uses(item: pytest.Item, fixture: str) -> bool:
    return fixture in getattr(item, "fixturenames", ())


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """With our --benchmark, select only the benchmarks. When benchmarks are off, skip those that use our fixture."""
    if config.getoption("framecost_alone", False):
        config.hook.pytest_deselected(items=[item for item in items if not _uses(item, "benchmark")])
        items[:] = [item for item in items if _uses(item, "benchmark")]
    elif not _is_on(config):
        for item in items:
            if _uses(item, "benchmark_module"):
                item.add_marker(pytest.mark.skip(reason="a benchmark: add --benchmark"))


@pytest.fixture
def benchmark_module(benchmark: Any, request: pytest.FixtureRequest) -> Iterator[Callable[..., Any]]:
    """Call it as `benchmark_module(module, *args, **kwargs)`. It counts and times that call, and returns its output."""
    if in_worker := request.config.pluginmanager.get_plugin(_WORKER_PLUGIN):
        yield in_worker.take_call
        return
    from framecost.bench.pytest_run.fixture import benchmark_call
    from framecost.commands.destination import describe_run

    run = describe_run("pytest", "", ["pytest", *request.config.invocation_params.args])
    name = request.node.name.removeprefix("test_")
    yield lambda module, /, *args, **kwargs: benchmark_call(benchmark, name, run, module, args, kwargs)
    if benchmark.stats and not benchmark.has_error:
        request.config.stash[_FINISHED].append(benchmark.stats.as_dict())


def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """Add a note to the record of a benchmark whose test failed, so that its time is not taken for a good one."""
    benchmark = getattr(item, "funcargs", {}).get("benchmark")
    record = getattr(benchmark, "extra_info", {}).get("framecost")
    if call.when == "call" and call.excinfo and record:
        record["notes"] = [*record["notes"], "Its test did not pass."]


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    """Store the records of the finished benchmarks, and write their report."""
    if not config.stash.get(_FINISHED, None):
        return
    from framecost.bench.pytest_run.saved import records_of
    from framecost.bench.records.journal import Journal, locked
    from framecost.commands import default_folders
    from framecost.reports.formats.exports import write_report
    from framecost.reports.pages.pytest_run import pytest_report

    say = terminalreporter.write_line
    records = records_of(config.stash[_FINISHED], say)
    document = pytest_report(records).document
    # --framecost-out is tried first. If that fails, as when another command has locked it, a new folder is used.
    for name in filter(None, [config.getoption("framecost_out"), default_folders.new("pytest")]):
        folder = config.invocation_params.dir / name
        try:
            with locked(folder):
                journal = Journal(folder, say)
                journal.require_only("pytest")
                journal.retire(journal.records)
                journal.add(records)
                report, warnings = write_report(document, folder, changed=True)
                say("\n".join([*warnings, f"framecost report: {report}"]))
                if gate := config.pluginmanager.get_plugin(_GATE_PLUGIN):
                    gate.store(folder / "gate", say)
            return
        except (InputError, OSError) as error:
            say(f"framecost could not write to {folder}: {str(error).replace('--out', '--framecost-out')}", red=True)
