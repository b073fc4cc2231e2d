"""Find the commits at which a case became slower or larger, by bisecting the history.

A line is a path of commits, oldest first, and a span is a part of one. A step is the change from one commit to a later
one. A `Finding` is a measured ratio of time or memory, with its interval, the threshold for a change that counts, and a
verdict such as "up". A `total` is the finding over a whole line, and is None in a search for counts. A suspect is a
commit that was found to change another case or quantity. A `Gate` is the result of the gate for one case.

The kind of a conclusion is "found" if one commit caused the rise, and "crept" if several commits share it. It is
"elsewhere" if the commits searched did not cause it, and otherwise "undecided".
"""

import itertools
import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from framecost.bench.gate.history import History, Line, SearchContext, Unbuildable
from framecost.bench.gate.matching import Match
from framecost.bench.records.gate import (
    WORKING_TREE,
    Commit,
    CommitChange,
    CommitSearch,
    Conclusion,
    ConclusionKind,
    Finding,
    Gate,
    Quantity,
)

# A rise at a merge is blamed on the merged branch if the branch shows this share of the rise, and else on the merge.
_LEAST_SHARE_OF_BRANCH = 2 / 3


class _Span(NamedTuple):
    """Consecutive commits, and the ratio of the last one's figure to the first one's. For counts the ratio is 1."""

    commits: Line
    ratio: float = 1


@dataclass
class Search:
    """Explains one quantity's rise. The commits in `suspects` are tried first, and each one found is added to them."""

    history: History
    quantity: Quantity
    suspects: set[str]

    def usable(self, line: Line) -> Line:
        """The line without the commits at which the case is known not to run."""
        return [commit for commit in line if commit not in self.history.skipped]

    def explain(self, line: Line, total: Finding | None, *, is_measured: bool = True) -> Conclusion:
        """Find where on a line the quantity rose.

        `is_measured` says that `total` was measured between this line's own ends. Otherwise it is measured again.
        If the line shows no rise, the conclusion is "elsewhere", or "undecided" if a rise cannot be ruled out.
        """
        commits = self.usable(line)
        if len(commits) < 2:
            return Conclusion(quantity=self.quantity, kind="undecided")
        whole = CommitChange(commit=commits[-1], parent=commits[0], finding=total)
        try:
            if not (total and is_measured):
                whole = self.history.compare(commits[0], commits[-1], self.quantity, total.threshold if total else 0)
        except Unbuildable:
            # One end has been skipped, so the line is now shorter.
            return self.explain(line, total, is_measured=False)
        total = whole.finding
        # A new measurement of a rise near the threshold may fall below it, so a sure rise of half as much is enough.
        has_risen = (total.ratio > 1 + total.threshold / 2 and total.interval[0] > 1) if total else whole.is_rise()
        if not has_risen:
            covers_line = commits[0] == line[0] and commits[-1] == line[-1]
            is_inconclusive = total is not None and total.verdict == "inconclusive"
            is_ruled_out = covers_line and not is_inconclusive
            return Conclusion(quantity=self.quantity, kind="elsewhere" if is_ruled_out else "undecided")

        conclusion = _Bisection(self, commits, total).run()
        steps: list[CommitChange] = []
        kind = conclusion.kind
        for step in sorted(conclusion.steps, key=lambda step: line.index(step.commit)):
            self.suspects.add(step.commit)
            skipped_between = line[line.index(step.parent) + 1 : line.index(step.commit)]
            # The case could not be run at the skipped commits, so any of them may be the cause in this commit's place.
            step = step.but(or_skipped=list(skipped_between))
            branch = self._explain_merged_branch(step) if step.is_rise() and not skipped_between else None
            if branch is None:
                steps.append(step)
                continue
            steps += [branch_step.but(merged_by=step.commit) for branch_step in branch.steps]
            if branch.kind == "crept":
                kind = "crept"
        return conclusion.but(steps=steps, kind=kind)

    def _explain_merged_branch(self, step: CommitChange) -> Conclusion | None:
        """What the merged branch did, if the step is a merge and its branch accounts for it."""
        branch = self.explain(self.history.merged_line(step.commit, step.parent), step.finding, is_measured=False)
        if branch.kind not in ("found", "crept"):
            return None
        if step.finding and branch.total:
            # Ratios multiply, so a share of a ratio is a power of it.
            return branch if branch.total.ratio > step.finding.ratio**_LEAST_SHARE_OF_BRANCH else None
        # The search is in counts, so the branch must have added that share of every count that rose.
        added = Counter[str]()
        for branch_step in branch.steps:
            added.update(branch_step.changes)
        rises = {name: change for name, change in step.changes.items() if change > 0}
        return branch if all(added[name] >= _LEAST_SHARE_OF_BRANCH * rise for name, rise in rises.items()) else None


class _Bisection:
    """Halves every span that may hold a fair part of the rise, starting with the largest change.

    A span whose figure fell is halved too, since a revert in it may hide another commit's lasting rise.
    """

    def __init__(self, search: Search, line: Line, total: Finding | None) -> None:
        self.search = search
        self.line = line
        self.total = total
        # The budget is three comparisons for each halving of the line, and eight to spare.
        self.comparisons_left = 8 + 3 * len(line).bit_length()
        if total is None:
            # A search in counts compares both halves of each span, and is cheap, so it gets more.
            self.comparisons_left *= 3
        # A rise below this share is not followed. It is at most a third of the total rise, which commits may share.
        self.threshold = min(total.threshold, (total.ratio - 1) / 3) if total else 0
        # The confirmed steps, by their commits.
        self.steps: dict[str, CommitChange] = {}
        # For each span that clearly rose: its commits without the first, and the finding on it.
        self.risen_spans: list[tuple[set[str], Finding]] = []
        # It becomes false if a span has too few usable commits, or a confirming comparison is inconclusive.
        self.is_complete = True

    def run(self) -> Conclusion:
        spans = [] if self._suspects_explain_it() else [_Span(self.line, self.total.ratio if self.total else 1)]
        while spans and self.comparisons_left > 0:
            spans.sort(key=lambda span: abs(math.log(span.ratio)))
            span = spans.pop()
            commits = self.search.usable(span.commits)
            try:
                if len(commits) > 2:
                    spans += self._halves_to_follow(commits, span.ratio)
                elif len(commits) == 2:
                    self._confirm(commits)
                else:
                    self.is_complete = False
            except Unbuildable:
                spans.append(span)
        return self._conclusion(self.is_complete and not spans)

    def _suspects_explain_it(self) -> bool:
        """Measure the suspects on this line, and say whether their steps account for the whole rise."""
        for parent, commit in itertools.pairwise(self.line):
            if self.total and commit in self.search.suspects and self.comparisons_left > 0:
                with suppress(Unbuildable):
                    self._confirm([parent, commit])
                if not self._is_worth_following(self._unexplained()):
                    return True
        return False

    def _compare(self, commits: Line, *, confirms: bool = False) -> CommitChange:
        """Compare the ends of a span, at the cost of one comparison from the budget."""
        step = self.search.history.compare(
            commits[0], commits[-1], self.search.quantity, self.threshold, confirms=confirms
        )
        finding = step.finding
        # A span has clearly risen if its whole interval is above 1, and its rise is not tiny beside the threshold.
        if finding and finding.interval[0] > 1 and finding.ratio > 1 + self.threshold / 4:
            self.risen_spans.append((set(commits[1:]), finding))
        self.comparisons_left -= 1
        return step

    def _confirm(self, commits: Line) -> None:
        """Measure a commit against its parent, and keep the step if it is clear. A kept step is not measured again."""
        if commits[-1] in self.steps:
            return
        step = self._compare(commits, confirms=True)
        verdict = step.finding and step.finding.verdict
        if step.changes or verdict in ("up", "down"):
            self.steps[step.commit] = step
        self.is_complete &= verdict != "inconclusive"

    def _halves_to_follow(self, commits: Line, ratio: float) -> list[_Span]:
        """Split a span with this ratio at its middle commit, and return the halves that may hold a change."""
        middle = len(commits) // 2
        first = commits[: middle + 1]
        second = commits[middle:]
        first_step = self._compare(first)
        finding = first_step.finding
        if finding is None:
            # Counts are exact and cheap, so both halves are counted.
            steps = [(second, self._compare(second)), (first, first_step)]
            return [_Span(half) for half, step in steps if step.changes]
        # The second half is not timed. Its ratio is what the first half leaves of the span's.
        second_ratio = ratio / finding.ratio
        halves = [] if finding.verdict == "unchanged" else [_Span(first, finding.ratio)]
        if finding.verdict == "inconclusive" or self._is_worth_following(second_ratio):
            halves.append(_Span(second, second_ratio))
        return halves

    def _is_worth_following(self, ratio: float) -> bool:
        """Whether a derived ratio is far enough from 1 to search its span. A fall must be twice as large as a rise."""
        return not 1 / (1 + 2 * self.threshold) <= ratio <= 1 + self.threshold

    def _unexplained(self) -> float:
        """The ratio that the confirmed steps leave of the total."""
        confirmed = math.prod(step.finding.ratio for step in self.steps.values() if step.finding)
        return self.total.ratio / confirmed if self.total else math.inf

    def _conclusion(self, is_complete: bool) -> Conclusion:
        total = self.total
        steps = list(self.steps.values())
        rises = sum(step.is_rise() for step in steps)
        is_explained = self._unexplained() <= 1 + self.threshold
        # The rise is spread over several commits if two disjoint spans rose, or one rose clearly less than the total.
        risen_commits = [commits for commits, _ in self.risen_spans]
        is_spread = any(first.isdisjoint(second) for first, second in itertools.combinations(risen_commits, 2))
        is_spread |= any(total and finding.interval[1] < total.interval[0] for _, finding in self.risen_spans)
        kind: ConclusionKind = "undecided"
        if rises > 1 or (is_spread and not is_explained):
            kind = "crept"
        elif rises == 1 and (is_explained or is_complete):
            kind = "found"
        return Conclusion(quantity=self.search.quantity, kind=kind, total=total, steps=steps, is_complete=is_complete)


def find_commits(context: SearchContext, match: Match, gate: Gate, suspects: set[str]) -> CommitSearch:
    """Explain each of a gate's increases. Counts go first, since a commit that raised one is a suspect for the rest."""
    repository = context.repository
    history = History(context, match, gate)
    totals: dict[Quantity, Finding | None] = {"counts": None} if history.metrics or history.gpu else {}
    # One measure of time and one of memory are enough to find the commits. The time is the first that rose of the
    # median call ("time"), the device time and the mean call. The memory is the peak memory if that rose, and otherwise
    # the resident peak.
    times: list[Quantity] = ["time", "device", "mean"]
    time = next((quantity for quantity in times if quantity in gate.increases), times[0])
    memory: Quantity = "memory" if gate.memory and gate.memory.verdict == "up" else "resident"
    for quantity in (time, memory):
        finding = getattr(gate, quantity)
        if finding is not None and finding.verdict == "up":
            totals[quantity] = finding
    line = [*repository.commit_path(context.base, "HEAD"), WORKING_TREE]
    conclusions = [
        Search(history, quantity, suspects).explain(line, total, is_measured=line[0] == context.base)
        for quantity, total in totals.items()
    ]
    # The result describes each commit that it names, by its subject line and its distance from the base.
    named = {commit for visit in history.visits for commit in (visit.commit, visit.against)}
    for conclusion in conclusions:
        for step in conclusion.steps:
            named |= {step.parent, step.merged_by}
    commits = {
        commit: Commit(subject=repository.subject(commit), number=repository.distance(context.base, commit))
        for commit in sorted(filter(None, named - {WORKING_TREE}))
    }
    return CommitSearch(conclusions=conclusions, visits=history.visits, commits=commits)
