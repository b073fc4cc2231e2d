"""Find the largest batch, or the most frames, that fit in each of several GPU memories, from a few replays.

A replay runs the model on shapes alone, and gives its "need": the memory that it needs at one "size", which is a batch
size or a number of frames. The need is the largest of several sums that each grow with the size, so it is a convex
function of the size. A straight line through two replays therefore lies above the need between them, and below the need
outside them. Such lines bound the "limit", which is the largest size that fits, from both sides.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

# One search may spend this many replays on narrowing its bounds. All the GPU memories share that allowance.
_MOST_REPLAYS = 16
# The search ends when its upper bound is at most this many times its lower bound.
_TARGET_RATIO = 1.02
# A search that can get no closer still gives an answer if its bounds are within this ratio.
_ACCEPTABLE_RATIO = 1.1
# While every size tried fits, the next one aims this far past the predicted limit, so as to find one that does not.
_OVERSHOOT = 1.1
# To extrapolate, a parabola is fitted to three replays. It is trusted if its error at a fourth replay is less than this
# share of the amount by which the need rises over those three.
_PARABOLA_TOLERANCE = 0.002


class Point(NamedTuple):
    """The result of one replay. The need is infinite if the model refuses that size."""

    size: float
    need: float


def _crossing(first: Point, second: Point, memory: float) -> float:
    """The size at which the line through two points reaches `memory`, or infinity if the line does not rise."""
    if second.need > first.need:
        return first.size + (memory - first.need) * (second.size - first.size) / (second.need - first.need)
    return math.inf


class Search:
    """Searches for the largest size that fits, up to `most`.

    `known` maps a size that was replayed already to its need. The search tries only sizes that differ from that one by
    a multiple of `step`. `need_at` replays one size, and returns infinity if the model refuses it. `fixed_need` is the
    part of the need that no size changes. A replay of a size beyond `replay_limit` would take too long, so the need is
    extrapolated there.
    """

    def __init__(
        self,
        need_at: Callable[[int], float],
        known: dict[int, float],
        fixed_need: float,
        step: int,
        most: int,
        replay_limit: int,
    ) -> None:
        self._need_at = need_at
        self._known = dict(known)
        self._fixed_need = fixed_need
        self._step = step
        self._most = most
        # This is the smallest positive size that differs from the known size by a multiple of `step`.
        self._smallest = (min(known) - 1) % step + 1
        self._replay_limit = self._round_down(replay_limit)
        self._replays_left = _MOST_REPLAYS

    def largest_in(self, memories: Iterable[float]) -> dict[float, int | None]:
        """The largest size for each memory: 0 if none fits, and None if it could not be found."""
        ordered = sorted(set(memories))
        # The replays for the largest and the smallest memory usually settle the memories between them too. So the
        # largest is searched first, and the rest follow from the smallest up.
        self._largest(ordered[-1])
        return {memory: self._largest(memory) for memory in ordered}

    def _round_down(self, size: float) -> int:
        """The largest size that the search may try and that is no larger than `size`, or 0 if there is none."""
        # The small addend keeps a rounding error from turning 8 into 7.
        steps = (int(min(size, self._most) + 1e-6) - self._smallest) // self._step
        return self._smallest + steps * self._step if steps >= 0 else 0

    def _largest(self, memory: float) -> int | None:
        """Replay more sizes until the bounds on the largest that fits in `memory` are close."""
        if self._fixed_need > memory:
            return 0
        while True:
            low, high = map(self._round_down, self._bounds(memory))
            if high <= low * _TARGET_RATIO:
                return low
            _, too_large = self._split_replays(memory)
            if not too_large and low >= self._replay_limit:
                return self._extrapolate(memory)
            size = self._next_size(memory, low, high)
            if size in self._known or not self._replays_left:
                return low if high <= low * _ACCEPTABLE_RATIO else None
            self._replays_left -= 1
            self._known[size] = self._need_at(size)

    def _points(self) -> list[Point]:
        """Every replay so far, by rising size."""
        return [Point(size, need) for size, need in sorted(self._known.items())]

    def _split_replays(self, memory: float) -> tuple[list[Point], list[Point]]:
        """The replays that fit, and the larger ones that do not. Sizes refused as too small are in neither list."""
        smallest_accepted = min(size for size, need in self._known.items() if need < math.inf)
        points = [point for point in self._points() if point.size >= smallest_accepted]
        for index, point in enumerate(points):
            if point.need > memory:
                return points[:index], points[index:]
        return points, []

    def _bounds(self, memory: float) -> tuple[float, float]:
        """Return a size that surely fits, and one beyond which none does."""
        fitting, too_large = self._split_replays(memory)
        low = float(fitting[-1].size if fitting else 0)
        high = too_large[0].size - 1 if too_large else math.inf
        # The line between the two replays around the limit lies above the need, so its crossing surely fits.
        if fitting and too_large and too_large[0].need < math.inf:
            low = _crossing(fitting[-1], too_large[0], memory)
        # A line through two replays on one side of the limit lies below the need at the limit, so no size beyond that
        # line's crossing fits.
        for pair in (fitting[-2:], too_large[:2]):
            if len(pair) == 2 and pair[1].need < math.inf:
                high = min(high, _crossing(pair[0], pair[1], memory))
        return low, max(low, high)

    def _next_size(self, memory: float, low: int, high: int) -> int:
        """Choose the size to replay next, given the bounds so far."""
        fitting, too_large = self._split_replays(memory)
        nearest = fitting[-1] if fitting else too_large[0]
        # This would be the limit if all but the fixed need grew in proportion to the size.
        linear_guess = _crossing(Point(0, self._fixed_need), nearest, memory)
        if not too_large:
            size = min(max(linear_guess, nearest.size + self._step) * _OVERSHOOT, self._replay_limit)
        elif not fitting:
            size = min(linear_guess, high)
        elif too_large[0].need == math.inf:
            # A refused size says nothing about the need, so the search bisects, on a logarithmic scale.
            size = min(math.sqrt(low * (high + 1)), high)
        else:
            guess = self._power_law_guess(nearest, too_large[0], memory)
            size = min(max(guess, low + self._step), high)
        rounded = max(self._smallest, self._round_down(size))
        if rounded in self._known and rounded < high:
            return rounded + self._step
        return rounded

    def _power_law_guess(self, below: Point, above: Point, memory: float) -> float:
        """Guess the limit between two replays, if all but the fixed need grows as a power of the size.

        That suits both convolutions, whose power is 1, and attention that stores its scores, whose power is 2.
        """

        def log_growth(need: float) -> float:
            return math.log(max(1, need - self._fixed_need))

        log_below = Point(math.log(below.size), log_growth(below.need))
        log_above = Point(math.log(above.size), log_growth(above.need))
        return math.exp(_crossing(log_below, log_above, log_growth(memory)))

    def _extrapolate(self, memory: float) -> int | None:
        """Find a limit that lies beyond the sizes that can be replayed, or return None if that would be unreliable.

        If the replays so far do not settle it, up to three smaller sizes are replayed too.
        """
        for share in (1 / 2, 3 / 4, 1 / 4):
            size = max(self._smallest, self._round_down(share * max(self._known)))
            if size not in self._known:
                self._known[size] = self._need_at(size)
            points = [point for point in self._points() if point.need < math.inf]
            if len(points) >= 3:
                limit = self._limit_by_parabola(points, memory)
                if limit is not None:
                    return self._round_down(limit)
        return None

    def _limit_by_parabola(self, points: list[Point], memory: float) -> float | None:
        """Extend the parabola through the last three points to `memory`.

        It is trusted only if it is nearly a straight line, or if a fourth point lies on it too.
        """
        first, middle, last = points[-3:]
        # In Newton's form, the need at size n is last.need + (n - last.size) * (slope + curvature * (n - middle.size)).
        slope = (last.need - middle.need) / (last.size - middle.size)
        earlier_slope = (middle.need - first.need) / (middle.size - first.size)
        curvature = max(0, slope - earlier_slope) / (last.size - first.size)

        # The limit is the size at which that parabola reaches `memory`. This form of the quadratic formula stays exact
        # when the curvature is near 0, and the floor on its denominator prevents a division by zero.
        slope_at_last = slope + curvature * (last.size - middle.size)
        spare_memory = memory - last.need
        denominator = max(1e-9, slope_at_last + math.sqrt(slope_at_last**2 + 4 * curvature * spare_memory))
        limit_by_line = min(_crossing(middle, last, memory), self._most)
        limit = min(limit_by_line, last.size + 2 * spare_memory / denominator)
        if limit_by_line <= limit * _ACCEPTABLE_RATIO:
            return limit

        if len(points) >= 4:
            fourth = points[-4]
            predicted_change = (fourth.size - last.size) * (slope + curvature * (fourth.size - middle.size))
            error = fourth.need - last.need - predicted_change
            if abs(error) < _PARABOLA_TOLERANCE * (last.need - first.need):
                return limit
        return None
