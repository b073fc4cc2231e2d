"""Published accuracies of four approaches on one backbone, beside the nearest of a report's own rows."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from framecost.bench.records.record import Record
from framecost.reports.data.figures import fixed
from framecost.reports.data.naming import row_name
from framecost.reports.data.words import distinct, listed
from framecost.reports.formats.document import Block, Columns, section, table_of


class Printed(NamedTuple):
    """A row of the source. `nearest` is our model that is most like it, and `difference` how the two differ."""

    approach: str
    gmacs: float
    something: float
    kinetics: float
    moments: float
    nearest: str
    difference: str


_POOLING = Printed("Pooling", 32.7, 33.94, 72.14, 22.57, "pool-avg", "The same method.")
_TEMPORAL = [
    Printed(
        "Separable 3D (S3D)", 39.5, 61.31, 71.87, 24.42, "conv2plus1d",
        "Ours widens each pair of convolutions to the size of a 3D one, and so costs more.",
    ),
    Printed("Inflated 3D (I3D)", 64.2, 62.63, 73.35, 24.57, "conv3d", "The same method, with a kernel of 3 frames."),
    Printed(
        "Depthwise temporal convolution in each block (TAM)", 32.8, 65.44, 74.07, 25.97, "shift",
        "Not the same method: theirs learns three taps for each channel, where a shift has fixed ones.",
    ),
]  # fmt: skip
_SOURCE = (
    "Published, and not measured here: top-1 accuracy (%) of a ResNet-50 on 8 frames of 224 × 224, trained from "
    "ImageNet weights, whatever this report's backbone and clips are. The source is Chen et al., CVPR 2021, in "
    "benchmark_mini.md of IBM/action-recognition-pytorch at 67cc96f."
)


def published_gain() -> str:
    """Say what modelling time adds to pooling where the classes depend on motion, and where they hardly do."""
    something = fmean(row.something - _POOLING.something for row in _TEMPORAL)
    kinetics = max(row.kinetics - _POOLING.kinetics for row in _TEMPORAL)
    return (
        f"In published results (Chen et al., 2021), modelling time adds about {round(something, -1):.0f} points on "
        f"Mini-Something-Something, and at most {math.ceil(kinetics)} on Mini-Kinetics."
    )


def published_section(records: Sequence[Record]) -> list[Block]:
    """Make the section, if the records hold a temporal block or an approach that the source compares with pooling."""
    blocks = [row_name(record) for record in records if record.is_block()]
    if not blocks and {record.model for record in records}.isdisjoint(row.nearest for row in _TEMPORAL):
        return []

    def ours(row: Printed) -> str:
        return distinct((row_name(record) for record in records if record.model == row.nearest), ", ")

    columns: Columns[Printed] = {
        "Published network": lambda row: row.approach,
        "Published GMACs": lambda row: fixed(row.gmacs, 1),
        "Mini-Something-Something v2": lambda row: fixed(row.something),
        "Mini-Kinetics-400": lambda row: fixed(row.kinetics),
        "Mini-Moments": lambda row: fixed(row.moments),
        "Nearest of ours": lambda row: ours(row) or f"{row.nearest} (not in this run)",
        "How they differ": lambda row: row.difference,
    }
    unmatched = f" The source has no figure for {listed(blocks)}." if blocks else ""
    advice = f"{published_gain()} So whether a block is worth its cost depends first on the data set.{unmatched}"
    table = table_of("published-accuracy", [_POOLING, *_TEMPORAL], columns, _SOURCE)
    return section("Published accuracies on real video", advice, table)
