"""The one driver: it takes a study's cases through its stages, and saves each case's progress in a journal."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from framecost.bench.host.machine import describe_machine
from framecost.bench.planning.fingerprint import code_of
from framecost.bench.planning.plan import Plan
from framecost.bench.records.case import Case
from framecost.bench.records.journal import Journal
from framecost.bench.records.measurements import Extras, Measurement, Outcome, Supplied
from framecost.bench.records.record import Growth, Published, Record, Run
from framecost.bench.runs.resume import NodeKind, Worklist
from framecost.bench.workers.pool import Pool
from framecost.bench.workers.terms import Limits
from framecost.bench.workload.export import stem_of
from framecost.models.claims import ARTICLE_ROWS
from framecost.models.registry import lookup

# Told what is being done, and the share of it that is finished.
Progress = Callable[[str, float], None]
Groups = Sequence[Sequence[Case]]


def silent(title: str, share: float) -> None:
    pass


def all_together(groups: Groups) -> Iterator[list[Case]]:
    yield list(chain(*groups))


class Stage(ABC):
    """One kind of measurement. `name` is what a draft lists it as, and `title` what the progress bar shows."""

    name: str
    title: str
    # It leaves files for later stages, so it runs for mere baselines too, and again after a stop.
    prepares = False
    # It takes about as long as the last stage, so a sweep's progress shows it too.
    is_long = False

    @abstractmethod
    def run(self, pipeline: "Pipeline", cases: list[Case]) -> None:
        """Measure the cases, and give every one to `pipeline.add` as soon as it is measured or has failed."""

    def is_complete(self, record: Record) -> bool:
        """Whether a stored record has all that this stage owes, such as files. If not, it is measured again."""
        return True


@dataclass(frozen=True)
class Study:
    """What a command wants measured. The first stage counts, and is the only one that a mere baseline goes through.

    `manners` says what else decides a record, such as the effort: first this study's own, then any that are as good.
    `batches` splits the cases into lots, each of which goes through all the stages before the next starts.
    """

    plan: Plan
    stages: Sequence[Stage]
    run: Run
    limits: Limits
    manners: Sequence[str]
    supplied: Mapping[Case, Supplied] = field(default_factory=dict)
    batches: Callable[[Groups], Iterator[list[Case]]] = all_together

    def worklist(self, journal: Journal, node: NodeKind | None = None, *, overwrite: bool = False) -> Worklist:
        def is_complete(record: Record) -> bool:
            return all(stage.is_complete(record) for stage in self.stages)

        return Worklist(
            self.plan,
            self.run,
            self.manners,
            self.supplied,
            journal,
            node,
            self.limits,
            is_complete,
            overwrite=overwrite,
        )


def blank_record(case: Case, run: Run) -> Record:
    """A case's record before anything is measured: what its entry says, and the machine."""
    entry = lookup(case.model)
    record = Record(**dict(case), summary=entry.summary, machine=describe_machine(case.device), run=run)
    defaults = {key: value for key, value in entry.options.items() if key not in case.options}
    record = record.but(default_options={k: v for k, v in defaults.items() if isinstance(v, int | float | str | None)})
    if case.model in ARTICLE_ROWS:
        record = record.but(article_row=(list(ARTICLE_ROWS).index(case.model), ARTICLE_ROWS[case.model]))
    if entry.is_modern:
        record = record.but(formulas_by="framecost")
    if entry.growth:
        amount = entry.growth.amount(case.frames, case.area_in_patches())
        record = record.but(growth=Growth(says=entry.growth.says, amount=amount))
    if entry.publication:
        printed_for = (entry.frames, entry.size, entry.classes or 0)
        record = record.but(published=Published(**asdict(entry.publication), input=printed_for))
    return record


class Pipeline:
    """Runs what a worklist still owes. `rows` holds the current batch's records as they grow.

    `exports` is the folder of the files that other runtimes load.
    """

    def __init__(self, study: Study, work: Worklist, progress: Progress = silent) -> None:
        self.study, self.work, self.journal, self._progress = study, work, work.journal, progress
        self.rows: dict[Case, Record] = {}
        self._complete: list[Case] = []

    def run(self) -> None:
        plan, todo = self.study.plan, self.work.todo
        with (
            TemporaryDirectory(prefix="framecost-", ignore_cleanup_errors=True) as scratch,
            Pool(self.study.limits, plan.beside_baselines(todo)) as self.pool,
        ):
            self.exports = Path(scratch)
            for batch in self.study.batches(self.work.remaining()):
                due = plan.beside_baselines(case for case in batch if case in todo)
                self.rows = {case: self._row(case) for case in due}
                self._owed_before, self._batch_size = len(todo), len(todo.intersection(batch))
                if not self.work.is_sweep:
                    # From now on the folder shows whose it is, and that it is unfinished.
                    self.journal.add_drafts([row.shareable() for case, row in self.rows.items() if case in todo])
                for stage in self.study.stages:
                    self._run_stage(stage)
                self._drop_unneeded_exports()
        if not self.work.is_sweep:
            self.journal.put_in_order(list(self.work.keys.values()))

    def _drop_unneeded_exports(self) -> None:
        if files := list(self.exports.iterdir()):
            needed = set(map(stem_of, self.study.plan.beside_baselines(self.work.todo)))
            for file in files:
                if file.is_file() and file.name.partition(".")[0] not in needed:
                    file.unlink()

    def _row(self, case: Case) -> Record:
        key, node = self.work.keys.get(case), self.work.node
        if case in self.work.todo and key in self.journal.drafts:
            return self.journal.drafts[key].but(run=self.study.run)
        record = blank_record(case, self.study.run).adding(self.study.supplied.get(case, Supplied()))
        return record.but(key=key, code=code_of(case), node=node.name if node else None, finished_stages=[])

    def _run_stage(self, stage: Stage) -> None:
        self._stage = stage
        cases = [
            case
            for case, row in self.rows.items()
            if row.status == "ok" and (stage.prepares or stage.name not in (row.finished_stages or ()))
            if case in self.work.todo or stage.prepares or stage is self.study.stages[0]
        ]
        if cases:
            self.progress(0)
            stage.run(self, cases)

    def progress(self, share: float, position: int = 1, rounds: int = 1) -> None:
        """Report how far the current stage is in one of its rounds. A sweep shows one bar for all its batches."""
        if self.work.is_sweep:
            long = [stage for stage in self.study.stages if stage.is_long or stage is self.study.stages[-1]]
            of_stage = (position - 1 + share) / rounds
            of_batch = (long.index(self._stage) + of_stage) / len(long) if self._stage in long else 0
            self._progress("Measuring", 1 - (self._owed_before - of_batch * self._batch_size) / len(self.work.keys))
        else:
            self._progress(self._stage.title + (f", round {position} of {rounds}" if rounds > 1 else ""), share)

    def add(self, measured: Mapping[Case, Sequence[Measurement]]) -> None:
        """Take the current stage's results. A case is saved if it failed or is complete, and as a draft if not."""
        drafts = []
        for case, measurements in measured.items():
            row = self.rows[case].adding(*measurements)
            self.rows[case] = row.but(
                finished_stages=list(dict.fromkeys([*(row.finished_stages or ()), self._stage.name]))
            )
            if row.status != "ok" or self._stage is self.study.stages[-1]:
                self._complete.append(case)
            elif case in self.work.todo:
                drafts.append(self.rows[case].shareable())
        self.journal.add_drafts(drafts)
        self._save_complete()

    def _save_complete(self) -> None:
        complete, self._complete, records = self._complete, [], []
        for case in (case for case in dict.fromkeys(complete) if case in self.work.todo):
            baseline = self.study.plan.baselines[case]
            theirs = self.rows.get(baseline) if baseline else None
            if theirs and not theirs.finished_stages:
                # Its baseline is still being counted.
                self._complete.append(case)
            else:
                records.append(_compared(self.rows[case], theirs).but(finished_stages=None).shareable())
                self.work.todo.remove(case)
        self.journal.add(records)


def _compared(own: Record, baseline: Record | None) -> Record:
    if baseline is None or own.estimated_memory_mb is None:
        return own
    if baseline.estimated_memory_mb is None:
        return own.adding(Outcome(notes=[f"Its baseline, {baseline.model}, could not be counted. {baseline.error}"]))
    if "latency" in baseline.doubts and "latency" not in own.doubts:
        own = own.without_ratio().adding(Outcome(notes=[f"It has no ratio, as {baseline.model}'s time is withheld."]))
    return own.adding(Extras.between(own, baseline, baseline.model)).but(
        sources=baseline.sources | own.sources, baseline_digest=baseline.model_digest
    )
