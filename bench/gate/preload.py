"""Imported once by a side's fork server."""

import gc
import sys

import torch._dynamo  # noqa: F401  (torch imports it at the first dispatch mode, and in its profiler)

import framecost.bench.workers.serving
from framecost.bench.gate import agent
from framecost.bench.gate.imports import OwnImports

_imports = OwnImports.of_this_side()
# The working tree is to be left as it was.
sys.dont_write_bytecode |= _imports.tree == _imports.root
_imports.install()
try:
    import framecost.bench.gate.jobs  # noqa: F401
    from framecost.models.registry import entries

    entries()
except Exception as error:  # the registry is code under test, and may be broken
    agent.import_failures.append(error)
gc.freeze()
