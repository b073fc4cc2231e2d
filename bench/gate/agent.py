"""Runs in a side's own Python, and passes the gate's requests to one worker at a time."""

import sys
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Any

_LIBRARIES = ("torch", "av", "cpuinfo", "cv2", "fvcore", "numpy", "psutil", "pydantic", "scipy")
import_failures: list[Exception] = []


def run_job(name: str, *args: Any) -> Any:
    """Jobs go by name, so that the agent never imports torch."""
    if import_failures:
        raise import_failures[0]
    return getattr(import_module("framecost.bench.gate.jobs"), name)(*args)


def relay(gate: Connection) -> None:
    """Only plain data crosses, as the two ends may have different versions of Python and of pydantic."""
    from framecost.bench.workers.worker import CaseFailure, Limits, Worker, start_server

    limits, zoos = gate.recv()
    start_server(zoos, preload="framecost.bench.gate.preload")
    worker = None
    while True:
        request, *args = gate.recv()
        try:
            if request == "fresh":
                if worker:
                    worker.close()
                worker = Worker(args[0], Limits(*limits), args[1])
                gate.send((True, None))
            elif worker:
                gate.send((True, worker.call(run_job, request, *args)))
        except CaseFailure as failure:
            gate.send((False, failure.args))


def main(descriptor: int) -> None:
    gate = Connection(descriptor)
    missing = [name for name in _LIBRARIES if find_spec(name) is None]
    gate.send(missing)
    try:
        if not missing:
            relay(gate)
    except (EOFError, ConnectionError):
        sys.exit()
