"""Runs in a side's own Python, and passes the gate's requests to one worker at a time."""

import signal
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Any

_LIBRARIES = ("torch", "av", "cpuinfo", "PIL", "fvcore", "numpy", "psutil", "pydantic", "scipy")
import_failures: list[Exception] = []


def run_job(name: str, *args: Any) -> Any:
    """Run a function of `jobs`. It goes by name, so that the agent never imports torch."""
    if import_failures:
        raise import_failures[0]
    return getattr(import_module("framecost.bench.gate.jobs"), name)(*args)


def relay(gate: Connection) -> None:
    """Serve the gate. Only plain data crosses, as the two ends may have different Pythons and pydantics."""
    from framecost.bench.workers.terms import CaseFailure, Limits
    from framecost.bench.workers.worker import Worker, start_server

    limits, zoos = gate.recv()
    start_server(zoos, preload="framecost.bench.gate.preload")
    with ExitStack() as running:
        while True:
            request, *args = gate.recv()
            try:
                if request == "fresh":
                    running.close()
                    worker = running.enter_context(Worker(args[0], Limits(*limits), args[1]))
                    gate.send((True, None))
                elif request == "run_for":
                    gate.send((True, worker.run_for(args[0], run_job, *args[1:])))
                else:
                    gate.send((True, worker.call(run_job, request, *args)))
            except CaseFailure as failure:
                gate.send((False, failure.args))


def main(descriptor: int) -> None:
    # An ordinary exit lets multiprocessing remove its temporary folder.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    gate = Connection(descriptor)
    missing = [name for name in _LIBRARIES if find_spec(name) is None]
    gate.send(missing)
    try:
        if not missing:
            relay(gate)
    except (EOFError, ConnectionError):
        sys.exit()
