"""Find the largest batch, or the most frames, that fit in a GPU's memory, from a few replays.

A replay runs the model on shapes alone, and gives its "need": the memory that it needs at one "size", which is a batch
size or a number of frames. The answer is always a size that was replayed, and that fitted.

The need is the largest of several sums that each grow with the size, so it is a convex function of the size. A straight
line through two replays therefore lies above the need between them, and below the need outside them. Such lines choose
the next size to replay, and show when no size that is much larger can fit.

A `LimitedBy` says what rules out a larger size: the GPU's "memory", a language model's "context" window, the "model"
itself by raising an error, or only the end of the sizes that the "search" tries.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from framecost.bench.records.measurements import LimitedBy

# The search in one GPU's memory makes at most this many replays.
_MOST_REPLAYS = 24
# It ends when no size can fit that is over this many times the largest that did.
_TARGET_RATIO = 1.02
# A search that has used up its replays still gives an answer if it has come within this ratio.
_ACCEPTABLE_RATIO = 1.1
# A line through two neighbouring sizes may be nearly flat, as when a model rounds its frames down. It is not followed
# if it leads over this many times as far as a need that grows in proportion to the size.
_LONGEST_FIRST_JUMP = 2


class Trial(NamedTuple):
    """What the replay of one size showed. The need is infinite if the model did not run."""

    need: float = math.inf
    # The need in each of a few consecutive phases of the call. A phase that is below the peak at a small size may grow
    # faster than the peak does, as a decoder's output does.
    phase_needs: tuple[float, ...] = ()
    # The share of its context window that a video-language model fills.
    context_share: float = 0
    # If the model did not run, one of these is set: what refused the size, or why a replay cannot tell.
    refused_by: LimitedBy | None = None
    doubt: str | None = None


class Limit(NamedTuple):
    """The largest size that fits, which is 0 if none does, and what ends it. If it is unknown, `doubt` says why."""

    size: int | None = None
    limited_by: LimitedBy | None = None
    doubt: str | None = None


class _HardLimit(NamedTuple):
    """The largest size that might run if memory were no limit, with what rules out the next, or why that is unknown."""

    size: int
    limited_by: LimitedBy | None
    doubt: str | None


class _Point(NamedTuple):
    """A point on the graph of some value, such as the need, against the size."""

    size: float
    value: float


def _crossing(first: _Point, second: _Point, level: float) -> float:
    """The size at which the line through two points reaches `level`, or infinity if the line does not rise."""
    if second.value > first.value:
        return first.size + (level - first.value) * (second.size - first.size) / (second.value - first.value)
    return math.inf


class Search:
    """Searches for the largest size that fits, up to `most`. The searches in several memories share their replays.

    `trial_at` replays one size. `known` holds the sizes that were replayed already, of which the model took at least
    one. The search tries only sizes that differ from those by a multiple of `step`. `fixed_need` is the part of the
    need that no size changes. A replay of a size beyond `quick_size` takes long, so the search ends at that size if
    even `most` looks sure to fit.
    """

    def __init__(
        self,
        trial_at: Callable[[int], Trial],
        known: dict[int, Trial],
        fixed_need: float,
        step: int,
        most: int,
        quick_size: float = math.inf,
    ) -> None:
        self._trial_at = trial_at
        self._known = dict(known)
        self._fixed_need = fixed_need
        self._step = step
        self._most = most
        # This is the smallest positive size that differs from the known sizes by a multiple of `step`.
        self._smallest = (min(known) - 1) % step + 1
        self._quick_size = self._round_down(quick_size)
        # Whether a smaller size has been tried after one that could not be replayed. That is done only once.
        self._has_retreated = False

    def largest_in(self, memory: float) -> Limit:
        """Replay more sizes until the largest that fits in `memory` is found."""
        if self._fixed_need > memory:
            return Limit(0, "memory")
        for replays in range(_MOST_REPLAYS + 1):
            fitting, too_large = self._split_sizes(memory)
            best = fitting[-1] if fitting else 0
            hard_limit = self._hard_limit(too_large)
            high = self._round_down(min(self._upper_bound(memory), hard_limit.size))
            if best >= hard_limit.size:
                return Limit(doubt=hard_limit.doubt) if hard_limit.doubt else Limit(best, hard_limit.limited_by)
            # Larger replays would be slow, and even the largest size looks sure to fit.
            if not too_large and best >= self._quick_size and self._guess_beyond(fitting, memory) >= self._most:
                return Limit(best, "search")
            ratio = _TARGET_RATIO if replays < _MOST_REPLAYS else _ACCEPTABLE_RATIO
            # A limit other than memory is found exactly, since it is often a round number that the user knows.
            if high < hard_limit.size and (high <= best * ratio or high < self._floor()):
                return Limit(best, "memory")
            size = self._next_size(memory, high)
            if size is None:
                return Limit(doubt=hard_limit.doubt)
            if replays < _MOST_REPLAYS:
                self._known[size] = self._trial_at(size)
        return Limit(doubt="its memory grows too unevenly. Give the size that you want, and read whether it fits")

    def _round_down(self, size: float) -> int:
        """The largest size that the search may try and that is no larger than `size`, or 0 if there is none."""
        # The small addend keeps a rounding error from turning 8 into 7.
        steps = (int(min(size, self._most) + 1e-6) - self._smallest) // self._step
        return self._smallest + steps * self._step if steps >= 0 else 0

    def _point(self, size: int) -> _Point:
        return _Point(size, self._known[size].need)

    def _has_run(self, size: int) -> bool:
        return self._known[size].need < math.inf

    def _floor(self) -> int:
        """The smallest size that the model may take, given the sizes that it refused as too small."""
        smallest_taken = min(filter(self._has_run, self._known))
        return max((size + self._step for size in self._known if size < smallest_taken), default=self._smallest)

    def _split_sizes(self, memory: float) -> tuple[list[int], list[int]]:
        """The replayed sizes that fit, and the larger ones. Sizes refused as too small are in neither list."""
        floor = self._floor()
        sizes = sorted(size for size in self._known if size >= floor)
        for index, size in enumerate(sizes):
            if self._known[size].need > memory:
                return sizes[:index], sizes[index:]
        return sizes, []

    def _hard_limit(self, too_large: list[int]) -> _HardLimit:
        """Stop short of the first size that did not run, or else at the end of the sizes that are searched."""
        for size in too_large:
            if not self._has_run(size):
                trial = self._known[size]
                return _HardLimit(size - self._step, trial.refused_by, trial.doubt)
        return _HardLimit(self._round_down(self._most), "search", None)

    def _upper_bound(self, memory: float) -> float:
        """A size beyond which memory surely runs out."""
        fitting, too_large = self._split_sizes(memory)
        high = too_large[0] - 1 if too_large and self._has_run(too_large[0]) else math.inf
        # A line through two replays on one side of the limit lies below the need at the limit, so no size beyond that
        # line's crossing fits.
        for pair in (fitting[-2:], too_large[:2]):
            if len(pair) == 2 and all(map(self._has_run, pair)):
                high = min(high, _crossing(self._point(pair[0]), self._point(pair[1]), memory))
        return high

    def _next_size(self, memory: float, high: int) -> int | None:
        """Choose a new size to replay, of at most `high`. Return None if the limit is out of a replay's reach."""
        fitting, too_large = self._split_sizes(memory)
        if not fitting:
            lowest = self._floor()
            guess = self._proportional_guess(too_large[0], memory)
            if guess < lowest and lowest > self._smallest:
                # The model has refused a size as too small, so the search bisects.
                guess = (lowest + high) / 2
            return max(lowest, self._round_down(min(guess, high)))

        best = fitting[-1]
        if too_large and self._has_run(too_large[0]):
            guess = self._guess_between(best, too_large[0], memory, high)
        else:
            guess = self._guess_beyond(fitting, memory)
            # A slow replay waits until the largest quick one has given a better line, which may make it needless.
            if not too_large and (guess >= self._most or best < self._quick_size < guess):
                guess = self._quick_size
            elif too_large and guess >= too_large[0]:
                if self._known[too_large[0]].doubt:
                    # A size that cannot be replayed may lie far past the limit, so one smaller size is tried.
                    if self._has_retreated:
                        return None
                    self._has_retreated = True
                # A size that did not run says nothing about the need, so the search bisects, on a logarithmic scale.
                guess = math.sqrt(best * too_large[0])
        return max(best + self._step, self._round_down(min(guess, high)))

    def _proportional_guess(self, size: int, memory: float) -> float:
        """The limit if all but the fixed need grew in proportion to the size."""
        return _crossing(_Point(0, self._fixed_need), self._point(size), memory)

    def _guess_beyond(self, fitting: list[int], memory: float) -> float:
        """Guess the limit from the sizes that fit: where the need, that of any phase, or the context runs out."""
        best = fitting[-1]
        proportional = self._proportional_guess(best, memory)
        if len(fitting) == 1:
            return proportional
        previous = fitting[-2]
        earlier = self._known[previous]
        later = self._known[best]

        def crossing(earlier_value: float, later_value: float, level: float) -> float:
            return _crossing(_Point(previous, earlier_value), _Point(best, later_value), level)

        # A peak that moves from one phase to the next looks like steep growth, so only a real advance counts.
        by_phase = (crossing(*needs, memory) for needs in zip(earlier.phase_needs, later.phase_needs, strict=False))
        advances = [size for size in by_phase if size > best * _TARGET_RATIO]
        guess = min([crossing(earlier.need, later.need, memory), *advances])
        is_first_jump = len(fitting) == 2 and best - previous == self._step
        if is_first_jump and guess > _LONGEST_FIRST_JUMP * proportional:
            guess = min(proportional, self._quick_size)
        # The context window is full at a share of 1.
        return min(guess, crossing(earlier.context_share, later.context_share, level=1))

    def _guess_between(self, below: int, above: int, memory: float, high: int) -> float:
        """Guess the limit between a size that fits and one that needs too much. No size beyond `high` can fit."""
        # The line between the two lies above the need, so its crossing fits.
        low = _crossing(self._point(below), self._point(above), memory)
        # If that size is already close enough to the upper bound, replaying it ends the search.
        if high <= self._round_down(low) * _TARGET_RATIO:
            return low

        def log_growth(need: float) -> float:
            return math.log(max(1, need - self._fixed_need))

        # All but the fixed need is taken to grow as a power of the size. That suits both convolutions, whose power is
        # 1, and attention that stores its scores, whose power is 2.
        log_below = _Point(math.log(below), log_growth(self._known[below].need))
        log_above = _Point(math.log(above), log_growth(self._known[above].need))
        return max(low, math.exp(_crossing(log_below, log_above, log_growth(memory))))
