"""A gate's run, from its settings to its records."""

import contextlib
import os
import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from framecost.bench.gate import growth, matching
from framecost.bench.gate.outcome import exact_increases, judged
from framecost.bench.gate.pairs import PairsTaken, Question, time_until_decided
from framecost.bench.gate.repository import Repository
from framecost.bench.gate.search import SearchContext, find_commits
from framecost.bench.gate.settings import SECONDS_PER_CASE, Settings, SettingsFiles, require_complete
from framecost.bench.gate.side import Side, on_both
from framecost.bench.planning.labels import Labels
from framecost.bench.planning.suite import block_names
from framecost.bench.records.gate import Gate, Grown
from framecost.bench.records.measurements import Exported, LaterCalls, Outcome
from framecost.bench.records.record import Record, Run
from framecost.bench.workers.terms import CaseFailure
from framecost.errors import InputError


class Comparison:
    """Both sides of a gate. `scratch` is an empty folder. Call `stop` when done."""

    def __init__(self, repository: Repository, sources: SettingsFiles, scratch: Path) -> None:
        self.sources, self.repository, self.root, self.scratch = sources, repository, repository.root, scratch
        self.labels = Labels()
        settings, self.folder = sources.read()
        self.settings = settings.without_labels(self.labels)
        require_complete(self.settings)
        self.commit = repository.commit(self.settings.base or "")
        if self.settings.find_commit:
            repository.require_shared_history(self.commit)
        self._lacking = repository.export(self.commit, scratch / "tree")
        self.notes = [f"The base is not whole. {advice}"] if (advice := self._lacking.advice(self.commit)) else []
        python = self.settings.base_python
        if python and (python / "bin/python").exists():
            python /= "bin/python"
        # Not resolved: a virtual environment's Python is a link out of it.
        python = python.absolute() if python and len(python.parts) > 1 else python
        self.base = Side(self.root, scratch / "tree", self.folder, scratch / "base", python)
        self.now = Side(self.root, self.root, self.folder, scratch / "now")
        self.sides = (self.base, self.now)
        self.zoos = [*(self.settings.models or []), *(self.settings.along("backbone"))]

    def stop(self) -> None:
        for side in self.sides:
            side.stop()

    def _start(self, sides: Sequence[Side]) -> None:
        limits = self.settings.limits()
        # The same seed on both sides, as it moves the speed of Python's dictionaries.
        seed = random.randrange(1, 2**32)
        on_both(sides, lambda side: side.start(limits, self.zoos, seed))

    def _portable(self, value: Any) -> Any:
        """Make a path into the working tree relative, so that the base reads its own file, and fix any other."""
        if isinstance(value, dict):
            return {key: self._portable(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._portable(item) for item in value]
        if not isinstance(value, str) or not value.startswith(("/", "~/", "../")):
            return value
        file, colon, name = value.partition(":")
        path = (self.folder / Path(file).expanduser()).resolve()
        if path.is_relative_to(self.root):
            path = Path(os.path.relpath(path, self.folder))
        return f"{path}{colon}{name}"

    def _in_working_tree(self, weights: str) -> str:
        """Both sides load the same checkpoint, as git seldom holds one."""
        for start in (0, *(at + 1 for at, letter in enumerate(weights) if letter == "=")):
            if (file := self.folder / Path(weights[start:]).expanduser()).exists() and weights[start:]:
                return f"{self._portable(weights[:start])}{file}"
        return weights

    def _plan(self, side: Side) -> matching.SidePlan:
        settings: Settings = self.settings
        if side is self.base:
            with contextlib.suppress(InputError):  # the files that name the cases may be new
                settings = self.sources.read(side.tree)[0].without_labels(Labels())
        # One thread can be timed by its CPU time, which other work hardly disturbs.
        asked = self._portable(settings.cases_asked() | {"threads": settings.threads or [1]})
        asked["weights"] = [self._in_working_tree(text) for text in self.settings.weights or ()]
        patterns = [*(asked["models"] or []), *block_names(asked["temporal"], asked["insert"])]
        return matching.plan_of(side, asked, patterns)

    def run(self, run: Run, progress: Callable[[str, float], None]) -> list[Record]:
        progress("Counting", 0)
        self._start(self.sides)
        plans = on_both(self.sides, self._plan)
        matching.require_usable(*plans)
        matches = matching.match(self.sides, *plans)
        labels = {self._portable(model): label for model, label in self.labels.of_model.items()}
        Labels.require_distinct({match.case.model: labels.get(match.case.model) for match in matches})
        for match in matches:
            model = match.case.model
            match.name = labels.get(model, model) + match.name.removeprefix(model)
            if isinstance(match.base, CaseFailure) and matching.is_absent(self.base, model):
                matching.find_predecessor(self.base, match)
                # It may be in the part that is missing.
                match.is_first &= not self._lacking.submodules
        intended = [self.labels.model_named(name) for name in self.settings.accept or []]
        accepted = matching.accepted_names(matches, self._portable(intended))
        machines = {device: self._machines(device) for device in {match.case.device for match in matches}}
        timings = {} if self.settings.exact_only else self._time(matches, progress)
        records = []
        for match in matches:
            timed = timings.get(match.name)
            base_machine, machine = machines[match.case.device]
            gate = Gate(
                name=match.name,
                verdict="inconclusive",
                increases=[],
                accepted=match.name in accepted,
                revision=self.settings.base or "",
                commit=self.commit,
                base={},
                base_versions=base_machine["versions"] if base_machine else {},
                grown=self._growth(match, timed),
            )
            blank = Record(**dict(match.case), machine=machine or base_machine, run=run)
            blank = blank.but(label=labels.get(match.case.model))
            if timed:
                later_calls = LaterCalls(
                    **self.now.ask(match.case.device, "later_calls", match.case.model_dump()) or {}
                )
                blank = blank.adding(later_calls, timed.exported.get(self.now, Exported()))
            record = judged(blank, gate, match, timed, same_python=not self.settings.base_python)
            records.append(record.adding(Outcome(notes=self.notes)).shareable())
        return self._with_commits(records, matches, progress) if self.settings.find_commit else records

    def _with_commits(
        self, records: list[Record], matches: Sequence[matching.Match], progress: Callable[[str, float], None]
    ) -> list[Record]:
        self.stop()
        seconds = (self.settings.max_time or SECONDS_PER_CASE * len(matches)) / max(1, len(matches))
        context = SearchContext(self.repository, self.commit, self.folder, self.scratch, self._start, seconds, progress)
        suspects: set[str] = set()
        for at, (record, match) in enumerate(zip(records, matches, strict=True)):
            if (gate := record.gate) and gate.fails() and gate.compared():
                records[at] = record.but(gate=gate.but(search=find_commits(context, match, gate, suspects))).shareable()
        return records

    def _machines(self, device: str) -> list[Any]:
        """Each side's machine, or None where its cases have failed for the same cause."""
        return on_both(self.sides, lambda side: side.ask(device, "machine", device))

    def _time(self, matches: Sequence[matching.Match], progress: Callable[[str, float], None]) -> dict[str, PairsTaken]:
        comparable = [m for m in matches if not isinstance(m.base, CaseFailure) and not isinstance(m.now, CaseFailure)]
        timings = {match.name: PairsTaken(match.case) for match in comparable}
        self.zoos += [zoo for match in comparable for zoo in match.imports["zoos"]]
        question = Question(self.settings.threshold / 100, self.settings.memory_threshold / 100)
        seconds = self.settings.max_time or SECONDS_PER_CASE * len(timings)
        restart, progress_in_timing = partial(self._start, self.sides), partial(progress, "Timing")
        time_until_decided(self.sides, list(timings.values()), question, seconds, restart, progress_in_timing)
        for match in comparable:
            failures = timings[match.name].failures
            match.base, match.now = failures.get(self.base, match.base), failures.get(self.now, match.now)
        return timings

    def _growth(self, match: matching.Match, timed: PairsTaken | None) -> list[Grown]:
        grown = growth.timed_growth(self.sides, timed) if timed else []
        if increases := exact_increases(match):
            base, now = match.layers = on_both(self.sides, lambda side: growth.count_layers(side, match.case))
            grown += growth.counted_growths(base, now, increases)
        return grown
