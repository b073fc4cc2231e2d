"""The methods by which a round's cases take turns, and when they may share a process."""

from collections.abc import Collection, Mapping
from enum import Enum, auto

from framecost.bench.host.devices import DEVICES
from framecost.bench.records.case import Case
from framecost.bench.timing.timings import Traits

# A machine with other users keeps its speed for about a second, so calls longer than this are compared in slices,
# which needs a process for each case.
_LONGEST_SHARED_CALL_S = 0.4


class Method(Enum):
    """How the cases of a round take turns."""

    # Each case has a process, which is paused in mid-call for the next.
    SLICES = auto()
    # Each case has a process, and its calls are not interrupted.
    WHOLE_CALLS = auto()
    # All cases are in one process, where they share a heap and threads. That makes their ratios vary less.
    ONE_PROCESS = auto()


def may_share_on_a_cpu(traits: Mapping[Case, Traits]) -> bool:
    """Whether the cases can be in one process without changing each other, and are short enough for whole calls."""
    # The number of threads and the memory allocator are settings of a whole process.
    settings = {(case.threads, case.allocator) for case in traits}
    return len(settings) == 1 and all(
        each.can_share and each.call_s < _LONGEST_SHARED_CALL_S for each in traits.values()
    )


def may_share_on_a_gpu(cases: Collection[Case]) -> bool:
    """Whether these cases of our own models can be in one process from the start.

    A process takes seconds to load CUDA's libraries and to tune its convolutions. In a shared one, a convolution that
    two cases have in common is tuned once, and so runs with the same algorithm in both.
    """
    # cuDNN remembers an algorithm by the convolution's shape, so an untuned case would get a tuned one's.
    is_tuned_alike = len({case.cudnn for case in cases}) == 1
    are_plain = all(case.runtime == "torch" and case.optimize == "none" and case.mode != "stream" for case in cases)
    return (
        len(cases) > 1 and is_tuned_alike and are_plain and all(DEVICES[case.device].traces_kernels for case in cases)
    )
