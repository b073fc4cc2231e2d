"""Measure one case at the commits between the base and the working tree, for the search."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from framecost.bench.gate import growth
from framecost.bench.gate.matching import count_all
from framecost.bench.gate.pairs import PairsTaken, Question, time_until_decided
from framecost.bench.gate.repository import Lacking, Repository
from framecost.bench.gate.search import Line, Search, Unbuildable
from framecost.bench.gate.side import Side, on_both
from framecost.bench.records.case import Case
from framecost.bench.records.gate import WORKING_TREE, Commit, Finding, Gate, Quantity, Searched, Step, Visit
from framecost.bench.records.measurements import EXACT_METRICS, Counts
from framecost.bench.workers.terms import CaseFailure
from framecost.errors import InputError


@dataclass
class History:
    """The commits since `base`. `start` starts some sides' servers, and `seconds` bounds each comparison."""

    repository: Repository
    base: str
    folder: Path
    scratch: Path
    start: Callable[[Sequence[Side]], None]
    seconds: float
    progress: Callable[[str, float], None]
    suspects: set[str] = field(default_factory=set)

    def search(self, case: Case, gate: Gate, counts: Sequence[Counts]) -> Searched:
        """Explain each of a gate's increases, counts first. `counts` are the base's and the working tree's."""
        line = [*self.repository.line(self.base, "HEAD"), WORKING_TREE]
        metrics = [name for name in gate.increases if name in EXACT_METRICS]
        instruments = _Instruments(self, case, metrics, dict(zip((self.base, WORKING_TREE), counts, strict=True)))
        memory: Quantity = "memory" if gate.memory and gate.memory.verdict == "up" else "resident"
        totals: dict[Quantity, Finding | None] = {"counts": None} if metrics else {}
        totals |= {name: each for name in ("time", memory) if (each := getattr(gate, name)) and each.verdict == "up"}
        search = Search(instruments, self.suspects)
        conclusions = [search.explain(line, totals[name], name, is_measured=line[0] == self.base) for name in totals]
        named = {commit for visit in instruments.visits for commit in (visit.commit, visit.against)}
        named |= {commit for each in conclusions for step in each.steps for commit in (step.parent, step.merged_by)}
        return Searched(
            conclusions=conclusions,
            visits=instruments.visits,
            commits={commit: self._described(commit) for commit in sorted(filter(None, named - {WORKING_TREE}))},
        )

    def _described(self, commit: str) -> Commit:
        return Commit(subject=self.repository.subject(commit), number=self.repository.distance(self.base, commit))


@dataclass
class _Instruments:
    history: History
    case: Case
    metrics: list[str]
    counts: dict[str, Counts]
    layers: dict[str, Any] = field(default_factory=dict)
    skipped: set[str] = field(default_factory=set)
    visits: list[Visit] = field(default_factory=list)
    lacking: dict[str, Lacking] = field(default_factory=dict)

    @contextmanager
    def _sides(self, *commits: str) -> Iterator[list[Side]]:
        """Running sides at these commits. Their trees last no longer, as a repository may be large."""
        history, root, sides = self.history, self.history.repository.root, []
        with ExitStack() as stack:
            for commit in commits:
                scratch = Path(stack.enter_context(TemporaryDirectory(dir=history.scratch, ignore_cleanup_errors=True)))
                tree = root if commit == WORKING_TREE else scratch / "tree"
                try:
                    self.lacking[commit] = history.repository.export(commit, tree) if tree != root else Lacking()
                except InputError as error:
                    raise self._skip(commit, str(error)) from None
                sides.append(Side(root, tree, history.folder, scratch))
                stack.callback(sides[-1].stop)
            history.start(sides)
            yield sides

    def _skip(self, commit: str, cause: str) -> Unbuildable:
        self.skipped.add(commit)
        if advice := self.lacking.get(commit, Lacking()).advice(commit):
            cause += f" {advice}"
        self.visits.append(Visit(commit=commit, skipped=cause))
        return Unbuildable()

    def _count(self, commits: Sequence[str], sides: Sequence[Side], *, by_layer: bool = False) -> None:
        """Count what has not been. That also shows whether a commit builds, and that it runs its own code."""

        def count(side: Side) -> str | None:
            commit = commits[sides.index(side)]
            try:
                if commit not in self.counts:
                    counted, _ = count_all(side, [self.case])[self.case]
                    if isinstance(counted, CaseFailure):
                        return counted.cause
                    self.counts[commit] = counted
            except InputError as error:
                return str(error)
            if by_layer:
                self.layers[commit] = growth.count_layers(side, self.case)
            return None

        causes = zip(commits, on_both(sides, count), strict=True)
        if failures := [self._skip(commit, cause) for commit, cause in causes if cause]:
            raise failures[0]

    def _count_apart(self, commits: Sequence[str]) -> None:
        if commits:
            self.history.progress(f"Counting {' and '.join(map(_short, commits))}", 0)
            with self._sides(*commits) as sides:
                self._count(commits, sides, by_layer=True)

    def _changes(self, before: str, after: str) -> dict[str, int]:
        pairs = {name: [getattr(self.counts[commit], name) for commit in (before, after)] for name in self.metrics}
        return {name: new - old for name, (old, new) in pairs.items() if None not in (old, new) and new != old}

    def changes(self, before: str, after: str) -> dict[str, int]:
        self._count_apart([commit for commit in (before, after) if commit not in self.counts])
        changes = self._changes(before, after)
        self.visits.append(Visit(commit=after, against=before, quantity="counts", changes=changes))
        return changes

    def _timed(self, commits: Sequence[str], question: Question, *, confirms: bool) -> Step:
        before, after = commits
        assert question.about is not None
        title, timed = f"{'Confirming' if confirms else 'Timing'} {_short(after)}", PairsTaken(self.case)
        self.history.progress(title, 0)
        with self._sides(*commits) as sides:
            self._count(commits, sides)
            time_until_decided(
                sides,
                [timed],
                question,
                self.history.seconds,
                lambda: self.history.start(sides),
                lambda share: self.history.progress(title, share),
            )
            for side, failure in timed.failures.items():
                raise self._skip(commits[sides.index(side)], failure.cause)
            step = Step(commit=after, parent=before, finding=getattr(timed, question.about))
            if confirms and question.about == "time":
                with suppress(CaseFailure):
                    step.grown = growth.timed_growth(sides, timed)
        visit = Visit(commit=after, against=before, quantity=question.about, finding=step.finding, confirms=confirms)
        self.visits.append(visit)
        return step

    def compare(self, before: str, after: str, quantity: Quantity, threshold: float) -> Finding:
        # This only steers the search, so one pair of servers will do.
        question = Question(threshold, threshold, quantity, first_look=1)
        finding = self._timed((before, after), question, confirms=False).finding
        assert finding is not None
        return finding

    def step(self, before: str, after: str, quantity: Quantity, threshold: float) -> Step:
        if quantity != "counts":
            question = Question(threshold, threshold, quantity)
            return self._timed((before, after), question, confirms=True)
        self._count_apart([commit for commit in (before, after) if commit not in self.layers])
        changes = self._changes(before, after)
        grown = growth.counted_growths(self.layers[before], self.layers[after], list(changes))
        return Step(commit=after, parent=before, changes=changes, grown=grown)

    def merged_line(self, commit: str, parent: str) -> Line:
        parents = [] if commit == WORKING_TREE else self.history.repository.parents(commit)
        others = [each for each in parents if each != parent]
        return self.history.repository.line(parent, others[0]) if len(parents) == 2 else []


def _short(commit: str) -> str:
    return "the working tree" if commit == WORKING_TREE else commit[:10]
