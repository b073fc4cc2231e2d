"""Measure how one case changed between any two commits, for the search in `search.py`.

A line is a path of commits, oldest first. A step is the change from one commit to a later one. A finding is a measured
ratio of time or memory, with its interval and a verdict such as "up". A `Gate` is the result of the gate for one case.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from framecost.bench.gate import growth
from framecost.bench.gate.gpu_comparison import OnGpu, clear_changes, differences, grown_lines, replay_on
from framecost.bench.gate.matching import Match, count_all
from framecost.bench.gate.pairs import FIRST_LOOK_BATCHES, PairedTimings, Question, time_until_decided
from framecost.bench.gate.repository import Repository
from framecost.bench.gate.side import Side, on_both
from framecost.bench.planning.gpus import Gpu
from framecost.bench.records.gate import WORKING_TREE, CommitChange, Gate, Quantity, Visit
from framecost.bench.records.measurements import EXACT_METRICS
from framecost.bench.workers.terms import CaseFailure
from framecost.errors import InputError

Line = Sequence[str]


class Unbuildable(Exception):
    """The case cannot be run at a commit. That commit has been added to `History.skipped`."""


@dataclass(frozen=True)
class SearchContext:
    """What the searches of one gate share. `base` is the base's commit, and `folder` is where the command runs."""

    repository: Repository
    base: str
    folder: Path
    scratch: Path
    # Starts the servers of some sides. A side is one version of the code, in processes of its own.
    start: Callable[[Sequence[Side]], None]
    # The time limit of one comparison.
    seconds: float
    progress: Callable[[str, float], None]


class History:
    """Compares one case between any two commits. The search for counts follows those that rose in `gate`."""

    def __init__(self, context: SearchContext, match: Match, gate: Gate) -> None:
        self.context = context
        self.case = match.case
        # EXACT_METRICS names the parameters, the macs and the bytes moved.
        self.metrics = [name for name in gate.increases if name in EXACT_METRICS]
        # Figures under CUDA's rules are exact too. They are followed on the first GPU on which any rose.
        self.gpu: Gpu | None = None
        self.gpu_metrics: list[str] = []
        self.on_gpu: dict[str, OnGpu] = {}
        for (gpu, (base, now)), comparison in zip(match.on_gpus.items(), gate.gpus, strict=True):
            if comparison.increases:
                self.gpu = gpu
                self.gpu_metrics = comparison.increases
                self.on_gpu = {context.base: base, WORKING_TREE: now}
                break
        # The case's counts, in total and by layer, at each commit that has been counted. `match` holds those that the
        # gate has already taken, of the base and of the working tree (`now`).
        self.counts: dict[str, Any] = {context.base: match.base, WORKING_TREE: match.now}
        self.layers = dict(zip(self.counts, match.layers, strict=True))
        # The commits at which the case cannot run, and a log of the comparisons and the skipped commits.
        self.skipped: set[str] = set()
        self.visits: list[Visit] = []
        # For each commit, a sentence on how to fetch the parts of it that this clone lacks.
        self._how_to_fetch: dict[str, str] = {}

    def compare(
        self, before: str, after: str, quantity: Quantity, threshold: float, *, confirms: bool = False
    ) -> CommitChange:
        """Measure what changed between two commits.

        A comparison that `confirms` a suspected commit takes more samples, and also finds the layers that grew.
        """
        step = CommitChange(commit=after, parent=before)
        if quantity == "counts":
            step = self._with_count_changes(step)
            if not confirms:
                self.visits.append(Visit(commit=after, against=before, quantity=quantity, changes=step.changes))
            return step
        # Timings are taken in batches, and a verdict usually needs FIRST_LOOK_BATCHES of them. A comparison that only
        # chooses the next span needs less certainty, so one batch may decide it.
        batches = FIRST_LOOK_BATCHES if confirms else 1
        question = Question(
            time_threshold=threshold, memory_threshold=threshold, quantity=quantity, batches_before_verdict=batches
        )
        step = self._with_finding(step, question, confirms)
        visit = Visit(commit=after, against=before, quantity=quantity, finding=step.finding, confirms=confirms)
        self.visits.append(visit)
        return step

    def merged_line(self, commit: str, parent: str) -> Line:
        """The line of the branch that `commit` merged into `parent`, from its fork. It is empty if there is none."""
        parents = [] if commit == WORKING_TREE else self.context.repository.parents(commit)
        others = [other for other in parents if other != parent]
        return self.context.repository.commit_path(parent, others[0]) if len(parents) == 2 else []

    def _with_count_changes(self, step: CommitChange) -> CommitChange:
        """Fill in a step with the changes in counts."""
        ends = (step.parent, step.commit)
        if uncounted := [commit for commit in ends if commit not in self.counts]:
            self.context.progress(f"Counting {' and '.join(map(_display_name, uncounted))}", 0)
            with self._sides(uncounted) as sides:
                self._count(sides)
        changes = {}
        for name in self.metrics:
            old, new = (getattr(self.counts[commit], name) for commit in ends)
            if old is not None and new is not None and new != old:
                changes[name] = new - old
        grown = growth.counted_growths(self.layers[step.parent], self.layers[step.commit], list(changes))
        if self.gpu:
            before, after = (self.on_gpu[commit] for commit in ends)
            gpu_changes = clear_changes(before, after, self._whole_gpu_rises())
            changes |= gpu_changes
            grown += grown_lines(before, after, [name for name, change in gpu_changes.items() if change > 0])
        return step.but(changes=changes, grown=grown)

    def _whole_gpu_rises(self) -> dict[str, int]:
        return differences(self.on_gpu[self.context.base], self.on_gpu[WORKING_TREE], self.gpu_metrics)

    def _with_finding(self, step: CommitChange, question: Question, confirms: bool) -> CommitChange:
        """Fill in a step with the change in time or memory."""
        context = self.context
        timings = PairedTimings(self.case)
        progress = partial(context.progress, f"{'Confirming' if confirms else 'Timing'} {_display_name(step.commit)}")
        progress(0)
        with self._sides([step.parent, step.commit]) as commits:
            self._count(commits)
            sides = list(commits)
            restart = partial(context.start, sides)
            time_until_decided(sides, [timings], question, context.seconds, restart, progress)
            for side, failure in timings.failures.items():
                raise self._skip(commits[side], failure.cause)
            grown = growth.timed_growth(sides, timings) if confirms and question.quantity == "time" else []
        return step.but(finding=timings.answer_to(question), grown=grown)

    @contextmanager
    def _sides(self, commits: Sequence[str]) -> Iterator[dict[Side, str]]:
        """Start a side at each commit. A repository may be large, so the sides' files are removed on leaving."""
        context = self.context
        root = self.context.repository.root
        sides = {}
        with ExitStack() as stack:
            for commit in commits:
                scratch = Path(stack.enter_context(TemporaryDirectory(dir=context.scratch, ignore_cleanup_errors=True)))
                tree = root if commit == WORKING_TREE else scratch / "tree"
                if tree != root:
                    try:
                        missing_parts = context.repository.write_out(commit, tree)
                        self._how_to_fetch[commit] = missing_parts.advice(commit)
                    except InputError as error:
                        raise self._skip(commit, str(error)) from None
                # The side imports its code from `tree`, and runs in that tree's counterpart of the command's folder.
                side = Side(root, tree, context.folder, scratch)
                sides[side] = commit
                stack.callback(side.stop)
            context.start(list(sides))
            yield sides

    def _count(self, commits: dict[Side, str]) -> None:
        """Count the case at the commits not yet counted. A commit at which that fails is skipped."""

        def count(side: Side) -> str | None:
            """Count one side, and return the cause if that fails."""
            commit = commits[side]
            if commit in self.counts:
                return None
            try:
                # The second item lists the imports. `count_all` raises if the side imported another version's code.
                counted, _ = count_all(side, [self.case])[self.case]
            except InputError as error:
                return str(error)
            if isinstance(counted, CaseFailure):
                return counted.cause
            if self.gpu:
                (on_gpu,) = replay_on(side, self.case, [self.gpu])
                if any(on_gpu.figure(name) is None for name in self.gpu_metrics):
                    return on_gpu.doubt
                self.on_gpu[commit] = on_gpu
            self.counts[commit] = counted
            self.layers[commit] = growth.count_layers(side, self.case) if self.metrics else None
            return None

        causes = zip(commits.values(), on_both(list(commits), count), strict=True)
        if failures := [self._skip(commit, cause) for commit, cause in causes if cause]:
            raise failures[0]

    def _skip(self, commit: str, cause: str) -> Unbuildable:
        """Leave a commit out of the search from now on. Returns the exception for the caller to raise."""
        self.skipped.add(commit)
        self.visits.append(Visit(commit=commit, skipped=f"{cause} {self._how_to_fetch.get(commit, '')}".strip()))
        return Unbuildable()


def _display_name(commit: str) -> str:
    return "the working tree" if commit == WORKING_TREE else commit[:10]
