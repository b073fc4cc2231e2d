"""Find the commits at which a case grew, by halving a line of commits. What does the measuring is passed in."""

import math
from collections.abc import Sequence
from typing import Protocol

from framecost.bench.records.gate import Conclusion, Finding, Kind, Quantity, Step

Line = Sequence[str]


class Unbuildable(Exception):
    """The case cannot be run at a commit, which is now among the instruments' `skipped`."""


class Instruments(Protocol):
    """Measures one case at any commit."""

    skipped: set[str]

    def growth(self, before: str, after: str) -> dict[str, int]:
        """The counts that rose, with the rise of each."""

    def compare(self, before: str, after: str, quantity: Quantity, threshold: float, method: str | None) -> Finding:
        """Take pairs until it is clear whether the rise passes the threshold."""

    def step(self, before: str, after: str, quantity: Quantity, threshold: float, method: str | None) -> Step:
        """What a commit changed. For anything but counts, that takes fresh pairs."""

    def merged_line(self, commit: str) -> Line:
        """The commits that a merge brought in, after the one that they forked from."""


class Search:
    """One case's search. `suspects` are tried first, and gain every commit that is found."""

    def __init__(self, instruments: Instruments, suspects: set[str]) -> None:
        self.instruments, self.suspects = instruments, suspects

    def usable(self, line: Line) -> Line:
        return [commit for commit in line if commit not in self.instruments.skipped]

    def explain(self, line: Line, total: Finding | None, quantity: Quantity, *, is_measured: bool = True) -> Conclusion:
        """Where the rise lies. Unless `total` `is_measured` between this line's own ends, it is measured again."""
        try:
            if total is None:
                has_risen = bool(self.instruments.growth(line[0], line[-1]))
            else:
                if not is_measured:
                    total = self.instruments.compare(line[0], line[-1], quantity, total.threshold, total.method)
                if total.verdict == "inconclusive":
                    return Conclusion(quantity=quantity, kind="undecided")
                has_risen = total.ratio > 1 + total.threshold / 2 and total.interval[0] > 1
        except Unbuildable:
            return Conclusion(quantity=quantity, kind="undecided")
        if not has_risen:
            return Conclusion(quantity=quantity, kind="elsewhere")
        found = self._by_counts(line) if total is None else _Halving(self, line, total, quantity).run()
        steps = []
        for step in sorted(found.steps, key=lambda step: line.index(step.commit)):
            self.suspects.add(step.commit)
            step = step.but(or_skipped=list(line[line.index(step.parent) + 1 : line.index(step.commit)]))
            steps.append(self._inside_a_merge(step, quantity))
        return found.but(steps=steps)

    def _inside_a_merge(self, step: Step, quantity: Quantity) -> Step:
        if step.or_skipped or not (line := self.instruments.merged_line(step.commit)):
            return step
        inner = self.explain(line, step.finding, quantity, is_measured=False)
        return inner.steps[0].but(merged_by=step.commit) if inner.kind == "found" else step

    def _by_counts(self, line: Line) -> Conclusion:
        spans, steps = [line], list[Step]()
        for _ in range(2 * _most_comparisons(line)):
            if not spans:
                break
            span = self.usable(spans.pop())
            half = len(span) // 2
            try:
                if len(span) == 2:
                    steps.append(self.instruments.step(span[0], span[1], "counts", 0, None))
                elif len(span) > 2:
                    halves = (span[half:], span[: half + 1])
                    spans += [each for each in halves if self.instruments.growth(each[0], each[-1])]
            except Unbuildable:
                spans.append(span)
        kind: Kind = "crept" if len(steps) > 1 else "undecided" if spans or not steps else "found"
        return Conclusion(quantity="counts", kind=kind, steps=steps, is_complete=not spans)


def _most_comparisons(line: Line) -> int:
    return 8 + 3 * len(line).bit_length()


class _Halving:
    """The search for a measured rise. It follows every span that may hold a fair part of it, the largest first."""

    def __init__(self, search: Search, line: Line, total: Finding, quantity: Quantity) -> None:
        self.search, self.total, self.quantity = search, total, quantity
        self.untried = set(search.suspects)
        # A rise below this is not followed.
        self.bar = min(total.threshold, (total.ratio - 1) / 3)
        self.spans: list[tuple[float, Line]] = [(total.ratio, line)]
        self.left = _most_comparisons(line)
        self.steps: list[Step] = []
        self.findings: list[Finding] = []
        self.is_complete = True

    def run(self) -> Conclusion:
        while self.spans and self.left > 0:
            self.spans.sort(key=lambda each: each[0])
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

    def _confirm(self, span: Line, at: int, ratio: float) -> None:
        self.untried.discard(span[at])
        step = self.search.instruments.step(span[at - 1], span[at], self.quantity, self.bar, self.total.method)
        assert step.finding is not None
        self.left -= 1
        self.findings.append(step.finding)
        self.steps += [step] * (step.finding.verdict == "up")
        self.is_complete &= step.finding.verdict != "inconclusive"
        rest = ratio / step.finding.ratio
        if len(span) > 2 and rest > 1 + self.bar:
            try:
                self._split(span[:at], span[at:], rest)
            except Unbuildable:
                self.is_complete = False

    def _split(self, first: Line, second: Line, ratio: float) -> None:
        """Measure the first span's rise. The second's is what remains."""
        if min(len(first), len(second)) < 2:
            self.spans.append((ratio, max(first, second, key=len)))
            return
        found = self.search.instruments.compare(first[0], first[-1], self.quantity, self.bar, self.total.method)
        self.left -= 1
        self.findings.append(found)
        is_unclear = found.verdict == "inconclusive"
        if is_unclear or found.verdict == "up":
            self.spans.append((found.ratio, first))
        if is_unclear or ratio / found.ratio > 1 + self.bar:
            self.spans.append((ratio / found.ratio, second))

    def _conclusion(self) -> Conclusion:
        is_complete = self.is_complete and not self.spans
        rest = self.total.ratio / math.prod(step.finding.ratio for step in self.steps if step.finding)
        is_explained = rest <= 1 + self.bar
        # Some span rose, and clearly by less than the whole, so another did too.
        is_spread = any(
            each.interval[0] > 1 and each.ratio > 1 + self.bar / 4 and each.interval[1] < self.total.interval[0]
            for each in self.findings
        )
        if len(self.steps) > 1 or (is_spread and not is_explained):
            return Conclusion(quantity=self.quantity, kind="crept", steps=self.steps, is_complete=is_complete)
        is_found = self.steps and (is_explained or is_complete)
        kind: Kind = "found" if is_found else "undecided"
        return Conclusion(quantity=self.quantity, kind=kind, steps=self.steps, is_complete=is_complete)
