"""Read a case's saved predictions, and sum them up as accuracies and as agreement with plain torch.

A prediction is a model's answer for one video. Its `top` lists the five highest-ranked outputs, and its `problem` says
why the video could not be read. An `Evaluation` holds a record's accuracies. It is handed to the record inside an
`Evaluated`, an export's error inside an `Exported`, and a failure inside an `Outcome`. A label here is a video's true
class, and not a row's name.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path

from framecost.bench.evaluation.classes import Label, Matching
from framecost.bench.evaluation.predicting import Prediction
from framecost.bench.records.measurement import Measurement
from framecost.bench.records.measurements import Evaluated, Evaluation, Exported, Outcome
from framecost.bench.records.statistics import share_interval

# A record counts all unreadable videos, and names this many of them.
_MOST_BAD_FILES = 100
# The fields of a prediction that hold its top output with the frames reversed, shuffled, or all replaced by one frame.
_REARRANGEMENTS = ("reversed", "shuffled", "one_frame")
# The fields of an evaluation that need labels.
ACCURACY_FIELDS = ("top1", "top5", *(f"top1_{rearrangement}" for rearrangement in _REARRANGEMENTS))


def read_predictions(file: Path) -> Iterator[Prediction]:
    with file.open("rb") as lines:
        yield from map(Prediction.model_validate_json, lines)


def _with_shares(evaluation: Evaluation, hits: Counter[str], trials: Counter[str]) -> Evaluation:
    """Set each field that `trials` names to its hits divided by its trials, and add that share's interval."""
    shares = {name: hits[name] / count for name, count in trials.items()}
    intervals = {name: share_interval(hits[name], count) for name, count in trials.items()}
    return evaluation.but(**shares, intervals=evaluation.intervals | intervals)


def summarised(predictions: Iterable[Prediction], plain_predictions: Iterable[Prediction]) -> list[Measurement]:
    """Sum up all that needs no labels. The first measurement is the evaluation, or the error if no video was read.

    `plain_predictions` are those of eager float32 torch for the same videos, or empty if torch cannot run the model.
    The agreement is the share of videos for which both have the same top output.
    """
    hits = Counter[str]()
    trials = Counter[str]()
    bad_files: dict[str, str] = {}
    skipped = 0
    read = 0
    short = 0
    output_errors = []
    for prediction, plain in zip_longest(predictions, plain_predictions):
        if prediction.problem:
            skipped += 1
            if skipped <= _MOST_BAD_FILES:
                bad_files[prediction.video] = prediction.problem
            continue
        read += 1
        # A short video has fewer frames than a clip spans.
        short += prediction.is_short
        # An export in a lower precision has an `output_error`: how far its output is from that of plain torch.
        if prediction.output_error is not None:
            output_errors.append(prediction.output_error)
        if plain and plain.top:
            hits["agreement"] += prediction.top[0] == plain.top[0]
            trials["agreement"] += 1
    if not read:
        name, cause = next(iter(bad_files.items()))
        return [Outcome(status="error", error=f"No video could be read. {name}: {cause}")]
    # The stored field `clips` counts the videos that were read.
    evaluation = _with_shares(Evaluation(clips=read, skipped=skipped, bad_files=bad_files), hits, trials)
    notes = [f"{short:,} videos are shorter than a clip, so their last frame is repeated."] if short else []
    measurements: list[Measurement] = [Evaluated(evaluation=evaluation, notes=notes)]
    if output_errors:
        measurements.append(Exported(output_error=max(output_errors)))
    return measurements


def answers_in_halves(predictions: Iterable[Prediction]) -> list[Counter[tuple[Label, int]]]:
    """Deal each label's videos alternately into two halves, and count the pairs of label and top-1 output in each."""
    halves = [Counter[tuple[Label, int]](), Counter[tuple[Label, int]]()]
    videos_seen = Counter[Label]()
    for prediction in predictions:
        label = prediction.label
        if label is not None and prediction.top:
            half = halves[videos_seen[label] % 2]
            half[label, prediction.top[0]] += 1
            videos_seen[label] += 1
    return halves


def with_accuracies(evaluation: Evaluation, predictions: Iterable[Prediction], matching: Matching) -> Evaluation:
    """Add the accuracies. A video that could not be read counts as wrong, so that skipping never raises a figure.

    `matching` gives each label the index of the model's output that stands for it. Its `how` says by what rule, such as
    "sorted order".
    """
    hits = Counter[str]()
    trials = Counter[str]()
    for prediction in predictions:
        if prediction.label is None:
            continue
        right_output = matching.outputs[prediction.label]
        hits["top1"] += prediction.top[:1] == [right_output]
        hits["top5"] += right_output in prediction.top
        for rearrangement in _REARRANGEMENTS:
            hits[f"top1_{rearrangement}"] += getattr(prediction, rearrangement) == right_output
        trials.update(ACCURACY_FIELDS)
    return _with_shares(evaluation.but(matched_by=matching.how), hits, trials)
