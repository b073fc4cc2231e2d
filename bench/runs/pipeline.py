"""Take a study's cases through its stages, and save each case's progress in a journal.

A batch here is a list of cases that go through all the stages before the next list starts. It is unrelated to --batch.
A `Worklist` knows which of the study's cases are still to do, and which stored rows can be reused. A row's `shareable`
copy is the one that is stored, without private details.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from framecost.bench.host.machine import describe_machine
from framecost.bench.planning.fingerprint import code_digest
from framecost.bench.records.case import Case
from framecost.bench.records.measurement import Measurement
from framecost.bench.records.measurements import Extras, Outcome, Supplied
from framecost.bench.records.record import Growth, Published, Record, Run
from framecost.bench.runs.resume import Worklist
from framecost.bench.runs.study import Stage
from framecost.bench.workers.pool import Pool
from framecost.bench.workload.export import stem_of
from framecost.models.claims import ARTICLE_ROWS
from framecost.models.registry import lookup

# A function that is told what is being done, and the share of it that is finished.
Progress = Callable[[str, float], None]


def silent(title: str, share: float) -> None:
    pass


def blank_record(case: Case, run: Run) -> Record:
    """A case's record before anything is measured: what its entry says, and the machine."""
    entry = lookup(case.model)
    record = Record(**dict(case), summary=entry.summary, machine=describe_machine(case.device), run=run)
    defaults = {key: value for key, value in entry.options.items() if key not in case.options}
    record = record.but(default_options={k: v for k, v in defaults.items() if isinstance(v, int | float | str | None)})
    # An approach from the article stores its position and its title in the article's comparison.
    if case.model in ARTICLE_ROWS:
        record = record.but(article_row=(list(ARTICLE_ROWS).index(case.model), ARTICLE_ROWS[case.model]))
    # An approach that came after the article has cost formulas that are framecost's, and not the article's.
    if entry.is_modern:
        record = record.but(formulas_by="framecost")
    # `growth` is the formula by which the model's cost should grow: as text in `says`, and as a function of T and N in
    # `amount`.
    if entry.growth:
        amount = entry.growth.amount(case.frames, case.area_in_patches())
        record = record.but(growth=Growth(says=entry.growth.says, amount=amount))
    if entry.publication:
        # The paper's figures are for the entry's default input. The stored input has 0 classes for a model that does
        # not take their number.
        printed_for = (entry.frames, entry.size, 0 if entry.classes is None else entry.classes)
        record = record.but(published=Published(**asdict(entry.publication), input=printed_for))
    return record


def measure(work: Worklist, progress: Progress = silent) -> dict[Case, Record]:
    """Measure what a worklist still has to do, and return all of its study's rows."""
    # `start` retires the stored rows that must make way, and `finish` those that the new rows supersede.
    work.start()
    _Pipeline(work, progress).run()
    work.finish()
    return work.saved()


class _Pipeline:
    """Runs the stages, batch by batch. Each stage is given this object, and uses its public attributes and methods."""

    def __init__(self, work: Worklist, progress: Progress) -> None:
        self.study = work.study
        self.journal = work.journal
        # This tracks the files of the models' code, to notice when they are edited.
        self.sources = work.sources
        # Whether the user asked for everything to be measured again. A stage then reuses no file of an earlier run.
        self.starts_afresh = work.starts_afresh
        # The current batch's records, as far as they have been measured.
        self.rows: dict[Case, Record] = {}
        self._work = work
        self._progress = progress
        # The cases that have passed their last stage or have failed, and are not yet saved.
        self._complete: list[Case] = []

    def run(self) -> None:
        with (
            TemporaryDirectory(prefix="framecost-", ignore_cleanup_errors=True) as scratch,
            Pool(self.study.limits, self.study.plan.cases_and_baselines(self._work.todo)) as self.pool,
        ):
            # Stages run their untimed jobs in the workers of `pool`, and keep their ONNX files in this folder.
            self.exports = Path(scratch)
            for batch in self.study.batches(self._work.remaining()):
                self._run_batch([case for case in batch if case in self._work.todo])
                self._drop_unneeded_exports()

    def _run_batch(self, cases: list[Case]) -> None:
        self.rows = {case: self._first_row(case) for case in self.study.plan.cases_and_baselines(cases)}
        self._todo_before_batch = len(self._work.todo)
        self._batch_size = len(cases)
        # Sweeps share a folder, but any other study has one to itself. Its drafts are saved at once, so that the folder
        # shows which command it belongs to, and that the command has not finished.
        if not self.study.is_sweep:
            self.journal.drafts.save([self.rows[case].shareable() for case in cases])
        for stage in self.study.stages:
            self._run_stage(stage)
        # A row that continues a stored one may have skipped the last stage, which is what marks a case complete.
        self._complete += self.rows
        self._save_complete()

    def _drop_unneeded_exports(self) -> None:
        """Delete the exported files that no remaining case or baseline will load."""
        if files := list(self.exports.iterdir()):
            # A case's exported files are named `stem_of(case)`, followed by their suffixes.
            needed = set(map(stem_of, self.study.plan.cases_and_baselines(self._work.todo)))
            for file in files:
                if file.is_file() and file.name.partition(".")[0] not in needed:
                    file.unlink()

    def _first_row(self, case: Case) -> Record:
        """A case's record before the first stage: a blank one, or a copy of a stored one that lacks some stages."""
        work = self._work
        row = work.row_to_carry_on(case) if case in work.todo else None
        if row is None:
            # `Supplied` is what the user said about the case, such as its label. `node` is a kind of cluster node, and
            # `key` is the digest by which a later command recognises the row.
            row = blank_record(case, self.study.run).adding(self.study.supplied.get(case, Supplied()))
            node = work.node.name if work.node else None
            return row.but(key=work.keys.get(case), code=code_digest(case), node=node, finished_stages=[])
        # The count always runs, since it also checks that the case fits in memory and gives its baseline's counts.
        done = [stage.name for stage in self.study.stages[1:] if stage.is_done(case, row)]
        for stage in self.study.stages:
            if stage.name not in done:
                row = stage.without_results(row)
        # A row's command, date and effort are those of its times.
        return row.but(finished_stages=done, run=row.run if row.latency_ms is not None else self.study.run)

    def _run_stage(self, stage: Stage) -> None:
        def is_due(case: Case, row: Record) -> bool:
            if row.status != "ok":
                return False
            # Two kinds of stage run on every row: counting, which comes first, and those that write files for later
            # stages. They also run for a baseline that is not saved, and for a row that has been through them before.
            writes_files_for_later_stages = stage.prepares
            if writes_files_for_later_stages or stage is self.study.stages[0]:
                return True
            return case in self._work.todo and stage.name not in (row.finished_stages or ())

        self._stage = stage
        if cases := [case for case, row in self.rows.items() if is_due(case, row)]:
            self.progress(0)
            stage.run(self, cases)

    def progress(self, share: float, position: int = 1, rounds: int = 1) -> None:
        """Report that the current stage has done `share` of its round number `position`, out of `rounds`."""
        if not self.study.is_sweep:
            self._progress(self._stage.title + (f", round {position} of {rounds}" if rounds > 1 else ""), share)
            return
        # A sweep shows one bar for all its batches. The last stage and any that take about as long each get an equal
        # part of a batch's share of it.
        long_stages = [stage for stage in self.study.stages if stage.is_long or stage is self.study.stages[-1]]
        share_of_stage = (position - 1 + share) / rounds
        share_of_batch = (
            (long_stages.index(self._stage) + share_of_stage) / len(long_stages) if self._stage in long_stages else 0
        )
        cases_left = self._todo_before_batch - share_of_batch * self._batch_size
        cases_in_study = len(self._work.keys)
        self._progress("Measuring", 1 - cases_left / cases_in_study)

    def add(self, measured: Mapping[Case, Sequence[Measurement]]) -> None:
        """Add the current stage's results to the rows of some cases, and save each as a draft or a finished row."""
        # This raises if the model's code was edited during the run, so that results of mixed code are not saved.
        self.sources.require_unchanged()
        drafts = []
        for case, measurements in measured.items():
            row = self.rows[case].adding(*measurements)
            finished_stages = list(dict.fromkeys([*(row.finished_stages or ()), self._stage.name]))
            self.rows[case] = row.but(finished_stages=finished_stages, scope=row.scope | self._stage.scope(case))
            if row.status != "ok" or self._stage is self.study.stages[-1]:
                self._complete.append(case)
            elif case in self._work.todo:
                drafts.append(self.rows[case].shareable())
        self.journal.drafts.save(drafts)
        self._save_complete()

    def _save_complete(self) -> None:
        """Compare the complete cases with their baselines, and add them to the journal as finished rows."""
        complete = [case for case in dict.fromkeys(self._complete) if case in self._work.todo]
        self._complete = []
        records = []
        for case in complete:
            baseline = self.study.plan.baselines[case]
            baseline_row = self.rows.get(baseline) if baseline else None
            if baseline_row and not baseline_row.finished_stages:
                # Its baseline is still being counted.
                self._complete.append(case)
            else:
                # Only a draft lists its finished stages. A finished row has None there.
                records.append(_compared(self.rows[case], baseline_row).but(finished_stages=None).shareable())
                self._work.todo.remove(case)
        self.journal.add(records)


def _was_counted(row: Record) -> bool:
    # Counting may withhold either of these figures, but never both.
    return row.estimated_memory_mb is not None or row.params is not None


def _compared(row: Record, baseline: Record | None) -> Record:
    """Add to a row how far its counts exceed its baseline's, or a note if the baseline was not counted."""
    if baseline is None or not _was_counted(row):
        return row
    if not _was_counted(baseline):
        return row.adding(Outcome(notes=[f"Its baseline, {baseline.model}, could not be counted. {baseline.error}"]))
    if "latency" in baseline.doubts and "latency" not in row.doubts:
        row = row.without_ratio().adding(Outcome(notes=[f"It has no ratio, as {baseline.model}'s time is withheld."]))
    # `Extras` are the differences of the counts. The row now depends on its baseline's source files and model too, so
    # it stores their digests.
    return row.adding(Extras.between(row, baseline, baseline.model)).but(
        sources=baseline.sources | row.sources, baseline_digest=baseline.model_digest
    )
