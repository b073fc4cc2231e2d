"""Run a gate, which compares the working tree with a base revision: from settings to verdicts and an exit status.

The two versions of the code are the gate's sides. In names, `base` is the base revision and `now` is the working tree.
Each side has a server, which is the process that its workers are forked from.

A `Match` is one case with its counts on each side, or with the failure that a side had in their place. A
`PairedTimings` holds the case's times and memory, measured in pairs of processes, one of each side. A `Finding` is the
ratio between the sides of one such quantity, with a verdict such as "up". A `Gate` is the stored comparison of one
case.
"""

import contextlib
import os
import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from framecost.bench.gate import growth, matching
from framecost.bench.gate.gpu_comparison import compare_on_gpu, estimates_of, replay_on
from framecost.bench.gate.history import SearchContext
from framecost.bench.gate.matching import Match
from framecost.bench.gate.pairs import PairedTimings, Question, time_until_decided
from framecost.bench.gate.repository import Repository
from framecost.bench.gate.search import find_commits
from framecost.bench.gate.settings import SECONDS_PER_CASE, Settings, SettingsFiles, require_complete
from framecost.bench.gate.side import Side, on_both
from framecost.bench.planning.digests import stamp_of
from framecost.bench.planning.gpus import gpus_named
from framecost.bench.planning.labels import Labels
from framecost.bench.planning.sources import edited_during_run_error
from framecost.bench.planning.suite import block_names
from framecost.bench.records.device import is_launch_bound
from framecost.bench.records.gate import Finding, Gate, GrownPart, Overall, overall
from framecost.bench.records.measurements import EXACT_METRICS, Counts, Exported, Extras, LaterCalls, Outcome, Timing
from framecost.bench.records.record import Record, Run
from framecost.bench.records.scaling import levelled
from framecost.bench.records.statistics import ratio_from_logs, timing_of, typical_memory
from framecost.bench.timing.rare_costs import mean_with_rare_costs
from framecost.bench.workers.terms import CaseFailure
from framecost.errors import InputError
from framecost.home import expand_home

_SAME_CODE_NOTE = "It imports no file of this repository, so both sides ran the same code."


def _python_executable(given: Path | None) -> Path | None:
    """The program that `--base-python` names. It may be given as an environment's folder, a path or a command."""
    if given is None:
        return None
    python = given / "bin/python" if (given / "bin/python").exists() else given
    # A virtual environment's Python is a link to a file outside that environment, so the link must not be resolved.
    return python.absolute() if len(python.parts) > 1 else python


class Comparison:
    """Both sides of a gate. The base's files are written to the empty folder `scratch`. Call `stop` when done."""

    def __init__(self, repository: Repository, settings_files: SettingsFiles, scratch: Path) -> None:
        self.settings_files = settings_files
        self.repository = repository
        self.root = repository.root
        self.scratch = scratch
        self.labels = Labels()
        # `folder` is the folder from which the settings' relative paths start. A label is a name that the user gives a
        # model by writing LABEL=MODEL. `without_labels` moves those out of the settings and into `self.labels`.
        settings, self.folder = settings_files.read()
        self.settings = settings.without_labels(self.labels)
        require_complete(self.settings)
        self.gpus = gpus_named(self.settings.gpu or ())
        assert self.settings.base is not None
        self.revision = self.settings.base
        self.commit = repository.commit(self.revision)
        if self.settings.find_commit:
            repository.require_shared_history(self.commit)
        # Writing out the base's files may leave gaps: submodules and Git LFS files that this clone has not fetched.
        self._missing_parts = repository.write_out(self.commit, scratch / "tree")
        how_to_fetch = self._missing_parts.advice(self.commit)
        self.notes = [f"The base is not whole. {how_to_fetch}"] if how_to_fetch else []
        python = _python_executable(self.settings.base_python)
        self.base = self._make_side(tree=scratch / "tree", scratch=scratch / "base", python=python)
        self.now = self._make_side(tree=self.root, scratch=scratch / "now", python=None)
        self.sides = (self.base, self.now)
        # A side's server imports the library of any model zoo that these names refer to, so that no worker has to.
        self.names_to_preload = [*(self.settings.models or []), *(self.settings.values_on("backbone"))]

    def _make_side(self, tree: Path, scratch: Path, python: Path | None) -> Side:
        return Side(self.root, tree, self.folder, scratch, python)

    def stop(self) -> None:
        for side in self.sides:
            side.stop()

    def _start(self, sides: Sequence[Side]) -> None:
        """Start the sides' servers, in place of any that are running."""
        limits = self.settings.limits()
        # The hash seed affects the speed of Python's dictionaries, so both sides get the same one.
        seed = random.randrange(1, 2**32)
        on_both(sides, lambda side: side.start(limits, self.names_to_preload, seed))

    def _with_portable_paths(self, value: Any) -> Any:
        """Make paths into the working tree relative, so that the base reads its own files, and others absolute."""
        if isinstance(value, dict):
            return {key: self._with_portable_paths(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._with_portable_paths(item) for item in value]
        if not isinstance(value, str) or not value.startswith(("/", "~/", "../")):
            return value
        # The value may be a plain path, or name a factory as FILE:NAME.
        file, colon, name = value.partition(":")
        path = (self.folder / expand_home(file)).resolve()
        if path.is_relative_to(self.root):
            path = Path(os.path.relpath(path, self.folder))
        return f"{path}{colon}{name}"

    def _weights_in_working_tree(self, weights: str) -> str:
        """Point a value of `--weights`, FILE or MODEL=FILE, at the working tree's file.

        A checkpoint is seldom committed, so the base loads the working tree's too.
        """
        # Either name may contain "=", so the file could start after any of them.
        after_equals_signs = [index + 1 for index, letter in enumerate(weights) if letter == "="]
        for start in (0, *after_equals_signs):
            file = self.folder / expand_home(weights[start:])
            if weights[start:] and file.exists():
                return f"{self._with_portable_paths(weights[:start])}{file}"
        return weights

    def _plan(self, side: Side) -> matching.SidePlan:
        """List one side's cases. The base reads its own settings, to show the cases that have since been removed."""
        settings: Settings = self.settings
        if side is self.base:
            # The base may not have the settings files yet. It then takes the working tree's settings.
            with contextlib.suppress(InputError):
                settings = self.settings_files.read(side.tree)[0].without_labels(Labels())
        # The default is one thread, since a call is then timed by CPU time, which other work hardly disturbs.
        asked = self._with_portable_paths(settings.cases_asked() | {"threads": settings.threads or [1]})
        asked["weights"] = [self._weights_in_working_tree(text) for text in self.settings.weights or ()]
        # A pattern is a MODEL argument, which may have wildcards. Each of the user's modules in --temporal stands for a
        # model too: a backbone with that module at the place that --insert names.
        patterns = [*(asked["models"] or []), *block_names(asked["temporal"], asked["insert"])]
        return matching.plan_of(side, asked, patterns)

    def _match(self) -> list[Match]:
        """List the cases, and count each on both sides."""
        plans = on_both(self.sides, self._plan)
        # A request that is invalid, or that neither side can plan, is the user's mistake and not a regression.
        matching.require_usable(*plans)
        return matching.match(self.sides, *plans)

    def _note_if_absent(self, match: Match) -> None:
        """If the base lacks the model, note in `match` whether it is new, was renamed, or may replace a removed one."""
        if matching.is_absent(self.base, match.case.model):
            matching.find_predecessor(self.base, match)

    def run(self, run: Run, progress: Callable[[str, float], None]) -> list[Record]:
        """Count and time every case on both sides. Returns a record for each, with its verdict under `gate`."""
        progress("Counting", 0)
        self._start(self.sides)
        matches = self._match()
        # A file's stamp is its size and times of change. A save during the run would mix two versions in one verdict,
        # so the stamps are checked again at the end.
        source_files = [Path(file) for match in matches for file in match.imports.get("files", ())]
        stamps = {file: stamp_of(file) for file in source_files}

        labels = {self._with_portable_paths(model): label for model, label in self.labels.of_model.items()}
        Labels.require_distinct({match.case.model: labels.get(match.case.model) for match in matches})
        for match in matches:
            model = match.case.model
            match.name = labels.get(model, model) + match.name.removeprefix(model)
            if isinstance(match.base, CaseFailure):
                self._note_if_absent(match)
                # The model may be in a submodule of the base that this clone lacks, so it is not known to be new.
                if self._missing_parts.submodules:
                    match.is_new_model = False
        accept_patterns = [self.labels.model_named(name) for name in self.settings.accept or []]
        accepted = matching.accepted_names(matches, self._with_portable_paths(accept_patterns))

        machines = {device: self._machines(device) for device in {match.case.device for match in matches}}
        self._replay_on_gpus(matches, progress)
        timings = {} if self.settings.exact_only else self._time(matches, progress)
        records = []
        for match in matches:
            paired = timings.get(match.name)
            base_machine, machine = machines[match.case.device]
            # The verdict and the results are placeholders, which `with_verdict` fills in.
            gate = Gate(
                name=match.name,
                verdict="inconclusive",
                increases=[],
                accepted=match.name in accepted,
                revision=self.revision,
                commit=self.commit,
                base={},
                base_versions=base_machine["versions"] if base_machine else {},
                grown=self._grown_parts(match, paired),
                gpus=[
                    compare_on_gpu(base, now, self.settings.memory_threshold) for base, now in match.on_gpus.values()
                ],
            )
            record = Record(**dict(match.case), machine=machine or base_machine, run=run)
            record = record.but(label=labels.get(match.case.model))
            if paired:
                # On a runtime other than torch, `exported` holds the result of each side's export to ONNX.
                record = record.adding(self._check_later_calls(match), paired.exported.get(self.now, Exported()))
            record = with_verdict(record, gate, match, paired, same_python=not self.settings.base_python)
            # A shareable record is one without private details, such as the user's paths.
            records.append(record.adding(Outcome(notes=self.notes)).shareable())

        for file, stamp in stamps.items():
            if stamp_of(file) != stamp:
                raise edited_during_run_error(file)
        return self._with_commit_search(records, matches, progress) if self.settings.find_commit else records

    def _replay_on_gpus(self, matches: Sequence[Match], progress: Callable[[str, float], None]) -> None:
        """With `--gpu`, replay each case that both sides run under CUDA's rules, and note its figures in its match."""
        for done, match in enumerate(matches):
            if self.gpus and isinstance(match.base, Counts) and isinstance(match.now, Counts):
                progress("Replaying for the GPU", done / len(matches))
                base, now = on_both(self.sides, partial(replay_on, case=match.case, gpus=self.gpus))
                match.on_gpus = dict(zip(self.gpus, zip(base, now, strict=True), strict=True))

    def _check_later_calls(self, match: Match) -> LaterCalls:
        """Check that the working tree's model still does its work after its first call."""
        # "later_calls" names the job that a worker on this device is sent. The result is None if it fails.
        fields = self.now.call_or_none(match.case.device, "later_calls", match.case.model_dump())
        return LaterCalls() if fields is None else LaterCalls(**fields)

    def _with_commit_search(
        self, records: list[Record], matches: Sequence[matching.Match], progress: Callable[[str, float], None]
    ) -> list[Record]:
        """For each case that was compared and fails the gate, add the commits that caused its increases."""
        self.stop()
        # Each comparison of two commits may take as long as one case's share of the gate's time.
        seconds = (self.settings.max_time or SECONDS_PER_CASE * len(matches)) / max(1, len(matches))
        context = SearchContext(self.repository, self.commit, self.folder, self.scratch, self._start, seconds, progress)
        # The commits that were found for one case are tried first for the next.
        suspects: set[str] = set()
        for index, (record, match) in enumerate(zip(records, matches, strict=True)):
            gate = record.gate
            if gate and gate.fails() and gate.compared():
                search = find_commits(context, match, gate, suspects)
                records[index] = record.but(gate=gate.but(search=search)).shareable()
        return records

    def _machines(self, device: str) -> list[Any]:
        """Each side's description of the machine, or None if its workers fail. Its cases then report that failure."""
        return on_both(self.sides, lambda side: side.call_or_none(device, "machine", device))

    def _time(
        self, matches: Sequence[matching.Match], progress: Callable[[str, float], None]
    ) -> dict[str, PairedTimings]:
        """Time the cases that both sides can run. Returns their timings by name, and notes failures in `matches`."""
        comparable = [match for match in matches if isinstance(match.base, Counts) and isinstance(match.now, Counts)]
        timings = {match.name: PairedTimings(match.case) for match in comparable}
        # Counting showed which zoos the models import. The servers import those in advance from their next start.
        self.names_to_preload += [zoo for match in comparable for zoo in match.imports["zoo_prefixes"]]
        # The settings give the thresholds in percent, and timing takes them as shares.
        question = Question(
            time_threshold=self.settings.threshold / 100, memory_threshold=self.settings.memory_threshold / 100
        )
        seconds = self.settings.max_time or SECONDS_PER_CASE * len(timings)
        restart = partial(self._start, self.sides)
        progress_in_timing = partial(progress, "Timing")
        time_until_decided(self.sides, list(timings.values()), question, seconds, restart, progress_in_timing)
        for match in comparable:
            failures = timings[match.name].failures
            match.base = failures.get(self.base, match.base)
            match.now = failures.get(self.now, match.now)
        return timings

    def _grown_parts(self, match: matching.Match, paired: PairedTimings | None) -> list[GrownPart]:
        """The layers and operators whose time or counts grew."""
        grown = growth.timed_growth(self.sides, paired) if paired else []
        if increases := exact_increases(match):
            match.layers = on_both(self.sides, lambda side: growth.count_layers(side, match.case))
            base, now = match.layers
            grown += growth.counted_growths(base, now, increases)
        return grown


def exact_increases(match: Match) -> list[str]:
    """The names of the exact counts (parameters, macs and bytes moved) that are larger than the base's."""
    base = match.base
    now = match.now
    if isinstance(base, CaseFailure) or isinstance(now, CaseFailure):
        return []
    # `Extras` holds the differences of the counts, and a baseline's name, which is not needed here.
    extras = Extras.between(now, base, baseline="")
    differences = {name: getattr(extras, f"extra_{name}") for name in EXACT_METRICS}
    return [name for name, difference in differences.items() if difference is not None and difference > 0]


def _verdict_if_not_run(match: Match) -> str | None:
    """The verdict on a case that a side could not run, or None if both ran it.

    A case "broke" if it fails in the working tree. It has "vanished" if only the base supports it, and is "new" if only
    the working tree can run it.
    """
    if isinstance(match.now, CaseFailure):
        if match.now.status != "unsupported":
            return "broke"
        return "unsupported" if isinstance(match.base, CaseFailure) else "vanished"
    return "new" if isinstance(match.base, CaseFailure) else None


def _verdict(increases: Sequence[str], paired: PairedTimings | None) -> str:
    """The verdict on a case that both sides ran. `paired` is None if only counts were compared."""
    if increases:
        # The three measures of time are the median call ("time"), the mean call and the device time. Any other increase
        # is in a count or in memory.
        return "slower" if {"time", "mean", "device"} & set(increases) else "larger"
    if paired is None:
        return "unchanged"
    # `may_have_risen` is true if the memory, the mean call or the device time seems higher, though not surely.
    if paired.time is None or paired.may_have_risen():
        return "inconclusive"
    mean_fell = paired.mean is not None and paired.mean.verdict == "down"
    if paired.time.verdict == "down" or (paired.time.verdict == "unchanged" and mean_fell):
        return "faster"
    return paired.time.verdict


def _notes(match: Match, same_python: bool) -> list[str]:
    """The notes on what a case was compared with, or on why it was not compared."""
    notes = [f"It is compared with the base's {match.former_name}, which has gone."] if match.former_name else []
    if match.is_new_model:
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
    # "own" is the number of the repository's files that the case imported.
    if match.imports.get("own") == 0 and same_python:
        notes.append(_SAME_CODE_NOTE)
    # "shared" lists the working tree's files that the base imported too.
    if shared := match.imports.get("shared"):
        notes.append(f"Both sides used the working tree's {', '.join(shared[:5])}, which git ignores or links to.")
    return notes


def _with_timings(record: Record, gate: Gate, paired: PairedTimings) -> tuple[Record, Gate]:
    """Add the working tree's time and memory to `record`. Add the base's, and the findings on each, to `gate`."""
    assert paired.time is not None
    base_memory, now_memory = map(typical_memory, paired.memory_readings)
    base, now = map(timing_of, paired.samples_ms)
    # A loop is a series of uninterrupted calls. It reveals rare costs: the few slow calls that a median hides.
    base_loops, now_loops = paired.loops
    base.mean_ms = mean_with_rare_costs(base_loops, base.latency_ms)
    now.mean_ms = mean_with_rare_costs(now_loops, now.latency_ms)
    # Each pair of processes gave one logarithm of the ratio of the times. Their spread gives the interval.
    # A batch here is a group of such pairs.
    _, interval = ratio_from_logs([log for batch in paired.time_logs for log in batch])
    now = levelled(now.but(latency_ratio=paired.time.ratio, ratio_interval=interval), base)
    # `backend` holds the settings under which the case was timed. Calls that alternate in slices are timed by CPU time.
    clock = Timing(backend={"clock": "cpu" if paired.in_slices else "wall"})
    # The ratio was set only for levelling. It is stored under `gate`, with the wider interval of the verdict.
    record = record.adding(now.but(latency_ratio=None, ratio_interval=None), now_memory, clock)

    base_figures = gate.base | {"latency_ms": base.latency_ms}
    if doubt := paired.device_doubt():
        record = record.adding(Timing(doubts={"device": doubt}))
    elif paired.device is not None and now.latency_ms is not None:
        base_ms, now_ms = (median(map(float, readings)) for readings in paired.device_readings)
        record = record.but(device_ms=now_ms, launch_bound=is_launch_bound(now_ms, now.latency_ms))
        base_figures["device_ms"] = base_ms
    if base.mean_ms is not None:
        base_figures["mean_ms"] = base.mean_ms
    base_figures |= base_memory.model_dump(include={"peak_memory_mb", "resident_mb"})
    findings: dict[str, list[Finding | None]] = {
        "time": [paired.time],
        "mean": [paired.mean],
        "device": [paired.device],
        "memory": [paired.memory, paired.resident],
    }
    increases = list(gate.increases)
    for quantity in findings:
        if any(finding and finding.verdict == "up" for finding in findings[quantity]):
            increases.append(quantity)
    gate = gate.but(
        time=paired.time, mean=paired.mean, device=paired.device, memory=paired.memory, resident=paired.resident
    )
    return record, gate.but(base=base_figures, increases=increases)


def with_verdict(
    record: Record, gate: Gate, match: Match, paired: PairedTimings | None, *, same_python: bool
) -> Record:
    """Fill in a case's record: the working tree's figures, and under `gate` the comparison.

    `gate` arrives with no results but those for GPUs. Its `accepted` says only whether `--accept` names the case.
    """
    now = match.now.outcome() if isinstance(match.now, CaseFailure) else match.now
    record = record.adding(now, Outcome(notes=_notes(match, same_python)))
    base_counts = {} if isinstance(match.base, CaseFailure) else match.base.model_dump(include=set(EXACT_METRICS))
    gate = gate.but(base=base_counts, increases=exact_increases(match), is_first=match.is_new_model)
    if paired and paired.time and paired.memory and not paired.failures:
        record, gate = _with_timings(record, gate, paired)
    if match.on_gpus:
        record = record.adding(estimates_of([on_gpu for _, on_gpu in match.on_gpus.values()]))
        gate.increases += dict.fromkeys(quantity for comparison in gate.gpus for quantity in comparison.increases)
    verdict = _verdict_if_not_run(match) or _verdict(gate.increases, paired)
    if any(comparison.doubt for comparison in gate.gpus) and verdict in ("unchanged", "faster"):
        verdict = "inconclusive"
    # A time that is withheld cannot show that the case is as fast as before.
    if "latency" in record.doubts and verdict in ("unchanged", "faster"):
        verdict = "inconclusive"
        gate.time = None
    # The base is excused from running a case only if the model, or one of the case's settings, is new.
    gate.base_failed = verdict == "new" and not (match.is_new_model or match.is_new_setting())
    # `--accept` is for intended changes. No one intends a crash, so the verdict "broke" cannot be accepted.
    can_be_accepted = verdict in ("slower", "larger", "vanished", "inconclusive") or gate.base_failed
    return record.but(gate=gate.but(verdict=verdict, accepted=gate.accepted and can_be_accepted))


def exit_status(records: Sequence[Record], *, fail_if_inconclusive: bool) -> int:
    """The command's exit status: 0 if the gate passed, 1 if it failed, and 3 if it could not decide."""
    statuses = {Overall.FAILED: 1, Overall.NONE_COMPARED: 3, Overall.SOME_UNCOMPARED: 3}
    statuses[Overall.INCONCLUSIVE] = 3 if fail_if_inconclusive else 0
    return statuses.get(overall([record.gate for record in records if record.gate]), 0)
