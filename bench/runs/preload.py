"""Imported once by the fork server, so that no worker pays for imports."""

import gc

import torch._dynamo  # noqa: F401  (torch imports it at the first dispatch mode)

import framecost.bench.planning.resolve
import framecost.bench.runs.studies
import framecost.bench.runs.video
import framecost.bench.workers.serving  # noqa: F401
from framecost.models.registry import entries

entries()
# Collections would otherwise touch, and so copy, every page shared with the server.
gc.freeze()
