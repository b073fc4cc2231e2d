"""What a gate adds to a record."""

from collections.abc import Sequence
from typing import Literal

from framecost.bench.records.case import Strict


class Finding(Strict):
    """The working tree's time or memory over the base's. `log_ratios` holds one for each pair, batch by batch."""

    verdict: Literal["up", "down", "unchanged", "inconclusive"]
    ratio: float
    interval: tuple[float, float]
    threshold: float
    log_ratios: list[list[float]]


class Grown(Strict):
    part: str
    quantity: str
    base: float
    now: float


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
    memory: Finding | None = None
    resident: Finding | None = None
    grown: list[Grown] = []

    def fails(self) -> bool:
        return self.verdict in ("slower", "larger", "vanished", "broke") and not self.accepted

    def compared(self) -> bool:
        return self.verdict not in ("new", "vanished", "broke", "unsupported")


def overall(gates: Sequence[Gate]) -> Literal["failed", "nothing was compared", "inconclusive", "passed"]:
    if any(gate.fails() for gate in gates):
        return "failed"
    if not any(gate.compared() for gate in gates):
        return "nothing was compared"
    return "inconclusive" if any(g.verdict == "inconclusive" and not g.accepted for g in gates) else "passed"
