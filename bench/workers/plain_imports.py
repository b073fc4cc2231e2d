"""Imported by the fork server after any zoos and before framecost's own libraries, to tell the two kinds apart."""

import torch  # noqa: F401

from framecost.bench.workers.collector import note_plain_objects

note_plain_objects()
