"""What a gate's search found, and every commit that it measured."""

import math
from collections.abc import Callable, Mapping, Sequence

from framecost.bench.records.gate import WORKING_TREE, Conclusion, Finding, Gate, Searched, Step, Visit
from framecost.reports.formats.document import MISSING, Block, Bullets, Heading, table_of

COUNT_WORDS = {"params": "parameters", "macs": "macs", "bytes_moved": "bytes moved"}
_QUANTITIES = {"counts": "counts", "time": "time", "memory": "peak memory", "resident": "resident memory"}
_READINGS = {"up": "up", "down": "down", "unchanged": "no step", "inconclusive": "unclear"}


def signed_percent(ratio: float) -> str:
    return f"{100 * (ratio - 1):+.1f}%" if ratio < 100 else "over +9900%"


def change(finding: Finding | None) -> str:
    if finding is None:
        return MISSING
    low, high = map(signed_percent, finding.interval)
    return f"{signed_percent(finding.ratio)} ({low} to {high})"


def short(commit: str) -> str:
    return commit if commit == WORKING_TREE else commit[:10]


def _counts(changes: Mapping[str, int]) -> str:
    return ", ".join(f"{amount:+,} {COUNT_WORDS[name]}" for name, amount in changes.items())


def _step(step: Step, search: Searched, quantity: str) -> str:
    def named(commit: str) -> str:
        return (
            "the uncommitted changes"
            if commit == WORKING_TREE
            else f'{short(commit)} "{search.commits[commit].subject}"'
        )

    size = f"{change(step.finding)} in {_QUANTITIES[quantity]}" if step.finding else _counts(step.changes)
    found = f"{named(step.commit)}: {size} over {short(step.parent)}"
    found += ", confirmed with fresh pairs." if step.finding else "."
    if step.or_skipped:
        others = ", ".join(map(named, step.or_skipped))
        found += f" It may as well be a commit between the two, which could not be run: {others}."
    return found + (f" It came in with the merge {short(step.merged_by)}." if step.merged_by else "")


def _sentences(gate: Gate, search: Searched, found: Conclusion) -> list[str]:
    grew = "slower" if found.quantity == "time" else f"larger in {_QUANTITIES[found.quantity]}"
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
    share = math.prod(step.finding.ratio for step in found.steps if step.finding)
    if found.total and found.steps and abs(share - found.total.ratio) > found.total.threshold:
        lead += f" What was confirmed comes to {signed_percent(share)}, and the whole change is {change(found.total)}."
    starts = {True: "One step is", False: "Some was taken back by"}
    return [lead, *(f"{starts[step.is_rise()]} {_step(step, search, found.quantity)}" for step in steps)]


def conclusions(gates: Sequence[Gate]) -> list[Block]:
    searched = [(gate, gate.search) for gate in gates if gate.search]
    found = [
        line for gate, search in searched for each in search.conclusions for line in _sentences(gate, search, each)
    ]
    return [Bullets(found)] if found else []


def _result(visit: Visit) -> str:
    if visit.skipped:
        return f"skipped: {visit.skipped}"
    if not visit.finding:
        return _counts(visit.changes) or "same counts"
    return f"{_QUANTITIES[visit.quantity or 'time']} {change(visit.finding)}: {_READINGS[visit.finding.verdict]}"


def _pairs(visit: Visit) -> str:
    pairs = sum(map(len, visit.finding.log_ratios)) if visit.finding else 0
    return f"{pairs}{' fresh' if visit.confirms else ''}" if pairs else MISSING


def commits_measured(gates: Sequence[Gate]) -> list[Block]:
    def position(search: Searched, commit: str | None) -> float:
        return search.commits[commit].number if commit in search.commits else math.inf

    rows = [
        (gate.name, search, visit)
        for gate in gates
        if (search := gate.search)
        for visit in sorted(search.visits, key=lambda v: (position(search, v.commit), position(search, v.against)))
    ]
    columns: dict[str, Callable[[tuple[str, Searched, Visit]], str]] = {
        "Case": lambda row: row[0],
        "No.": lambda row: str(row[1].commits[row[2].commit].number) if row[2].commit in row[1].commits else "",
        "Commit": lambda row: short(row[2].commit),
        "Subject": lambda row: row[1].commits[row[2].commit].subject if row[2].commit in row[1].commits else "",
        "Against": lambda row: short(row[2].against or MISSING),
        "Result": lambda row: _result(row[2]),
        "Pairs": lambda row: _pairs(row[2]),
    }
    if len({name for name, *_ in rows}) == 1:
        del columns["Case"]
    caption = "Oldest first. The number counts the commits since the base."
    return [Heading("Commits measured", 3), table_of("commits", rows, columns, caption)] if rows else []
