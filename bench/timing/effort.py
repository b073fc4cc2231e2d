"""How long each value of --effort measures."""

from dataclasses import dataclass

# This many of a round's cases get `seconds_per_case`, and the rest get `seconds_per_further_case`.
_FIRST_CASES = 4


@dataclass(frozen=True)
class Effort:
    """The processes and the seconds that a measurement gets."""

    # A case is timed in at least this many processes, even past the budget.
    min_processes: int
    # How long a case samples in each process.
    sample_s: float
    # A row whose interval has a half-width above this share of its estimate is marked noisy.
    precision: float
    # A round's budget grows by this for each of its first four cases.
    seconds_per_case: float
    # It grows by this for each case after those.
    seconds_per_further_case: float = 0
    # Processes are added while the budget lasts, up to this many. A value below `min_processes` adds none.
    max_processes: int = 0
    # A foreign case also runs in an uninterrupted loop, which shows the costs that only some calls have. The loop lasts
    # at least `loop_s`, and goes on to `loop_calls` samples unless that takes too long.
    loop_s: float = 0
    loop_calls: int = 0
    # The length of the trial which confirms that some number of live streams keep up together.
    live_s: float = 0
    # The most live streams that are tried, for each core.
    streams_per_core: int = 1
    # Its value of --effort.
    name: str = "quick"

    def budget_s(self, cases: int) -> float:
        """The seconds that a round of so many cases may take."""
        first = min(cases, _FIRST_CASES)
        return first * self.seconds_per_case + (cases - first) * self.seconds_per_further_case


EFFORTS = {
    "quick": Effort(
        name="quick",
        min_processes=3,
        sample_s=0.1,
        precision=0.10,
        seconds_per_case=1.5,
        seconds_per_further_case=0.5,
        loop_s=0.1,
        loop_calls=30,
        live_s=1,
        streams_per_core=4,
    ),
    "normal": Effort(
        name="normal",
        min_processes=4,
        sample_s=0.3,
        precision=0.05,
        seconds_per_case=6.5,
        seconds_per_further_case=1.25,
        max_processes=16,
        loop_s=1.5,
        loop_calls=60,
        live_s=3,
        streams_per_core=24,
    ),
    "careful": Effort(
        name="careful",
        min_processes=8,
        sample_s=1,
        precision=0.02,
        seconds_per_case=30,
        seconds_per_further_case=25,
        max_processes=32,
        loop_s=5,
        loop_calls=200,
        live_s=15,
        streams_per_core=64,
    ),
}
