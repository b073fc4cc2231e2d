"""What each model's cost buys on labelled videos."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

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

_SHARES = {"top1": "Top-1", "top5": "Top-5", "agreement": "Agreement"}
_ORDERS = {"top1": "In order", "top1_reversed": "Reversed", "top1_shuffled": "Shuffled", "top1_one_frame": "One frame"}
METHOD = (
    "A video's answer is the class with the highest mean probability over its views. Intervals are Wilson's, at 95%, "
    "over the videos. Agreement is the share of videos that get the answer of plain float32 torch on the same views. "
    "A shuffle is drawn once for each video, and the one frame is the middle one of each clip, repeated."
)
_CALIBRATION = "A video that int8 was calibrated on is scored by a second int8 model, which was calibrated on others."


def _named(records: Sequence[Record]) -> list[Record]:
    axes, views_differ = Axes(records), len({record.views for record in records}) > 1
    return with_names(
        records, lambda r: axes.name(r, "classes") + (f", {cells.views(r)} views" if views_differ else "")
    )


def _score(field: str, record: Record) -> Figure:
    """A share of the videos, in percent."""
    part = getattr(record.evaluation, field, None)
    if record.evaluation is None or part is None:
        return Figure(None)
    return Figure(part, "score", record.evaluation.intervals[field]).times(100)


def _is_plain_torch(record: Record) -> bool:
    return (record.runtime, record.optimize, record.dtype) == ("torch", "none", "float32")


def _cell(field: str, record: Record) -> str:
    score = _score(field, record)
    if score.value is None and field == "top1":
        return record.status if record.status != "ok" else cells.WITHHELD if "accuracy" in record.doubts else MISSING
    return "reference" if field == "agreement" and _is_plain_torch(record) and score.value is not None else str(score)


def _scores_table(
    name: str, records: Sequence[Record], titles: dict[str, str], more: Columns[Record], caption: str
) -> Table:
    def in_full(field: str, record: Record) -> str:
        return _score(field, record).in_full()

    shown = {field for field in titles if any(_score(field, record).value is not None for record in records)}
    shown |= {"top1"} if any("accuracy" in record.doubts for record in records) else set()
    # With so few classes it is always all of them.
    shown -= {"top5"} if all(0 < (getattr(r.evaluation, "outputs", None) or 0) <= 5 for r in records) else set()

    def columns(write: Callable[[str, Record], str]) -> Columns[Record]:
        scores = {f"{title} (%)": partial(write, field) for field, title in titles.items() if field in shown}
        return {"Model": row_name, **scores, **more}

    return table_of(name, records, columns(_cell), caption, plain=columns(in_full))


def _has_current_rules(record: Record) -> bool:
    """False for stored results that scored int8 on its own calibration videos, and left unread videos out."""
    return bool(record.evaluation and record.evaluation.outputs)


def _preparation(records: Sequence[Record]) -> str:
    """Say how the clips were cut, and how unread videos count."""

    def way(record: Record) -> str:
        prepared = record.evaluation.preprocessing if record.evaluation else ""
        # A stored record may not name its sampler there.
        return prepared if _has_current_rules(record) else f"{cells.sampler(record)}, and {prepared}"

    ways = group((record for record in records if record.evaluation), way)
    said = [
        f"{listed(map(model_name, members)) + ' got' if len(ways) > 1 else 'The input was'} {how}."
        for how, members in ways.items()
    ]
    unread = max((r.evaluation.skipped for r in records if r.evaluation and _has_current_rules(r)), default=0)
    return sentences(*said, f"{unread:,} unread videos count as wrong." if unread else "")


def _accuracy_table(records: Sequence[Record]) -> Table:
    costs: Columns[Record] = {
        "GMACs per video": cells.per_video,
        "ms per video": lambda r: sentences(number(video_ms(r)), LATENCY.figure(r).margin()) + cells.latency_marks(r),
    }
    caption = sentences(
        f"Measured on {distinct(map(cells.views, records))} views (clips × crops), with 95% intervals.",
        _preparation(records),
        "A video's cost is derived: one view's, with any optical flow and without decoding, times the views.",
        f"Conditions: {provenance.conditions(records)}.",
        provenance.mark_notes(records),
    )
    return _scores_table("accuracy", records, _SHARES, costs, caption)


def _best(records: Sequence[Record]) -> list[str]:
    """Name the fastest of the most accurate rows: of the user's own models, if they have an accuracy."""
    scored = [record for record in records if record.evaluation and record.evaluation.top1 is not None]
    own = users_rows(scored) or scored
    if not own:
        return []
    best = max(own, key=lambda record: (_score("top1", record).value, -(video_ms(record) or math.inf)))
    each, takes = best.evaluation, f", for {number(video_ms(best))} ms a video" if best.latency_ms else ""
    assert each
    lead = "Your fastest" if len(own) < len(scored) else "The fastest"
    return [
        f"{f'{lead} of the most accurate is ' if len(own) > 1 else ''}{row_name(best)}: it gets {share(each.top1, 1)} "
        f"right{takes}. With the frames reversed it gets {share(each.top1_reversed, 1)}, and from one frame "
        f"{share(each.top1_one_frame, 1)}."
    ]


def _least_agreement(records: Sequence[Record]) -> list[str]:
    changed = [r for r in records if _score("agreement", r).value is not None and not _is_plain_torch(r)]
    return [
        f"{row_name(record)} gives plain torch's answer for {share(record.evaluation.agreement, 1)} of the videos."
        for record in sorted(changed, key=lambda record: _score("agreement", record).value or 0)[:1]
        if record.evaluation
    ]


def _videos(records: Sequence[Record]) -> list[str]:
    done = [(record, record.evaluation) for record in records if record.evaluation]
    if not done:
        return ["No model could be evaluated."]
    first = done[0][1]
    unread = f", and {first.skipped:,} could not be read" if first.skipped else ""
    found = [f"{first.clips:,} videos were evaluated{unread}."]
    for how, members in group((pair for pair in done if pair[1].matched_by), lambda pair: pair[1].matched_by).items():
        found.append(f"Classes were matched by {how} for {distinct((model_name(r) for r, _ in members), ', ')}.")
    return [sentences(*found)]


def _scored(records: Sequence[Record], field: str) -> list[Scored]:
    """The points of the plots. A sole model's are named by their settings alone."""
    sole = "" if varies(records, "model") else f"{model_name(records[0])}, "
    scores = ((r, _score(field, r)) for r in with_names(records, lambda record: row_name(record).removeprefix(sole)))
    return [Scored(record, score.value, score.interval) for record, score in scores if score.value is not None]


def _files(records: Sequence[Record]) -> list[Block]:
    done = [record.evaluation for record in records if record.evaluation]
    unread = {file: cause for each in done for file, cause in each.bad_files.items()}
    more = "The predictions list the others." if any(each.skipped > len(each.bad_files) for each in done) else ""
    columns: Columns[Record] = {
        "Model": row_name,
        "Weights": lambda r: r.weights or "as built",
        "Output error": OUTPUT_ERROR,
        "Each video's answers": lambda r: exact(r.evaluation and r.evaluation.predictions),
    }
    return [
        *section("Videos that could not be read", Table("skipped", ["Video", "Cause"], list(unread.items()), more)),
        *section("Files", table_of("files", records, columns)),
    ]


def evaluation_report(records: Sequence[Record]) -> Report:
    records = _named(records)
    labelled = [record for record in records if _score("top1", record).value is not None]
    field = "top1" if labelled else "agreement"
    main, scored = _accuracy_table(records), _scored(records, field)
    caption = "Top-1 against the same labels. A model that keeps its accuracy does not use what was taken away."
    steps = [METHOD, *([_CALIBRATION] if any(r.calibrated_on and _has_current_rules(r) for r in records) else [])]
    body = [
        main,
        *accuracy_plots(scored, f"{_SHARES[field]}, % (measured)"),
        *section("Does it use the order of the frames?", _scores_table("order", labelled, _ORDERS, {}, caption)),
        *_files(records),
        *provenance.closing_sections(
            records, [*steps, Method.COUNTS, Method.LATENCY, *provenance.flow_method(records)]
        ),
    ]
    found = [*_best(records), *_least_agreement(records), *_videos(records)]
    found += front_findings(scored) if labelled else []
    screen = replace(main, spare=["Top-5 (%)", "GMACs per video"])
    return page("What the cost buys", records, found, body, main, screen)
