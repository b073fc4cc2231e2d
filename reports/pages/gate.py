"""A gate's summary, short enough for a pull request."""

from collections import Counter
from collections.abc import Callable, Sequence

from framecost.bench.records.gate import Gate, Grown, overall
from framecost.bench.records.measurements import EXACT_METRICS
from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import exact, number
from framecost.reports.formats.document import Block, Heading, Problems, Report, Table, table_of
from framecost.reports.sections import provenance
from framecost.reports.sections.commits import COUNT_WORDS, change, commits_measured, conclusions, short, signed_percent

_Row = tuple[Record, Gate]


def _times(row: _Row) -> str:
    """The base's median, and that times the paired ratio: each side's own median would drift with the machine."""
    before, time = row[1].base.get("latency_ms"), row[1].time
    return f"{number(before, digits=4)} → {number(before * time.ratio, digits=4)}" if before and time else cells.MISSING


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
    def named(record: Record, gate: Gate) -> Gate:
        """A label may have been given after the gate ran."""
        is_bare = record.label and f"{gate.name} ".startswith(f"{record.model} ")
        return gate.but(name=cells.name(record) + gate.name.removeprefix(record.model)) if is_bare else gate

    rows = [(record, named(record, record.gate)) for record in records if record.gate]
    return sorted(rows, key=lambda row: (not row[1].fails(), row[1].verdict == "unchanged"))


def _verdict(gate: Gate) -> str:
    also_larger = gate.verdict == "slower" and set(gate.increases) - {"time"}
    return gate.verdict + (" and larger" if also_larger else "") + (", accepted" if gate.accepted else "")


def _table(records: Sequence[Record]) -> Table:
    rows = _rows(records)
    columns: dict[str, Callable[[_Row], str]] = {
        "Case": lambda row: row[1].name,
        "Verdict": lambda row: _verdict(row[1]),
        "Input": lambda row: cells.shape(row[0]),
    }
    if any(gate.time for _, gate in rows):
        columns["Time"] = lambda row: change(row[1].time)
        columns["Time (ms)"] = _times
        columns["Pairs"] = lambda row: exact(len(row[0].samples_per_process) or None)
        columns["Peak memory (MB)"] = _both("peak_memory_mb")
    columns |= {COUNT_WORDS[name].capitalize(): _exact_change(name) for name in EXACT_METRICS}
    return table_of("gate", rows, columns)


def _growth(rows: Sequence[_Row]) -> list[Block]:
    """The parts that grew: at each commit that was found, or else since the base."""
    parts: list[tuple[str, str, Grown]] = []
    for _, gate in rows:
        steps = [step for each in gate.search.conclusions for step in each.steps] if gate.search else []
        found = [(gate.name, short(step.commit), part) for step in steps for part in step.grown]
        located = {part.quantity for *_, part in found}
        parts += found + [(gate.name, "", part) for part in gate.grown if part.quantity not in located]

    def amount(part: Grown, value: float, sign: str = "") -> str:
        return f"{value:{sign}.{2 if part.now >= 0.1 else 4}f}" if part.quantity == "ms" else f"{int(value):{sign},}"

    columns: dict[str, Callable[[tuple[str, str, Grown]], str]] = {"Case": lambda each: each[0]}
    columns |= {"Commit": lambda each: each[1]} if any(commit for _, commit, _ in parts) else {}
    columns |= {
        "Part": lambda each: each[2].part,
        "Before": lambda each: amount(each[2], each[2].base),
        "Growth": lambda each: amount(each[2], each[2].now - each[2].base, "+"),
        "In": lambda each: COUNT_WORDS.get(each[2].quantity, "ms"),
    }
    caption = (
        "A layer's time includes its operators'." if any(part.part.startswith("operator") for *_, part in parts) else ""
    )
    return [Heading("What grew", 3), table_of("grown", parts, columns, caption)] if parts else []


def _doubt(gate: Gate) -> str:
    if gate.time and gate.time.verdict == "inconclusive":
        ruled_out = signed_percent(gate.time.interval[1]).replace("+", "")
        return f"Undecided when the time ran out. A slowdown of more than {ruled_out} is ruled out. Raise --max-time."
    return f"Its peak memory may have grown: {change(gate.memory)}. Raise --max-time."


def remarks(records: Sequence[Record]) -> list[str]:
    found = []
    for record, gate in _rows(records):
        notes = [record.error] if record.error else []
        if gate.memory and gate.memory.verdict == "up":
            notes.append("Its peak memory grew.")
        elif "memory" in gate.increases:
            notes.append(f"The process's resident peak grew: {_both('resident_mb')((record, gate))} MB.")
        if (
            gate.verdict == "slower"
            and record.runtime == "torch"
            and not any(part.quantity == "ms" for part in gate.grown)
        ):
            notes.append("No single layer or operator stands out.")
        if gate.verdict == "inconclusive" and "latency" not in record.doubts:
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
            "together at 99%. The milliseconds are the base's median, and that times the measured ratio. "
            f"Thresholds: {100 * gate.time.threshold:g}% for time, "
            f"{100 * gate.memory.threshold:g}% for memory. "
        )
    threads = " or ".join(dict.fromkeys(str(r.threads) for r, _ in rows))
    libraries = ", ".join(changed) or f"torch {versions.get('torch')}"
    ways = dict.fromkeys(f"{r.dtype} on {r.runtime}" for r, _ in rows)
    way = "" if list(ways) == ["float32 on torch"] else f"; {' or '.join(ways)}"
    return f"{text}Measured on {provenance.hardware(record.machine)}{way}; threads: {threads}; {libraries}."


def summary(records: Sequence[Record]) -> list[Block]:
    rows = _rows(records)
    gates = [gate for _, gate in rows]
    tally = ", ".join(f"{count} {verdict}" for verdict, count in Counter(gate.verdict for gate in gates).items())
    revision, commit = gates[0].revision, gates[0].commit[:10]
    base = commit if gates[0].commit.startswith(revision) else f"{revision} ({commit})"
    notes = remarks(records)
    if any((gate.fails() and gate.verdict != "broke") or gate.is_owed() for gate in gates):
        notes.append("If a change is intended, run the gate with --accept CASE.")
    return [
        Heading(f"Speed gate: {overall(gates)}"),
        f"The working tree against {base}: {tally}.",
        *conclusions(gates),
        _table(records),
        Problems(notes),
        *_growth(rows),
        *commits_measured(gates),
        _method(rows),
    ]


def gate_report(records: Sequence[Record]) -> Report:
    """The summary, which opens with its verdict."""
    verdict = f"Speed gate: {overall([gate for _, gate in _rows(records)])}."
    return Report(summary(records), [verdict], _table(records), _table(records))
