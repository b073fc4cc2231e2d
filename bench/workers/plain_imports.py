"""Import torch, and note the objects that a plain script, without framecost, would have at this point.

A garbage collection takes longer the more objects there are, and framecost's imports add many. They must not slow the
model that is being timed. So in a worker that times a foreign case, the collector visits the objects that are noted
here, and skips those from later imports.

The process that workers are forked from imports this module after any model zoos, and before the libraries that only
framecost needs.
"""

import torch  # noqa: F401

from framecost.bench.workers.collector import note_plain_objects

note_plain_objects()
