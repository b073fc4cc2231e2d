"""Find the commits at which a case became slower or larger: bisect the history, and confirm each step that is found."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from framecost.bench.gate import growth
from framecost.bench.gate.matching import Match, count_all
from framecost.bench.gate.pairs import FIRST_LOOK_BATCHES, PairsTaken, Question, time_until_decided
from framecost.bench.gate.repository import Repository
from framecost.bench.gate.side import Side, on_both
from framecost.bench.records.gate import (
    WORKING_TREE,
    Commit,
    Conclusion,
    Finding,
    Gate,
    Kind,
    Quantity,
    Searched,
    Step,
    Visit,
)
from framecost.bench.records.measurements import EXACT_METRICS
from framecost.bench.workers.terms import CaseFailure
from framecost.errors import InputError

Line = Sequence[str]
# A merged branch must show this share of the merge's step, or the merging itself is to blame.
_MOST_OF_A_MERGE = 2 / 3


class Unbuildable(Exception):
    """The case cannot be run at a commit, which its history has now `skipped`."""


@dataclass(frozen=True)
class SearchContext:
    """What the searches of one gate share. `start` starts some sides' servers, and `seconds` bounds a comparison."""

    repository: Repository
    base: str
    folder: Path
    scratch: Path
    start: Callable[[Sequence[Side]], None]
    seconds: float
    progress: Callable[[str, float], None]


class History:
    """Measures one case at any commit, and notes each visit. `metrics` are the counts that rose."""

    def __init__(self, context: SearchContext, match: Match, metrics: Sequence[str]) -> None:
        self.context, self.case, self.metrics = context, match.case, metrics
        self.counts: dict[str, Any] = {context.base: match.base, WORKING_TREE: match.now}
        self.layers = dict(zip(self.counts, match.layers, strict=True))
        self.skipped: set[str] = set()
        self.visits: list[Visit] = []
        # How to fetch what this clone lacks of a commit.
        self._advice: dict[str, str] = {}

    def compare(self, before: str, after: str, quantity: Quantity, threshold: float, *, confirms: bool = False) -> Step:
        """Measure what changed between two commits. A comparison that `confirms` a step also finds what grew."""
        step = Step(commit=after, parent=before)
        if quantity == "counts":
            step = self._counted(step)
            if not confirms:
                self.visits.append(Visit(commit=after, against=before, quantity=quantity, changes=step.changes))
            return step
        # One pair of servers will do for a comparison that only steers the search.
        question = Question(threshold, threshold, quantity, FIRST_LOOK_BATCHES if confirms else 1)
        step = self._timed(step, question, confirms)
        visit = Visit(commit=after, against=before, quantity=quantity, finding=step.finding, confirms=confirms)
        self.visits.append(visit)
        return step

    def merged_line(self, commit: str, parent: str) -> Line:
        """The commits that a merge added to `parent`, after the one that they forked from."""
        parents = [] if commit == WORKING_TREE else self.context.repository.parents(commit)
        others = [each for each in parents if each != parent]
        return self.context.repository.line(parent, others[0]) if len(parents) == 2 else []

    def _counted(self, step: Step) -> Step:
        ends = (step.parent, step.commit)
        if uncounted := [commit for commit in ends if commit not in self.counts]:
            self.context.progress(f"Counting {' and '.join(map(_short, uncounted))}", 0)
            with self._sides(uncounted) as sides:
                self._count(sides)
        pairs = {name: [getattr(self.counts[commit], name) for commit in ends] for name in self.metrics}
        changes = {name: new - old for name, (old, new) in pairs.items() if None not in (old, new) and new != old}
        grown = growth.counted_growths(self.layers[step.parent], self.layers[step.commit], list(changes))
        return step.but(changes=changes, grown=grown)

    def _timed(self, step: Step, question: Question, confirms: bool) -> Step:
        context, timed = self.context, PairsTaken(self.case)
        progress = partial(context.progress, f"{'Confirming' if confirms else 'Timing'} {_short(step.commit)}")
        progress(0)
        with self._sides([step.parent, step.commit]) as commits:
            self._count(commits)
            sides = list(commits)
            time_until_decided(sides, [timed], question, context.seconds, partial(context.start, sides), progress)
            for side, failure in timed.failures.items():
                raise self._skip(commits[side], failure.cause)
            grown = growth.timed_growth(sides, timed) if confirms and question.about == "time" else []
        return step.but(finding=timed.answer_to(question), grown=grown)

    @contextmanager
    def _sides(self, commits: Sequence[str]) -> Iterator[dict[Side, str]]:
        """Start a side at each commit. Their trees last no longer, as a repository may be large."""
        context, root, sides = self.context, self.context.repository.root, {}
        with ExitStack() as stack:
            for commit in commits:
                scratch = Path(stack.enter_context(TemporaryDirectory(dir=context.scratch, ignore_cleanup_errors=True)))
                tree = root if commit == WORKING_TREE else scratch / "tree"
                try:
                    self._advice[commit] = (
                        "" if tree == root else context.repository.export(commit, tree).advice(commit)
                    )
                except InputError as error:
                    raise self._skip(commit, str(error)) from None
                sides[side := Side(root, tree, context.folder, scratch)] = commit
                stack.callback(side.stop)
            context.start(list(sides))
            yield sides

    def _count(self, commits: dict[Side, str]) -> None:
        """Count the commits that are new. That also shows whether each builds, and that it runs its own code."""

        def count(side: Side) -> str | None:
            if (commit := commits[side]) in self.counts:
                return None
            try:
                counted, _ = count_all(side, [self.case])[self.case]
            except InputError as error:
                return str(error)
            if isinstance(counted, CaseFailure):
                return counted.cause
            self.counts[commit] = counted
            self.layers[commit] = growth.count_layers(side, self.case) if self.metrics else None
            return None

        causes = zip(commits.values(), on_both(list(commits), count), strict=True)
        if failures := [self._skip(commit, cause) for commit, cause in causes if cause]:
            raise failures[0]

    def _skip(self, commit: str, cause: str) -> Unbuildable:
        self.skipped.add(commit)
        self.visits.append(Visit(commit=commit, skipped=f"{cause} {self._advice.get(commit, '')}".strip()))
        return Unbuildable()


def _short(commit: str) -> str:
    return "the working tree" if commit == WORKING_TREE else commit[:10]


class _Span(NamedTuple):
    """Commits in a line, and the ratio of the last to the first. Counts have no ratio, and keep 1."""

    commits: Line
    ratio: float = 1


@dataclass
class Search:
    """Explains one quantity's rise. `suspects` are tried first, and gain every commit that is found."""

    history: History
    quantity: Quantity
    suspects: set[str]

    def usable(self, line: Line) -> Line:
        return [commit for commit in line if commit not in self.history.skipped]

    def explain(self, line: Line, total: Finding | None, *, is_measured: bool = True) -> Conclusion:
        """Say where the rise lies. Unless `total` `is_measured` between this line's own ends, it is measured again."""
        if len(ends := self.usable(line)) < 2:
            return Conclusion(quantity=self.quantity, kind="undecided")
        whole = Step(commit=ends[-1], parent=ends[0], finding=total)
        try:
            if not (total and is_measured):
                whole = self.history.compare(ends[0], ends[-1], self.quantity, total.threshold if total else 0)
        except Unbuildable:
            return self.explain(line, total, is_measured=False)
        total = whole.finding
        has_risen = total.ratio > 1 + total.threshold / 2 and total.interval[0] > 1 if total else whole.is_rise()
        if not has_risen:
            is_clear = (ends[0], ends[-1]) == (line[0], line[-1]) and not (total and total.verdict == "inconclusive")
            return Conclusion(quantity=self.quantity, kind="elsewhere" if is_clear else "undecided")
        found = _Bisection(self, ends, total).run()
        steps, kind = list[Step](), found.kind
        for step in sorted(found.steps, key=lambda step: line.index(step.commit)):
            self.suspects.add(step.commit)
            step = step.but(or_skipped=list(line[line.index(step.parent) + 1 : line.index(step.commit)]))
            inner = self._inside_a_merge(step) if step.is_rise() and not step.or_skipped else None
            steps += [each.but(merged_by=step.commit) for each in inner.steps] if inner else [step]
            kind = "crept" if inner and inner.kind == "crept" else kind
        return found.but(steps=steps, kind=kind)

    def _inside_a_merge(self, step: Step) -> Conclusion | None:
        """What the merged branch did, if the step is a merge and its branch accounts for it."""
        inner = self.explain(self.history.merged_line(step.commit, step.parent), step.finding, is_measured=False)
        if inner.kind not in ("found", "crept"):
            return None
        if step.finding and inner.total:
            return inner if inner.total.ratio > step.finding.ratio**_MOST_OF_A_MERGE else None
        added = Counter[str]()
        for each in inner.steps:
            added.update(each.changes)
        return inner if all(added[name] >= _MOST_OF_A_MERGE * n for name, n in step.changes.items() if n > 0) else None


class _Bisection:
    """Halves every span that may hold a fair part of the rise, the largest first. Counts have no `total`.

    A span that fell is followed too, as a revert in it may hide the rise that lasted.
    """

    def __init__(self, search: Search, line: Line, total: Finding | None) -> None:
        self.search, self.line, self.total = search, line, total
        # The comparisons that it may still make. Counting is cheap, and compares both halves, so it gets more.
        self.left = (8 + 3 * len(line).bit_length()) * (1 if total else 3)
        # A smaller rise is not followed.
        self.bar = min(total.threshold, (total.ratio - 1) / 3) if total else 0
        self.steps: dict[str, Step] = {}
        # The spans that clearly rose, each without its first commit.
        self.risen: list[tuple[set[str], Finding]] = []
        self.is_complete = True

    def run(self) -> Conclusion:
        spans = [] if self._suspects_explain_it() else [_Span(self.line, self.total.ratio if self.total else 1)]
        while spans and self.left > 0:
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
        for parent, commit in itertools.pairwise(self.line):
            if self.total and commit in self.search.suspects and self.left > 0:
                with suppress(Unbuildable):
                    self._confirm([parent, commit])
                if not self._matters(self._unexplained()):
                    return True
        return False

    def _compare(self, commits: Line, *, confirms: bool = False) -> Step:
        step = self.search.history.compare(commits[0], commits[-1], self.search.quantity, self.bar, confirms=confirms)
        if (found := step.finding) and found.interval[0] > 1 and found.ratio > 1 + self.bar / 4:
            self.risen.append((set(commits[1:]), found))
        self.left -= 1
        return step

    def _confirm(self, commits: Line) -> None:
        """Measure a commit against its parent, and keep the step if it is clear. A suspect is not measured again."""
        if commits[-1] in self.steps:
            return
        step = self._compare(commits, confirms=True)
        verdict = step.finding and step.finding.verdict
        if step.changes or verdict in ("up", "down"):
            self.steps[step.commit] = step
        self.is_complete &= verdict != "inconclusive"

    def _halves_to_follow(self, commits: Line, ratio: float) -> list[_Span]:
        first, second = commits[: len(commits) // 2 + 1], commits[len(commits) // 2 :]
        step = self._compare(first)
        if (found := step.finding) is None:
            return [_Span(half) for half, each in ((second, self._compare(second)), (first, step)) if each.changes]
        # The second half is not timed. Its change is what remains.
        halves = [] if found.verdict == "unchanged" else [_Span(first, found.ratio)]
        if found.verdict == "inconclusive" or self._matters(ratio / found.ratio):
            halves.append(_Span(second, ratio / found.ratio))
        return halves

    def _matters(self, ratio: float) -> bool:
        """Whether to follow a ratio that was not measured, but is what remains of another."""
        return not 1 / (1 + 2 * self.bar) <= ratio <= 1 + self.bar

    def _unexplained(self) -> float:
        """The ratio that the confirmed steps leave of the total."""
        confirmed = math.prod(step.finding.ratio for step in self.steps.values() if step.finding)
        return self.total.ratio / confirmed if self.total else math.inf

    def _conclusion(self, is_complete: bool) -> Conclusion:
        total, steps = self.total, list(self.steps.values())
        rises, is_explained = sum(step.is_rise() for step in steps), self._unexplained() <= 1 + self.bar
        # Two spans rose that do not overlap, or one did by clearly less than the whole.
        is_spread = any(a.isdisjoint(b) for (a, _), (b, _) in itertools.combinations(self.risen, 2))
        is_spread |= any(total and found.interval[1] < total.interval[0] for _, found in self.risen)
        kind: Kind = "found" if rises and (is_explained or is_complete) else "undecided"
        if rises > 1 or (is_spread and not is_explained):
            kind = "crept"
        return Conclusion(quantity=self.search.quantity, kind=kind, total=total, steps=steps, is_complete=is_complete)


def find_commits(context: SearchContext, match: Match, gate: Gate, suspects: set[str]) -> Searched:
    """Explain each of a gate's increases. Counts go first, since a commit that raised one is a suspect for the rest."""
    repository = context.repository
    history = History(context, match, [name for name in gate.increases if name in EXACT_METRICS])
    memory: Quantity = "memory" if gate.memory and gate.memory.verdict == "up" else "resident"
    totals: dict[Quantity, Finding | None] = {"counts": None} if history.metrics else {}
    time: Quantity = "time" if "time" in gate.increases else "mean"
    totals |= {name: each for name in (time, memory) if (each := getattr(gate, name)) and each.verdict == "up"}
    line = [*repository.line(context.base, "HEAD"), WORKING_TREE]
    conclusions = [
        Search(history, quantity, suspects).explain(line, total, is_measured=line[0] == context.base)
        for quantity, total in totals.items()
    ]
    named = {commit for visit in history.visits for commit in (visit.commit, visit.against)}
    named |= {commit for each in conclusions for step in each.steps for commit in (step.parent, step.merged_by)}
    commits = {
        commit: Commit(subject=repository.subject(commit), number=repository.distance(context.base, commit))
        for commit in sorted(filter(None, named - {WORKING_TREE}))
    }
    return Searched(conclusions=conclusions, visits=history.visits, commits=commits)
