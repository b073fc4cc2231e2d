"""Import torch, and note the objects that a plain script, without framecost, would have at this point.

The fork server imports this after any model zoos, and before framecost's own libraries. A worker that times a model
later lets the garbage collector visit only the noted objects, so that framecost does not slow its collections.
"""

import torch  # noqa: F401

from framecost.bench.workers.collector import note_plain_objects

note_plain_objects()
