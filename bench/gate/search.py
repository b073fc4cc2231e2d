"""Find the commits at which a case changed, by halving a line of commits. What does the measuring is passed in."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from framecost.bench.records.gate import Conclusion, Finding, Kind, Quantity, Step

Line = Sequence[str]
# A merged branch must show this share of the merge's step, or the merging itself is to blame.
_MOST_OF_A_MERGE = 2 / 3


class Unbuildable(Exception):
    """The case cannot be run at a commit, which is now among the instruments' `skipped`."""


class Instruments(Protocol):
    """Measures one case at any commit."""

    skipped: set[str]

    def changes(self, before: str, after: str) -> dict[str, int]:
        """The counts that changed, with the change of each."""

    def compare(self, before: str, after: str, quantity: Quantity, threshold: float) -> Finding:
        """Take pairs until it is clear whether the change passes the threshold."""

    def step(self, before: str, after: str, quantity: Quantity, threshold: float) -> Step:
        """What a commit changed. For anything but counts, that takes fresh pairs."""

    def merged_line(self, commit: str, parent: str) -> Line:
        """The commits that a merge added to `parent`, after the one that they forked from."""


def _most_comparisons(line: Line) -> int:
    return 8 + 3 * len(line).bit_length()


def _rises(steps: Sequence[Step]) -> int:
    return sum(step.is_rise() for step in steps)


class Search:
    """One case's search. `suspects` are tried first, and gain every commit that is found."""

    def __init__(self, instruments: Instruments, suspects: set[str]) -> None:
        self.instruments, self.suspects = instruments, suspects

    def usable(self, line: Line) -> Line:
        return [commit for commit in line if commit not in self.instruments.skipped]

    def explain(self, line: Line, total: Finding | None, quantity: Quantity, *, is_measured: bool = True) -> Conclusion:
        """Where the rise lies. Unless `total` `is_measured` between this line's own ends, it is measured again."""
        if len(ends := self.usable(line)) < 2:
            return Conclusion(quantity=quantity, kind="undecided")
        try:
            if total is None:
                has_risen = any(change > 0 for change in self.instruments.changes(ends[0], ends[-1]).values())
            else:
                if not is_measured:
                    total = self.instruments.compare(ends[0], ends[-1], quantity, total.threshold)
                has_risen = total.ratio > 1 + total.threshold / 2 and total.interval[0] > 1
        except Unbuildable:
            return self.explain(line, total, quantity, is_measured=False)
        if not has_risen:
            is_clear = (ends[0], ends[-1]) == (line[0], line[-1]) and not (total and total.verdict == "inconclusive")
            return Conclusion(quantity=quantity, kind="elsewhere" if is_clear else "undecided")
        found = self._by_counts(ends) if total is None else _Halving(self, ends, total, quantity).run()
        steps, kind = list[Step](), found.kind
        for step in sorted(found.steps, key=lambda step: line.index(step.commit)):
            self.suspects.add(step.commit)
            step = step.but(or_skipped=list(line[line.index(step.parent) + 1 : line.index(step.commit)]))
            inner = self._inside_a_merge(step, quantity)
            steps += [each.but(merged_by=step.commit) for each in inner.steps] if inner else [step]
            kind = "crept" if inner and inner.kind == "crept" else kind
        return found.but(steps=steps, kind=kind)

    def _inside_a_merge(self, step: Step, quantity: Quantity) -> Conclusion | None:
        """What the merged branch did, if that accounts for the step."""
        if (
            step.or_skipped
            or not step.is_rise()
            or not (line := self.instruments.merged_line(step.commit, step.parent))
        ):
            return None
        inner = self.explain(line, step.finding, quantity, is_measured=False)
        if inner.kind not in ("found", "crept"):
            return None
        if step.finding and inner.total:
            return inner if inner.total.ratio > step.finding.ratio**_MOST_OF_A_MERGE else None
        added = Counter[str]()
        for each in inner.steps:
            added.update(each.changes)
        return inner if all(added[name] >= _MOST_OF_A_MERGE * n for name, n in step.changes.items() if n > 0) else None

    def _by_counts(self, line: Line) -> Conclusion:
        spans, steps = [line], list[Step]()
        for _ in range(2 * _most_comparisons(line)):
            if not spans:
                break
            span = self.usable(spans.pop())
            half = len(span) // 2
            try:
                if len(span) == 2:
                    steps.append(self.instruments.step(span[0], span[1], "counts", 0))
                elif len(span) > 2:
                    halves = (span[half:], span[: half + 1])
                    spans += [each for each in halves if self.instruments.changes(each[0], each[-1])]
            except Unbuildable:
                spans.append(span)
        kind: Kind = "crept" if _rises(steps) > 1 else "undecided" if spans or not _rises(steps) else "found"
        return Conclusion(quantity="counts", kind=kind, steps=steps, is_complete=not spans)


class _Halving:
    """The search for a measured rise. It follows every span that may hold a fair part of it, the largest first.

    A span that fell is followed too, as a revert in it may hide the rise that lasted.
    """

    def __init__(self, search: Search, line: Line, total: Finding, quantity: Quantity) -> None:
        self.search, self.line, self.total, self.quantity = search, line, total, quantity
        self.untried = set(search.suspects)
        # A rise below this is not followed.
        self.bar = min(total.threshold, (total.ratio - 1) / 3)
        self.spans: list[tuple[float, Line]] = [(total.ratio, line)]
        self.left = _most_comparisons(line)
        self.steps: list[Step] = []
        # The spans that clearly rose, each with the positions of its ends.
        self.risen: list[tuple[int, int, Finding]] = []
        self.is_complete = True

    def run(self) -> Conclusion:
        while self.spans and self.left > 0:
            self.spans.sort(key=lambda each: abs(math.log(each[0])))
            ratio, whole = self.spans.pop()
            span = self.search.usable(whole)
            try:
                if len(span) < 2:
                    self.is_complete = False
                elif at := 1 if len(span) == 2 else next((n for n, c in enumerate(span) if n and c in self.untried), 0):
                    self._confirm(span, at, ratio)
                else:
                    self._split(span[: len(span) // 2 + 1], span[len(span) // 2 :], ratio)
            except Unbuildable:
                self.spans.append((ratio, span))
        return self._conclusion()

    def _matters(self, ratio: float) -> bool:
        """Whether to follow a ratio that was not measured, but is what remains of another."""
        return not 1 / (1 + 2 * self.bar) <= ratio <= 1 + self.bar

    def _note(self, before: str, after: str, found: Finding) -> None:
        self.left -= 1
        if found.interval[0] > 1 and found.ratio > 1 + self.bar / 4:
            self.risen.append((self.line.index(before), self.line.index(after), found))

    def _confirm(self, span: Line, at: int, ratio: float) -> None:
        self.untried.discard(span[at])
        step = self.search.instruments.step(span[at - 1], span[at], self.quantity, self.bar)
        assert step.finding is not None
        self._note(step.parent, step.commit, step.finding)
        self.steps += [step] if step.finding.verdict in ("up", "down") else []
        self.is_complete &= step.finding.verdict != "inconclusive"
        if len(span) > 2 and self._matters(rest := ratio / step.finding.ratio):
            try:
                self._split(span[:at], span[at:], rest)
            except Unbuildable:
                self.is_complete = False

    def _split(self, first: Line, second: Line, ratio: float) -> None:
        """Measure the first span's change. The second's is what remains."""
        if min(len(first), len(second)) < 2:
            self.spans.append((ratio, max(first, second, key=len)))
            return
        found = self.search.instruments.compare(first[0], first[-1], self.quantity, self.bar)
        self._note(first[0], first[-1], found)
        if found.verdict != "unchanged":
            self.spans.append((found.ratio, first))
        if found.verdict == "inconclusive" or self._matters(ratio / found.ratio):
            self.spans.append((ratio / found.ratio, second))

    def _conclusion(self) -> Conclusion:
        is_complete = self.is_complete and not self.spans
        rest = self.total.ratio / math.prod(step.finding.ratio for step in self.steps if step.finding)
        is_explained = rest <= 1 + self.bar
        # Two spans rose that do not overlap, or one did by clearly less than the whole.
        is_spread = any(a[1] <= b[0] for a, b in itertools.permutations(self.risen, 2)) or any(
            found.interval[1] < self.total.interval[0] for *_, found in self.risen
        )
        kind: Kind = "found" if _rises(self.steps) and (is_explained or is_complete) else "undecided"
        if _rises(self.steps) > 1 or (is_spread and not is_explained):
            kind = "crept"
        return Conclusion(
            quantity=self.quantity, kind=kind, total=self.total, steps=self.steps, is_complete=is_complete
        )
