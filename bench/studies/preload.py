"""Imported once by the fork server, so that no worker pays for imports."""

import gc

import torch._dynamo  # noqa: F401  (torch imports it at the first dispatch mode)

import framecost.bench.planning.resolve
import framecost.bench.studies.studies
import framecost.bench.studies.video
import framecost.bench.workers.serving  # noqa: F401
from framecost.bench.timing.scenario import scenarios
from framecost.models.registry import entries

entries()
scenarios()
# Collections would otherwise touch, and so copy, every page shared with the server.
gc.freeze()
