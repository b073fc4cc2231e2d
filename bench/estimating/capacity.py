"""Find the largest batch, or the most frames, that fit in each of several memories, from a few replays.

The memory that a call needs is the largest of several sums that each grow with the batch or the clip, so it is convex.
A chord between two replays therefore lies above it, and the extension of a neighbouring chord lies below.
"""

import math
from collections.abc import Callable, Iterable

Point = tuple[float, float]
_MOST_REPLAYS = 16
# The search ends when its bounds are this close. When it runs out of replays, it settles for the second.
_CLOSE, _CLOSE_ENOUGH = 1.02, 1.1
_OVERSHOOT = 1.1
_ON_THE_CURVE = 0.002


def _crossing(first: Point, second: Point, memory: float) -> float:
    """Where the line through two points reaches `memory`."""
    (start, low), (end, high) = first, second
    return start + (memory - low) * (end - start) / (high - low) if high > low else math.inf


class Search:
    """Searches the sizes that lie whole `step`s from the known one, up to `most`, for the largest that fits.

    `need_at` replays one size, and returns infinity if the model refuses it. `fixed` is the part of the need that
    no size changes. A replay beyond `reach` would take too long, so the curve is extended from there.
    """

    def __init__(
        self, need_at: Callable[[int], float], known: dict[int, float], fixed: float, step: int, most: int, reach: int
    ) -> None:
        self._need_at, self._known, self._fixed = need_at, dict(known), fixed
        self._step, self._most, self._smallest = step, most, min(known) % step or step
        self._reach = self._rounded(reach)
        self._replays_left = _MOST_REPLAYS

    def largest_in(self, memories: Iterable[float]) -> dict[float, int | None]:
        """The largest size for each memory: 0 if none fits, and None if it could not be found."""
        ordered = sorted(set(memories))
        # The replays for the two ends usually settle all that lie between.
        self._largest(ordered[-1])
        return {memory: self._largest(memory) for memory in ordered}

    def _rounded(self, size: float) -> int:
        steps = (int(min(size, self._most) + 1e-6) - self._smallest) // self._step
        return self._smallest + steps * self._step if steps >= 0 else 0

    def _largest(self, memory: float) -> int | None:
        if self._fixed > memory:
            return 0
        while True:
            low, high = map(self._rounded, self._bounds(memory))
            if high <= low * _CLOSE:
                return low
            if not self._sides(memory)[1] and low >= self._reach:
                return self._beyond_reach(memory)
            size = self._next_size(memory, low, high)
            if size in self._known or not self._replays_left:
                return low if high <= low * _CLOSE_ENOUGH else None
            self._replays_left -= 1
            self._known[size] = self._need_at(size)

    def _sides(self, memory: float) -> tuple[list[Point], list[Point]]:
        """The replays that fit, and the larger ones that do not. A size that is too small for the model is neither."""
        smallest = min(size for size, need in self._known.items() if need < math.inf)
        points: list[Point] = sorted(point for point in self._known.items() if point[0] >= smallest)
        first_over = next((at for at, (_, need) in enumerate(points) if need > memory), len(points))
        return points[:first_over], points[first_over:]

    def _bounds(self, memory: float) -> tuple[float, float]:
        """A size that surely fits, and one beyond which none does."""
        within, over = self._sides(memory)
        low = float(within[-1][0] if within else 0)
        high = over[0][0] - 1 if over else math.inf
        if within and over and over[0][1] < math.inf:
            low = _crossing(within[-1], over[0], memory)
        for neighbours in (within[-2:], over[:2]):
            if len(neighbours) == 2 and neighbours[1][1] < math.inf:
                high = min(high, _crossing(neighbours[0], neighbours[1], memory))
        return low, max(low, high)

    def _next_size(self, memory: float, low: int, high: int) -> int:
        within, over = self._sides(memory)
        nearest = within[-1] if within else over[0]
        in_proportion = _crossing((0, self._fixed), nearest, memory)
        if not over:
            size = min(max(in_proportion, nearest[0] + self._step) * _OVERSHOOT, self._reach)
        elif not within:
            size = min(in_proportion, high)
        elif over[0][1] == math.inf:
            size = min(math.sqrt(low * (high + 1)), high)
        else:
            # As a power of the size, which suits both convolutions and attention that stores its scores.
            first, second = ((math.log(n), math.log(max(1, need - self._fixed))) for n, need in (nearest, over[0]))
            power_law = math.exp(_crossing(first, second, math.log(max(1, memory - self._fixed))))
            size = min(max(power_law, low + self._step), high)
        rounded = max(self._smallest, self._rounded(size))
        return rounded + self._step if rounded in self._known and rounded < high else rounded

    def _beyond_reach(self, memory: float) -> int | None:
        """Extend the last three replays, if they lie nearly on a line, or on a parabola that a fourth confirms."""
        for share in (1 / 2, 3 / 4, 1 / 4):
            if (size := max(self._smallest, self._rounded(share * max(self._known)))) not in self._known:
                self._known[size] = self._need_at(size)
            points = sorted(point for point in self._known.items() if point[1] < math.inf)
            if len(points) < 3:
                continue
            (first, low), (second, middle), (last, high) = points[-3:]
            slope = (high - middle) / (last - second)
            bend = max(0, slope - (middle - low) / (second - first)) / (last - first)
            straight = min(_crossing(points[-2], points[-1], memory), self._most)
            # The parabola's root, in the form that stays exact when it hardly bends.
            steep, room = slope + bend * (last - second), memory - high
            curved = min(straight, last + 2 * room / max(1e-9, steep + math.sqrt(steep**2 + 4 * bend * room)))
            errors = [need - high - (n - last) * (slope + bend * (n - second)) for n, need in points[-4:-3]]
            is_confirmed = any(abs(error) < _ON_THE_CURVE * (high - low) for error in errors)
            if is_confirmed or straight <= curved * _CLOSE_ENOUGH:
                return self._rounded(curved)
        return None
