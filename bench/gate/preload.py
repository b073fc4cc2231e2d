"""Prepare the fork server of one of the gate's sides. Every worker that is forked from it inherits these imports."""

import gc
import sys

# torch imports this slow module when operators are first intercepted or profiled. Every worker would repeat that.
import torch._dynamo  # noqa: F401

# This module holds the loop in which a worker receives its jobs.
import framecost.bench.workers.serving
from framecost.bench.gate import agent
from framecost.bench.gate.imports import SideImportHook

# This hook makes the side import its own version of the repository. Its `root` is the user's working tree, and its
# `tree` is the folder with this side's files.
_imports = SideImportHook.of_this_side()
# The side that runs in the user's working tree must leave no __pycache__ folders there.
if _imports.tree == _imports.root:
    sys.dont_write_bytecode = True
_imports.install()
try:
    # These are the jobs that the gate sends to a worker.
    import framecost.bench.gate.jobs  # noqa: F401
    from framecost.models.registry import entries

    # This call imports every registered model.
    entries()
except Exception as error:
    # The registry is part of the code that the gate tests, so it may be broken. The module `agent` starts every job in
    # a worker, and raises the errors in this list in place of running the job.
    agent.import_failures.append(error)
# A frozen object is never visited by the garbage collector, so the workers keep sharing its memory with the server.
gc.freeze()
