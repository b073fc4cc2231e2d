"""What a parent and its worker agree on: the limits of a job, and how its failure is told."""

from dataclasses import dataclass

from framecost.axes import DEFAULT_TIMEOUT_S
from framecost.bench.records.measurements import Outcome, Status


class CaseFailure(Exception):
    """A case could not be run. `bad_input` tells a request that the user must change from a run that went wrong."""

    def __init__(self, status: Status, cause: str, bad_input: bool = False) -> None:
        super().__init__(status, cause, bad_input)
        self.status, self.cause, self.bad_input = status, cause, bad_input
        self.ends_worker = status == "out-of-memory"

    def outcome(self) -> Outcome:
        return Outcome(status=self.status, error=self.cause)


@dataclass(frozen=True)
class Limits:
    """What a worker may take: seconds for each step of a case, and memory, by default most of what is free."""

    timeout_s: float = DEFAULT_TIMEOUT_S
    memory_mb: float | None = None
