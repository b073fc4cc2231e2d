"""The family of a model, which gives it one colour in every plot."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from framecost.bench.records.record import Record
from framecost.reports.formats.plots import COLOURS, MARKERS

# By words in a registered name, so that stored results and new approaches need no more. The first match counts.
FAMILIES = {
    "optical flow": ("wine", "two-stream|flow"),
    "temporal shift": ("pink", "shift|tsm"),
    "recurrence": ("green", "lstm|gru|lrcn|state-space|mamba"),
    "attention": ("vermilion", "attention|former|vit|swin|videomae|jepa|non-local|token"),
    "fusion": ("orange", "fusion|karpathy"),
    "3D convolution": ("blue", "3d|2plus1d|slowfast"),
    "1D convolution": ("sky", "1d|adapter"),
    "pooling": ("grey", "pool|tsn"),
}


def family(record: Record) -> str | None:
    """None for a model from outside, whose name is the user's choice."""
    if record.is_outside():
        return None
    return next((name for name, (_, words) in FAMILIES.items() if re.search(words, record.model)), None)


def colour(record: Record) -> str:
    name = family(record)
    return COLOURS[FAMILIES[name][0] if name else "black"]


def looks(records: Sequence[Record]) -> list[dict[str, Any]]:
    """Each record's colour, with a marker that tells it from the others of its family."""
    seen: Counter[str] = Counter()
    found = []
    for shade in map(colour, records):
        found.append({"color": shade, "marker": MARKERS[seen[shade] % len(MARKERS)]})
        seen[shade] += 1
    return found
