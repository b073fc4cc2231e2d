"""The page of `framecost evaluate`: each model's accuracy on real videos, beside its cost."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import LATENCY, OUTPUT_ERROR
from framecost.reports.data.figures import Figure, exact, number, share
from framecost.reports.data.naming import Axes, group, model_name, row_name, users_rows, varies, with_names
from framecost.reports.data.words import distinct, listed, sentences
from framecost.reports.formats.document import MISSING, Block, Columns, Report, Table, section, table_of
from framecost.reports.sections import provenance
from framecost.reports.sections.accuracy import Scored, accuracy_plots, front_findings, video_ms
from framecost.reports.sections.explanations import Method
from framecost.reports.sections.page import page

# The fields of an evaluation that the main table shows, with their titles. Each is a share of the videos.
_ACCURACY_TITLES = {"top1": "Top-1", "top5": "Top-5", "agreement": "Agreement"}
# The same for the table of top-1 accuracy with the frames reversed, shuffled, or all replaced by one.
_ORDER_TITLES = {
    "top1": "In order",
    "top1_reversed": "Reversed",
    "top1_shuffled": "Shuffled",
    "top1_one_frame": "One frame",
}
_METHOD = (
    "A video's answer is the class with the highest mean probability over its views. Intervals are Wilson's, at 95%, "
    "over the videos. Agreement is the share of videos that get the answer of plain float32 torch on the same views. "
    "A shuffle is drawn once for each video, and the one frame is the middle one of each clip, repeated."
)
_CALIBRATION = "A video that int8 was calibrated on is scored by a second int8 model, which was calibrated on others."


def _with_row_names(records: Sequence[Record]) -> list[Record]:
    """Name each row by the axes that vary, and by its views if the rows differ in those."""
    axes = Axes(records)
    views_differ = len({record.views for record in records}) > 1

    def name(record: Record) -> str:
        text = axes.name(record, "classes")
        return f"{text}, {cells.views(record)} views" if views_differ else text

    return with_names(records, name)


def _score(field: str, record: Record) -> Figure:
    """One field of the record's evaluation, as a percentage of the videos with its interval."""
    if record.evaluation is None:
        return Figure(None)
    fraction = getattr(record.evaluation, field)
    if fraction is None:
        return Figure(None)
    return Figure(fraction, "score", record.evaluation.intervals[field]).times(100)


def _has_score(field: str, record: Record) -> bool:
    return _score(field, record).value is not None


def _is_plain_torch(record: Record) -> bool:
    """Whether the row is the reference that the other rows' answers are compared with for their agreement."""
    return (record.runtime, record.optimize, record.dtype) == ("torch", "none", "float32")


def _score_cell(field: str, record: Record) -> str:
    """A score as a reader sees it. A missing top-1 accuracy is replaced by its cause."""
    if field == "top1" and not _has_score(field, record):
        if record.status != "ok":
            return record.status
        return cells.WITHHELD if "accuracy" in record.doubts else MISSING
    if field == "agreement" and _is_plain_torch(record) and _has_score(field, record):
        return "reference"
    return str(_score(field, record))


def _csv_cell(field: str, record: Record) -> str:
    return _score(field, record).in_full()


def _has_at_most_five_classes(record: Record) -> bool:
    if record.evaluation is None or record.evaluation.outputs is None:
        return False
    return 0 < record.evaluation.outputs <= 5


def _scores_table(
    name: str, records: Sequence[Record], titles: dict[str, str], last_columns: Columns[Record], caption: str
) -> Table:
    """A table with a column for each field in `titles` that some record has, and then `last_columns`."""
    shown = {field for field in titles if any(_has_score(field, record) for record in records)}
    if any("accuracy" in record.doubts for record in records):
        shown.add("top1")
    # With five classes or fewer, top-5 accuracy is always 100%.
    if all(map(_has_at_most_five_classes, records)):
        shown.discard("top5")

    def columns(write: Callable[[str, Record], str]) -> Columns[Record]:
        scores = {f"{title} (%)": partial(write, field) for field, title in titles.items() if field in shown}
        return {"Model": row_name, **scores, **last_columns}

    return table_of(name, records, columns(_score_cell), caption, plain=columns(_csv_cell))


def _has_current_rules(record: Record) -> bool:
    """Whether the record was scored as today's method says.

    Older results scored int8 on the videos that it was calibrated on, and left out the videos that could not be read.
    They can be recognised because they have no `outputs`.
    """
    return bool(record.evaluation and record.evaluation.outputs)


def _preprocessing(record: Record) -> str:
    """Say how an evaluated record's frames were sampled and prepared."""
    assert record.evaluation is not None
    if _has_current_rules(record):
        return record.evaluation.preprocessing
    # In older results, this text may not name the sampler.
    return f"{cells.sampler(record)}, and {record.evaluation.preprocessing}"


def _input_sentences(records: Sequence[Record]) -> str:
    """Say how each model's clips were prepared, and how the videos that could not be read are counted."""
    by_preprocessing = group((record for record in records if record.evaluation), _preprocessing)
    lines = []
    for preprocessing, members in by_preprocessing.items():
        if len(by_preprocessing) > 1:
            lines.append(f"{listed(map(model_name, members))} got {preprocessing}.")
        else:
            lines.append(f"The input was {preprocessing}.")
    unread_counts = [
        record.evaluation.skipped for record in records if record.evaluation and _has_current_rules(record)
    ]
    if any(unread_counts):
        lines.append(f"{max(unread_counts):,} unread videos count as wrong.")
    return sentences(*lines)


def _time_per_video(record: Record) -> str:
    return sentences(number(video_ms(record)), LATENCY.figure(record).margin()) + cells.latency_marks(record)


def _accuracy_table(records: Sequence[Record]) -> Table:
    costs: Columns[Record] = {"GMACs per video": cells.per_video, "ms per video": _time_per_video}
    caption = sentences(
        f"Measured on {distinct(map(cells.views, records))} views (clips × crops), with 95% intervals.",
        _input_sentences(records),
        "A video's cost is derived: one view's, with any optical flow and without decoding, times the views.",
        f"Conditions: {provenance.conditions(records)}.",
        provenance.mark_notes(records),
    )
    return _scores_table("accuracy", records, _ACCURACY_TITLES, costs, caption)


def _accuracy_then_speed(record: Record) -> tuple[float | None, float]:
    """A key that is largest for the fastest of the most accurate rows. A row without a time counts as the slowest."""
    ms = video_ms(record)
    return _score("top1", record).value, -math.inf if ms is None else -ms


def _best_row_finding(records: Sequence[Record]) -> list[str]:
    """Name the fastest of the most accurate rows. If the user's own models have an accuracy, only those compete."""
    scored = [record for record in records if _has_score("top1", record)]
    if not scored:
        return []
    candidates = users_rows(scored) or scored
    best = max(candidates, key=_accuracy_then_speed)
    evaluation = best.evaluation
    assert evaluation is not None
    subject = row_name(best)
    if len(candidates) > 1:
        fastest = "Your fastest" if len(candidates) < len(scored) else "The fastest"
        subject = f"{fastest} of the most accurate is {subject}"
    cost = f", for {number(video_ms(best))} ms a video" if best.latency_ms else ""
    return [
        f"{subject}: it gets {share(evaluation.top1, 1)} right{cost}. With the frames reversed it gets "
        f"{share(evaluation.top1_reversed, 1)}, and from one frame {share(evaluation.top1_one_frame, 1)}."
    ]


def _least_agreement_finding(records: Sequence[Record]) -> list[str]:
    """Name the row whose answers agree least often with those of plain float32 torch."""
    agreements = []
    for record in records:
        if record.evaluation and record.evaluation.agreement is not None and not _is_plain_torch(record):
            agreements.append((row_name(record), record.evaluation.agreement))
    if not agreements:
        return []
    name, agreement = min(agreements, key=itemgetter(1))
    return [f"{name} gives plain torch's answer for {share(agreement, 1)} of the videos."]


def _videos_finding(records: Sequence[Record]) -> list[str]:
    """Say how many videos were evaluated, and how their classes were matched to each model's outputs."""
    evaluations = [record.evaluation for record in records if record.evaluation]
    if not evaluations:
        return ["No model could be evaluated."]
    first = evaluations[0]
    unread = f", and {first.skipped:,} could not be read" if first.skipped else ""
    lines = [f"{first.clips:,} videos were evaluated{unread}."]
    models_by_matching = defaultdict(list)
    for record in records:
        if record.evaluation and record.evaluation.matched_by:
            models_by_matching[record.evaluation.matched_by].append(model_name(record))
    for matching, models in models_by_matching.items():
        lines.append(f"Classes were matched by {matching} for {distinct(models, ', ')}.")
    return [sentences(*lines)]


def _plot_points(records: Sequence[Record], field: str) -> list[Scored]:
    """The rows that have this score. If all are of one model, they are named by their settings alone."""
    common_prefix = "" if varies(records, "model") else f"{model_name(records[0])}, "
    points = []
    for record in with_names(records, lambda record: row_name(record).removeprefix(common_prefix)):
        score = _score(field, record)
        if score.value is not None:
            points.append(Scored(record, score.value, score.interval))
    return points


def _files_sections(records: Sequence[Record]) -> list[Block]:
    """List the videos that could not be read, and each row's files of weights and of predictions."""
    evaluations = [record.evaluation for record in records if record.evaluation]
    causes_by_video: dict[str, str] = {}
    for evaluation in evaluations:
        causes_by_video |= evaluation.bad_files
    # A record names only the first few of the videos that could not be read.
    is_partial = any(evaluation.skipped > len(evaluation.bad_files) for evaluation in evaluations)
    caption = "The predictions list the others." if is_partial else ""
    unread = Table("skipped", ["Video", "Cause"], list(causes_by_video.items()), caption)
    columns: Columns[Record] = {
        "Model": row_name,
        "Weights": lambda record: record.weights or "as built",
        "Output error": OUTPUT_ERROR,
        "Each video's answers": lambda record: exact(record.evaluation.predictions) if record.evaluation else MISSING,
    }
    return [
        *section("Videos that could not be read", unread),
        *section("Files", table_of("files", records, columns)),
    ]


def _method(records: Sequence[Record]) -> list[str]:
    paragraphs = [_METHOD]
    if any(record.calibrated_on and _has_current_rules(record) for record in records):
        paragraphs.append(_CALIBRATION)
    return [*paragraphs, Method.COUNTS, Method.LATENCY, *provenance.flow_method(records)]


def evaluation_report(records: Sequence[Record]) -> Report:
    records = _with_row_names(records)
    with_accuracy = [record for record in records if _has_score("top1", record)]
    # Videos without labels give no accuracy, and the plots then show the agreement with plain torch.
    plotted_field = "top1" if with_accuracy else "agreement"
    points = _plot_points(records, plotted_field)
    main = _accuracy_table(records)
    order_caption = "Top-1 against the same labels. A model that keeps its accuracy does not use what was taken away."
    order_table = _scores_table("order", with_accuracy, _ORDER_TITLES, {}, order_caption)
    body = [
        main,
        *accuracy_plots(points, f"{_ACCURACY_TITLES[plotted_field]}, % (measured)"),
        *section("Does it use the order of the frames?", order_table),
        *_files_sections(records),
        *provenance.closing_sections(records, _method(records)),
    ]
    findings = [*_best_row_finding(records), *_least_agreement_finding(records), *_videos_finding(records)]
    if with_accuracy:
        findings += front_findings(points)
    # A narrow terminal leaves out the `spare` columns first.
    screen = replace(main, spare=["Top-5 (%)", "GMACs per video"])
    return page("What the cost buys", records, findings, body, main, screen)
