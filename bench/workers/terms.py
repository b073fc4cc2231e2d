"""What a parent and its worker agree on: the limits of a job, and how its failure is told."""

from dataclasses import dataclass

from framecost.axes import DEFAULT_TIMEOUT_S
from framecost.bench.records.measurements import Outcome, Status


class CaseFailure(Exception):
    """A case could not be run.

    `bad_input` tells a request that the user must change from a run that went wrong. `unknown_option` says that the
    model was given an option that it does not have.
    """

    def __init__(self, status: Status, cause: str, bad_input: bool = False, unknown_option: bool = False) -> None:
        # These arguments are all that reaches another process.
        super().__init__(status, cause, bad_input, unknown_option)
        self.status = status
        self.cause = cause
        self.bad_input = bad_input
        self.unknown_option = unknown_option
        self.ends_worker = status == "out-of-memory"

    def outcome(self) -> Outcome:
        return Outcome(status=self.status, error=self.cause)


@dataclass(frozen=True)
class Limits:
    """What a worker may take: seconds for each step of a case, and memory, by default most of what is free."""

    timeout_s: float = DEFAULT_TIMEOUT_S
    memory_mb: float | None = None
