"""What a gate adds to a record."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Literal

from framecost.bench.records.case import Strict

Quantity = Literal["counts", "time", "mean", "memory", "resident"]
Kind = Literal["found", "crept", "elsewhere", "undecided"]
# Stands for a commit, in a search.
WORKING_TREE = "working tree"


class Finding(Strict):
    """The working tree's time or memory over the base's. `log_ratios` holds one for each pair, batch by batch."""

    verdict: Literal["up", "down", "unchanged", "inconclusive"]
    ratio: float
    interval: tuple[float, float]
    threshold: float
    log_ratios: list[list[float]]
    method: str | None = None

    def may_be_up(self) -> bool:
        """Whether the estimate is past the threshold, while the interval is too wide for a verdict."""
        return self.verdict == "inconclusive" and self.ratio > 1 + self.threshold


class Grown(Strict):
    part: str
    quantity: str
    base: float
    now: float


class Step(Strict):
    """What one commit changed over its parent. Commits between the two did not build, and any may be the cause."""

    commit: str
    parent: str
    or_skipped: list[str] = []
    merged_by: str | None = None
    changes: dict[str, int] = {}
    finding: Finding | None = None
    grown: list[Grown] = []

    def is_rise(self) -> bool:
        return self.finding.ratio > 1 if self.finding else any(change > 0 for change in self.changes.values())


class Conclusion(Strict):
    """Where one quantity rose: at one commit, over several, or `elsewhere` than in the commits since the base."""

    quantity: Quantity
    kind: Kind
    total: Finding | None = None
    steps: list[Step] = []
    is_complete: bool = True


class Visit(Strict):
    """A commit that was measured `against` an earlier one, or the reason why it was `skipped`."""

    commit: str
    against: str | None = None
    quantity: Quantity | None = None
    changes: dict[str, int] = {}
    finding: Finding | None = None
    confirms: bool = False
    skipped: str | None = None


class Commit(Strict):
    """`number` counts the commits that it has and the base lacks."""

    subject: str
    number: int


class Searched(Strict):
    conclusions: list[Conclusion]
    visits: list[Visit]
    commits: dict[str, Commit]


class Gate(Strict):
    name: str
    verdict: Literal[
        "slower", "larger", "faster", "unchanged", "inconclusive", "new", "vanished", "broke", "unsupported"
    ]
    increases: list[str]
    accepted: bool
    revision: str
    commit: str
    base: dict[str, int | float | None]
    base_versions: dict[str, str]
    time: Finding | None = None
    # The mean call, where either side has slow calls in every process.
    mean: Finding | None = None
    memory: Finding | None = None
    resident: Finding | None = None
    # Only in stored results, where another method may have given `time`.
    whole_calls: Finding | None = None
    grown: list[Grown] = []
    # The base has no such model, rather than one that fails.
    is_first: bool = False
    # The base has the case, and could not run it.
    base_failed: bool = False
    search: Searched | None = None

    def is_owed(self) -> bool:
        return self.base_failed and not self.accepted

    def fails(self) -> bool:
        return self.verdict in ("slower", "larger", "vanished", "broke") and not self.accepted

    def compared(self) -> bool:
        return self.verdict not in ("new", "vanished", "broke", "unsupported")


class Overall(StrEnum):
    """The result of a whole gate. Each value is what the summary's heading shows."""

    FAILED = "failed"
    ALL_NEW = "nothing to compare yet"
    NONE_COMPARED = "nothing was compared"
    SOME_UNCOMPARED = "not all was compared"
    INCONCLUSIVE = "inconclusive"
    PASSED = "passed"


def overall(gates: Sequence[Gate]) -> Overall:
    if any(gate.fails() for gate in gates):
        return Overall.FAILED
    if not any(gate.compared() for gate in gates):
        new = [gate.is_first or gate.accepted for gate in gates if gate.verdict == "new"]
        return Overall.ALL_NEW if new and all(new) else Overall.NONE_COMPARED
    if any(gate.is_owed() for gate in gates):
        return Overall.SOME_UNCOMPARED
    if any(gate.verdict == "inconclusive" and not gate.accepted for gate in gates):
        return Overall.INCONCLUSIVE
    return Overall.PASSED
