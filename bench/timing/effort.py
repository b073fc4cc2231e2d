"""How long to keep sampling."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    """Fresh processes are added until every interval is within `precision` or the budget is spent."""

    min_processes: int
    turns: int
    precision: float
    seconds_per_case: float


EFFORTS = {
    "quick": Effort(min_processes=3, turns=3, precision=0.10, seconds_per_case=1.5),
    "normal": Effort(min_processes=5, turns=8, precision=0.05, seconds_per_case=6.5),
    "careful": Effort(min_processes=10, turns=12, precision=0.02, seconds_per_case=30),
}
