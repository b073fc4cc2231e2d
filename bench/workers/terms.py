"""The types that a worker and its parent share: a worker's limits, and the failure of a job."""

from dataclasses import dataclass

from framecost.axes import DEFAULT_TIMEOUT_S
from framecost.bench.records.measurements import Outcome, Status


class CaseFailure(Exception):
    """A case could not be run.

    `status` is the kind of failure, such as "timeout" or "unsupported", and `cause` is the message for the user.
    `bad_input` is true if the user must change the request, and false if the run went wrong. `unknown_option` is true
    if the model was given an option that it does not have.
    """

    def __init__(self, status: Status, cause: str, bad_input: bool = False, unknown_option: bool = False) -> None:
        # To cross between processes, a failure is rebuilt from the exception's `args`, by pickle or by the gate's own
        # code. So `args` must hold every argument.
        super().__init__(status, cause, bad_input, unknown_option)
        self.status = status
        self.cause = cause
        self.bad_input = bad_input
        self.unknown_option = unknown_option
        # Whether the worker is unfit for further jobs, so that its parent must close it.
        self.ends_worker = status == "out-of-memory"

    def outcome(self) -> Outcome:
        """The failure as the fields that the case's record stores."""
        return Outcome(status=self.status, error=self.cause)


@dataclass(frozen=True)
class Limits:
    """A worker's limits: the seconds for each job, and its memory.

    If `memory_mb` is None, the worker may take most of the memory that is free when it starts.
    """

    timeout_s: float = DEFAULT_TIMEOUT_S
    memory_mb: float | None = None
