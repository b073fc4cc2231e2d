"""Published accuracies of four approaches on one backbone, beside the nearest of a report's own rows."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from framecost.bench.records.record import Record
from framecost.reports.data.figures import fixed
from framecost.reports.data.naming import row_name, users_rows
from framecost.reports.data.words import distinct, listed
from framecost.reports.formats.document import Block, Columns, section, table_of


class PublishedRow(NamedTuple):
    """One network in the published table."""

    approach: str
    gmacs: float
    # Top-1 accuracy in percent, on the "Mini" versions of three data sets.
    something_something: float
    kinetics: float
    moments: float
    # The name of our model that is most like this network, and a sentence on how the two differ.
    nearest_model: str
    difference: str


_POOLING = PublishedRow("Pooling", 32.7, 33.94, 72.14, 22.57, "pool-avg", "The same method.")
# The networks that model time, which the source compares with pooling.
_TEMPORAL = [
    PublishedRow(
        "Separable 3D (S3D)", 39.5, 61.31, 71.87, 24.42, "conv2plus1d",
        "Ours widens each pair of convolutions to the size of a 3D one, and so costs more.",
    ),
    PublishedRow(
        "Inflated 3D (I3D)", 64.2, 62.63, 73.35, 24.57, "conv3d",
        "The same method, with a kernel of 3 frames.",
    ),
    PublishedRow(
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
    """Say how much accuracy modelling time adds to pooling.

    The classes of Something-Something depend on motion, and those of Kinetics hardly do.
    """
    mean_gain_on_something = fmean(row.something_something - _POOLING.something_something for row in _TEMPORAL)
    best_gain_on_kinetics = max(row.kinetics - _POOLING.kinetics for row in _TEMPORAL)
    return (
        f"In published results (Chen et al., 2021), modelling time adds about {round(mean_gain_on_something, -1):.0f} "
        f"points on Mini-Something-Something, and at most {math.ceil(best_gain_on_kinetics)} on Mini-Kinetics."
    )


def published_section(records: Sequence[Record]) -> list[Block]:
    """Make the section, if the records hold a temporal block or an approach that the source compares with pooling.

    A report about the user's own model or block has no such section, since the source has no figure for those.
    """
    if users_rows(records):
        return []
    block_names = [row_name(record) for record in records if record.is_block()]
    models = {record.model for record in records}
    if not block_names and models.isdisjoint(row.nearest_model for row in _TEMPORAL):
        return []

    def nearest_rows(row: PublishedRow) -> str:
        names = [row_name(record) for record in records if record.model == row.nearest_model]
        return distinct(names, ", ") if names else f"{row.nearest_model} (not in this run)"

    columns: Columns[PublishedRow] = {
        "Published network": lambda row: row.approach,
        "Published GMACs": lambda row: fixed(row.gmacs, 1),
        "Mini-Something-Something v2": lambda row: fixed(row.something_something),
        "Mini-Kinetics-400": lambda row: fixed(row.kinetics),
        "Mini-Moments": lambda row: fixed(row.moments),
        "Nearest of ours": nearest_rows,
        "How they differ": lambda row: row.difference,
    }
    introduction = f"{published_gain()} So whether a block is worth its cost depends first on the data set."
    if block_names:
        introduction += f" The source has no figure for {listed(block_names)}."
    table = table_of("published-accuracy", [_POOLING, *_TEMPORAL], columns, _SOURCE)
    return section("Published accuracies on real video", introduction, table)
