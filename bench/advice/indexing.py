"""Write a recorded index, such as `[:, 1:, :8]`, as code that suits every call of its line.

A trace holds only the numbers that the model computed. Where those follow the length of an axis, the code must too.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

# A bound is sought among the fractions of its axis that have at most this denominator.
_MAX_DENOMINATOR = 32


def _bound_code(bounds: Sequence[int | None], lengths: Sequence[int], axis: int) -> str | None:
    """Write one end of a slice. `bounds` and `lengths` have that end and the axis's length in each call."""
    ends = set()
    for bound, length in zip(bounds, lengths, strict=True):
        if bound is None or bound >= length:
            ends.add("")
        else:
            # A bound near the end is counted from the end, so that `: frames - 1` holds for clips of any length.
            ends.add(str(bound - length if bound > length / 2 else bound))
    if len(ends) == 1:
        return ends.pop()
    if len(set(bounds)) == 1:
        return str(bounds[0])
    # The bound differs between the calls, so look for a fraction of the axis that gives it in all of them.
    for denominator, times in product(range(2, _MAX_DENOMINATOR + 1), range(1, _MAX_DENOMINATOR)):
        if [length // denominator * times for length in lengths] == list(bounds):
            return f"x.shape[{axis}] // {denominator}" + (f" * {times}" if times > 1 else "")
    return None


def _item_code(items: Sequence[Any], lengths: Sequence[int], axis: int) -> str | None:
    """Write the index of one axis. `items` has that index in each call, as a number or a slice."""
    if all(type(item) is int for item in items):
        return _bound_code(items, lengths, axis)
    if not all(isinstance(item, slice) and item.step in (None, 1) for item in items):
        return None
    # A slice that starts past the end is empty, and an omitted start would make it whole.
    if any(item.start is not None and item.start >= length for item, length in zip(items, lengths, strict=True)):
        return None
    start = _bound_code([None if item.start == 0 else item.start for item in items], lengths, axis)
    stop = _bound_code([item.stop for item in items], lengths, axis)
    return None if start is None or stop is None else f"{start}:{stop}"


def _without_ellipsis(index: Any, rank: int) -> list[Any]:
    items = list(index) if isinstance(index, tuple) else [index]
    if Ellipsis in items:
        at = items.index(Ellipsis)
        items[at : at + 1] = [slice(None)] * (rank - len(items) + 1)
    return items


def index_code(indices: Sequence[Any], shapes: Sequence[Sequence[int]]) -> str | None:
    """Write what goes between the brackets of `x[...]`, given the index and the shape of `x` in each call.

    Returns None if no one expression gives all the indices.
    """
    calls = [_without_ellipsis(index, len(shape)) for index, shape in zip(indices, shapes, strict=True)]
    if len({len(items) for items in calls}) > 1 or any(None in items for items in calls):
        return None
    codes = []
    for axis, items in enumerate(zip(*calls, strict=True)):
        code = _item_code(items, [shape[axis] for shape in shapes], axis)
        if code is None:
            return None
        codes.append(code)
    return ", ".join(codes)
