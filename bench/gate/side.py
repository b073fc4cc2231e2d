"""One side of a comparison, as the gate sees it: a tree, a Python, and a server of workers."""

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

from framecost.bench.gate.imports import TREES
from framecost.bench.host.user_code import package_folder
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.errors import InputError

Result = TypeVar("Result")
_EXIT_S = 2
_START = "import sys; from framecost.bench.gate.agent import main; main(int(sys.argv[1]))"


def _link_harness(folder: Path, tree: Path) -> None:
    """This installation of framecost, for any Python to import. In framecost's own repository, with `tree`'s models."""
    (folder / "framecost").mkdir(parents=True)
    parts = {path.name: path for path in package_folder().iterdir() if path.name != "__pycache__"}
    if (tree / "src/framecost/__init__.py").is_file() and (tree / "models/registry.py").is_file():
        parts["models"] = tree / "models"
    for name, path in parts.items():
        (folder / "framecost" / name).symlink_to(path)


class Side:
    """One version of the code, in processes of its own. The base runs in its copy of the working tree's `folder`."""

    def __init__(self, root: Path, tree: Path, folder: Path, scratch: Path, python: Path | None = None) -> None:
        self.root, self.tree, self.scratch = root, tree, scratch
        self.python = str(python or sys.executable)
        self.folder = tree / folder.relative_to(root)
        self.folder.mkdir(parents=True, exist_ok=True)
        _link_harness(scratch, tree)
        # What this side calls the models that have been renamed since.
        self.former_names: dict[str, str] = {}
        self._agent: subprocess.Popen[bytes] | None = None

    def start(self, limits: Limits, zoos: Sequence[str], hash_seed: int) -> None:
        """Start a new server: workers inherit its address layout, which can favour one side."""
        self.stop()
        inherited = [
            str(Path(entry).absolute()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
        ]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(self.scratch), *inherited]),
            "PYTHONHASHSEED": str(hash_seed),
            "PWD": str(self.folder),
            TREES: json.dumps([str(self.root), str(self.tree)]),
        }
        self._connection, theirs = Pipe()
        try:
            with theirs:
                self._agent = subprocess.Popen(
                    [self.python, "-P", "-c", _START, str(theirs.fileno())],
                    cwd=self.folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            missing = self._connection.recv()
        except (OSError, EOFError):
            raise InputError(f"{self.python} did not start. Give --base-python a Python 3.11 or later.") from None
        if missing:
            raise InputError(f"{self.python} cannot import {', '.join(missing)}. Install framecost there too.")
        self._connection.send((astuple(limits), list(zoos)))

    def fresh(self, threads: int = 1, device: str = "cpu") -> None:
        """Replace the worker."""
        self.call("fresh", threads, device)

    def call(self, job: str, *args: Any) -> Any:
        """Run a function of `jobs` in the worker. "run_for" takes seconds and a job's name, as a `Worker`'s does."""
        if args and isinstance(args[0], dict) and args[0].get("model") in self.former_names:
            args = (args[0] | {"model": self.former_names[args[0]["model"]]}, *args[1:])
        try:
            self._connection.send((job, *args))
            worked, reply = self._connection.recv()
        except (EOFError, OSError):
            raise InputError(f"The workers of {self.python} stopped. Check that it can import torch.") from None
        if not worked:
            status, cause, bad_input, unknown_option = reply
            raise CaseFailure(status, cause.replace(f"{self.tree}/", ""), bad_input, unknown_option)
        return reply

    def ask(self, device: str, job: str, *args: Any) -> Any:
        """Run a job in a fresh worker. Returns None if it fails, so it is for what a verdict can do without."""
        self.fresh(1, device)
        with contextlib.suppress(CaseFailure):
            return self.call(job, *args)

    def stop(self) -> None:
        if self._agent:
            self._agent.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._agent.wait(_EXIT_S)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._agent.pid, signal.SIGKILL)
            self._agent.wait()
            self._agent = None


def on_both(sides: Sequence[Side], step: Callable[[Side], Result]) -> list[Result]:
    """Run a step on both sides at once. The step must time nothing."""
    threads = ThreadPoolExecutor(len(sides))
    try:
        return list(threads.map(step, sides))
    finally:
        threads.shutdown(wait=False)
