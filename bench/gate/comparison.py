"""A gate's run: from its settings to a verdict on each case, and from the verdicts to an exit status."""

import contextlib
import os
import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from framecost.bench.gate import growth, matching
from framecost.bench.gate.matching import Match
from framecost.bench.gate.pairs import PairsTaken, Question, time_until_decided
from framecost.bench.gate.repository import Repository
from framecost.bench.gate.search import SearchContext, find_commits
from framecost.bench.gate.settings import SECONDS_PER_CASE, Settings, SettingsFiles, require_complete
from framecost.bench.gate.side import Side, on_both
from framecost.bench.planning.digests import stamp_of
from framecost.bench.planning.labels import Labels
from framecost.bench.planning.sources import saved_meanwhile
from framecost.bench.planning.suite import block_names
from framecost.bench.records.gate import Finding, Gate, Grown, Overall, overall
from framecost.bench.records.measurements import EXACT_METRICS, Exported, Extras, LaterCalls, Outcome, Timing
from framecost.bench.records.record import Record, Run
from framecost.bench.records.scaling import levelled
from framecost.bench.records.statistics import of_logs, timing_of, typical_memory
from framecost.bench.timing.rare_costs import mean_with_rare_costs
from framecost.bench.workers.terms import CaseFailure
from framecost.errors import InputError
from framecost.home import expand_home

_NO_OWN_CODE = "It imports no file of this repository, so both sides ran the same code."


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
        """Make paths into the working tree relative, so that the base reads its own files, and others absolute."""
        if isinstance(value, dict):
            return {key: self._portable(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._portable(item) for item in value]
        if not isinstance(value, str) or not value.startswith(("/", "~/", "../")):
            return value
        file, colon, name = value.partition(":")
        path = (self.folder / expand_home(file)).resolve()
        if path.is_relative_to(self.root):
            path = Path(os.path.relpath(path, self.folder))
        return f"{path}{colon}{name}"

    def _in_working_tree(self, weights: str) -> str:
        """Point `--weights` at the working tree's file. Both sides load that one, as git seldom holds a checkpoint."""
        for start in (0, *(at + 1 for at, letter in enumerate(weights) if letter == "=")):
            if (file := self.folder / expand_home(weights[start:])).exists() and weights[start:]:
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
        stamps = {Path(file): stamp_of(Path(file)) for match in matches for file in match.imports.get("files", ())}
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
        if saved := [file for file, stamp in stamps.items() if stamp_of(file) != stamp]:
            raise saved_meanwhile(saved[0])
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


def exact_increases(match: Match) -> list[str]:
    base, now = match.base, match.now
    if isinstance(base, CaseFailure) or isinstance(now, CaseFailure):
        return []
    extras = Extras.between(now, base, "")
    return [name for name in EXACT_METRICS if (getattr(extras, f"extra_{name}") or 0) > 0]


def _absence(match: Match) -> str | None:
    """The verdict on a case that one side could not run."""
    if isinstance(match.now, CaseFailure):
        if match.now.status != "unsupported":
            return "broke"
        return "unsupported" if isinstance(match.base, CaseFailure) else "vanished"
    return "new" if isinstance(match.base, CaseFailure) else None


def _verdict(increases: Sequence[str], timed: PairsTaken | None) -> str:
    time = timed.time.verdict if timed and timed.time else "inconclusive" if timed else "unchanged"
    if increases:
        return "slower" if {"time", "mean"} & set(increases) else "larger"
    if timed and timed.is_in_doubt():
        return "inconclusive"
    mean = timed.mean.verdict if timed and timed.mean else None
    return "faster" if time == "down" or (time, mean) == ("unchanged", "down") else time


def _notes(match: Match, same_python: bool) -> list[str]:
    notes = [f"It is compared with the base's {match.formerly}, which has gone."] if match.formerly else []
    if match.is_first:
        notes.append("The base does not have it yet, so the next change will be the first to be compared.")
    elif match.may_replace:
        removed = ", ".join(match.may_replace[:3]) + (" and more" if len(match.may_replace) > 3 else "")
        notes.append(
            f"It was not compared. The base does not have it, and it may replace what this change removes: {removed}. "
            "If it is new, accept it. If it is renamed, keep its name or its file as it was."
        )
    elif isinstance(match.base, CaseFailure):
        same = isinstance(match.now, CaseFailure) and match.now.cause == match.base.cause
        cause = "The cause is the same." if same else f"There: {match.base.cause}"
        notes.append(f"It was not compared, as the base could not run it. {cause}")
    if match.imports.get("own") == 0 and same_python:
        notes.append(_NO_OWN_CODE)
    if shared := match.imports.get("shared"):
        notes.append(f"Both sides used the working tree's {', '.join(shared[:5])}, which git ignores or links to.")
    return notes


def judged(record: Record, gate: Gate, match: Match, timed: PairsTaken | None, *, same_python: bool) -> Record:
    """Fill in a case's record: the working tree's figures, and under `gate` the comparison.

    `gate` comes with what is known of the base, and with `accepted` as the user asked.
    """
    now = match.now.outcome() if isinstance(match.now, CaseFailure) else match.now
    record, gate = record.adding(now, Outcome(notes=_notes(match, same_python))), gate.model_copy()
    gate.base = {} if isinstance(match.base, CaseFailure) else match.base.model_dump(include=set(EXACT_METRICS))
    gate.increases, gate.is_first = exact_increases(match), match.is_first
    if timed and timed.time and timed.memory and not timed.failures:
        before, after = map(typical_memory, timed.memory_readings)
        clock = Timing(backend={"clock": "cpu" if timed.in_slices else "wall"})
        base, own = map(timing_of, timed.samples_ms)
        _, interval = of_logs([log for batch in timed.time_logs for log in batch])
        base.mean_ms, own.mean_ms = map(mean_with_rare_costs, timed.loops, (base.latency_ms, own.latency_ms))
        own = levelled(own.but(latency_ratio=timed.time.ratio, ratio_interval=interval), base)
        # The gate's ratio has a stricter interval, and stands under `gate`.
        record = record.adding(own.but(latency_ratio=None, ratio_interval=None), after, clock)
        gate.base |= {"latency_ms": base.latency_ms} | ({"mean_ms": base.mean_ms} if base.mean_ms else {})
        gate.base |= before.model_dump(include={"peak_memory_mb", "resident_mb"})
        gate = gate.but(time=timed.time, mean=timed.mean, memory=timed.memory, resident=timed.resident)
        findings: dict[str, list[Finding | None]] = {
            "time": [gate.time],
            "mean": [gate.mean],
            "memory": [gate.memory, gate.resident],
        }
        gate.increases += [name for name, each in findings.items() if any(f and f.verdict == "up" for f in each)]
    verdict = _absence(match) or _verdict(gate.increases, timed)
    if "latency" in record.doubts and verdict in ("unchanged", "faster"):
        verdict, gate.time = "inconclusive", None
    gate.base_failed = verdict == "new" and not (match.is_first or match.is_new_setting())
    # No one intends a crash.
    accepted = gate.accepted and (verdict in ("slower", "larger", "vanished", "inconclusive") or gate.base_failed)
    return record.but(gate=gate.but(verdict=verdict, accepted=accepted))


def exit_status(records: Sequence[Record], *, fail_if_inconclusive: bool) -> int:
    statuses = {Overall.FAILED: 1, Overall.NONE_COMPARED: 3, Overall.SOME_UNCOMPARED: 3}
    statuses[Overall.INCONCLUSIVE] = 3 if fail_if_inconclusive else 0
    return statuses.get(overall([record.gate for record in records if record.gate]), 0)
