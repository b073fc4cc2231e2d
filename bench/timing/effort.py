"""How long cases are timed, and how narrow their intervals should get."""

from dataclasses import dataclass

_FIRST_CASES = 4
# An interval should tell the time that a case adds to within this share of it.
_OF_THE_DIFFERENCE = 0.25


@dataclass(frozen=True)
class Effort:
    """A case gets at least `min_processes`, which each sample for `sample_s`, and more until it is within `precision`.

    A ratio near 1 aims finer, down to `close_precision`. A round's budget is `seconds_per_case` for each of its first
    cases, and `seconds_per_further_case` for each of the rest. Ratios may take `patience` times the budget.
    """

    min_processes: int
    sample_s: float
    precision: float
    seconds_per_case: float
    close_precision: float | None = None
    seconds_per_further_case: float = 0
    patience: float = 1

    def budget_s(self, cases: int) -> float:
        first = min(cases, _FIRST_CASES)
        return first * self.seconds_per_case + (cases - first) * self.seconds_per_further_case

    def aim(self, log_ratio: float) -> float:
        """The half-width that the interval of this ratio should reach."""
        return min(self.precision, max(self.close_precision or self.precision, _OF_THE_DIFFERENCE * abs(log_ratio)))


EFFORTS = {
    "quick": Effort(3, 0.1, 0.10, seconds_per_case=1.5, seconds_per_further_case=0.5),
    "normal": Effort(4, 0.3, 0.05, 6.5, close_precision=0.005, seconds_per_further_case=0.7, patience=3.3),
    "careful": Effort(8, 1, 0.02, 30, close_precision=0.002, seconds_per_further_case=25, patience=1.5),
}
