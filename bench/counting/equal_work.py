"""Check that a model's later calls do the same work as its first, so that one call's cost stands for them all."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from framecost.bench.counting.tally import Tally, tallying
from framecost.bench.host.user_code import is_out_of_memory

# One call of a model, with its arguments already bound.
BoundCall = Callable[[], Any]
# A model that prunes tokens by their values may do a little more work for one clip than for the next. So two calls
# count as equal while their macs, and their `operations` as `Work` defines them, differ by less than these shares.
_MACS_TOLERANCE = 0.05
_OPERATIONS_TOLERANCE = 0.2


class Amount(NamedTuple):
    """An amount of work. Its `fixed` part depends on no input, so a model may cache that part and skip it later."""

    total: int
    fixed: int


class Work(NamedTuple):
    """What one call did. `operations` adds up its macs, its elementwise operations and the floats that it moved."""

    macs: Amount
    operations: Amount


def work_of(module: nn.Module, call: BoundCall) -> Work | None:
    """Make a call and count its work. Return None if the call fails under the counter."""
    try:
        # The tally adds up the work of every operator that runs in this block.
        with torch.no_grad(), tallying(module, make_tally=Tally) as tally:
            call()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None
    return Work(Amount(tally.macs, tally.fixed_macs), Amount(tally.operations, tally.fixed_operations))


def _unequal(first: int, later: int, unit: str) -> str:
    return (
        f"Its cost is withheld, as its calls do unequal work: one has {first:,} {unit}, and a later one {later:,}. "
        "Measure each kind of call as a model of its own, or fill its state in the factory."
    )


def explain_unequal_work(first: Work | None, later: Work | None) -> str | None:
    """Say why the model's cost is withheld, if both calls were counted and their work differs."""
    if first is None or later is None:
        return None
    comparisons = (
        ("macs", first.macs, later.macs, _MACS_TOLERANCE),
        ("operations", first.operations, later.operations, _OPERATIONS_TOLERANCE),
    )
    for unit, first_amount, later_amount, tolerance in comparisons:
        # A later call may skip all of the first call's fixed work, so the lower bound leaves that out.
        least = (1 - tolerance) * (first_amount.total - first_amount.fixed)
        most = first_amount.total / (1 - tolerance)
        if not least <= later_amount.total <= most:
            return _unequal(first_amount.total, later_amount.total, unit)
    return None


def explain_growing_macs(first: int, later: int) -> str | None:
    """Say why the first call's macs are withheld, if a later call has more, as when it attends to a cache."""
    return _unequal(first, later, "macs") if later > first / (1 - _MACS_TOLERANCE) else None


def find_unequal_call(
    first: Work | None, module: nn.Module, next_call: Callable[[], BoundCall], most_calls: int, seconds: float
) -> str | None:
    """Count further calls until one differs from the `first`, and explain how it does. Return None if none does.

    `next_call` prepares each further call, and returns it.
    A model may do its full work only on key frames, so one further call is not enough. The search ends after
    `most_calls`, or once `seconds` have passed and two calls have been counted.
    """
    deadline = time.monotonic() + seconds
    for calls_counted in range(1, most_calls + 1):
        if explanation := explain_unequal_work(first, work_of(module, next_call())):
            return explanation
        if calls_counted >= 2 and time.monotonic() > deadline:
            break
    return None
