"""The stage that runs each case on a data set, saves each video's prediction as it goes, and then scores them.

A video's views are the clips that are taken from it and the crops of each clip. A matching says which of the model's
outputs stands for each label. A case's agreement is the share of videos for which it has the same top output as plain
torch. A record stores its accuracies and its agreement as an `Evaluation`, which a stage hands over inside an
`Evaluated`.
"""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from framecost.bench.evaluation.choosing import choose_matching
from framecost.bench.evaluation.class_map import ClassMap, Origin
from framecost.bench.evaluation.classes import (
    Matching,
    Unmatched,
    WrongClassCount,
    by_names_from,
    possible_matchings,
)
from framecost.bench.evaluation.dataset import Dataset
from framecost.bench.evaluation.predicting import Prediction, PredictionSetup, ScoreInfo, predict, score_info_of
from framecost.bench.evaluation.summary import (
    ACCURACY_FIELDS,
    answers_in_halves,
    read_predictions,
    summarised,
    with_accuracies,
)
from framecost.bench.planning.fingerprint import key_of, video_digest
from framecost.bench.planning.plan import Plan
from framecost.bench.records.case import Case
from framecost.bench.records.measurement import Measurement
from framecost.bench.records.measurements import Evaluated, Evaluation, Outcome, Supplied
from framecost.bench.records.privacy import short_value
from framecost.bench.records.record import Record, Run
from framecost.bench.runs.stages import InRounds, refusal
from framecost.bench.runs.study import Pipeline, Stage, Study
from framecost.bench.studies.exporting import export_stages
from framecost.bench.studies.studies import LATER_CALLS, count_with_failed_rows
from framecost.bench.timing.effort import EFFORTS
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker
from framecost.bench.workload.footage import Footage
from framecost.errors import InputError
from framecost.models.registry import lookup

# The subfolder of the results in which each case has a file of predictions, with a line for each video.
PREDICTIONS = "predictions"
# A class map lists class names in the order of a model's outputs. If the user gives one --class-map for several models,
# a model that has class names from these sources keeps its own.
_MODELS_OWN_SOURCES = (Origin.MODEL, Origin.CHECKPOINT)
# A record's `matched_by` says how labels were matched with outputs. It is one of these if those names were used.
_MATCHED_BY_OWN_NAMES = {by_names_from(source) for source in _MODELS_OWN_SOURCES}
# The accuracy is withheld if a larger share of the videos could not be read.
_MOST_UNREAD_SHARE = 0.25


class ViewedCase(Case):
    """A case with its views: how many clips are taken from each video, and how many crops from each clip."""

    views: tuple[int, int] = (1, 1)


def plain_torch(case: Case) -> Case:
    """The same case in eager float32 torch, which is what other runtimes and dtypes are compared with."""
    return case.but(runtime="torch", optimize="none", dtype="float32")


def _trim_and_count_lines(file: Path) -> int:
    """Create the file if need be, remove a partial last line that a killed run has left, and count the lines."""
    file.parent.mkdir(exist_ok=True)
    count = 0
    size = 0
    with file.open("a+b") as opened:
        opened.seek(0)
        for line in opened:
            if line.endswith(b"\n"):
                count += 1
                size += len(line)
        opened.truncate(size)
    return count


@dataclass
class Accuracy(Stage):
    """Evaluates each case on the data set."""

    # Records list the stage by `name`, and the progress bar shows `title`.
    name = "accuracy"
    title = "Evaluating"

    dataset: Dataset
    # How clips are cut from the videos and prepared.
    footage: Footage
    # The user's --class-map, which names the model's outputs. It changes how predictions are scored, and not the
    # predictions. So it is left out of the digests that identify stored results, and another map can score them again.
    class_map: ClassMap | None = None
    # The results folder, which may hold earlier predictions.
    folder: Path | None = None
    # Whether the command evaluates only one model. Only then does `class_map` override a model's own class names.
    has_one_model: bool = True

    @cached_property
    def digest(self) -> str:
        """A digest of all that decides the predictions, other than the case."""
        # `user_protocol` holds the user's settings for sampling and preparing clips.
        digest = hashlib.sha256(repr((self.footage.user_protocol, self.dataset.classes)).encode())
        for video in self.dataset.videos:
            # A video's `problem` says why it cannot be used, such as a missing file.
            contents = video.problem or video_digest(str(self.dataset.folder / video.name))
            digest.update(ascii((video, contents)).encode())
        return digest.hexdigest()[:16]

    def _class_counts(self) -> list[Collection[int]]:
        """List the numbers of classes that the model may have: a set for each source, the most reliable first."""
        if self.class_map:
            return [{len(self.class_map.names)}]
        # An index file is a class map that ships with the data set.
        counts: list[Collection[int]] = [{len(index.names)} for index in self.dataset.index_files]
        numbers = [label for label in self.dataset.labels if isinstance(label, int)]
        if numbers:
            # The labels may count from 1 or from 0.
            return [*counts, {max(numbers), max(numbers) + 1}]
        return [*counts, {len(self.dataset.classes)}]

    def _possible_matchings(self, output_count: int, model_class_maps: Sequence[ClassMap]) -> list[Matching]:
        """List the ways in which the data set's labels may correspond to the model's outputs."""
        has_own_names = any(each.source in _MODELS_OWN_SOURCES for each in model_class_maps)
        class_map = None if has_own_names and not self.has_one_model else self.class_map
        return possible_matchings(self.dataset, output_count, class_map, model_class_maps)

    def _scored(self, evaluation: Evaluation, file: Path, model_class_maps: Sequence[ClassMap]) -> Evaluated:
        """Give the evaluation the accuracies of the predictions in `file`, or the reason why they are withheld."""
        # A stored evaluation may have accuracies from an earlier class map.
        unscored = evaluation.but(
            **dict.fromkeys(ACCURACY_FIELDS),
            intervals={name: ends for name, ends in evaluation.intervals.items() if name not in ACCURACY_FIELDS},
            matched_by=None,
            class_map=None if self.class_map is None else self.class_map.source,
        )
        if not self.dataset.labels:
            return Evaluated(evaluation=unscored)
        try:
            if evaluation.has_random_weights:
                raise Unmatched("Its accuracy is withheld, as its weights are random. Give --weights.")
            # The stored field `clips` counts the videos that were read.
            video_count = evaluation.clips + evaluation.skipped
            if evaluation.skipped > _MOST_UNREAD_SHARE * video_count:
                raise Unmatched(
                    f"Its accuracy is withheld, as {evaluation.skipped:,} of {video_count:,} videos could not "
                    "be read. Replace them, or list only the others with --labels."
                )
            assert evaluation.outputs is not None, "It is stored together with the file of predictions."
            possible = self._possible_matchings(evaluation.outputs, model_class_maps)
            # The choice goes by how often each label got each top output, counted in two halves of the videos.
            matching = choose_matching(possible, answers_in_halves(read_predictions(file)))
        except Unmatched as cause:
            return Evaluated(evaluation=unscored, doubts={"accuracy": str(cause)})
        return Evaluated(evaluation=with_accuracies(unscored, read_predictions(file), matching))

    def rescored(self, record: Record) -> Record:
        """Score a stored record's predictions again, by the class map that is given now."""
        # `predictions` is the path of the record's file of predictions, within the results folder.
        if not (self.class_map and self.folder and record.evaluation and record.evaluation.predictions):
            return record
        if not self.has_one_model and record.evaluation.matched_by in _MATCHED_BY_OWN_NAMES:
            return record
        scored = self._scored(record.evaluation, self.folder / record.evaluation.predictions, model_class_maps=())
        other_doubts = {figure: reason for figure, reason in record.doubts.items() if figure != "accuracy"}
        return record.but(doubts=other_doubts).adding(scored)

    def is_still_good(self, record: Record) -> bool:
        """Whether a stored row can be reused with the class map that is given now, or with none."""
        if not (self.folder and record.evaluation):
            return True
        if not self.class_map:
            return record.evaluation.class_map is None
        # The row will be scored again, which needs its predictions.
        predictions = record.evaluation.predictions
        return predictions is not None and (self.folder / predictions).is_file()

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        # This frees the memory of the earlier stages' workers.
        pipeline.pool.end_workers()
        self._pipeline = pipeline
        # The files of predictions that this run has opened so far.
        self._opened_files = set[Path]()
        # This and `_cases_done` serve only to report progress.
        self._case_count = len(cases)
        # Plain torch goes first, because the other cases' agreement is measured against its predictions.
        for cases_done, case in enumerate(sorted(cases, key=lambda case: case != plain_torch(case))):
            self._cases_done = cases_done
            try:
                measured = self._evaluate(case)
            except CaseFailure as failure:
                # Bad input ends a command that has only this case. Among several cases, it fails one row.
                if failure.bad_input and len(pipeline.rows) == 1:
                    raise refusal(case, failure) from None
                measured = [failure.outcome()]
            pipeline.add({case: measured})

    def _checked_score_info(self, case: Case, worker: Worker) -> ScoreInfo:
        """Find the model's class scores, and refuse labels that cannot fit them, before hours of work are spent.

        The result has the scores' `location` in the output, their number (`classes`), the model's class maps (`names`),
        and whether its weights are random.
        """
        score_info = worker.call(score_info_of, case, self._pipeline.exports, self._class_counts())
        try:
            if self.dataset.labels and not score_info.is_random:
                self._possible_matchings(score_info.classes, score_info.names)
        except Unmatched:
            # The predictions are still worth making: a later --class-map can score them.
            pass
        except WrongClassCount as error:
            remedy = "Correct --classes." if case.classes else "These labels and this model do not belong together."
            raise InputError(f"{case.model}: {error} {remedy}") from None
        except InputError as error:
            raise InputError(f"{case.model}: {error}") from None
        return score_info

    def _evaluate(self, case: Case) -> list[Measurement]:
        limits = self._pipeline.study.limits
        with Worker(case.threads, limits, case.device) as worker:
            score_info = self._checked_score_info(case, worker)
            file = self._complete_predictions(case, score_info, worker, labelled=True)
        plain_predictions: Iterable[Prediction] = ()
        # A model that is an ONNX graph has no plain torch version to agree with.
        if not lookup(case.model).is_graph:
            plain_case = plain_torch(case)
            # If plain torch has a row of its own, its labelled predictions are on disk already and are reused.
            # The plan's `baselines` has a key for every case of the study.
            has_own_row = plain_case in self._pipeline.study.plan.baselines
            with Worker(case.threads, limits, case.device) as worker:
                plain_file = self._complete_predictions(plain_case, score_info, worker, labelled=has_own_row)
            plain_predictions = read_predictions(plain_file)
        # `summary` is the evaluation, or an error if no video could be read. `others` may hold an export's error.
        summary, *others = summarised(read_predictions(file), plain_predictions)
        if not (isinstance(summary, Evaluated) and summary.evaluation):
            return [summary]
        evaluation = summary.evaluation.but(
            preprocessing=self.footage.description(case),
            predictions=f"{PREDICTIONS}/{file.name}",
            outputs=score_info.classes,
            has_random_weights=score_info.is_random,
        )
        scored = self._scored(evaluation, file, score_info.names)
        return [summary, *others, scored, Outcome(notes=list(self.dataset.notes))]

    def _predictions_file(self, case: Case, score_info: ScoreInfo, *, labelled: bool) -> Path:
        """Name the case's file by a digest of all that decides its contents, so that a later run can continue it."""
        rows = self._pipeline.rows
        row = rows.get(case)
        if row is None:
            # A plain torch case may have no row. The row of the same model on another runtime, optimization or dtype
            # serves instead, as it has the same digests of code and model.
            row = next(row for other, row in rows.items() if plain_torch(other) == plain_torch(case))
        # `sources` and `model_digest` are digests of the user's files and model.
        settings = [self.digest, labelled, (row.sources, row.model_digest), score_info.location]
        key = key_of(case, baseline=None, settings=settings)
        results = self._pipeline.journal.folder
        # Without a results folder, the file goes to the command's temporary folder of exports.
        folder = self._pipeline.exports if results is None else results
        return folder / PREDICTIONS / f"{key}.jsonl"

    def _complete_predictions(self, case: Case, score_info: ScoreInfo, worker: Worker, *, labelled: bool) -> Path:
        """Add the missing predictions to the case's file, and return that file.

        A video with a label is also run with its frames reversed, shuffled and frozen. Without `labelled`, the labels
        are left out, which spares those calls.
        """
        assert isinstance(case, ViewedCase)
        pipeline = self._pipeline
        videos = self.dataset.videos
        file = self._predictions_file(case, score_info, labelled=labelled)
        # If the user has asked for everything to be measured again, an earlier run's predictions are dropped.
        if pipeline.starts_afresh and file not in self._opened_files:
            file.unlink(missing_ok=True)
        self._opened_files.add(file)
        videos_done = _trim_and_count_lines(file)
        setup = PredictionSetup(case, pipeline.exports, self.footage, case.views, score_info.location)
        with file.open("a", encoding="utf-8") as lines:
            for position, video in islice(enumerate(videos), videos_done, None):
                label = video.label if labelled else None
                prediction = Prediction(video=short_value(video.name), label=label, problem=video.problem)
                if not video.problem:
                    prediction = worker.call(predict, setup, self.dataset.folder / video.name, prediction)
                print(prediction.model_dump_json(exclude_defaults=True), file=lines, flush=True)
                pipeline.progress((self._cases_done + position / len(videos)) / self._case_count)
        return file


def evaluation_study(cases: list[Case], accuracy: Accuracy, run: Run, limits: Limits, export: Path | None) -> Study:
    """Make the study of `framecost evaluate`. `export` is the folder in which the user wants exported models kept."""
    # Each row also states how its clips' frames were sampled. `Supplied` holds such fields, which are not measured.
    supplied = {}
    for case in cases:
        # A protocol holds the settings by which a model's clips are sampled and prepared.
        protocol = accuracy.footage.protocol(case)
        supplied[case] = Supplied(sampler=protocol.sampler, stride=protocol.stride)
    # A mistake such as weights that do not fit ends the command, so that the user corrects it before hours of work.
    # A case that is merely unsupported, such as an input that the model cannot take, fails only its own row.
    count = replace(
        count_with_failed_rows(limits), ends_command=lambda _, failure: failure.bad_input and failure.status == "error"
    )
    stages = [
        count,
        # This stage checks that a user's model does as much work in later calls as in the one that was counted.
        LATER_CALLS,
        *export_stages(cases, accuracy.footage, export),
        accuracy,
        # This is the timing stage. One clip is timed, so cases that differ only in their views share a timing.
        InRounds(EFFORTS[run.effort], call_of=lambda case: case.but(views=(1, 1))),
    ]
    # A stored row is reused only if it was measured with the same settings. The data set's `numbers` for its class
    # names and its index files are among them, as they decide how predictions are scored.
    settings = f"{run.effort} {accuracy.digest} {accuracy.dataset.numbers} {accuracy.dataset.index_files}"
    # `Plan.alone` gives the cases no baselines.
    return Study(Plan.alone(cases), stages, run, limits, settings, supplied)
