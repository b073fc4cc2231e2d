"""What each model's cost buys on labelled videos."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import number
from framecost.reports.data.figures import LATENCY
from framecost.reports.data.grouping import Axes, group
from framecost.reports.formats.document import MISSING, Block, Heading, Report, Table, table_of
from framecost.reports.sections import method, provenance
from framecost.reports.sections.accuracy import Scored, accuracy_plots, front_findings, video_ms
from framecost.reports.sections.page import failures, page

_SHARES = {"top1": "Top-1", "top5": "Top-5", "agreement": "Agreement"}
_ORDERS = {"top1": "In order", "top1_reversed": "Reversed", "top1_shuffled": "Shuffled", "top1_one_frame": "One frame"}
METHOD = (
    "A video's answer is the class with the highest mean probability over its views. Intervals are Wilson's, at 95%, "
    "over the videos. Agreement is the share of videos that get the answer of plain float32 torch on the same views. "
    "A shuffle is drawn once for each video, and the one frame is the middle one of each clip, repeated."
)
_CALIBRATION = "A video that int8 was calibrated on is scored by a second int8 model, which was calibrated on others."
Name = Callable[[Record], str]


def _namer(records: Sequence[Record]) -> Name:
    axes, several_views = Axes(records), len({record.views for record in records}) > 1
    return lambda r: axes.name(r, "classes") + (f", {cells.views(r.views)} views" if several_views else "")


def _share(field: str, record: Record, *, bare: bool = False) -> str:
    share = getattr(record.evaluation, field, None)
    if record.evaluation is None or share is None:
        cause = record.status if record.status != "ok" else cells.WITHHELD if "accuracy" in record.doubts else MISSING
        return "" if bare else cause if field == "top1" else MISSING
    if bare:
        return f"{100 * share:.6g}"
    if field == "agreement" and (record.runtime, record.optimize, record.dtype) == ("torch", "none", "float32"):
        return "reference"
    low, high = record.evaluation.intervals[field]
    return f"{100 * share:.1f} ({100 * low:.0f}–{100 * high:.0f})"


def _shares_table(
    name: str, records: Sequence[Record], titles: dict[str, str], more: dict[str, Name], caption: str
) -> Table:
    shown = {f for f in titles if any(getattr(r.evaluation, f, None) is not None for r in records)}
    shown |= {"top1"} if any("accuracy" in record.doubts for record in records) else set()
    # With so few classes it is always all of them.
    shown -= {"top5"} if all(0 < (getattr(r.evaluation, "outputs", None) or 0) <= 5 for r in records) else set()
    known = {field: title for field, title in titles.items() if field in shown}
    tables = [
        table_of(
            name,
            records,
            {"Model": _namer(records)} | {f"{t} (%)": partial(_share, f, bare=bare) for f, t in known.items()} | more,
            caption,
        )
        for bare in (False, True)
    ]
    return replace(tables[0], plain=tables[1])


def _has_current_rules(record: Record) -> bool:
    """Stored results that lack `outputs` scored int8 on its own calibration videos, and left unread videos out."""
    return bool(record.evaluation and record.evaluation.outputs)


def _preparation(records: Sequence[Record]) -> str:
    """How the clips were cut, and how unread videos count."""

    def way(record: Record, prepared: str) -> str:
        # A stored record may not name its sampler there.
        sampler = f"dense clips at stride {record.stride}" if record.sampler == "dense" else "segments"
        return prepared if _has_current_rules(record) else f"{sampler}, and {prepared}"

    ways = group(
        (r for r in records if r.evaluation), lambda r: way(r, r.evaluation.preprocessing if r.evaluation else "")
    )
    said = [
        f"{cells.listed(map(cells.name, members)) + ' got' if len(ways) > 1 else 'The input was'} {how}."
        for how, members in ways.items()
    ]
    unread = max((r.evaluation.skipped for r in records if r.evaluation and _has_current_rules(r)), default=0)
    return " ".join([*said, *([f"{unread:,} unread videos count as wrong."] if unread else [])])


def _tables(records: Sequence[Record]) -> list[Table]:
    costs: dict[str, Name] = {
        "GMACs per video": lambda r: figures.per_video(r, r.views or (1, 1)),
        "ms per video": lambda r: (
            f"{number(video_ms(r))} {LATENCY.figure(r).margin()}".strip() + cells.latency_marks(r)
        ),
    }
    views = " or ".join(dict.fromkeys(cells.views(record.views) for record in records))
    caption = (
        f"Measured on {views} views (clips × crops), with 95% intervals. {_preparation(records)} A video's cost is "
        f"derived: one view's, with any optical flow and without decoding, times the views. "
        f"Conditions: {provenance.conditions(records)}."
    )
    tables = [_shares_table("accuracy", records, _SHARES, costs, caption + cells.legend(records, ratios=False))]
    if labelled := [record for record in records if record.evaluation and record.evaluation.top1 is not None]:
        caption = "Top-1 against the same labels. A model that keeps its accuracy does not use what was taken away."
        named = _shares_table("order", records, _ORDERS, {}, caption)
        rows = [row for record, row in zip(records, named.rows, strict=True) if record in labelled]
        tables.append(replace(named, rows=rows))
    return tables


def _findings(records: Sequence[Record]) -> list[str]:
    done, name = [(record, record.evaluation) for record in records if record.evaluation], _namer(records)
    if not done:
        return ["No model could be evaluated."]
    first = done[0][1]
    found = [
        f"{first.clips:,} videos were evaluated"
        + (f", and {first.skipped:,} could not be read." if first.skipped else ".")
    ]
    for how, members in group((pair for pair in done if pair[1].matched_by), lambda pair: pair[1].matched_by).items():
        found.append(
            f"Classes were matched by {how} for {', '.join(dict.fromkeys(cells.name(r) for r, _ in members))}."
        )
    if scored := [(record, each) for record, each in done if each.top1 is not None]:
        best, each = max(scored, key=lambda p: (p[1].top1, -(video_ms(p[0]) or math.inf)))
        takes = f", for {number(video_ms(best))} ms a video" if best.latency_ms else ""
        found.append(
            f"{'The fastest of the most accurate is ' if len(scored) > 1 else ''}{name(best)}: "
            f"it gets {each.top1:.1%} right{takes}. "
            f"With the frames reversed it gets {each.top1_reversed:.1%}, and "
            f"from one frame {each.top1_one_frame:.1%}."
        )
    return found


def _scored(records: Sequence[Record]) -> tuple[list[Scored], str]:
    """Top-1, or agreement if there are no labels, and its title. A sole model's points are named by their settings."""
    field = (
        "top1" if any(record.evaluation and record.evaluation.top1 is not None for record in records) else "agreement"
    )
    name, sole = _namer(records), f"{cells.name(records[0])}, " if len(set(map(cells.name, records))) == 1 else ""
    scored = [
        Scored(r, name(r).removeprefix(sole), 100 * share, (100 * low, 100 * high))
        for r in records
        if r.evaluation and (share := getattr(r.evaluation, field)) is not None
        for low, high in [r.evaluation.intervals[field]]
    ]
    return scored, f"{_SHARES[field]}, % (measured)"


def evaluation_report(records: Sequence[Record]) -> Report:
    (accuracy, *order), (scored, title) = _tables(records), _scored(records)
    name, done = _namer(records), [(record, record.evaluation) for record in records if record.evaluation]
    document: list[Block] = [accuracy, *accuracy_plots(scored, title)]
    document += [Heading("Does it use the order of the frames?"), *order] if order else []
    if bad_files := {file: cause for _, each in done for file, cause in each.bad_files.items()}:
        more = "The predictions list the others." if any(each.skipped > len(each.bad_files) for _, each in done) else ""
        document += [
            Heading("Videos that could not be read"),
            Table("skipped", ["Video", "Cause"], list(bad_files.items()), more),
        ]
    columns: dict[str, Name] = {
        "Model": name,
        "Weights": lambda r: r.weights or "as built",
        "Output error": cells.output_error,
        "Each video's answers": lambda r: cells.exact(r.evaluation and r.evaluation.predictions),
    }
    document += [Heading("Files"), table_of("files", records, columns)]
    steps = [METHOD, *([_CALIBRATION] if any(r.calibrated_on and _has_current_rules(r) for r in records) else [])]
    steps += [*method.summaries("Counts", "Latency"), *method.flow(records)]
    found = [*failures(records), *_findings(records), *(front_findings(scored) if order else [])]
    screen = replace(
        accuracy,
        caption=f"At {provenance.conditions(records)}. {_preparation(records)}",
        spare=["Top-5 (%)", "GMACs per video"],
    )
    return page("What the cost buys", found, [*document, *provenance.closing(records, steps, name)], accuracy, screen)
