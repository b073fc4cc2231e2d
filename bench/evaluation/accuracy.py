"""The stage that shows a data set to each case, saving every video's answers as it goes, and then scores them."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path

from framecost.bench.evaluation.classes import Matching, match_classes
from framecost.bench.evaluation.dataset import Dataset
from framecost.bench.evaluation.predicting import Prediction, outputs_of, predict
from framecost.bench.planning.fingerprint import key_of, video_digest
from framecost.bench.planning.plan import Plan
from framecost.bench.records.case import Case
from framecost.bench.records.measurements import Evaluated, Evaluation, Measurement, Outcome, Supplied
from framecost.bench.records.privacy import short_value
from framecost.bench.records.record import Run
from framecost.bench.records.statistics import share_interval
from framecost.bench.runs.exporting import export_stages
from framecost.bench.runs.pipeline import Pipeline, Stage, Study
from framecost.bench.runs.stages import LATER_CALLS, InRounds, count_in_rows
from framecost.bench.runs.untimed import refusal
from framecost.bench.timing.effort import EFFORTS
from framecost.bench.workers.worker import CaseFailure, Limits, Worker
from framecost.bench.workload.footage import Footage, has_own_preprocessing
from framecost.models.registry import lookup

PREDICTIONS = "predictions"
_MOST_BAD_FILES = 100
_RANDOM = "Its weights are random, so its accuracy is chance. Give --weights."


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


def scored(
    predictions: Iterable[Prediction], plain: Iterable[Prediction] | None, matching: Matching
) -> tuple[Evaluation, int]:
    """The shares, and how many videos were shorter than a clip. `plain` are plain torch's answers, in step."""
    hits, trials, bad_files = Counter[str](), Counter[str](), dict[str, str]()
    skipped = clips = short = 0
    for own, reference in zip_longest(predictions, plain or ()):
        if own.problem:
            skipped += 1
            bad_files |= {own.video: own.problem} if skipped <= _MOST_BAD_FILES else {}
            continue
        clips, short = clips + 1, short + own.is_short
        found = {"agreement": own.top[0] == reference.top[0]} if reference and reference.top else {}
        if own.label is not None:
            truth = matching.outputs[own.label]
            found |= {"top1": own.top[0] == truth, "top5": truth in own.top}
            found |= {f"top1_{name}": getattr(own, name) == truth for name in ("reversed", "shuffled", "one_frame")}
        hits.update(found)
        trials.update(found.keys())
    evaluation = Evaluation(
        clips=clips,
        intervals={name: share_interval(hits[name], count) for name, count in trials.items()},
        matched_by=matching.how,
        skipped=skipped,
        bad_files=bad_files,
    )
    return evaluation.but(**{name: hits[name] / count for name, count in trials.items()}), short


@dataclass
class Accuracy(Stage):
    dataset: Dataset
    footage: Footage
    name, title = "accuracy", "Evaluating"

    @cached_property
    def digest(self) -> str:
        """Of all that decides the answers, but for the case."""
        digest = hashlib.sha256(
            repr((self.footage.sampler, self.footage.mean, self.footage.deviation, self.dataset.classes)).encode()
        )
        for video in self.dataset.videos:
            digest.update(ascii((video, video.problem or video_digest(str(self.dataset.folder / video.name)))).encode())
        return digest.hexdigest()[:16]

    def run(self, pipeline: Pipeline, cases: list[Case]) -> None:
        pipeline.pool.end_workers()
        self._pipeline, self._begun = pipeline, set[Path]()
        # Plain torch first, since the others' agreement needs its answers.
        for done, case in enumerate(sorted(cases, key=lambda case: case != plain_torch(case))):
            self._share = (done / len(cases), 1 / len(cases))
            try:
                measured: Measurement = self._evaluated(case)
            except CaseFailure as failure:
                if failure.bad_input and len(pipeline.rows) == 1:
                    raise refusal(case, failure) from None
                measured = failure.outcome()
            pipeline.add({case: [measured]})

    def _evaluated(self, case: Case) -> Measurement:
        entry, reference = lookup(case.model), plain_torch(case)
        with Worker(case.threads, self._pipeline.study.limits, case.device) as worker:
            matching = match_classes(self.dataset, *worker.call(outputs_of, case, self._pipeline.exports), case.model)
            file = self._predictions(case, worker, labelled=True)
        plain = None
        if not entry.is_graph:
            with Worker(case.threads, self._pipeline.study.limits, case.device) as worker:
                plain = _saved(
                    self._predictions(reference, worker, labelled=reference in self._pipeline.study.plan.baselines)
                )
        evaluation, short = scored(_saved(file), plain, matching)
        if not evaluation.clips:
            name, cause = next(iter(evaluation.bad_files.items()))
            return Outcome(status="error", error=f"No video could be read. {name}: {cause}")
        is_random = not case.weights and entry.origin != "user" and matching.how
        doubt = _RANDOM if is_random else matching.doubt
        return Evaluated(
            evaluation=evaluation.but(
                preprocessing=self._preprocessing(case), predictions=f"{PREDICTIONS}/{file.name}"
            ),
            doubts={"accuracy": doubt} if doubt else {},
            notes=[f"{short:,} videos are shorter than a clip, so their last frame is repeated."] if short else [],
        )

    def _preprocessing(self, case: Case) -> str:
        if has_own_preprocessing(case):
            return "the model's own processor"
        mean, deviation = (
            ", ".join(f"{value:g}" for value in each) for each in (self.footage.mean, self.footage.deviation)
        )
        return f"a bilinear resize of the shorter side, and RGB from 0 to 1 less {mean}, over {deviation}"

    def _predictions(self, case: Case, worker: Worker, *, labelled: bool) -> Path:
        """The file of a case's answers, with those that it lacked. Only `labelled` videos are shown in other orders."""
        assert isinstance(case, ViewedCase)
        pipeline, videos = self._pipeline, self.dataset.videos
        alike = [row for each, row in pipeline.rows.items() if plain_torch(each) == plain_torch(case)]
        row = pipeline.rows.get(case) or alike[0]
        sources = row.sources, row.model_digest
        file = Path(
            pipeline.journal.folder or pipeline.exports,
            PREDICTIONS,
            f"{key_of(case, None, [self.digest, labelled, sources])}.jsonl",
        )
        if pipeline.work.starts_afresh and file not in self._begun:
            file.unlink(missing_ok=True)
        self._begun.add(file)
        done = _whole_lines(file)
        with file.open("a", encoding="utf-8") as lines:
            for position, video in islice(enumerate(videos), done, None):
                found = Prediction(
                    video=short_value(video.name), label=video.label if labelled else None, problem=video.problem
                )
                if not video.problem:
                    found = worker.call(
                        predict,
                        case,
                        pipeline.exports,
                        self.footage,
                        case.views,
                        self.dataset.folder / video.name,
                        found,
                    )
                print(found.model_dump_json(exclude_defaults=True), file=lines, flush=True)
                pipeline.progress(self._share[0] + self._share[1] * position / len(videos))
        return file


def evaluation_study(cases: list[Case], accuracy: Accuracy, run: Run, limits: Limits, export: Path | None) -> Study:
    sampler = accuracy.footage.sampler
    supplied = Supplied(sampler=sampler.kind, stride=sampler.stride if sampler.kind == "dense" else None)
    # Weights that do not fit are a mistake to correct before hours of work. An input that a model cannot take is a row.
    count = replace(count_in_rows(limits), refuses=lambda _, failure: failure.bad_input and failure.status == "error")
    stages = [
        count,
        LATER_CALLS,
        *export_stages(cases, accuracy.footage, export),
        accuracy,
        InRounds(EFFORTS[run.effort], lambda case: case.but(views=(1, 1))),
    ]
    return Study(
        Plan.alone(cases), stages, run, limits, [f"{run.effort} {accuracy.digest}"], dict.fromkeys(cases, supplied)
    )
