"""Import what workers need, once, in the server process that they are forked from, so that none pays for imports."""

import gc

import torch._dynamo  # noqa: F401  (torch would import it when a worker first watches operators)

import framecost.bench.planning.resolve
import framecost.bench.studies.studies
import framecost.bench.studies.video
import framecost.bench.workers.serving  # noqa: F401
from framecost.bench.timing.scenario import scenarios
from framecost.models.registry import entries

# Listing the entries and the scenarios imports their files.
entries()
scenarios()
# A forked worker shares the server's memory until it writes to a page. Garbage collection writes to every object that
# it visits, so the objects so far are frozen, which keeps it away from them.
gc.freeze()
