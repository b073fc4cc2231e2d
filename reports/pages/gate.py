"""A gate's summary, short enough for a pull request."""

from collections import Counter
from collections.abc import Callable, Sequence

from framecost.bench.records.gate import Finding, Gate, Grown, overall
from framecost.bench.records.measurements import EXACT_METRICS
from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import exact, number
from framecost.reports.formats.document import Block, Heading, Problems, Table, table_of
from framecost.reports.sections import provenance

_Row = tuple[Record, Gate]
_WORDS = {"params": "parameters", "macs": "macs", "bytes_moved": "bytes moved"}


def _percent(ratio: float) -> str:
    return f"{100 * (ratio - 1):+.1f}%" if ratio < 100 else "over +9900%"


def _change(finding: Finding | None) -> str:
    if finding is None:
        return cells.MISSING
    return f"{_percent(finding.ratio)} ({_percent(finding.interval[0])} to {_percent(finding.interval[1])})"


def _both(name: str) -> Callable[[_Row], str]:
    def cell(row: _Row) -> str:
        before, after = row[1].base.get(name), getattr(row[0], name)
        return cells.MISSING if before is None or after is None else f"{number(before)} → {number(after)}"

    return cell


def _exact_change(name: str) -> Callable[[_Row], str]:
    def cell(row: _Row) -> str:
        before, after = row[1].base.get(name), getattr(row[0], name)
        if before is None or after is None:
            return cells.MISSING
        share = f" ({cells.percent(after / before - 1)})" if before and after != before else ""
        return "same" if after == before else f"{after - int(before):+,}{share}"

    return cell


def _rows(records: Sequence[Record]) -> list[_Row]:
    rows = [(record, record.gate) for record in records if record.gate]
    return sorted(rows, key=lambda row: (not row[1].fails(), row[1].verdict == "unchanged"))


def _verdict(gate: Gate) -> str:
    also_larger = gate.verdict == "slower" and set(gate.increases) - {"time"}
    return gate.verdict + (" and larger" if also_larger else "") + (", accepted" if gate.accepted else "")


def overview(records: Sequence[Record]) -> list[Table]:
    rows = _rows(records)
    columns: dict[str, Callable[[_Row], str]] = {
        "Case": lambda row: row[1].name,
        "Verdict": lambda row: _verdict(row[1]),
        "Input": lambda row: cells.shape(row[0]),
    }
    if any(gate.time for _, gate in rows):
        columns["Time"] = lambda row: _change(row[1].time)
        columns["Median (ms)"] = _both("latency_ms")
        columns["Pairs"] = lambda row: exact(len(row[0].samples_per_process) or None)
        columns["Peak memory (MB)"] = _both("peak_memory_mb")
    columns |= {_WORDS[name].capitalize(): _exact_change(name) for name in EXACT_METRICS}
    return [table_of("gate", rows, columns)]


def _grown(part: Grown) -> str:
    if part.quantity == "ms":
        return f"{part.part} {number(part.now - part.base, signed=True, digits=2)} ms"
    return f"{part.part} {int(part.now - part.base):+,} {_WORDS[part.quantity]}"


def _doubt(gate: Gate) -> str:
    if gate.time and gate.time.verdict == "inconclusive":
        ruled_out = _percent(gate.time.interval[1]).replace("+", "")
        return f"Undecided when the time ran out. A slowdown of more than {ruled_out} is ruled out. Raise --max-time."
    return f"Its peak memory may have grown: {_change(gate.memory)}. Raise --max-time."


def remarks(records: Sequence[Record]) -> list[str]:
    found = []
    for record, gate in _rows(records):
        notes = [record.error] if record.error else []
        if gate.memory and gate.memory.verdict == "up":
            notes.append(f"Peak memory grew by {_change(gate.memory)}.")
        elif "memory" in gate.increases:
            notes.append(f"Peak memory grew outside torch: the resident peak by {_change(gate.resident)}.")
        if gate.grown:
            notes.append(f"What grew: {'; '.join(map(_grown, gate.grown))}.")
        elif gate.verdict == "slower":
            notes.append("No single layer or operator stands out.")
        if gate.verdict == "inconclusive":
            notes.append(_doubt(gate))
        if record.uncounted:
            notes.append(f"Its macs leave out {', '.join(record.uncounted)}.")
        notes += record.doubts.values()
        if notes or record.notes:
            found.append(f"{gate.name}: {' '.join([*notes, *record.notes])}")
    return found


def _method(rows: Sequence[_Row]) -> str:
    record, gate = next((row for row in rows if row[1].time), rows[0])
    versions = record.machine.versions
    changed = [
        f"{name} {old} → {versions[name]}" for name, old in gate.base_versions.items() if versions.get(name, old) != old
    ]
    text = "Counts are exact, and any increase fails. "
    if gate.time and gate.memory:
        clocks = " or ".join(sorted({r.backend["clock"] for r, g in rows if g.time})).replace("cpu", "CPU")
        text += (
            f"Time is {clocks} time in alternating pairs of fresh processes, with any optical flow. Its intervals hold "
            f"together at 99%. Thresholds: {100 * gate.time.threshold:g}% for time, "
            f"{100 * gate.memory.threshold:g}% for memory. "
        )
    threads = " or ".join(dict.fromkeys(str(r.threads) for r, _ in rows))
    libraries = ", ".join(changed) or f"torch {versions.get('torch')}"
    return f"{text}Measured on {provenance.hardware(record.machine)}; threads: {threads}; {libraries}."


def summary(records: Sequence[Record]) -> list[Block]:
    rows = _rows(records)
    gates = [gate for _, gate in rows]
    tally = ", ".join(f"{count} {verdict}" for verdict, count in Counter(gate.verdict for gate in gates).items())
    revision, commit = gates[0].revision, gates[0].commit[:10]
    base = commit if gates[0].commit.startswith(revision) else f"{revision} ({commit})"
    notes = remarks(records)
    if any(gate.fails() and gate.verdict != "broke" for gate in gates):
        notes.append("If a change is intended, run the gate with --accept CASE.")
    return [
        Heading(f"Speed gate: {overall(gates)}"),
        f"The working tree against {base}: {tally}.",
        *overview(records),
        Problems(notes),
        _method(rows),
    ]
