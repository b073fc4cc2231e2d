"""How a workload is called while it is timed. The usual scenario is whole clips, each straight after the last.

To add a scenario, give another folder of `bench` a file scenario.py that sets SCENARIO to a subclass of `Scenario`.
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
        """Do any preparation for the next call that must not be timed."""

    def __call__(self) -> Any: ...


class Scenario:
    """Calls a workload on whole clips. A foreign case gets a slightly different clip in every call."""

    # If turns must run in real time, this is their length. Such a turn may be neither paused nor repeated.
    real_time_s: float | None = None
    # Whether the calls use the workload's inputs, which then count towards its peak memory.
    holds_inputs = True

    def __init__(self, case: Case, call: Call, *, is_foreign: bool) -> None:
        self.case = case
        # A `Call` is a module with its arguments. A `FreshCall` varies the clip each time, so that no cache can help.
        self.call = FreshCall.of(call) if is_foreign else call
        # This is the forward pass that is timed. A subclass may replace it.
        self.forward: Forward = self.call

    @staticmethod
    def suits(case: Case, module: nn.Module) -> bool:
        """Whether this scenario is the one to use for the case and its built module."""
        return True

    @staticmethod
    def later_calls(case: Case, call: Call) -> Callable[[], Callable[[], Any]]:
        """Give a source of further calls on new inputs, for checking that they do as much work as `call` does.

        Each time that the source is called, it returns the next such call, which has not been run yet.
        """
        # Calling a `Variations` gives a copy of `call` with faint noise in its clips.
        return Variations(call)

    def calls_to_fill(self, filling_frames: int) -> int:
        """The most calls that a stream's state may need to reach its full size. Whole clips carry no state.

        `filling_frames` is the number of frames that filled the state when the workload was built.
        """
        return 0

    def calls_in_a_sample(self, wanted: int) -> int:
        """Get ready for samples of up to `wanted` calls, and say how many calls a sample can have."""
        return self.call.prepare_up_to(wanted) if isinstance(self.call, FreshCall) else wanted

    def take_turn(self, sampler: Sampler, sample: Callable[[], list[float]]) -> tuple[list[float], Any]:
        """Take one turn. Returns its samples in milliseconds, and anything else that the scenario noted during it.

        Those notes become the `details` of the `Turn`. Calling `sample` takes the samples in the usual way.
        A subclass may instead time its calls with `sampler`, the stopwatch of this process.
        """
        return sample(), None

    def setup(self) -> Setup:
        """The record's fields about how the calls were made. Whole clips set none of them."""
        return Setup()

    @staticmethod
    def with_details(timing: Timing, turns: Sequence[Turn]) -> Timing:
        """Add the figures that follow from the turns' details to `timing`, which holds a record's measured times.

        This runs in the command's own process.
        """
        return timing


@cache
def scenarios() -> list[type[Scenario]]:
    """List the scenarios that the other folders of `bench` define."""
    own = Path(__file__)
    folders = sorted(file.parent.name for file in own.parent.parent.glob(f"*/{own.name}") if file != own)
    return [import_module(f"framecost.bench.{folder}.scenario").SCENARIO for folder in folders]


def scenario_for(case: Case, module: nn.Module) -> type[Scenario]:
    return next((scenario for scenario in scenarios() if scenario.suits(case, module)), Scenario)
