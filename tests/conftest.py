import gc
import math
import os
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec

import pytest
import torch

from framecost.bench.host.machine import keep_telemetry_off
from framecost.bench.planning.cases import Request, cases_for
from framecost.bench.timing import timings
from framecost.bench.timing.effort import EFFORTS
from framecost.cli import main
from framecost.models import registry

keep_telemetry_off()

if "PYTEST_XDIST_WORKER" in os.environ:
    # Spinning threads would take the other test process's core.
    os.environ["OMP_NUM_THREADS"] = "1"
    # A worker sets its own number of threads, so those must sleep while they wait.
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    torch.set_num_threads(1)

# `pytest --benchmark` needs only the `pytest` extra, which has neither hypothesis nor xdist.
if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
    settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """Two test processes, unless -n says otherwise."""
    if config.getoption("numprocesses", 0) is None and not hasattr(config, "workerinput") and not config.option.usepdb:
        config.option.numprocesses, config.option.dist = 2, "worksteal"
    return (yield)


def pytest_ignore_collect(collection_path, config):
    is_other_test = collection_path.name.startswith("test_") and "benchmark" not in collection_path.name
    return True if config.getoption("--benchmark") and is_other_test else None


@pytest.fixture(autouse=True, scope="module")
def libraries_frozen():
    """Or each full collection, as in every `optimize`, would visit the million objects of the imported libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def scratch_registry(monkeypatch):
    """Entries registered in a test vanish after it."""
    monkeypatch.setattr(registry, "_entries", registry.entries())


@pytest.fixture
def own_case(scratch_registry):
    """Registers a factory as a user's would be, and gives its case on a small clip."""

    def register(factory, **request):
        name = f"own-{len(registry._entries)}"
        registry.register(name, size=16)(factory)
        return cases_for(registry.select([name]), Request(device="cpu", **request))[0]

    return register


@dataclass
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the command line in this process, in an empty folder. Workers are real."""
    monkeypatch.chdir(tmp_path)
    # The other test process would make rows busy, and those are measured again.
    monkeypatch.setattr(timings, "BUSY_SHARE", math.inf)
    # Thirty calls show the rare costs that tests plant. A tiny model would fill its budget with needless processes.
    monkeypatch.setitem(EFFORTS, "normal", replace(EFFORTS["normal"], loop_s=0, loop_calls=30, max_processes=0))
    # So that no sentence is wrapped.
    monkeypatch.setenv("COLUMNS", "400")

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["framecost", *map(str, words)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return Finished(stopped.value.code or 0, *capsys.readouterr())

    return run
