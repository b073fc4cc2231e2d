"""From what both sides gave to a verdict, and from the verdicts to an exit status."""

from collections.abc import Sequence
from statistics import median
from typing import Any

from framecost.bench.gate.matching import Match
from framecost.bench.gate.pairs import Timed
from framecost.bench.records.gate import overall
from framecost.bench.records.record import EXACT_METRICS, Record
from framecost.bench.records.statistics import latency, sample_fields
from framecost.bench.workers.worker import CaseFailure

_NO_OWN_CODE = "It imports no file of this repository, so both sides ran the same code."


def exact_increases(match: Match) -> list[str]:
    base, now = match.base, match.now
    if isinstance(base, CaseFailure) or isinstance(now, CaseFailure):
        return []
    return [name for name in EXACT_METRICS if None not in (base[name], now[name]) and now[name] > base[name]]


def _absence(match: Match) -> str | None:
    """The verdict on a case that one side could not run."""
    if isinstance(match.now, CaseFailure):
        if match.now.status != "unsupported":
            return "broke"
        return "unsupported" if isinstance(match.base, CaseFailure) else "vanished"
    return "new" if isinstance(match.base, CaseFailure) else None


def _verdict(increases: Sequence[str], timed: Timed | None) -> str:
    time = timed.time.verdict if timed and timed.time else "inconclusive" if timed else "unchanged"
    if time == "up" or increases:
        return "slower" if time == "up" else "larger"
    if timed and timed.memory_is_in_doubt():
        return "inconclusive"
    return "faster" if time == "down" else time


def _timing(timed: Timed, side: int) -> dict[str, Any]:
    groups = timed.samples_ms[side]
    latency_ms, interval_ms = latency(groups)
    return {"latency_ms": latency_ms, "interval_ms": interval_ms, "peak_memory_mb": median(timed.memory_mb[side])}


def fields_of(match: Match, timed: Timed | None, *, accepted: bool, same_python: bool) -> dict[str, Any]:
    """A record's fields: the working tree's figures, with the comparison under `gate`."""
    fields = match.now.fields() if isinstance(match.now, CaseFailure) else dict(match.now)
    base = {} if isinstance(match.base, CaseFailure) else {name: match.base[name] for name in EXACT_METRICS}
    notes = []
    if isinstance(match.base, CaseFailure):
        cause = "The cause is the same." if match.base.cause == fields.get("error") else f"There: {match.base.cause}"
        notes.append(f"It was not compared, as the base could not run it. {cause}")
    increases, gate = exact_increases(match), dict[str, Any]()
    if timed and timed.time and timed.memory and not timed.failures:
        fields |= _timing(timed, 1) | {"backend": {"clock": timed.clock}}
        fields |= sample_fields(timed.samples_ms[1])
        base |= {name: value for name, value in _timing(timed, 0).items() if name != "interval_ms"}
        gate = {"time": timed.time, "memory": timed.memory}
        increases += [name for name, finding in gate.items() if finding.verdict == "up"]
    if match.imports.get("own") == 0 and same_python:
        notes.append(_NO_OWN_CODE)
    if shared := match.imports.get("shared"):
        notes.append(f"Both sides used the working tree's {', '.join(shared[:5])}, which git ignores or links to.")
    verdict = _absence(match) or _verdict(increases, timed)
    gate |= {"name": match.name, "verdict": verdict, "increases": increases, "base": base}
    # No one intends a crash.
    gate["accepted"] = accepted and verdict in ("slower", "larger", "vanished", "inconclusive")
    return fields | {"gate": gate, "notes": notes}


def exit_status(records: Sequence[Record], *, fail_if_inconclusive: bool) -> int:
    statuses = {"failed": 1, "nothing was compared": 3, "inconclusive": 3 if fail_if_inconclusive else 0, "passed": 0}
    return statuses[overall([record.gate for record in records if record.gate])]
