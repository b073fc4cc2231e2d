"""A gate's summary, short enough for a pull request, with what its search of the commits found."""

import math
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from framecost.bench.records.gate import WORKING_TREE, Conclusion, Finding, Gate, Grown, Searched, Step, Visit, overall
from framecost.bench.records.measurements import EXACT_METRICS, SHARED_LAYERS
from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.figures import change, exact, fixed, number, share
from framecost.reports.data.naming import model_name
from framecost.reports.data.words import distinct, listed, sentences
from framecost.reports.formats.document import (
    MISSING,
    Block,
    Bullets,
    Columns,
    Folded,
    Heading,
    Problems,
    Report,
    Table,
    section,
    table_of,
)
from framecost.reports.sections import provenance

_MOST_POINTS, _MOST_COMMITS = 5, 2
COUNT_WORDS = {"params": "parameters", "macs": "macs", "bytes_moved": "bytes moved"}
_QUANTITIES = {
    "counts": "counts",
    "time": "time",
    "mean": "the mean call",
    "memory": "peak memory",
    "resident": "resident memory",
}
_READINGS = {"up": "up", "down": "down", "unchanged": "no step", "inconclusive": "unclear"}


class _Row(NamedTuple):
    record: Record
    gate: Gate

    def before_and_after(self, field: str) -> str:
        before, after = self.gate.base.get(field), getattr(self.record, field)
        return MISSING if before is None or after is None else f"{number(before)} → {number(after)}"

    def times(self) -> str:
        """The base's median, and that times the paired ratio: each side's own median would drift with the machine."""
        before, time = self.gate.base.get("latency_ms"), self.gate.time
        return f"{number(before, digits=4)} → {number(before * time.ratio, digits=4)}" if before and time else MISSING

    def count_change(self, field: str) -> str:
        before, after = self.gate.base.get(field), getattr(self.record, field)
        if before is None or after is None:
            return MISSING
        if after == before:
            return "same"
        return exact(after - int(before), signed=True) + (f" ({change(after / before)})" if before else "")


def _rows(records: Sequence[Record]) -> list[_Row]:
    def named(record: Record, gate: Gate) -> Gate:
        """Put the model's label into the case's name, since it may have been given after the gate ran."""
        is_bare = record.label and f"{gate.name} ".startswith(f"{record.model} ")
        return gate.but(name=model_name(record) + gate.name.removeprefix(record.model)) if is_bare else gate

    rows = [_Row(record, named(record, record.gate)) for record in records if record.gate]
    return sorted(rows, key=lambda row: (not row.gate.fails(), row.gate.verdict == "unchanged"))


def _change(finding: Finding | None) -> str:
    return change(finding.ratio, finding.interval) if finding else MISSING


def _verdict(gate: Gate) -> str:
    also_larger = gate.verdict == "slower" and set(gate.increases) - {"time", "mean"}
    return gate.verdict + (" and larger" if also_larger else "") + (", accepted" if gate.accepted else "")


def _table(rows: Sequence[_Row]) -> Table:
    columns: Columns[_Row] = {
        "Case": lambda row: row.gate.name,
        "Verdict": lambda row: _verdict(row.gate),
        "Input": lambda row: cells.shape(row.record),
    }
    if any(gate.time for _, gate in rows):
        columns["Time"] = lambda row: _change(row.gate.time)
        columns["Time (ms)"] = _Row.times
        if any(gate.mean for _, gate in rows):
            columns["Mean call"] = lambda row: _change(row.gate.mean)
        columns["Pairs"] = lambda row: exact(len(row.record.samples_per_process) or None)
        columns["Peak memory (MB)"] = lambda row: row.before_and_after("peak_memory_mb")
    columns |= {COUNT_WORDS[name].capitalize(): partial(_Row.count_change, field=name) for name in EXACT_METRICS}
    return table_of("gate", rows, columns)


def _doubt(gate: Gate) -> str:
    if gate.time and gate.time.verdict == "inconclusive":
        ruled_out = share(gate.time.interval[1] - 1, 1)
        return f"Undecided when the time ran out. A slowdown of more than {ruled_out} is ruled out. Raise --max-time."
    if gate.mean and gate.mean.may_be_up():
        return f"Its mean call may have grown: {_change(gate.mean)}. Raise --max-time."
    return f"Its peak memory may have grown: {_change(gate.memory)}. Raise --max-time."


def remarks(records: Sequence[Record]) -> list[str]:
    found = []
    for row in _rows(records):
        record, gate = row
        notes = [record.error] if record.error else []
        if gate.memory and gate.memory.verdict == "up":
            notes.append("Its peak memory grew.")
        elif "memory" in gate.increases:
            notes.append(f"The process's resident peak grew: {row.before_and_after('resident_mb')} MB.")
        is_located = any(part.quantity == "ms" for part in gate.grown)
        if "mean" in gate.increases and record.mean_ms:
            notes.append(f"Some of its calls are slow in every process, so the mean is {number(record.mean_ms)} ms.")
        if "time" in gate.increases and record.runtime == "torch" and not is_located:
            notes.append("No single layer or operator stands out.")
        if gate.verdict == "inconclusive" and "latency" not in record.doubts:
            notes.append(_doubt(gate))
        if record.uncounted:
            notes.append(f"Its macs leave out {', '.join(record.uncounted)}.")
        notes += record.doubts.values()
        if gate.time and gate.time.method == SHARED_LAYERS:
            whole = gate.whole_calls
            figures = (whole.ratio, whole.interval) if whole else (None, None)
            notes.append(provenance.shared_layers_note(*figures))
        if notes or record.notes:
            found.append(f"{gate.name}: {' '.join([*notes, *record.notes])}")
    return found


def _growth(rows: Sequence[_Row]) -> list[Block]:
    """The parts that grew: at each commit that was found, or else since the base."""
    parts: list[tuple[str, str, Grown]] = []
    for _, gate in rows:
        steps = [step for each in gate.search.conclusions for step in each.steps] if gate.search else []
        found = [(gate.name, short(step.commit), part) for step in steps for part in step.grown]
        located = {part.quantity for *_, part in found}
        parts += found + [(gate.name, "", part) for part in gate.grown if part.quantity not in located]

    def amount(part: Grown, value: float, *, signed: bool = False) -> str:
        if part.quantity == "ms":
            return fixed(value, 2 if part.now >= 0.1 else 4, signed=signed)
        return exact(int(value), signed=signed)

    columns: Columns[tuple[str, str, Grown]] = {"Case": lambda each: each[0]}
    columns |= {"Commit": lambda each: each[1]} if any(commit for _, commit, _ in parts) else {}
    columns |= {
        "Part": lambda each: each[2].part,
        "Before": lambda each: amount(each[2], each[2].base),
        "Growth": lambda each: amount(each[2], each[2].now - each[2].base, signed=True),
        "In": lambda each: COUNT_WORDS.get(each[2].quantity, "ms"),
    }
    has_operators = any(part.part.startswith("operator") for *_, part in parts)
    caption = "A layer's time includes its operators'." if has_operators else ""
    return section("What grew", table_of("grown", parts, columns, caption), level=3)


def short(commit: str) -> str:
    return commit if commit == WORKING_TREE else commit[:10]


def _counts(changes: Mapping[str, int]) -> str:
    return ", ".join(f"{exact(amount, signed=True)} {COUNT_WORDS[name]}" for name, amount in changes.items())


def _step(step: Step, search: Searched, quantity: str) -> str:
    def named(commit: str) -> str:
        if commit == WORKING_TREE:
            return "the uncommitted changes"
        return f'{short(commit)} "{search.commits[commit].subject}"'

    size = f"{_change(step.finding)} in {_QUANTITIES[quantity]}" if step.finding else _counts(step.changes)
    found = f"{named(step.commit)}: {size} over {short(step.parent)}"
    found += ", confirmed with fresh pairs." if step.finding else "."
    if step.or_skipped:
        others = ", ".join(map(named, step.or_skipped))
        found += f" It may as well be a commit between the two, which could not be run: {others}."
    return found + (f" It came in with the merge {short(step.merged_by)}." if step.merged_by else "")


def _sentences(gate: Gate, search: Searched, found: Conclusion) -> list[str]:
    grew = "slower" if found.quantity in ("time", "mean") else f"larger in {_QUANTITIES[found.quantity]}"
    if found.kind == "elsewhere":
        return [
            f"{gate.name} is {grew} than {gate.revision}, but not than the commit where this branch left it. So "
            f"{gate.revision} has improved since. Merge it, or rebase."
        ]
    steps = list(found.steps)
    if found.kind == "found":
        steps.remove(culprit := next(step for step in steps if step.is_rise()))
        lead = f"{gate.name} became {grew} with {_step(culprit, search, found.quantity)}"
    elif found.kind == "undecided":
        lead = f"{gate.name} became {grew}, and no commit could be shown to account for that. "
        lead += "Raise --max-time, or choose a nearer --base."
    else:
        lead = f"{gate.name} became {grew} over several commits: it crept in."
        lead += " No single commit was found to add much." if not steps else ""
        lead += " Not every span was settled." if not found.is_complete else ""
    confirmed = math.prod(step.finding.ratio for step in found.steps if step.finding)
    if found.total and found.steps and abs(confirmed - found.total.ratio) > found.total.threshold:
        lead += f" What was confirmed comes to {change(confirmed)}, and the whole change is {_change(found.total)}."
    starts = {True: "One step is", False: "Some was taken back by"}
    return [lead, *(f"{starts[step.is_rise()]} {_step(step, search, found.quantity)}" for step in steps)]


def _result(visit: Visit) -> str:
    if visit.skipped:
        return f"skipped: {visit.skipped}"
    if not visit.finding:
        return _counts(visit.changes) or "same counts"
    return f"{_QUANTITIES[visit.quantity or 'time']} {_change(visit.finding)}: {_READINGS[visit.finding.verdict]}"


def _pairs(visit: Visit) -> str:
    pairs = sum(map(len, visit.finding.log_ratios)) if visit.finding else 0
    return f"{pairs}{' fresh' if visit.confirms else ''}" if pairs else MISSING


def _visits(name: str, search: Searched) -> list[list[str]]:
    def position(commit: str | None) -> float:
        return search.commits[commit].number if commit in search.commits else math.inf

    rows = []
    for visit in sorted(search.visits, key=lambda visit: (position(visit.commit), position(visit.against))):
        known = search.commits.get(visit.commit)
        commit = [str(known.number) if known else "", short(visit.commit), known.subject if known else ""]
        rows.append([name, *commit, short(visit.against or MISSING), _result(visit), _pairs(visit)])
    return rows


def _commits_measured(gates: Sequence[Gate]) -> list[Block]:
    rows = [row for gate in gates if gate.search for row in _visits(gate.name, gate.search)]
    headers = ["Case", "No.", "Commit", "Subject", "Against", "Result", "Pairs"]
    table = Table("commits", headers, rows, "Oldest first. The number counts the commits since the base.")
    is_one_case = len({name for name, *_ in rows}) == 1
    return section("Commits measured", table.with_columns(range(1, len(headers))) if is_one_case else table, level=3)


def _method(rows: Sequence[_Row]) -> str:
    record, gate = next((row for row in rows if row.gate.time), rows[0])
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
    threads = distinct(r.threads for r, _ in rows)
    libraries = ", ".join(changed) or f"torch {versions.get('torch')}"
    ways = distinct(f"{r.dtype} on {r.runtime}" for r, _ in rows)
    way = "" if ways == "float32 on torch" else f"; {ways}"
    return f"{text}Measured on {provenance.hardware(record.machine)}{way}; threads: {threads}; {libraries}."


def _in_a_sentence(row: _Row) -> str:
    """A case's verdict, with what changed, and the part that grew the most."""
    record, gate = row
    changes = [f"{_change(gate.time)} in time"] if gate.time else []
    changes += [f"{_change(gate.mean)} in the mean call"] if gate.mean else []
    if gate.memory and gate.memory.verdict == "up":
        changes.append(f"{_change(gate.memory)} in peak memory")
    elif "memory" in gate.increases:
        changes.append(f"{row.before_and_after('resident_mb')} MB in resident memory")
    counts = {word: row.count_change(name) for name, word in COUNT_WORDS.items()}
    changes += [f"{amount} {word}" for word, amount in counts.items() if amount not in ("same", MISSING)]
    figures = f", {listed(changes, len(changes))}" if changes else ""
    where = f" What grew most is {gate.grown[0].part}." if gate.grown else ""
    return sentences(f"{gate.name}: {_verdict(gate)}{figures}.{where}", record.error or "")


def summary(records: Sequence[Record]) -> list[Block]:
    """The verdict in at most twelve lines of Markdown, and then the folded details."""
    rows = _rows(records)
    gates = [gate for _, gate in rows]
    tally = ", ".join(f"{count} {verdict}" for verdict, count in Counter(gate.verdict for gate in gates).items())
    revision, commit = gates[0].revision, gates[0].commit[:10]
    base = commit if gates[0].commit.startswith(revision) else f"{revision} ({commit})"
    found = [_sentences(gate, gate.search, each) for gate in gates if gate.search for each in gate.search.conclusions]
    points = [lead for lead, *_ in found[:_MOST_COMMITS]]
    notable = [row for row in rows if row.gate.verdict != "unchanged"] or rows
    shown = notable[: _MOST_POINTS - len(points)]
    points += map(_in_a_sentence, shown)
    last = [f"The details have {len(notable) - len(shown)} more."] if len(shown) < len(notable) else []
    if owed := [gate.name for gate in gates if (gate.fails() and gate.verdict != "broke") or gate.is_owed()]:
        others = ", and so for the others" if len(owed) > 1 else ""
        last.append(f"If the change is intended, run the gate with --accept {shlex.quote(owed[0])}{others}.")
    steps = [line for _, *others in found[:_MOST_COMMITS] for line in others]
    steps += [line for lines in found[_MOST_COMMITS:] for line in lines]
    details = [_table(rows), Bullets(steps), Problems(remarks(records)), *_growth(rows), *_commits_measured(gates)]
    return [
        Heading(f"Speed gate: {overall(gates)}"),
        f"The working tree against {base}: {tally}.",
        Bullets([*points, *([sentences(*last)] if last else [])]),
        Folded("Details", [*details, _method(rows)]),
    ]


def gate_report(records: Sequence[Record]) -> Report:
    """The summary, which opens with its verdict."""
    rows = _rows(records)
    table = replace(_table(rows), setting=provenance.setting(records))
    return Report(summary(records), [f"Speed gate: {overall([gate for _, gate in rows])}."], table, table)
