"""What each model's cost buys on labelled videos."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import MISSING, number
from framecost.reports.data.grouping import Axes, group
from framecost.reports.formats.document import Block, Bullets, Heading, Plot, Table, table_of
from framecost.reports.formats.plots import log_axis, plain, style
from framecost.reports.sections import provenance

_SHARES = {"top1": "Top-1", "top5": "Top-5", "agreement": "Agreement"}
_ORDERS = {"top1": "In order", "top1_reversed": "Reversed", "top1_shuffled": "Shuffled", "top1_one_frame": "One frame"}
METHOD = (
    "A video's answer is the class with the highest mean probability over its views. Intervals are Wilson's, at 95%, "
    "over the videos. Agreement is the share of videos that get the answer of plain float32 torch on the same views. "
    "A shuffle is drawn once for each video, and the one frame is the middle one of each clip, repeated."
)
Name = Callable[[Record], str]


def _namer(records: Sequence[Record]) -> Name:
    axes, several_views = Axes(records), len({record.views for record in records}) > 1
    return lambda r: axes.name(r, "classes") + (f", {cells.views(r.views)} views" if several_views else "")


def _share(field: str, record: Record, *, bare: bool = False) -> str:
    share = getattr(record.evaluation, field, None)
    if record.evaluation is None or share is None:
        return "" if bare else record.status if record.status != "ok" and field == "top1" else MISSING
    if bare:
        return f"{100 * share:.6g}"
    if field == "agreement" and (record.runtime, record.optimize, record.dtype) == ("torch", "none", "float32"):
        return "reference"
    low, high = record.evaluation.intervals[field]
    return f"{100 * share:.1f} ({100 * low:.0f}–{100 * high:.0f})" + cells.doubt(record, "accuracy") * (
        field != "agreement"
    )


def _video_ms(record: Record) -> float | None:
    return record.latency_ms and record.with_flow(record.latency_ms) * math.prod(record.views or (1, 1))


def _video_gmacs(record: Record) -> float | None:
    return record.macs and record.macs * math.prod(record.views or (1, 1)) / 1e9


def _shares_table(
    name: str, records: Sequence[Record], titles: dict[str, str], more: dict[str, Name], caption: str
) -> Table:
    known = {
        f: title for f, title in titles.items() if any(getattr(r.evaluation, f, None) is not None for r in records)
    }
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


def _tables(records: Sequence[Record]) -> list[Table]:
    costs: dict[str, Name] = {
        "GMACs per video": lambda r: cells.per_video(r, r.views or (1, 1)),
        "ms per video": lambda r: f"{number(_video_ms(r))} {cells.margin(r)}".strip() + cells.latency_marks(r),
    }
    first = records[0]
    sampler = f"dense clips at stride {first.stride}" if first.sampler == "dense" else "segments"
    views = " or ".join(dict.fromkeys(cells.views(record.views) for record in records))
    caption = (
        f"Measured on {views} views (clips × crops) of {sampler}, with 95% intervals. A video's cost is derived: one "
        f"view's, with any optical flow and without decoding, times the views. "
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
    found = [f"{first.clips:,} videos were evaluated" + (f", and {first.skipped:,} skipped." if first.skipped else ".")]
    for how, members in group((pair for pair in done if pair[1].matched_by), lambda pair: pair[1].matched_by).items():
        found.append(f"Classes were matched by {how} for {', '.join(dict.fromkeys(r.model for r, _ in members))}.")
    if scored := [(record, each) for record, each in done if each.top1 is not None and "accuracy" not in record.doubts]:
        best, each = max(scored, key=lambda pair: (pair[1].top1, -(_video_ms(pair[0]) or 0)))
        found.append(
            f"{'The fastest of the most accurate is ' * (len(scored) > 1)}{name(best)}: "
            f"it gets {each.top1:.1%} right, for "
            f"{number(_video_ms(best))} ms a video. With the frames reversed it gets {each.top1_reversed:.1%}, and "
            f"from one frame {each.top1_one_frame:.1%}."
        )
    return found


def overview(records: Sequence[Record]) -> list[str | Table]:
    return [*_findings(records), *_tables(records)]


def _plot(records: Sequence[Record]) -> list[Plot]:
    has_labels = any(record.evaluation and record.evaluation.top1 is not None for record in records)
    field, axes = "top1" if has_labels else "agreement", Axes(records)
    shown = [record for record in records if getattr(record.evaluation, field, None) is not None and record.latency_ms]
    costs = {"GMACs per video (derived)": _video_gmacs, "Time per video, ms (derived)": _video_ms}
    lines = group(shown, lambda record: axes.name(record, "classes", "frames"))
    clips = list(dict.fromkeys((record.frames, record.views) for record in shown))

    def draw(figure: Figure) -> None:
        """A colour for each model and way to run it, and a marker for each clip and views."""
        figure.set_size_inches(9, 3.8 + 0.22 * max(len(lines), len(clips)))
        panels = figure.subplots(1, 2, sharey=True)
        for panel, (title, cost) in zip(panels, costs.items(), strict=True):
            for index, members in enumerate(lines.values()):
                points = sorted(((x, r) for r in members if (x := cost(r))), key=lambda point: point[0])
                shares, colour = [100 * getattr(r.evaluation, field) for _, r in points], style(index)["color"]
                panel.plot([x for x, _ in points], shares, color=colour, lw=1)
                for (x, record), y in zip(points, shares, strict=True):
                    assert record.evaluation is not None
                    marker = style(clips.index((record.frames, record.views)))["marker"]
                    panel.vlines(
                        x, *(100 * end for end in record.evaluation.intervals[field]), colour, lw=0.6, alpha=0.5
                    )
                    panel.plot(x, y, color=colour, marker=marker, markersize=8, fillstyle="none")
            panel.set(xscale="log", xlabel=title)
            panel.margins(x=0.15, y=0.1)
            log_axis(panel.xaxis, *panel.get_xlim())
            panel.grid(alpha=0.25)
            panel.spines[["top", "right"]].set_visible(False)
        panels[0].set_ylabel(f"{_SHARES[field]}, % (with 95% interval)")
        colours = [Line2D([], [], color=style(n)["color"], label=plain(name)) for n, name in enumerate(lines)]
        look: dict[str, Any] = {"color": "black", "ls": "", "fillstyle": "none"}
        markers = [
            Line2D([], [], marker=style(n)["marker"], label=f"T={frames}, {cells.views(views)} views", **look)
            for n, (frames, views) in enumerate(clips)
        ]
        figure.legend(handles=colours, loc="outside lower left", frameon=False, fontsize=9)
        figure.legend(handles=markers, loc="outside lower right", frameon=False, fontsize=9)

    return [Plot("accuracy-against-cost", f"{_SHARES[field]} against the cost of a video", draw)] if shown else []


def evaluation_report(records: Sequence[Record]) -> list[Block]:
    accuracy, *order = _tables(records)
    name, done = _namer(records), [(record, record.evaluation) for record in records if record.evaluation]
    document: list[Block] = [Heading("What the cost buys", 1), Bullets(_findings(records)), accuracy, *_plot(records)]
    document += [Heading("Does it use the order of the frames?"), *order] if order else []
    if bad_files := {file: cause for _, each in done for file, cause in each.bad_files.items()}:
        more = "The predictions list the others." if any(each.skipped > len(each.bad_files) for _, each in done) else ""
        document += [Heading("Skipped videos"), Table("skipped", ["Video", "Cause"], list(bad_files.items()), more)]
    columns: dict[str, Name] = {
        "Model": name,
        "Weights": lambda r: r.weights or "as built",
        "Output error": cells.output_error,
        "Each video's answers": lambda r: cells.exact(r.evaluation and r.evaluation.predictions),
    }
    document += [Heading("Files"), table_of("files", records, columns)]
    prepared = dict.fromkeys(f"The frames of {r.model} are prepared by {each.preprocessing}." for r, each in done)
    method = [
        METHOD,
        *prepared,
        provenance.COUNTING,
        *provenance.timing_method(records),
        *provenance.flow_method(records),
    ]
    return [*document, *provenance.closing(records, method, name)]
