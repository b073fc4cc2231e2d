"""Find a case's largest batch and its most frames on each GPU, and what limits them, by replaying it at other sizes.

A replay runs the case on shapes alone. A "size" is a value of one axis, which is "batch" or "frames". The "need" is the
memory that a GPU must have for a call.

A `Trial` is the need at one size. If the model did not run, it holds what refused the size, or a doubt if a replay
cannot tell. A `Limit` is the largest size that fits with what rules out a larger one, or a doubt. A replay's
`context_share` is the share of a language model's context window that it fills, and is 0 for any other model.
"""

import math
from collections.abc import Callable
from typing import Literal

from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from framecost.axes import LARGEST_BATCH, MOST_FRAMES
from framecost.bench.estimating.capacity import Limit, Search, Trial
from framecost.bench.estimating.model_state import NoEstimate
from framecost.bench.estimating.replay import Replay, ReplayOptions, ReplayTooLongError, replay_case
from framecost.bench.host.machine import memory_limit_mb
from framecost.bench.host.user_code import is_out_of_memory
from framecost.bench.records.case import Case
from framecost.bench.workload.block_masks import leaving_masks_unevaluated
from framecost.errors import ContextError, FixedInputsError

# The driver, the CUDA context and the libraries take this much of a GPU's memory.
CONTEXT_BYTES = 1e9
# CUDA's caching allocator leaves gaps between tensors, so the tensors' total size is multiplied by this. A factor of
# 1.1 is too low on a real GPU.
_ALLOCATOR_FACTOR = 1.2
# A model that loops over frames or clips runs more operators at a larger size. One replay may run this many more than
# the case's own, which takes under a minute, and all the replays of an axis may together add the second number.
_MOST_ADDED_OPERATORS = 300_000
_MOST_ADDED_OPERATORS_IN_ALL = 1_200_000
# A replay that adds no more operators than this takes only a few seconds.
_QUICK_ADDED_OPERATORS = 50_000
# Some inputs need real values. They may take this share of the free memory, since making them takes a few copies.
_REAL_INPUTS_SHARE = 0.25
# A call is split into this many phases, of equally many operators. The search follows the need of each, since a phase
# that is below the peak may overtake it at a larger size.
_PHASES = 8
# A model may take frames only in groups, or pad its clip to whole groups. These sizes of group are tried.
_FRAME_STEPS = (1, 2, 4, 8)
# The model is taken to pad its clip if each added frame needs more than this many times an existing frame's memory.
_PADDING_FACTOR = 1.5

# Why a limit is unknown. Each ends a sentence, in which {axis} is "batch" or "frames".
_TOO_MANY_OPERATORS = "it loops so often that a check would take minutes. Give the --{axis} that you want"
_TOO_LARGE_HERE = "a check would need more of this machine's memory. Give the --{axis} that you want"
_NEEDS_VALUES = "it needs values at a larger size. Measure it on the GPU"
_NO_ESTIMATE = "a larger size gets no estimate. Give the --{axis} that you want, to see why"
_FIXED_INPUTS = {
    "batch": "the factory's own inputs hold no clip to repeat. Make them at the batch that you want",
    "frames": "the factory's own inputs keep their length. Have the factory take and use `frames`",
}
_ONE_LENGTH = "it takes no clip that is a few frames longer or shorter. Give the --frames that you want"


def needed_bytes(replay: Replay) -> float:
    """The memory that a GPU must have for a replayed call.

    Two amounts are added to the peak. `workspace_bytes` is what cuDNN may take to copy a convolution's tensors.
    `later_gradient_bytes` are the gradients that are allocated after the peak, which would be alive at the peak too if
    gradients were accumulated over steps.
    """
    return (
        _ALLOCATOR_FACTOR * (replay.peak.total() + replay.workspace_bytes + replay.later_gradient_bytes) + CONTEXT_BYTES
    )


def _trial_of(replay: Replay) -> Trial:
    need = needed_bytes(replay)
    # This lists the bytes that are allocated after each operator.
    live = replay.live_bytes
    phases = (live[len(live) * phase // _PHASES : len(live) * (phase + 1) // _PHASES] for phase in range(_PHASES))
    peaks = [max(phase, default=0) for phase in phases]
    # A phase needs less than the whole call, by as much as its peak is below the highest.
    phase_needs = tuple(need - _ALLOCATOR_FACTOR * (max(peaks) - peak) for peak in peaks)
    return Trial(need=need, phase_needs=phase_needs, context_share=replay.context_share)


class _AxisReplays:
    """Replays one case at other sizes of one axis, as far as this machine can afford.

    `case_replay` is the replay at the case's own size. `options` say how to make the others.
    """

    def __init__(
        self, case: Case, axis: Literal["batch", "frames"], case_replay: Replay, options: ReplayOptions
    ) -> None:
        self._case = case
        self._axis = axis
        self._options = options
        self._case_replay = case_replay
        self.case_size: int = getattr(case, axis)
        # The part of the need that is the same at every size.
        fixed_bytes = case_replay.bytes_of("weights", "optimiser", "gradients") + case_replay.later_gradient_bytes
        self.fixed_need = _ALLOCATOR_FACTOR * fixed_bytes + CONTEXT_BYTES
        self._replays: dict[int, Replay] = {self.case_size: case_replay}
        self._trials = {self.case_size: _trial_of(case_replay)}
        self._operators_left = _MOST_ADDED_OPERATORS_IN_ALL

    def trial_at(self, size: int) -> Trial:
        """Replay the case at a size, once."""
        if size not in self._trials:
            self._trials[size] = self._new_trial(size)
        return self._trials[size]

    def _predicted(self, size: int, amount: Callable[[Replay], int]) -> float:
        """Extend an amount that replays have, such as their operators, along the line through the two largest.

        The result is 0, which rules nothing out, if there is no such line or a larger size has been replayed already.
        """
        if len(self._replays) < 2 or size < max(self._replays):
            return 0
        previous, last = sorted(self._replays)[-2:]
        slope = (amount(self._replays[last]) - amount(self._replays[previous])) / (last - previous)
        return amount(self._replays[last]) + slope * (size - last)

    def _new_trial(self, size: int) -> Trial:
        case_operators = self._case_replay.operators
        most_operators = case_operators + min(_MOST_ADDED_OPERATORS, self._operators_left)
        if self._predicted(size, lambda replay: replay.operators) > most_operators:
            return Trial(doubt=_TOO_MANY_OPERATORS)
        # A replay's `real_bytes` are those of its inputs that have values, and so take memory on this machine.
        free_mb = memory_limit_mb(asked_mb=None, device="cpu")
        most_real_bytes = self._case_replay.real_bytes + _REAL_INPUTS_SHARE * free_mb * 1e6
        if self._predicted(size, lambda replay: replay.real_bytes) > most_real_bytes:
            return Trial(doubt=_TOO_LARGE_HERE)
        options = self._options._replace(most_operators=most_operators)
        try:
            with leaving_masks_unevaluated():
                replay = replay_case(self._case.but(**{self._axis: size}), options)
        except ReplayTooLongError:
            self._operators_left -= most_operators - case_operators
            return Trial(doubt=_TOO_MANY_OPERATORS)
        except FixedInputsError:
            return Trial(doubt=_FIXED_INPUTS[self._axis])
        except (DataDependentOutputException, DynamicOutputShapeException):
            return Trial(doubt=_NEEDS_VALUES)
        except NoEstimate:
            return Trial(doubt=_NO_ESTIMATE)
        except ContextError:
            # The prompt is longer than a language model's context window.
            return Trial(refused_by="context")
        except (Exception, SystemExit) as error:
            return Trial(doubt=_TOO_LARGE_HERE) if is_out_of_memory(error) else Trial(refused_by="model")
        # The prompt may fit in the context, and leave no room for the new tokens.
        if replay.context_share > max(1, self._case_replay.context_share):
            return Trial(refused_by="context")
        self._operators_left -= max(0, replay.operators - case_operators)
        # A factory may round its frames down, so inputs can stay the same for a few more frames. If they are still the
        # same at a much larger size, the factory ignores the size.
        is_much_larger = size >= 2 * (self.case_size + max(_FRAME_STEPS))
        if is_much_larger and replay.bytes_of("inputs") == self._case_replay.bytes_of("inputs"):
            return Trial(doubt=_FIXED_INPUTS[self._axis])
        self._replays[size] = replay
        return _trial_of(replay)

    def _quick_size(self, most: int) -> int:
        """Halve `most` until a replay at that size would take only a few seconds."""
        quick_operators = self._case_replay.operators + _QUICK_ADDED_OPERATORS
        size = most
        while size > self.case_size and self._predicted(size, lambda replay: replay.operators) > quick_operators:
            size //= 2
        return size

    def limits(self, capacities: list[float], most: int, step: int = 1) -> dict[float, Limit]:
        """Map each GPU's capacity in bytes to the largest size that fits in it, up to `most`."""
        sizes = [self.case_size]
        # The next size shows how the need grows, and how the cost of a replay does. A size of 1 that fits nowhere
        # already is the answer.
        fits_nowhere = self.case_size == 1 and self.trial_at(1).need > max(capacities)
        if self.case_size + step <= most and not fits_nowhere:
            sizes.append(self.case_size + step)
        known = {size: self.trial_at(size) for size in sizes}
        search = Search(self.trial_at, known, self.fixed_need, step, most, quick_size=self._quick_size(most))
        # The smallest capacity comes first, since its replays cost least and guide the next search.
        return {capacity: self._explained(search.largest_in(capacity)) for capacity in sorted(set(capacities))}

    def _explained(self, limit: Limit) -> Limit:
        """Fill in the axis in the limit's doubt, if it has one."""
        return limit if limit.doubt is None else limit._replace(doubt=limit.doubt.format(axis=self._axis))


def _frame_step(lengths: _AxisReplays) -> int | None:
    """The frames by which the clip can grow: the fewest that the model takes without padding them to more.

    `lengths` replays the case at other numbers of frames. If the model pads after each of _FRAME_STEPS, the smallest
    that it accepts is returned. The result is None if it seems to take only one length.
    """
    frames = lengths.case_size
    case_need = lengths.trial_at(frames).need
    padded_steps = []
    is_refused_by_model = True
    for step in _FRAME_STEPS:
        trial = lengths.trial_at(frames + step)
        added_need = trial.need - case_need
        if added_need <= _PADDING_FACTOR * step * (case_need - lengths.fixed_need) / frames:
            return step
        if trial.need < math.inf:
            padded_steps.append(step)
        is_refused_by_model &= trial.refused_by == "model"
    if padded_steps:
        return min(padded_steps)
    # No longer clip ran. The search can say why, unless the model itself refuses a shorter one too.
    if is_refused_by_model and (frames == 1 or lengths.trial_at(frames - 1).refused_by):
        return None
    return 1


def largest_batches(
    case: Case, case_replay: Replay, options: ReplayOptions, capacities: list[float]
) -> dict[float, Limit]:
    """Map each GPU's capacity in bytes to the largest batch that fits. `_AxisReplays` describes the rest."""
    return _AxisReplays(case, "batch", case_replay, options).limits(capacities, LARGEST_BATCH)


def most_frames(case: Case, case_replay: Replay, options: ReplayOptions, capacities: list[float]) -> dict[float, Limit]:
    """Map each GPU's capacity in bytes to the most frames that fit. `_AxisReplays` describes the rest."""
    lengths = _AxisReplays(case, "frames", case_replay, options)
    step = _frame_step(lengths)
    if step is None:
        return dict.fromkeys(capacities, Limit(doubt=_ONE_LENGTH))
    return lengths.limits(capacities, MOST_FRAMES, step)
