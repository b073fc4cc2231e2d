"""What real videos cost, stage by stage."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

import pandas as pd
from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import exact, number, share
from framecost.reports.data.figures import MACS
from framecost.reports.data.grouping import group
from framecost.reports.formats.document import Block, Image, Plot, Report, Table, table_of
from framecost.reports.formats.plots import is_narrow, make_room, plain, style
from framecost.reports.sections import method, provenance
from framecost.reports.sections.page import page

STAGES = {
    "decode": "Decode",
    "resize": "Resize and crop",
    "flow": "Optical flow",
    "transfer": "Transfer",
    "forward": "Forward",
}
METHOD = (
    "The stages run one after another, a view at a time, in one process with a warm model. A stage's time is its "
    "median over the passes. Decoding covers opening the file, listing its frames, decoding and conversion to RGB; "
    "after the first pass the file is in the system's cache. Transfer covers the conversion of bytes to floats, "
    "which on the CPU is all of it. The real-time factor is the video's length over its processing time, so above 1 "
    "is faster than playing."
)
_MOST_BARS = 20


def _done(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.stages_ms]


def _name(record: Record) -> str:
    return (record.video or cells.name(record)) + ("" if record.runtime == "torch" else f", {record.runtime}")


def _views(record: Record) -> int:
    return math.prod(record.views or (1, 1))


def _means(done: Sequence[Record]) -> dict[str, float]:
    return dict(pd.DataFrame(record.stages_ms for record in done).mean())


def _stages(done: Sequence[Record]) -> Table:
    means, first = _means(done), done[0]
    total, views = sum(means.values()), _views(first)
    macs = {"forward": first.macs, "flow": first.flow_macs}
    rows = [(STAGES[stage], ms, macs.get(stage)) for stage, ms in means.items()]
    rows.append(("Total", total, (first.macs or 0) + (first.flow_macs or 0)))
    bound = MACS.figure(first).bound()
    texts = [
        [
            name,
            number(ms),
            share(ms / total),
            number(ms / views),
            bound + number(count and count * views, 1e9, digits=4),
        ]
        for name, ms, count in rows
    ]
    sampler = f"dense clips at stride {first.stride}" if first.sampler == "dense" else "segments"
    caption = (
        f"{cells.label(first)} on {cells.views(first.views)} views (clips × crops), from {sampler}. "
        f"{'Means over the videos, measured' if len(done) > 1 else 'Measured'}: "
        f"{provenance.conditions(done, name_videos=False)}."
    )
    caption += "" if first.output_error is None else f" Output error: {cells.output_error(first)}."
    return Table(
        "stages" if first.runtime == "torch" else f"stages-{first.runtime}",
        ["Stage", "Per video (ms)", "Share", "Per view (ms)", "GMACs per video"],
        texts,
        caption,
    )


def _files(records: Sequence[Record]) -> Table:
    columns: dict[str, Callable[[Record], str]] = {
        "Video": _name,
        "Frames": lambda r: exact(r.frame_count),
        "Size": lambda r: f"{r.width} × {r.height}" if r.width else cells.MISSING,
        "Codec": lambda r: exact(r.codec),
        "Read by": lambda r: exact(r.decoded_by),
        "Cost (ms)": lambda r: number(r.video_ms) if r.status == "ok" else r.status,
        "Passes (ms)": lambda r: (
            f"{len(r.passes_ms)}: {cells.span((min(r.passes_ms), max(r.passes_ms)))}" if r.passes_ms else cells.MISSING
        ),
        "Videos/s": lambda r: number(r.videos_per_s),
        "× real time": lambda r: number(r.real_time_factor),
        "Dominant stage": lambda r: exact(r.dominant_stage),
    }
    return table_of("videos", records, columns)


def _tables(records: Sequence[Record]) -> list[Table]:
    done = _done(records)
    return [*map(_stages, group(done, lambda record: record.runtime).values()), _files(records)]


def _findings(records: Sequence[Record]) -> list[str]:
    if len(runtimes := group(records, lambda record: record.runtime)) > 1:
        return [f"On {runtime}: {' '.join(_findings(own))}" for runtime, own in runtimes.items()]
    done = _done(records)
    if not done:
        return ["No video could be read."]
    means = _means(done)
    total, dominant = sum(means.values()), max(means, key=means.__getitem__)
    cost = f"{number(total)} ms"
    found = [f"A video costs {cost}, which is {number(1000 / total)} videos a second."]
    if all(record.duration_s for record in done):
        playing_ms = 1000 * fmean(record.duration_s or 0 for record in done)
        found[0] += f" That is {number(playing_ms / total)} times real time."
    found.append(f"The stage that dominates is {STAGES[dominant].lower()}, with {share(means[dominant] / total)}.")
    return found + ([f"{len(done)} of {len(records)} videos could be read."] if len(records) > 1 else [])


def _plot(done: Sequence[Record]) -> list[Plot]:
    shown = done[:_MOST_BARS]

    def draw(figure: Figure) -> None:
        make_room(figure, 7 + 2 * len(shown), exactly=True)
        axes, left = figure.subplots(), [0.0] * len(shown)
        for stage in shown[0].stages_ms:
            widths = [record.stages_ms[stage] for record in shown]
            colour = style(list(STAGES).index(stage))["color"]
            axes.barh(range(len(shown)), widths, left=left, label=STAGES[stage], color=colour)
            left = [start + width for start, width in zip(left, widths, strict=True)]
        axes.set_yticks(
            range(len(shown)), [plain(_name(record)[-32:], 18 if is_narrow(figure) else 0) for record in shown]
        )
        axes.invert_yaxis()
        axes.set_xlabel("Time for one video, ms (measured)")
        figure.legend(loc="outside upper center", ncols=3 if is_narrow(figure) else 5)

    return [Plot("stages", "Time by stage", draw)] if shown else []


def video_report(records: Sequence[Record]) -> Report:
    *stages, files = _tables(records)
    sheets: list[Block] = [
        Image(record.contact_sheet, f"The frames sampled from {record.video}, with their indices")
        for record in records
        if record.contact_sheet
    ]
    steps = [METHOD, provenance.counting(records), *method.flow(records)]
    body = [*stages, *_plot(_done(records)), files, *sheets, *provenance.closing(records, steps, _name)]
    return page("What a video costs", _findings(records), body, [*stages, files][0])
