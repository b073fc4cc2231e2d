"""The process that relays the gate's requests to the workers of one side.

A side is one of the two versions of the code that the gate compares. Its agent runs in that side's own Python, and
keeps one worker at a time.
"""

import signal
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Any

# What framecost needs in a side's Python.
_LIBRARIES = ("torch", "av", "cpuinfo", "PIL", "fvcore", "numpy", "psutil", "pydantic", "scipy")
# Workers are forked from a server process, which first imports gate/preload.py. If that module cannot import the jobs
# or the registry of models, it puts the error in this list, and every job then raises that error.
import_failures: list[Exception] = []


def run_job(name: str, *args: Any) -> Any:
    """In a worker, run the function `name` of the module `jobs`. Sending only a name keeps torch out of the agent."""
    if import_failures:
        raise import_failures[0]
    return getattr(import_module("framecost.bench.gate.jobs"), name)(*args)


def relay(gate: Connection) -> None:
    """Answer each request with whether it succeeded, and with its result or its failure.

    The request "replace_worker" starts a new worker, and "run_for" runs a job for a limited time. Any other request is
    the name of a job to run to its end.

    Only plain data is sent, as the two ends may have different versions of Python and pydantic.
    """
    # These imports need the libraries that `main` checks for first.
    from framecost.bench.workers.terms import CaseFailure, Limits
    from framecost.bench.workers.worker import Worker, start_server

    # The first message holds the workers' limits of time and memory, and the names of the models and backbones. If a
    # name refers to a zoo, the fork server imports that zoo's library in advance.
    limits, names_to_preload = gate.recv()
    start_server(names_to_preload, preload="framecost.bench.gate.preload")
    with ExitStack() as worker_lifetime:
        while True:
            request, *args = gate.recv()
            try:
                if request == "replace_worker":
                    worker_lifetime.close()
                    threads, device = args
                    worker = worker_lifetime.enter_context(Worker(threads, Limits(*limits), device))
                    gate.send((True, None))
                elif request == "run_for":
                    seconds, *job_and_arguments = args
                    # The worker is paused after that time. The result is None if the job has not finished by then.
                    gate.send((True, worker.run_for(seconds, run_job, *job_and_arguments)))
                else:
                    gate.send((True, worker.call(run_job, request, *args)))
            except CaseFailure as failure:
                gate.send((False, failure.args))


def main(descriptor: int) -> None:
    """Tell the gate which libraries are missing, and relay its requests if none is.

    `descriptor` is the file descriptor of the connection to the gate.
    """
    # The gate ends the agent with SIGTERM. An ordinary exit lets multiprocessing remove its temporary folder.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    gate = Connection(descriptor)
    missing = [name for name in _LIBRARIES if find_spec(name) is None]
    gate.send(missing)
    try:
        if not missing:
            relay(gate)
    except (EOFError, ConnectionError):
        sys.exit()
