"""One of the two versions that the gate compares: its files, its Python, and the processes that run it.

Each side has an agent (agent.py), a process in the side's Python that passes the gate's requests on to a worker.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, TypeVar

from framecost.bench.gate.imports import TREES_VARIABLE
from framecost.bench.host.user_code import package_folder
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.errors import InputError

Result = TypeVar("Result")
# How long an agent may take to exit before it is killed.
_EXIT_WAIT_S = 2
_AGENT_PROGRAM = "import sys; from framecost.bench.gate.agent import main; main(int(sys.argv[1]))"


def _link_harness(folder: Path, tree: Path) -> None:
    """Make a package `framecost` in `folder` out of symbolic links to this installation, for any Python to import.

    If `tree` is a checkout of framecost itself, its models are the code under test, so the package gets those.
    """
    (folder / "framecost").mkdir(parents=True)
    parts = {path.name: path for path in package_folder().iterdir() if path.name != "__pycache__"}
    if (tree / "src/framecost/__init__.py").is_file() and (tree / "models/registry.py").is_file():
        parts["models"] = tree / "models"
    for name, path in parts.items():
        (folder / "framecost" / name).symlink_to(path)


class Side:
    """One version of the code, in processes of its own.

    `root` is the working tree, and `tree` holds this side's files: it is `root` itself, or a copy of another revision.
    The side runs in its counterpart of the working tree's `folder`, and keeps temporary files in `scratch`.
    """

    def __init__(self, root: Path, tree: Path, folder: Path, scratch: Path, python: Path | None = None) -> None:
        self.root = root
        self.tree = tree
        self.scratch = scratch
        self.python = str(python or sys.executable)
        self.folder = tree / folder.relative_to(root)
        self.folder.mkdir(parents=True, exist_ok=True)
        _link_harness(scratch, tree)
        # This maps a renamed model's name in the working tree to its name in this revision.
        self.former_names: dict[str, str] = {}
        self._agent: subprocess.Popen[bytes] | None = None

    def start(self, limits: Limits, names_to_preload: Sequence[str], hash_seed: int) -> None:
        """Start a new agent with its fork server, in place of any that is running.

        Workers inherit their server's memory addresses, which can favour one side, so the gate restarts the servers
        from time to time. `names_to_preload` are the names of models whose libraries the server imports in advance.
        """
        self.stop()
        # The agent runs in another folder, where relative entries of PYTHONPATH would mean something else.
        inherited = [
            str(Path(entry).absolute()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
        ]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(self.scratch), *inherited]),
            "PYTHONHASHSEED": str(hash_seed),
            "PWD": str(self.folder),
            # An import hook in the side's processes reads this, and redirects imports from the working tree to `tree`.
            TREES_VARIABLE: json.dumps([str(self.root), str(self.tree)]),
        }
        self._connection, agent_end = Pipe()
        try:
            with agent_end:
                self._agent = subprocess.Popen(
                    # Python's -P keeps the current folder off the import path.
                    [self.python, "-P", "-c", _AGENT_PROGRAM, str(agent_end.fileno())],
                    cwd=self.folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[agent_end.fileno()],
                    start_new_session=True,
                )
            # The agent's first message lists the libraries that its Python lacks.
            missing = self._connection.recv()
        except (OSError, EOFError):
            raise InputError(f"{self.python} did not start. Give --base-python a Python 3.11 or later.") from None
        if missing:
            raise InputError(f"{self.python} cannot import {', '.join(missing)}. Install framecost there too.")
        self._connection.send((astuple(limits), list(names_to_preload)))

    def replace_worker(self, threads: int = 1, device: str = "cpu") -> None:
        """Replace the worker with a new process."""
        self.call("replace_worker", threads, device)

    def call(self, job: str, *args: Any) -> Any:
        """Run a function of the module `jobs` in the worker, and return its result.

        The agent itself handles two more jobs. "replace_worker" starts a new worker. "run_for" takes seconds and a
        job's name, and pauses that job once the seconds have passed.
        """
        # A job's first argument may be a case, whose model this side may know under an earlier name.
        if args and isinstance(args[0], dict) and args[0].get("model") in self.former_names:
            args = (args[0] | {"model": self.former_names[args[0]["model"]]}, *args[1:])
        try:
            self._connection.send((job, *args))
            succeeded, reply = self._connection.recv()
        except (EOFError, OSError):
            raise InputError(f"The workers of {self.python} stopped. Check that it can import torch.") from None
        if not succeeded:
            # These are the kind of failure, its message, whether the user's request was wrong, and whether the model
            # was given an option that it lacks. The side's folder, which may be temporary, is cut from the message.
            status, cause, bad_input, unknown_option = reply
            raise CaseFailure(status, cause.replace(f"{self.tree}/", ""), bad_input, unknown_option)
        return reply

    def call_or_none(self, device: str, job: str, *args: Any) -> Any:
        """Run a job in a fresh worker with one thread, and return its result, or None if the job fails.

        This is for details that a verdict can do without.
        """
        self.replace_worker(threads=1, device=device)
        with contextlib.suppress(CaseFailure):
            return self.call(job, *args)

    def stop(self) -> None:
        """End the agent, and kill whatever remains of its process group."""
        if self._agent:
            self._agent.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._agent.wait(_EXIT_WAIT_S)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._agent.pid, signal.SIGKILL)
            self._agent.wait()
            self._agent = None


def on_both(sides: Sequence[Side], step: Callable[[Side], Result]) -> list[Result]:
    """Run a step on both sides at once. The sides then disturb each other, so the step must time nothing."""
    threads = ThreadPoolExecutor(len(sides))
    try:
        return list(threads.map(step, sides))
    finally:
        # After an error or Ctrl-C, the other thread may be waiting for a worker that only the caller will stop.
        threads.shutdown(wait=False)
