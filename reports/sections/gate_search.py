"""What a gate found when it searched the commits since its base for the cause of a slowdown or a growth.

A step is what one commit changed over its parent. A visit is one measurement of a commit against an earlier one.
"""

import math
from collections.abc import Mapping, Sequence

from framecost.bench.records.gate import WORKING_TREE, CommitChange, CommitSearch, Conclusion, Finding, Gate, Visit
from framecost.reports.data.figures import change, exact
from framecost.reports.data.words import sentences
from framecost.reports.formats.document import MISSING, Block, Table, section

# What a sentence calls each exact count, each figure for a GPU, and each quantity that a search can follow.
COUNT_WORDS = {"params": "parameters", "macs": "macs", "bytes_moved": "bytes moved"}
GPU_WORDS = {"syncs": "syncs", "kernels": "kernels", "gpu_memory": "bytes on the GPU"}
_QUANTITY_WORDS = {
    "counts": "counts",
    "time": "time",
    "mean": "the mean call",
    "device": "device time",
    "memory": "peak memory",
    "resident": "resident memory",
}
# What the table of commits calls each verdict on a visit.
_VERDICT_WORDS = {"up": "up", "down": "down", "unchanged": "no step", "inconclusive": "unclear"}


def short_hash(commit: str) -> str:
    return commit if commit == WORKING_TREE else commit[:10]


def measured_change(finding: Finding | None) -> str:
    """Write a measured ratio of time or memory as a change in percent, with its interval."""
    return MISSING if finding is None else change(finding.ratio, finding.interval)


def _count_changes(changes: Mapping[str, int]) -> str:
    """Write changes in exact counts, as in "+512 parameters, +4,096 macs"."""
    texts = []
    for name, amount in changes.items():
        if name == "fits":
            texts.append("a fit on the GPU lost" if amount > 0 else "a fit on the GPU regained")
        else:
            texts.append(f"{exact(amount, signed=True)} {(COUNT_WORDS | GPU_WORDS)[name]}")
    return ", ".join(texts)


def _commit_name(commit: str, search: CommitSearch) -> str:
    if commit == WORKING_TREE:
        return "the uncommitted changes"
    return f'{short_hash(commit)} "{search.commits[commit].subject}"'


def _describe_step(step: CommitChange, search: CommitSearch, quantity: str) -> str:
    """Name a commit and say what it changed. The text completes a sentence, and may add further ones."""
    commit = _commit_name(step.commit, search)
    parent = short_hash(step.parent)
    if step.finding:
        amount = f"{measured_change(step.finding)} in {_QUANTITY_WORDS[quantity]}"
        text = f"{commit}: {amount} over {parent}, confirmed with fresh pairs."
    else:
        text = f"{commit}: {_count_changes(step.changes)} over {parent}."
    if step.or_skipped:
        skipped = ", ".join(_commit_name(other, search) for other in step.or_skipped)
        text += f" It may as well be a commit between the two, which could not be run: {skipped}."
    if step.merged_by:
        text += f" It came in with the merge {short_hash(step.merged_by)}."
    return text


def _unexplained_change(conclusion: Conclusion) -> str:
    """Say so if the steps together differ from the whole change by more than the gate's threshold."""
    total = conclusion.total
    if total is None or not conclusion.steps:
        return ""
    confirmed = math.prod(step.finding.ratio for step in conclusion.steps if step.finding)
    if abs(confirmed - total.ratio) <= total.threshold:
        return ""
    return f"What was confirmed comes to {change(confirmed)}, and the whole change is {measured_change(total)}."


def conclusion_lines(gate: Gate, search: CommitSearch, conclusion: Conclusion) -> list[str]:
    """Say where one quantity rose. The first line gives the answer, and each further line describes another step."""
    quantity = conclusion.quantity
    worse = "slower" if quantity in ("time", "mean", "device") else f"larger in {_QUANTITY_WORDS[quantity]}"
    if conclusion.kind == "elsewhere":
        return [
            f"{gate.name} is {worse} than {gate.revision}, but not than the commit where this branch left it. So "
            f"{gate.revision} has improved since. Merge it, or rebase."
        ]
    other_steps = list(conclusion.steps)
    if conclusion.kind == "found":
        first_rise = next(step for step in other_steps if step.is_rise())
        other_steps.remove(first_rise)
        answer = f"{gate.name} became {worse} with {_describe_step(first_rise, search, quantity)}"
    elif conclusion.kind == "undecided":
        answer = f"{gate.name} became {worse}, and no commit could be shown to account for that. "
        answer += "Raise --max-time, or choose a nearer --base."
    else:
        answer = f"{gate.name} became {worse} over several commits: it crept in."
        if not other_steps:
            answer += " No single commit was found to add much."
        if not conclusion.is_complete:
            answer += " Not every span was settled."
    lines = [sentences(answer, _unexplained_change(conclusion))]
    for step in other_steps:
        opening = "One step is" if step.is_rise() else "Some was taken back by"
        lines.append(f"{opening} {_describe_step(step, search, quantity)}")
    return lines


def _result_cell(visit: Visit) -> str:
    if visit.skipped:
        return f"skipped: {visit.skipped}"
    if visit.finding is None:
        return _count_changes(visit.changes) if visit.changes else "same counts"
    quantity = "time" if visit.quantity is None else visit.quantity
    return f"{_QUANTITY_WORDS[quantity]} {measured_change(visit.finding)}: {_VERDICT_WORDS[visit.finding.verdict]}"


def _pairs_cell(visit: Visit) -> str:
    """The pairs of processes that measured a visit. They are "fresh" if they confirm what earlier pairs found."""
    if visit.finding is None:
        return MISSING
    pairs = sum(len(batch) for batch in visit.finding.log_ratios)
    if pairs == 0:
        return MISSING
    return f"{pairs} fresh" if visit.confirms else str(pairs)


def _visit_rows(case_name: str, search: CommitSearch) -> list[list[str]]:
    """A row for each visit of one case's search, from the oldest commit on."""

    def position(commit: str | None) -> float:
        # The working tree is not among the commits, and comes last.
        return search.commits[commit].number if commit in search.commits else math.inf

    rows = []
    for visit in sorted(search.visits, key=lambda visit: (position(visit.commit), position(visit.against))):
        commit = search.commits.get(visit.commit)
        number = "" if commit is None else str(commit.number)
        subject = "" if commit is None else commit.subject
        against = MISSING if visit.against is None else short_hash(visit.against)
        result = _result_cell(visit)
        rows.append([case_name, number, short_hash(visit.commit), subject, against, result, _pairs_cell(visit)])
    return rows


def commits_section(gates: Sequence[Gate]) -> list[Block]:
    """The table of all visits. If only one case was searched, it has no column for the case."""
    rows = []
    for gate in gates:
        if gate.search:
            rows += _visit_rows(gate.name, gate.search)
    headers = ["Case", "No.", "Commit", "Subject", "Against", "Result", "Pairs"]
    table = Table("commits", headers, rows, "Oldest first. The number counts the commits since the base.")
    if len({case_name for case_name, *_ in rows}) == 1:
        table = table.with_columns(range(1, len(headers)))
    return section("Commits measured", table, level=3)
