"""From how many tokens sparse attention beats fused dense attention, in time and in memory.

A clip's tokens are the patches of all its T frames.
"""

from collections.abc import Sequence

from framecost.bench.records.record import Record
from framecost.reports.data.cells import LATENCY, PEAK_MEMORY
from framecost.reports.data.comparing import compare
from framecost.reports.data.naming import Axes, value
from framecost.reports.data.words import listed, sentences
from framecost.reports.sections.crossovers import MEMORY_MARGIN, Crossing, Pairs, crossing

_DENSE = "attention-joint"
_SPARSE = ("attention-tile", "attention-radial", "attention-chunk-causal")


def _wins_from(found: Crossing) -> int | None:
    """The shortest T from which the first model is clearly cheaper at every T that was compared, if there is one."""
    first = None
    for frames in reversed(found.compared):
        if frames not in found.cheaper:
            break
        first = frames
    return first


def _verdict(quantity: str, found: Crossing, patches: int) -> str:
    if not found.is_compared:
        return f"is not compared in {quantity}"
    first = _wins_from(found)
    if first is None:
        last = found.compared[-1]
        tie = f"is within {MEMORY_MARGIN:.0%}" if quantity == "memory" else "ties"
        return f"{'loses' if last in found.costlier else tie} in {quantity} even at {last * patches:,} tokens"
    shorter = [frames for frames in found.compared if frames < first]
    below = f"not at {shorter[-1] * patches:,}" if shorter else "the fewest compared"
    return f"wins in {quantity} from {first * patches:,} tokens (T={first}; {below})"


def _finding(pairs: Pairs, axes: Axes) -> list[str]:
    """One sparse model's verdicts, and its ratios on the longest clip. There is none if only counts were made."""
    metrics = {"time": LATENCY, "memory": PEAK_MEMORY}
    crossings = {"time": crossing(pairs, LATENCY), "memory": crossing(pairs, PEAK_MEMORY)}
    if not any(found.is_compared for found in crossings.values()):
        return []
    sparse, dense = pairs[-1]
    assert sparse.patches is not None
    verdicts = ", and ".join(_verdict(quantity, found, sparse.patches) for quantity, found in crossings.items())
    ratios = [
        f"{compare(sparse, dense, metrics[quantity])} times the {quantity}"
        for quantity, found in crossings.items()
        if sparse.frames in found.compared
    ]
    return [
        sentences(
            f"Against fused dense attention ({_DENSE}), {axes.name(sparse, 'frames')} {verdicts}.",
            f"At {sparse.frames * sparse.patches:,} tokens it takes {listed(ratios)}." if ratios else "",
        )
    ]


def sparse_attention_findings(records: Sequence[Record], axes: Axes) -> list[str]:
    """A finding for each sparse model that was measured beside fused dense attention at two or more values of T."""

    def setting(record: Record) -> tuple[str | None, str]:
        return record.backbone, axes.context(record)

    measured = [record for record in records if record.status == "ok"]
    dense = {setting(r): r for r in measured if r.model == _DENSE and value(r, "fused") is not False}
    sparse = [record for record in measured if record.model in _SPARSE and setting(record) in dense]
    findings = []
    for series in axes.series(sparse, "frames").values():
        if len(series) > 1:
            findings += _finding([(record, dense[setting(record)]) for record in series], axes)
    return findings
