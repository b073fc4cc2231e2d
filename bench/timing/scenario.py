"""How a workload is called while it is timed. The usual scenario is whole clips, each straight after the last.

A folder of `bench` adds another in a module named `scenario`, which sets SCENARIO to a subclass.
"""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Setup, Timing
from framecost.bench.timing.stopwatch import Sampler
from framecost.bench.timing.turns import Turn
from framecost.bench.workload.call import Call
from framecost.bench.workload.variations import FreshCall, Variations


class Forward(Protocol):
    """One forward pass on the next input."""

    def get_ready(self) -> None:
        """Do what the next call needs and a clock should not see."""

    def __call__(self) -> Any: ...


class Scenario:
    """Calls a workload in a worker. A model from outside gets another clip in every call."""

    # The length of a turn that must run in real time, and so may be neither paused nor repeated.
    real_time_s: float | None = None
    # Whether the calls use the workload's inputs, which then count as its memory.
    holds_inputs = True

    def __init__(self, case: Case, call: Call, *, is_foreign: bool) -> None:
        self.case = case
        self.call = FreshCall.of(call) if is_foreign else call
        self.forward: Forward = self.call

    @staticmethod
    def suits(case: Case, module: nn.Module) -> bool:
        return True

    @staticmethod
    def later_calls(case: Case, call: Call) -> Callable[[], Callable[[], Any]]:
        """Returns a function that makes each call after the counted one, so that their work can be compared."""
        return Variations(call)

    def calls_to_fill(self, filling_frames: int) -> int:
        """The most calls that the workload's state may need to reach its full size."""
        return 0

    def calls_in_a_sample(self, wanted: int) -> int:
        """Get ready for samples of up to `wanted` calls, and say how many calls a sample can have."""
        return self.call.prepare_up_to(wanted) if isinstance(self.call, FreshCall) else wanted

    def take_turn(self, sampler: Sampler, sample: Callable[[], list[float]]) -> tuple[list[float], Any]:
        """Returns a turn's samples and its `details`. `sample` takes the samples of a usual turn."""
        return sample(), None

    def setup(self) -> Setup:
        """What a record should say about how the calls were made."""
        return Setup()

    @staticmethod
    def with_details(timing: Timing, turns: Sequence[Turn]) -> Timing:
        """Add the figures that follow from the turns' details. This runs in the command's own process."""
        return timing


@cache
def scenarios() -> list[type[Scenario]]:
    """The scenarios of the other folders."""
    own = Path(__file__)
    folders = sorted(file.parent.name for file in own.parent.parent.glob(f"*/{own.name}") if file != own)
    return [import_module(f"framecost.bench.{folder}.scenario").SCENARIO for folder in folders]


def scenario_for(case: Case, module: nn.Module) -> type[Scenario]:
    return next((scenario for scenario in scenarios() if scenario.suits(case, module)), Scenario)
