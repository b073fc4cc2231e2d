"""Check that a model's later calls do the work of the one that was counted."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from framecost.bench.counting.tally import Tally, tallying
from framecost.bench.host.user_errors import is_out_of_memory

Step = Callable[[], Any]
# A model that prunes by the data does a little more for one clip than for the next.
_MACS_TOLERANCE, _OPERATIONS_TOLERANCE = 0.05, 0.2


class Amount(NamedTuple):
    """An amount of work. Its `fixed` part depends on no input, so a later call may leave that part out."""

    total: int
    fixed: int


class Work(NamedTuple):
    macs: Amount
    operations: Amount


def work_of(module: nn.Module, call: Step) -> Work | None:
    """Make a call, and count its work if it can be watched."""
    try:
        with torch.no_grad(), tallying(module, Tally) as tally:
            call()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None
    return Work(Amount(tally.macs, tally.fixed_macs), Amount(tally.elements, tally.fixed_elements))


def difference(first: Work | None, later: Work | None) -> str | None:
    """If the later call does other work than the first, say why their cost is withheld."""
    kinds = zip(Work._fields, (_MACS_TOLERANCE, _OPERATIONS_TOLERANCE), first or (), later or (), strict=False)
    for name, tolerance, a, b in kinds:
        if not (1 - tolerance) * (a.total - a.fixed) <= b.total <= a.total / (1 - tolerance):
            return (
                f"Its cost is withheld, as its calls do unequal work: one has {a.total:,} {name}, and a later one "
                f"{b.total:,}. Measure each kind of call as a model of its own, or fill its state in the factory."
            )
    return None


def difference_in_next(
    first: Work | None, module: nn.Module, next_call: Callable[[], Step], most: int, seconds: float
) -> str | None:
    """Watch calls in a row, as a model may do its full work only on key frames. At least two are watched."""
    end = time.monotonic() + seconds
    for watched in range(1, most + 1):
        if found := difference(first, work_of(module, next_call())):
            return found
        if watched >= 2 and time.monotonic() > end:
            break
    return None
