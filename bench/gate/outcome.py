"""From what both sides gave to a verdict, and from the verdicts to an exit status."""

from collections.abc import Sequence

from framecost.bench.gate.matching import Match
from framecost.bench.gate.pairs import PairsTaken
from framecost.bench.records.gate import Finding, Gate, overall
from framecost.bench.records.measurements import EXACT_METRICS, Extras, Outcome, Timing
from framecost.bench.records.record import Record
from framecost.bench.records.statistics import of_logs, timing_of, typical_memory
from framecost.bench.timing.timings import levelled
from framecost.bench.workers.terms import CaseFailure

_NO_OWN_CODE = "It imports no file of this repository, so both sides ran the same code."


def exact_increases(match: Match) -> list[str]:
    base, now = match.base, match.now
    if isinstance(base, CaseFailure) or isinstance(now, CaseFailure):
        return []
    extras = Extras.between(now, base, "")
    return [name for name in EXACT_METRICS if (getattr(extras, f"extra_{name}") or 0) > 0]


def _absence(match: Match) -> str | None:
    """The verdict on a case that one side could not run."""
    if isinstance(match.now, CaseFailure):
        if match.now.status != "unsupported":
            return "broke"
        return "unsupported" if isinstance(match.base, CaseFailure) else "vanished"
    return "new" if isinstance(match.base, CaseFailure) else None


def _verdict(increases: Sequence[str], timed: PairsTaken | None) -> str:
    time = timed.time.verdict if timed and timed.time else "inconclusive" if timed else "unchanged"
    if time == "up" or increases:
        return "slower" if time == "up" else "larger"
    if timed and timed.memory_is_in_doubt():
        return "inconclusive"
    return "faster" if time == "down" else time


def _notes(match: Match, same_python: bool) -> list[str]:
    notes = [f"It is compared with the base's {match.formerly}, which has gone."] if match.formerly else []
    if match.is_first:
        notes.append("The base does not have it yet, so the next change will be the first to be compared.")
    elif isinstance(match.base, CaseFailure):
        same = isinstance(match.now, CaseFailure) and match.now.cause == match.base.cause
        cause = "The cause is the same." if same else f"There: {match.base.cause}"
        notes.append(f"It was not compared, as the base could not run it. {cause}")
    if match.imports.get("own") == 0 and same_python:
        notes.append(_NO_OWN_CODE)
    if shared := match.imports.get("shared"):
        notes.append(f"Both sides used the working tree's {', '.join(shared[:5])}, which git ignores or links to.")
    return notes


def judged(record: Record, gate: Gate, match: Match, timed: PairsTaken | None, *, same_python: bool) -> Record:
    """Fill in a case's record: the working tree's figures, and under `gate` the comparison.

    `gate` comes with what is known of the base, and with `accepted` as the user asked.
    """
    now = match.now.outcome() if isinstance(match.now, CaseFailure) else match.now
    record, gate = record.adding(now, Outcome(notes=_notes(match, same_python))), gate.model_copy()
    gate.base = {} if isinstance(match.base, CaseFailure) else match.base.model_dump(include=set(EXACT_METRICS))
    gate.increases, gate.is_first = exact_increases(match), match.is_first
    if timed and timed.time and timed.memory and not timed.failures:
        before, after = map(typical_memory, timed.memory_readings)
        clock = Timing(backend={"clock": "cpu" if timed.in_slices else "wall"})
        base, own = map(timing_of, timed.samples_ms)
        _, interval = of_logs([log for batch in timed.time_logs for log in batch])
        own = levelled(own.but(latency_ratio=timed.time.ratio, ratio_interval=interval), base)
        # The gate's ratio has a stricter interval, and stands under `gate`.
        record = record.adding(own.but(latency_ratio=None, ratio_interval=None), after, clock)
        gate.base |= {"latency_ms": base.latency_ms}
        gate.base |= before.model_dump(include={"peak_memory_mb", "resident_mb"})
        gate.time, gate.memory, gate.resident = timed.time, timed.memory, timed.resident
        findings: dict[str, list[Finding | None]] = {"time": [gate.time], "memory": [gate.memory, gate.resident]}
        gate.increases += [name for name, each in findings.items() if any(f and f.verdict == "up" for f in each)]
    verdict = _absence(match) or _verdict(gate.increases, timed)
    if "latency" in record.doubts and verdict in ("unchanged", "faster"):
        verdict, gate.time = "inconclusive", None
    gate.base_failed = verdict == "new" and not (match.is_first or match.is_new_setting())
    # No one intends a crash.
    accepted = gate.accepted and (verdict in ("slower", "larger", "vanished", "inconclusive") or gate.base_failed)
    return record.but(gate=gate.but(verdict=verdict, accepted=accepted))


def exit_status(records: Sequence[Record], *, fail_if_inconclusive: bool) -> int:
    statuses = {"failed": 1, "nothing was compared": 3, "not all was compared": 3}
    statuses["inconclusive"] = 3 if fail_if_inconclusive else 0
    return statuses.get(overall([record.gate for record in records if record.gate]), 0)
