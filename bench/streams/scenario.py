"""A live stream's scenario: one new frame in each call, as fast as the model takes them or at the case's rate."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from torch import nn

from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Setup, Timing
from framecost.bench.streams.live import Arrivals, LiveFeed, at_frame_rate, p99
from framecost.bench.timing.scenario import Scenario
from framecost.bench.timing.stopwatch import Sampler
from framecost.bench.timing.turns import Turn
from framecost.bench.workload.call import Call

# The length of a turn. It gives enough frames for a 99th percentile, even at quick effort.
_TURN_S = 0.6


class LiveStream(Scenario):
    """Tells the harness how to time a stream. `call` is the stream's module, with an example frame and state."""

    # A turn runs this long without being paused, since a paused stream would not have the delays of a live one.
    real_time_s = _TURN_S
    # The workload's own inputs are not used: a synthetic camera makes the frames, and the stream makes its own state.
    # So those inputs do not count towards the peak memory.
    holds_inputs = False

    def __init__(self, case: Case, call: Call, *, is_foreign: bool) -> None:
        # No frame comes twice, so even a foreign model cannot answer from a cache, and its input need not be varied.
        super().__init__(case, call, is_foreign=False)
        self._feed = LiveFeed(call.module, case)
        # `forward` is the function that is timed. The feed resizes the camera's next frame, and runs the model on it.
        self.forward = self._feed

    @staticmethod
    def suits(case: Case, module: nn.Module) -> bool:
        """Whether this scenario is the one to use for the case."""
        return case.mode == "stream"

    @staticmethod
    def later_calls(case: Case, call: Call) -> Callable[[], Callable[[], Any]]:
        """Give a source of further calls, with which the harness checks that later frames take as much work.

        The source returns the model's step on the next frame, ready to run. `call` takes a frame and a state.
        """
        _, state = call.on_copies().args
        return LiveFeed(call.module, case, state).next_step

    def calls_to_fill(self, filling_frames: int) -> int:
        """Enough calls for a whole clip, and for the `filling_frames` after which the state has its full size."""
        return max(self.case.frames, filling_frames)

    def calls_in_a_sample(self, wanted: int) -> int:
        # The harness would average `wanted` calls in a sample. But each frame has a deadline of its own, so
        # each is timed alone.
        return 1

    def take_turn(self, sampler: Sampler, sample: Callable[[], list[float]]) -> tuple[list[float], Arrivals | None]:
        """Return a turn's samples, and at a fixed frame rate also the frames' delays and how many were missed.

        `with_details` later finds the latter in `turn.details`. The usual way of sampling, `sample`, is not used.
        """
        if self.case.fps is None:
            return sampler.samples_ms(seconds=_TURN_S), None
        return at_frame_rate(sampler, self.case.fps, seconds=_TURN_S)

    def setup(self) -> Setup:
        """Describe the stream for its record.

        `method` says whether the model carries a state or recomputes a window of frames. `look_ahead` is the number of
        frames by which an answer lags the moment that it describes.
        """
        stream: Any = self._feed.stream
        return Setup(
            stream_method=stream.method, look_ahead_frames=stream.look_ahead, state_bytes=self._feed.state_bytes()
        )

    @staticmethod
    def with_details(timing: Timing, turns: Sequence[Turn]) -> Timing:
        """Add the 99th percentile and the sustainable frame rate, and at a fixed rate the missed frames."""
        samples = [sample for turn in turns for sample in turn.samples_ms]
        timing = timing.but(p99_ms=p99(samples), sustainable_fps=1000 / fmean(samples))
        paced: list[Arrivals] = [turn.details for turn in turns if turn.details]
        if not paced:
            return timing
        return timing.but(
            p99_ms=p99([delay for arrivals in paced for delay in arrivals.delays_ms]),
            frames_arrived=sum(arrivals.arrived for arrivals in paced),
            frames_missed=sum(arrivals.missed for arrivals in paced),
        )


# The harness finds this file's scenario under this name, and uses it for each case that it `suits`.
SCENARIO = LiveStream
