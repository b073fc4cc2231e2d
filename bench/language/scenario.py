"""A video-language model's scenario: the time to the first token, divided among the model's parts."""

from collections.abc import Callable, Sequence
from statistics import median

from torch import nn

from framecost.bench.records.case import Case
from framecost.bench.records.language import StageCost
from framecost.bench.records.measurements import Timing
from framecost.bench.timing.scenario import Scenario
from framecost.bench.timing.stopwatch import Sampler, timing_layers
from framecost.bench.timing.turns import Turn
from framecost.models.outside.video_language import VideoLanguage

# The milliseconds that one call spent in each part: the vision encoder, the language model, and their connector.
PartTimes = dict[str, float]


class Prefill(Scenario):
    """Times the prefill, in which the model reads the video and the prompt, and gives its first token."""

    @staticmethod
    def suits(case: Case, module: nn.Module) -> bool:
        """Whether this is the scenario for the case. It is for a model that answers a prompt about a video."""
        return isinstance(module, VideoLanguage)

    def take_turn(self, sampler: Sampler, sample: Callable[[], list[float]]) -> tuple[list[float], list[PartTimes]]:
        """Take a turn's samples by calling `sample`, while the model's parts are timed.

        Returns the samples, and each call's time by part. `with_details` later finds the latter in `turn.details`.
        """
        # `self.call` is the workload's module with its arguments. `sampler.now` is a clock that waits for the device.
        module = self.call.module
        assert isinstance(module, VideoLanguage)
        # `part_of` maps the names of some layers to their parts. `calls` collects those layers' times for each call,
        # and `by_part` turns one call's times into a time for each part.
        with timing_layers(module, module.part_of, sampler.now) as calls:
            samples = sample()
        return samples, list(map(module.by_part, calls))

    @staticmethod
    def with_details(timing: Timing, turns: Sequence[Turn]) -> Timing:
        """Divide the latency among the parts, by each part's median share of a call."""
        assert timing.latency_ms is not None
        calls: list[PartTimes] = [call for turn in turns for call in turn.details]
        shares = {part: median(call[part] / sum(call.values()) for call in calls) for part in calls[0]}
        ms_per_share = timing.latency_ms / sum(shares.values())
        # The stored field `stages` holds the model's parts.
        return timing.but(stages={part: StageCost(latency_ms=ms_per_share * share) for part, share in shares.items()})


# The harness finds this file's scenario under this name, and uses it for each case that it `suits`.
SCENARIO = Prefill
