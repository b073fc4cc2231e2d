"""The page of `framecost gate`: a summary that is short enough for a pull request, and the details behind it.

The gate compares the working tree with a base commit. A record holds the working tree's figures for one case, and its
`gate` field holds the base's figures and the verdict.
"""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from framecost.bench.records.gate import GATE_UNDER_PYTEST, Gate, GrownPart, overall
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
from framecost.reports.sections.gate_gpus import gpu_doubts, gpu_sentences, gpus_section
from framecost.reports.sections.gate_search import (
    COUNT_WORDS,
    GPU_WORDS,
    commits_section,
    conclusion_lines,
    measured_change,
    short_hash,
)

# The summary has at most so many bullets about cases and commits. Of those, at most so many are about commits.
_MOST_BULLETS = 5
_MOST_SEARCH_BULLETS = 2


class _Row(NamedTuple):
    """One case: its record, and that record's `gate`, which is known not to be None."""

    record: Record
    gate: Gate

    def before_and_after(self, field: str) -> str:
        """A figure at the base and in the working tree."""
        before = self.gate.base.get(field)
        after = getattr(self.record, field)
        return MISSING if before is None or after is None else f"{number(before)} → {number(after)}"

    def times(self) -> str:
        """The latency at the base and in the working tree.

        The second is the first multiplied by the measured ratio. The two sides' own medians would not agree with that
        ratio, because the machine's speed drifts while they are measured.
        """
        before = self.gate.base.get("latency_ms")
        if not before or self.gate.time is None:
            return MISSING
        after = before * self.gate.time.ratio
        return f"{number(before, digits=4)} → {number(after, digits=4)}"

    def count_change(self, field: str) -> str:
        """The change in an exact count, as a difference and in percent."""
        before = self.gate.base.get(field)
        after = getattr(self.record, field)
        if before is None or after is None:
            return MISSING
        if after == before:
            return "same"
        difference = exact(after - int(before), signed=True)
        return f"{difference} ({change(after / before)})" if before else difference

    def pairs(self) -> str:
        """The number of pairs of processes that were timed, each with one for the base and one for the working tree."""
        count = len(self.record.samples_per_process)
        return exact(count) if count else MISSING


def _with_label(gate: Gate, record: Record) -> Gate:
    """Replace the model in the case's name by its label, which the user may have given after the gate ran."""
    starts_with_model = gate.name == record.model or gate.name.startswith(f"{record.model} ")
    if record.label and starts_with_model:
        return gate.but(name=model_name(record) + gate.name.removeprefix(record.model))
    return gate


def _rows(records: Sequence[Record]) -> list[_Row]:
    """The cases, with those that fail the gate first, and the unchanged ones last."""
    rows = [_Row(record, _with_label(record.gate, record)) for record in records if record.gate]
    return sorted(rows, key=lambda row: (not row.gate.fails(), row.gate.verdict == "unchanged"))


def _verdict(gate: Gate) -> str:
    text: str = gate.verdict
    # `increases` names all that rose. Anything but a time is a count or an amount of memory.
    if gate.verdict == "slower" and set(gate.increases) - {"time", "mean", "device"}:
        text += " and larger"
    if gate.accepted:
        text += ", accepted"
    return text


def _cases_table(rows: Sequence[_Row]) -> Table:
    columns: Columns[_Row] = {
        "Case": lambda row: row.gate.name,
        "Verdict": lambda row: _verdict(row.gate),
        "Input": lambda row: cells.shape(row.record),
    }
    if any(row.gate.time for row in rows):
        columns["Time"] = lambda row: measured_change(row.gate.time)
        columns["Time (ms)"] = _Row.times
        if any(row.gate.device for row in rows):
            columns["Device time"] = lambda row: measured_change(row.gate.device)
        if any(row.gate.mean for row in rows):
            columns["Mean call"] = lambda row: measured_change(row.gate.mean)
        columns["Pairs"] = _Row.pairs
        columns["Peak memory (MB)"] = lambda row: row.before_and_after("peak_memory_mb")
    for field in EXACT_METRICS:
        columns[COUNT_WORDS[field].capitalize()] = partial(_Row.count_change, field=field)
    return table_of("gate", rows, columns)


def _why_inconclusive(gate: Gate) -> str:
    """Say which figure kept the gate from a verdict: the time, the mean call, or else the memory."""
    if gate.time and gate.time.verdict == "inconclusive":
        ruled_out = share(gate.time.interval[1] - 1, 1)
        return f"Undecided when the time ran out. A slowdown of more than {ruled_out} is ruled out. Raise --max-time."
    if gate.device and gate.device.may_be_up():
        return f"Its device time may have grown: {measured_change(gate.device)}. Raise --max-time."
    if gate.mean and gate.mean.may_be_up():
        return f"Its mean call may have grown: {measured_change(gate.mean)}. Raise --max-time."
    return f"Its peak memory may have grown: {measured_change(gate.memory)}. Raise --max-time."


def _case_remarks(row: _Row) -> list[str]:
    """The sentences about one case that its row of the table has no room for."""
    record, gate = row
    notes = [record.error] if record.error else []
    if gate.memory and gate.memory.verdict == "up":
        notes.append("Its peak memory grew.")
    elif "memory" in gate.increases:
        notes.append(f"The process's resident peak grew: {row.before_and_after('resident_mb')} MB.")
    if "mean" in gate.increases and record.mean_ms:
        notes.append(f"Some of its calls are slow in every process, so the mean is {number(record.mean_ms)} ms.")
    has_slower_part = any(part.quantity == "ms" for part in gate.grown)
    if "time" in gate.increases and record.runtime == "torch" and not has_slower_part:
        notes.append("No single layer or operator stands out.")
    if gpu_doubts(gate):
        notes += gpu_doubts(gate)
    elif gate.verdict == "inconclusive" and "latency" not in record.doubts:
        notes.append(_why_inconclusive(gate))
    if record.uncounted:
        notes.append(f"Its macs leave out {', '.join(record.uncounted)}.")
    notes += record.doubts.values()
    # Only older results have this method. The note gives the ratio of their whole calls, if that was stored too.
    if gate.time and gate.time.method == SHARED_LAYERS:
        if gate.whole_calls is None:
            notes.append(provenance.shared_layers_note(None, None))
        else:
            notes.append(provenance.shared_layers_note(gate.whole_calls.ratio, gate.whole_calls.interval))
    return [*notes, *record.notes]


def remarks(records: Sequence[Record]) -> list[str]:
    """A line for each case that has an error, a warning or a note."""
    lines = []
    for row in _rows(records):
        notes = _case_remarks(row)
        if notes:
            lines.append(f"{row.gate.name}: {' '.join(notes)}")
    return lines


class _Growth(NamedTuple):
    """A layer, an operator or a line whose time or count grew."""

    case_name: str
    # The commit at which it grew. It is empty if the growth is only known since the base.
    commit: str
    grown: GrownPart

    def write(self, amount: float, *, signed: bool = False) -> str:
        """Write an amount of the quantity that grew, which is milliseconds or an exact count."""
        if self.grown.quantity == "ms":
            decimals = 2 if self.grown.now >= 0.1 else 4
            return fixed(amount, decimals, signed=signed)
        return exact(int(amount), signed=signed)


def _growths(gate: Gate) -> list[_Growth]:
    """What grew at each commit that the search found. For any other quantity, what grew since the base."""
    at_commits = []
    if gate.search:
        for conclusion in gate.search.conclusions:
            for step in conclusion.steps:
                at_commits += [_Growth(gate.name, short_hash(step.commit), grown) for grown in step.grown]
    traced_quantities = {growth.grown.quantity for growth in at_commits}
    # Most GPUs have the same lines, so those of the first GPU with any stand for all.
    lines = next((comparison.grown for comparison in gate.gpus if comparison.grown), [])
    untraced = [grown for grown in (*gate.grown, *lines) if grown.quantity not in traced_quantities]
    since_base = [_Growth(gate.name, "", grown) for grown in untraced]
    return [*at_commits, *since_base]


def _growth_section(gates: Sequence[Gate]) -> list[Block]:
    growths = [growth for gate in gates for growth in _growths(gate)]
    columns: Columns[_Growth] = {"Case": lambda growth: growth.case_name}
    if any(growth.commit for growth in growths):
        columns["Commit"] = lambda growth: growth.commit
    columns |= {
        "Part": lambda growth: growth.grown.part,
        "Before": lambda growth: growth.write(growth.grown.base),
        "Growth": lambda growth: growth.write(growth.grown.now - growth.grown.base, signed=True),
        "In": lambda growth: (COUNT_WORDS | GPU_WORDS).get(growth.grown.quantity, "ms"),
    }
    has_operators = any(growth.grown.part.startswith("operator") for growth in growths)
    caption = "A layer's time includes its operators'." if has_operators else ""
    return section("What grew", table_of("grown", growths, columns, caption), level=3)


def _library_versions(row: _Row) -> str:
    """The libraries whose versions differ between the base and the working tree, or else torch's version."""
    versions = row.record.machine.versions
    changed = []
    for name, base_version in row.gate.base_versions.items():
        if name in versions and versions[name] != base_version:
            changed.append(f"{name} {base_version} → {versions[name]}")
    return ", ".join(changed) if changed else f"torch {versions.get('torch')}"


def _method(rows: Sequence[_Row]) -> str:
    """The paragraph that says how the gate measured and judged, and on which machine."""
    timed = [row for row in rows if row.gate.time]
    # The thresholds and the machine are the same for all cases, but only a timed case records the thresholds.
    example = timed[0] if timed else rows[0]
    gate = example.gate
    text = "Counts are exact, and any increase fails. "
    if gate.time and gate.memory:
        clocks = " or ".join(sorted({row.record.backend["clock"] for row in timed})).replace("cpu", "CPU")
        text += (
            f"Time is {clocks} time in alternating pairs of fresh processes, with any optical flow. Its intervals hold "
            "together at 99%. The milliseconds are the base's median, and that times the measured ratio. "
            f"Thresholds: {100 * gate.time.threshold:g}% for time, "
            f"{100 * gate.memory.threshold:g}% for memory. "
        )
    conditions = [provenance.hardware(example.record.machine)]
    dtypes_and_runtimes = distinct(f"{row.record.dtype} on {row.record.runtime}" for row in rows)
    if dtypes_and_runtimes != "float32 on torch":
        conditions.append(dtypes_and_runtimes)
    conditions.append(f"threads: {distinct(row.record.threads for row in rows)}")
    conditions.append(_library_versions(example))
    return f"{text}Measured on {'; '.join(conditions)}."


def _case_bullet(row: _Row) -> str:
    """A case's verdict, with what changed, and the layer or operator that grew the most."""
    record, gate = row
    changes = []
    if gate.time:
        changes.append(f"{measured_change(gate.time)} in time")
    if gate.device:
        changes.append(f"{measured_change(gate.device)} in device time")
    if gate.mean:
        changes.append(f"{measured_change(gate.mean)} in the mean call")
    if gate.memory and gate.memory.verdict == "up":
        changes.append(f"{measured_change(gate.memory)} in peak memory")
    elif "memory" in gate.increases:
        changes.append(f"{row.before_and_after('resident_mb')} MB in resident memory")
    for field, word in COUNT_WORDS.items():
        amount = row.count_change(field)
        if amount not in ("same", MISSING):
            changes.append(f"{amount} {word}")

    text = f"{gate.name}: {_verdict(gate)}"
    if changes:
        text += f", {listed(changes, most=len(changes))}"
    text += "."
    if gate.grown:
        text += f" What grew most is {gate.grown[0].part}."
    text = sentences(text, *gpu_sentences(record, gate))
    if record.error:
        text += f" {record.error}"
    return text


def _how_to_accept(rows: Sequence[_Row]) -> str:
    """Name the flag that lets an intended change pass. It is empty if no case needs that."""
    names = []
    for _, gate in rows:
        # A case that "broke" no longer runs at all, and that cannot be accepted.
        has_regressed = gate.fails() and gate.verdict != "broke"
        # The base has this case and could not run it, and nobody has accepted that yet.
        is_uncompared = gate.lacks_required_comparison()
        if has_regressed or is_uncompared:
            names.append(gate.name)
    if not names:
        return ""
    others = ", and so for the others" if len(names) > 1 else ""
    is_pytest = rows[0].record.run.kind == GATE_UNDER_PYTEST
    command = "pytest with --framecost-accept" if is_pytest else "the gate with --accept"
    return f"If the change is intended, run {command} {shlex.quote(names[0])}{others}."


def _search_lines(gates: Sequence[Gate]) -> tuple[list[str], list[str]]:
    """What the searches of the commits found: the first answers for the summary, and all else for the details."""
    for_summary: list[str] = []
    for_details = []
    for gate in gates:
        if gate.search is None:
            continue
        for conclusion in gate.search.conclusions:
            answer, *other_steps = conclusion_lines(gate, gate.search, conclusion)
            if len(for_summary) < _MOST_SEARCH_BULLETS:
                for_summary.append(answer)
            else:
                for_details.append(answer)
            for_details += other_steps
    return for_summary, for_details


def _summary_bullets(rows: Sequence[_Row], search_answers: Sequence[str]) -> list[str]:
    """The answers of the searches, then as many cases as there is room for, and last what to do next."""
    changed = [row for row in rows if row.gate.verdict != "unchanged"]
    notable = changed or rows
    shown = notable[: _MOST_BULLETS - len(search_answers)]
    bullets = [*search_answers, *map(_case_bullet, shown)]
    left_out = len(notable) - len(shown)
    more_cases = f"The details have {left_out} more." if left_out else ""
    closing = sentences(more_cases, _how_to_accept(rows))
    if closing:
        bullets.append(closing)
    return bullets


def case_lines(record: Record) -> list[str]:
    """The summary's sentences about one case: a line with its verdict and remarks, and any on how to accept it."""
    (row,) = _rows([record])
    remarks_on_case = [remark for remark in _case_remarks(row) if remark != record.error]
    return list(filter(None, [sentences(_case_bullet(row), *remarks_on_case), _how_to_accept([row])]))


def tally(records: Sequence[Record]) -> str:
    """A sentence that names the base, and counts the cases of each verdict."""
    gates = [row.gate for row in _rows(records)]
    verdict_counts = Counter(gate.verdict for gate in gates)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdict_counts.items())
    return f"The working tree against {_base_name(gates[0])}: {counts}."


def _base_name(gate: Gate) -> str:
    """The base as the user named it, with its commit's hash. If they named it by that hash, the hash stands alone."""
    commit = short_hash(gate.commit)
    return commit if gate.commit.startswith(gate.revision) else f"{gate.revision} ({commit})"


def summary(records: Sequence[Record]) -> list[Block]:
    """The verdict in at most twelve lines of Markdown, and then the folded details."""
    rows = _rows(records)
    gates = [row.gate for row in rows]
    search_answers, search_details = _search_lines(gates)
    details = [
        _cases_table(rows),
        Bullets(search_details),
        Problems(remarks(records)),
        *gpus_section(rows),
        *_growth_section(gates),
        *commits_section(gates),
        _method(rows),
    ]
    return [
        Heading(f"Speed gate: {overall(gates)}"),
        tally(records),
        Bullets(_summary_bullets(rows, search_answers)),
        Folded("Details", details),
    ]


def gate_report(records: Sequence[Record]) -> Report:
    """The summary as a report. Its one finding is the verdict, and its table is that of the cases."""
    rows = _rows(records)
    table = replace(_cases_table(rows), setting=provenance.setting(records))
    verdict = overall([row.gate for row in rows])
    return Report(summary(records), [f"Speed gate: {verdict}."], table, table)
