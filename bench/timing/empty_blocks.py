"""Name the two cases that show what it costs to insert any block, so that a user's block is not charged for it.

A user's temporal block runs inside a wrapper of ours, and in a process that is set up for other people's code. Together
those add about 2% to a small ResNet's time, which our own blocks do not pay. So a round also times the backbone with an
empty block in the same place and layout, and the backbone alone, and takes their difference off the block's time.
"""

import math
from typing import NamedTuple

from framecost.bench.planning.plan import baseline_of
from framecost.bench.records.case import Case
from framecost.bench.workload.layout_copies import EmptyBlock, leaves_out_copies

# A stalled process could make the empty block seem to cost more than the user's whole call.
_LARGEST_INSERTION_SHARE = 0.5


class Insertion(NamedTuple):
    """A block's backbone on the block's input: with an empty block inserted, and with none."""

    empty: Case
    bare: Case


def insertion_of(case: Case) -> Insertion | None:
    """The cases that measure the insertion of a block. A network that is measured as deployed has none."""
    if not leaves_out_copies(case):
        return None
    place, _, _ = case.model.partition(":")
    bare = baseline_of(case)
    assert bare is not None
    return Insertion(case.but(model=f"{place}:{EmptyBlock.__module__}:{EmptyBlock.__name__}", options={}), bare)


def log_share_without_insertion(block_over_bare: float, empty_over_bare: float) -> float:
    """The log of the share of a block's time that is left without its insertion, from the logs of two ratios."""
    insertion_share = math.expm1(empty_over_bare) / math.exp(block_over_bare)
    return math.log1p(-min(insertion_share, _LARGEST_INSERTION_SHARE))
