"""Import torch, and note the objects that a plain script, without framecost, would have at this point.

The process that workers are forked from imports this after any model zoos, and before framecost's own libraries. Of
all the imported objects, a worker that times a foreign case lets the garbage collector visit only the noted ones, so
that framecost does not slow its collections.
"""

import torch  # noqa: F401

from framecost.bench.workers.collector import note_plain_objects

note_plain_objects()
