"""The stage that shows a data set to each case, saving every video's answers as it goes, and then scores them."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path

from framecost.bench.evaluation.class_map import ClassMap, Origin
from framecost.bench.evaluation.classes import (
    Label,
    Matching,
    Unmatched,
    WrongClassCount,
    by_names_from,
    possible_matchings,
    settled,
)
from framecost.bench.evaluation.dataset import Dataset
from framecost.bench.evaluation.predicting import Outputs, Prediction, Showing, outputs_of, predict
from framecost.bench.planning.fingerprint import key_of, video_digest
from framecost.bench.planning.plan import Plan
from framecost.bench.records.case import Case
from framecost.bench.records.measurement import Measurement
from framecost.bench.records.measurements import Evaluated, Evaluation, Exported, Outcome, Supplied
from framecost.bench.records.privacy import short_value
from framecost.bench.records.record import Record, Run
from framecost.bench.records.statistics import share_interval
from framecost.bench.runs.stages import InRounds, refusal
from framecost.bench.runs.study import Pipeline, Stage, Study
from framecost.bench.studies.exporting import export_stages
from framecost.bench.studies.studies import LATER_CALLS, count_in_rows
from framecost.bench.timing.effort import EFFORTS
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker
from framecost.bench.workload.footage import Footage
from framecost.errors import InputError
from framecost.models.registry import lookup

PREDICTIONS = "predictions"
_MOST_BAD_FILES = 100
# A model with names from here keeps them, when a class map is given for several models.
_OWN_SOURCES = (Origin.MODEL, Origin.CHECKPOINT)
_BY_OWN_NAMES = {by_names_from(source) for source in _OWN_SOURCES}
_RANDOM = "Its accuracy is withheld, as its weights are random. Give --weights."
_MOST_UNREAD_SHARE = 0.25
_ORDERS = ("reversed", "shuffled", "one_frame")
_BY_LABELS = ("top1", "top5", *(f"top1_{order}" for order in _ORDERS))


class ViewedCase(Case):
    """A case with the clips and crops that it is shown of each video."""

    views: tuple[int, int] = (1, 1)


def plain_torch(case: Case) -> Case:
    return case.but(runtime="torch", optimize="none", dtype="float32")


def _saved(file: Path) -> Iterator[Prediction]:
    with file.open("rb") as lines:
        yield from map(Prediction.model_validate_json, lines)


def _whole_lines(file: Path) -> int:
    """How many videos the file holds. What a kill left of the last line is cut off."""
    file.parent.mkdir(exist_ok=True)
    with file.open("a+b") as opened:
        opened.seek(0)
        count = size = 0
        for line in opened:
            if line.endswith(b"\n"):
                count, size = count + 1, size + len(line)
        opened.truncate(size)
    return count


def _shares(hits: Counter[str], trials: Counter[str], evaluation: Evaluation) -> Evaluation:
    intervals = evaluation.intervals | {name: share_interval(hits[name], count) for name, count in trials.items()}
    return evaluation.but(**{name: hits[name] / count for name, count in trials.items()}, intervals=intervals)


def summarised(predictions: Iterable[Prediction], plain: Iterable[Prediction] | None) -> list[Measurement]:
    """Sum up all that needs no labels. `plain` are plain torch's answers for the same videos."""
    hits, trials, bad_files = Counter[str](), Counter[str](), dict[str, str]()
    skipped = clips = short = 0
    error = None
    for own, reference in zip_longest(predictions, plain or ()):
        if own.problem:
            skipped += 1
            bad_files |= {own.video: own.problem} if skipped <= _MOST_BAD_FILES else {}
            continue
        clips, short = clips + 1, short + own.is_short
        error = error if own.output_error is None else max(error or 0, own.output_error)
        if reference and reference.top:
            hits["agreement"] += own.top[0] == reference.top[0]
            trials["agreement"] += 1
    if not clips:
        name, cause = next(iter(bad_files.items()))
        return [Outcome(status="error", error=f"No video could be read. {name}: {cause}")]
    evaluation = _shares(hits, trials, Evaluation(clips=clips, skipped=skipped, bad_files=bad_files))
    notes = [f"{short:,} videos are shorter than a clip, so their last frame is repeated."] if short else []
    return [Evaluated(evaluation=evaluation, notes=notes), *([] if error is None else [Exported(output_error=error)])]


def _halves(predictions: Iterable[Prediction]) -> list[Counter[tuple[Label, int]]]:
    """How often each label got each answer, for every other video of it and for the rest."""
    halves, seen = [Counter[tuple[Label, int]](), Counter[tuple[Label, int]]()], Counter[Label]()
    for each in predictions:
        if each.label is not None and each.top:
            halves[seen[each.label] % 2][each.label, each.top[0]] += 1
            seen[each.label] += 1
    return halves


def _by_labels(predictions: Iterable[Prediction], matching: Matching, evaluation: Evaluation) -> Evaluation:
    """Add the accuracies. A video that could not be read counts as wrong, so that skipping never raises a figure."""
    hits, trials = Counter[str](), Counter[str]()
    for own, truth in ((each, matching.outputs[each.label]) for each in predictions if each.label is not None):
        hits.update({"top1": own.top[:1] == [truth], "top5": truth in own.top})
        hits.update({f"top1_{order}": getattr(own, order) == truth for order in _ORDERS})
        trials.update(_BY_LABELS)
    return _shares(hits, trials, evaluation.but(matched_by=matching.how))


@dataclass
class Accuracy(Stage):
    """Evaluates each case on the data set. `class_map` decides no answer, so it is no part of any key."""

    dataset: Dataset
    footage: Footage
    class_map: ClassMap | None = None
    # The results folder, which may hold earlier answers.
    folder: Path | None = None
    # Among several models, those that name their own classes keep them.
    has_one_model: bool = True
    name, title = "accuracy", "Evaluating"

    @cached_property
    def digest(self) -> str:
        """A digest of all that decides the answers, other than the case."""
        digest = hashlib.sha256(repr((self.footage.asked, self.dataset.classes)).encode())
        for video in self.dataset.videos:
            digest.update(ascii((video, video.problem or video_digest(str(self.dataset.folder / video.name)))).encode())
        return digest.hexdigest()[:16]

    def _class_counts(self) -> list[Collection[int]]:
        if self.class_map:
            return [{len(self.class_map.names)}]
        highest = max((label for label in self.dataset.labels if isinstance(label, int)), default=None)
        own = {len(self.dataset.classes)} if highest is None else {highest, highest + 1}
        return [*({len(each.names)} for each in self.dataset.indexes), own]

    def _possible(self, outputs: int, names: Sequence[ClassMap]) -> list[Matching]:
        keeps_its_names = not self.has_one_model and any(each.source in _OWN_SOURCES for each in names)
        return possible_matchings(self.dataset, outputs, None if keeps_its_names else self.class_map, names)

    def _scored(self, evaluation: Evaluation, file: Path, names: Sequence[ClassMap]) -> Evaluated:
        """The evaluation with its accuracies, or with the reason why they are withheld."""
        kept = {name: ends for name, ends in evaluation.intervals.items() if name not in _BY_LABELS}
        bare = evaluation.but(**dict.fromkeys(_BY_LABELS), matched_by=None, intervals=kept)
        bare = bare.but(class_map=self.class_map and self.class_map.source)
        if not self.dataset.labels:
            return Evaluated(evaluation=bare)
        try:
            if bare.has_random_weights:
                raise Unmatched(_RANDOM)
            if bare.skipped > _MOST_UNREAD_SHARE * (bare.clips + bare.skipped):
                raise Unmatched(
                    f"Its accuracy is withheld, as {bare.skipped:,} of {bare.clips + bare.skipped:,} videos could not "
                    "be read. Replace them, or list only the others with --labels."
                )
            possible = self._possible(bare.outputs or 0, names)
            return Evaluated(evaluation=_by_labels(_saved(file), settled(possible, _halves(_saved(file))), bare))
        except Unmatched as cause:
            return Evaluated(evaluation=bare, doubts={"accuracy": str(cause)})

    def rescored(self, record: Record) -> Record:
        """Score a stored record's answers again, by the class map that is given now."""
        if not (self.class_map and self.folder and record.evaluation and record.evaluation.predictions):
            return record
        if not self.has_one_model and record.evaluation.matched_by in _BY_OWN_NAMES:
            return record
        found = self._scored(record.evaluation, self.folder / record.evaluation.predictions, ())
        return record.but(doubts={k: why for k, why in record.doubts.items() if k != "accuracy"}).adding(found)

    def is_still_good(self, record: Record) -> bool:
        if not (self.folder and record.evaluation):
            return True
        if not self.class_map:
            return record.evaluation.class_map is None
        return (self.folder / (record.evaluation.predictions or "")).is_file()

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        pipeline.pool.end_workers()
        self._pipeline, self._begun = pipeline, set[Path]()
        # Plain torch first, since the others' agreement needs its answers.
        for done, case in enumerate(sorted(cases, key=lambda case: case != plain_torch(case))):
            self._share = (done / len(cases), 1 / len(cases))
            try:
                measured = self._evaluated(case)
            except CaseFailure as failure:
                if failure.bad_input and len(pipeline.rows) == 1:
                    raise refusal(case, failure) from None
                measured = [failure.outcome()]
            pipeline.add({case: measured})

    def _outputs(self, case: Case, worker: Worker) -> Outputs:
        outputs = worker.call(outputs_of, case, self._pipeline.exports, self._class_counts())
        try:
            # Before hours of work.
            if self.dataset.labels and not outputs.is_random:
                self._possible(outputs.classes, outputs.names)
        except Unmatched:
            pass
        except WrongClassCount as error:
            fix = "Correct --classes." if case.classes else "These labels and this model do not belong together."
            raise InputError(f"{case.model}: {error} {fix}") from None
        except InputError as error:
            raise InputError(f"{case.model}: {error}") from None
        return outputs

    def _evaluated(self, case: Case) -> list[Measurement]:
        limits, reference, plain = self._pipeline.study.limits, plain_torch(case), None
        with Worker(case.threads, limits, case.device) as worker:
            outputs = self._outputs(case, worker)
            file = self._predictions(case, outputs, worker, labelled=True)
        if not lookup(case.model).is_graph:
            with Worker(case.threads, limits, case.device) as worker:
                is_a_row = reference in self._pipeline.study.plan.baselines
                plain = _saved(self._predictions(reference, outputs, worker, labelled=is_a_row))
        summary, *more = summarised(_saved(file), plain)
        if not (isinstance(summary, Evaluated) and summary.evaluation):
            return [summary]
        evaluation = summary.evaluation.but(
            preprocessing=self.footage.description(case),
            predictions=f"{PREDICTIONS}/{file.name}",
            outputs=outputs.classes,
            has_random_weights=outputs.is_random,
        )
        return [summary, *more, self._scored(evaluation, file, outputs.names), Outcome(notes=list(self.dataset.notes))]

    def _predictions(self, case: Case, outputs: Outputs, worker: Worker, *, labelled: bool) -> Path:
        """Add the missing answers to a case's file, and return it. Only `labelled` videos are shown in other orders."""
        assert isinstance(case, ViewedCase)
        pipeline, videos = self._pipeline, self.dataset.videos
        alike = [row for each, row in pipeline.rows.items() if plain_torch(each) == plain_torch(case)]
        row = pipeline.rows.get(case) or alike[0]
        sources = row.sources, row.model_digest
        file = Path(
            pipeline.journal.folder or pipeline.exports,
            PREDICTIONS,
            f"{key_of(case, None, [self.digest, labelled, sources, outputs.reading])}.jsonl",
        )
        if pipeline.starts_afresh and file not in self._begun:
            file.unlink(missing_ok=True)
        self._begun.add(file)
        done, showing = _whole_lines(file), Showing(case, pipeline.exports, self.footage, case.views, outputs.reading)
        with file.open("a", encoding="utf-8") as lines:
            for position, video in islice(enumerate(videos), done, None):
                found = Prediction(
                    video=short_value(video.name), label=video.label if labelled else None, problem=video.problem
                )
                if not video.problem:
                    found = worker.call(predict, showing, self.dataset.folder / video.name, found)
                print(found.model_dump_json(exclude_defaults=True), file=lines, flush=True)
                pipeline.progress(self._share[0] + self._share[1] * position / len(videos))
        return file


def evaluation_study(cases: list[Case], accuracy: Accuracy, run: Run, limits: Limits, export: Path | None) -> Study:
    protocols = {case: accuracy.footage.protocol(case) for case in cases}
    supplied = {case: Supplied(sampler=each.sampler, stride=each.stride) for case, each in protocols.items()}
    # Weights that do not fit are a mistake to correct before hours of work. An input that a model cannot take is a row.
    count = replace(
        count_in_rows(limits), ends_command=lambda _, failure: failure.bad_input and failure.status == "error"
    )
    stages = [
        count,
        LATER_CALLS,
        *export_stages(cases, accuracy.footage, export),
        accuracy,
        InRounds(EFFORTS[run.effort], lambda case: case.but(views=(1, 1))),
    ]
    settings = f"{run.effort} {accuracy.digest} {accuracy.dataset.numbers} {accuracy.dataset.indexes}"
    return Study(Plan.alone(cases), stages, run, limits, settings, supplied)
