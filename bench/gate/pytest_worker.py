"""Run one pytest test in a worker of the gate, up to its call of `benchmark_module`.

The worker stays inside that call while it serves the gate's jobs, so the test's fixtures, patches and `with` blocks
hold while its module is counted and timed. To those jobs the test is a model, whose name is the test's id.
"""

import io
import os
import sys
import warnings
from collections.abc import Generator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from torch import nn

from framecost.bench.host.user_code import describe
from framecost.bench.pytest_run.fixture import require_module
from framecost.bench.timing.ready import case_of_call
from framecost.bench.workers.serving import suspend_job
from framecost.bench.workers.terms import CaseFailure
from framecost.bench.workload.build import seed_all
from framecost.bench.workload.call import Call
from framecost.errors import quoted
from framecost.models.entry import Entry
from framecost.models.registry import remember

# These options belong to the user's own run of pytest. A worker runs one test by itself, and keeps no results.
_OPTIONS_IN_A_WORKER: dict[str, Any] = {
    "framecost_base": None,
    "framecost_accept": [],
    "framecost_out": None,
    "benchmark_compare": [],
    "benchmark_compare_fail": None,
    "numprocesses": 0,
    "pyargs": False,
    "usepdb": False,
    "trace": False,
    "log_file": os.devnull,
}
# If pytest does not start, this many of the last lines that it printed are quoted.
_QUOTED_LINES = 4


@dataclass(frozen=True)
class SideTest:
    """A test as one side of the gate runs it. All paths are that side's."""

    # The test's id in the user's run, as in "tests/test_net.py::TestNet::test_clip[8]", and its file.
    name: str
    file: str
    # pytest's arguments, the folder to run it in, and whether that folder is on the import path.
    arguments: list[str]
    folder: str
    imports_from_folder: bool


class _TestRunner:
    """A plugin that runs one test in place of pytest's own loop, and takes over its call of `benchmark_module`."""

    # pytest registers a plugin under this name, by which the fixture finds it.
    __name__ = "framecost-worker"

    def __init__(self, test: SideTest) -> None:
        self.test = test
        self.item: pytest.Item | None = None
        # Why the test did not get to its benchmark.
        self.failure: CaseFailure | None = None
        self.has_called = False

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        """Load framecost's plugin, in case this revision does not yet. It must follow any --benchmark of a conftest."""
        yield
        early_config.pluginmanager.import_plugin("framecost.pytest_plugin")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update(_OPTIONS_IN_A_WORKER)
        config.args = [self.test.file]
        return (yield)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Find the test before -k and -m select, since its marks may be others in this revision."""
        if item.nodeid.partition("::")[2] == self.test.name.partition("::")[2]:
            self.item = item

    def pytest_exception_interact(self, node: pytest.Item | pytest.Collector, call: pytest.CallInfo[Any]) -> None:
        """Note why the test's file or class could not be collected."""
        if isinstance(node, pytest.Collector) and call.excinfo:
            error = call.excinfo.value
            # pytest wraps a failed import in an error of its own.
            self.failure = CaseFailure("error", describe(error.__cause__ or error))

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if call.excinfo is None or self.failure:
            return
        if call.excinfo.errisinstance((pytest.skip.Exception, pytest.xfail.Exception)):
            self.failure = CaseFailure("unsupported", "The test is skipped.")
        else:
            self.failure = CaseFailure("error", describe(call.excinfo.value))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        if self.item is not None:
            self.failure = None
            if "benchmark_module" in getattr(self.item, "fixturenames", ()):
                # Both sides then draw the same weights and inputs, unless the test has a seed of its own.
                seed_all()
                session.config.hook.pytest_runtest_protocol(item=self.item, nextitem=None)
        # The worker waits here to be closed. If the session ended, plugins would write their reports over the user's.
        suspend_job(None if self.has_called else self.failure)

    def take_call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        """Stand in for `benchmark_module`: make the call a model, and serve the gate's jobs until it is done."""
        require_module(module)
        self.has_called = True
        case = case_of_call(Call(module, args, kwargs), self.test.name)
        remember(Entry(case.model, lambda: (module, args, kwargs), origin="user", built_on=case.device))
        # pytest would keep the warnings of every timed call, or turn them into errors.
        with warnings.catch_warnings(action="ignore"):
            suspend_job(case.model_dump())
        pytest.skip("The rest of the test is left to the user's own run.")


def run_to_benchmark(test: SideTest) -> None:
    """Run the test as a worker's job.

    The job's answer is the case of the test's benchmark as a dictionary, or None if this side has no such benchmark.
    If the test fails or is skipped before its benchmark, the job fails.
    """
    if not Path(test.file).is_file():
        return
    Path(test.folder).mkdir(parents=True, exist_ok=True)
    os.chdir(test.folder)
    if test.imports_from_folder:
        sys.path.insert(0, test.folder)
    printed = io.StringIO()
    with redirect_stdout(printed), redirect_stderr(printed):
        pytest.main(test.arguments, plugins=[_TestRunner(test)])
    # pytest returns only if it did not get as far as running tests, as when a conftest.py raises.
    last_lines = printed.getvalue().strip().splitlines()[-_QUOTED_LINES:]
    suspend_job(CaseFailure("error", f"pytest did not start: {quoted(' '.join(last_lines))}."))
