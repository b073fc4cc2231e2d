"""What real videos cost, step by step: from decoding to the forward pass."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean

from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import MACS, OUTPUT_ERROR
from framecost.reports.data.figures import exact, number, share
from framecost.reports.data.naming import group, model_name, row_name, with_names
from framecost.reports.data.words import sentences
from framecost.reports.formats.document import MISSING, Block, Columns, Image, Plot, Report, Table, table_of
from framecost.reports.formats.plots import is_narrow, make_room, nth_colour, plot_text
from framecost.reports.sections import provenance
from framecost.reports.sections.page import page

# The title of each step in processing a video. A record's `stages_ms` has their times, under the same keys.
_STEP_TITLES = {
    "decode": "Decode",
    "resize": "Resize and crop",
    "flow": "Optical flow",
    "transfer": "Transfer",
    "forward": "Forward",
}
_METHOD = (
    "The stages run one after another, a view at a time, in one process with a warm model. A stage's time is its "
    "median over the passes. Decoding covers opening the file, listing its frames, decoding and conversion to RGB; "
    "after the first pass the file is in the system's cache. Transfer covers the conversion of bytes to floats, "
    "which on the CPU is all of it. The real-time factor is the video's length over its processing time, so above 1 "
    "is faster than playing."
)
# The plot has a bar for each of the first so many videos, labelled with so many characters from the end of its name.
_MOST_BARS = 20
_LONGEST_NAME = 32


def _timed(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.stages_ms]


def _video_name(record: Record) -> str:
    """A row's name: its video, and its runtime unless that is torch."""
    name = record.video or model_name(record)
    return name if record.runtime == "torch" else f"{name}, {record.runtime}"


def _mean_ms_by_step(timed: Sequence[Record]) -> dict[str, float]:
    """The mean time of each step, over the videos."""
    steps = dict.fromkeys(step for record in timed for step in record.stages_ms)
    return {step: fmean(record.stages_ms[step] for record in timed if step in record.stages_ms) for step in steps}


def _gmacs_per_video(record: Record, step: str) -> str:
    """The GMACs of one step, or of the "total", for all the views of a video. Steps such as decoding have no count."""
    macs_by_step = {"forward": record.macs, "flow": record.flow_macs}
    # Only a network for optical flow has `flow_macs`. If the model itself could not be counted, the total is unknown.
    if record.macs is not None:
        macs_by_step["total"] = record.macs if record.flow_macs is None else record.macs + record.flow_macs
    macs = macs_by_step.get(step)
    if macs is None:
        return MISSING
    gmacs = macs * cells.views_per_video(record) / MACS.unit
    return str(figures.Figure(gmacs, digits=MACS.digits, is_lower_bound=MACS.figure(record).is_lower_bound))


def _steps_table(timed: Sequence[Record]) -> Table:
    """A row for each step and one for their total, from the videos of one runtime."""
    # The records differ only in their video, so the first one gives the model and the views.
    first = timed[0]
    views = cells.views_per_video(first)
    mean_ms = _mean_ms_by_step(timed)
    mean_ms["total"] = sum(mean_ms.values())
    columns: Columns[str] = {
        "Stage": lambda step: _STEP_TITLES.get(step, "Total"),
        "Per video (ms)": lambda step: number(mean_ms[step]),
        "Share": lambda step: share(mean_ms[step] / mean_ms["total"]),
        "Per view (ms)": lambda step: number(mean_ms[step] / views),
        "GMACs per video": partial(_gmacs_per_video, first),
    }
    caption = sentences(
        f"{row_name(first)} on {cells.views(first)} views (clips × crops), from {cells.sampler(first)}.",
        "Means over the videos, measured:" if len(timed) > 1 else "Measured:",
        f"{provenance.conditions(timed, name_videos=False)}.",
        "" if first.output_error is None else f"Output error: {OUTPUT_ERROR(first)}.",
    )
    name = "stages" if first.runtime == "torch" else f"stages-{first.runtime}"
    setting = provenance.setting(timed, f"{row_name(first)} on {cells.views(first)} views")
    return table_of(name, list(mean_ms), columns, caption, setting=setting)


def _passes_cell(record: Record) -> str:
    """How many times the video was processed, with the shortest and the longest of those times."""
    passes_ms = record.passes_ms
    if not passes_ms:
        return MISSING
    return f"{len(passes_ms)}: {figures.span((min(passes_ms), max(passes_ms)))}"


def _videos_table(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Video": row_name,
        "Frames": lambda record: exact(record.frame_count),
        "Size": lambda record: f"{record.width} × {record.height}" if record.width else MISSING,
        "Codec": lambda record: exact(record.codec),
        "Read by": lambda record: exact(record.decoded_by),
        "Cost (ms)": lambda record: number(record.video_ms) if record.status == "ok" else record.status,
        "Passes (ms)": _passes_cell,
        "Videos/s": lambda record: number(record.videos_per_s),
        "× real time": lambda record: number(record.real_time_factor),
        "Dominant stage": lambda record: exact(record.dominant_stage),
    }
    return table_of("videos", records, columns)


def _findings_of_one_runtime(records: Sequence[Record]) -> list[str]:
    """Say what a video costs on average, and which step takes the longest."""
    timed = _timed(records)
    if not timed:
        return ["No video gave a result."]
    mean_ms = _mean_ms_by_step(timed)
    total_ms = sum(mean_ms.values())
    cost = f"A video costs {number(total_ms)} ms, which is {number(1000 / total_ms)} videos a second."
    durations_s = [record.duration_s for record in timed if record.duration_s]
    if len(durations_s) == len(timed):
        playing_ms = 1000 * fmean(durations_s)
        cost += f" That is {number(playing_ms / total_ms)} times real time."
    slowest = max(mean_ms, key=lambda step: mean_ms[step])
    slowest_share = share(mean_ms[slowest] / total_ms)
    findings = [cost, f"The stage that dominates is {_STEP_TITLES[slowest].lower()}, with {slowest_share}."]
    if len(records) > 1:
        findings.append(f"{len(timed)} of {len(records)} videos could be read.")
    return findings


def _findings(records: Sequence[Record]) -> list[str]:
    by_runtime = group(records, lambda record: record.runtime)
    if len(by_runtime) == 1:
        return _findings_of_one_runtime(records)
    return [f"On {runtime}: {sentences(*_findings_of_one_runtime(members))}" for runtime, members in by_runtime.items()]


def _draw_steps(timed: Sequence[Record], figure: Figure) -> None:
    """Draw a bar for each video, in which its steps are stacked from left to right."""
    # The figure's height is given in lines of text.
    make_room(figure, 7 + 2 * len(timed), exactly=True)
    axes = figure.subplots()
    starts = [0.0] * len(timed)
    for step in timed[0].stages_ms:
        widths = [record.stages_ms[step] for record in timed]
        colour = nth_colour(list(_STEP_TITLES).index(step))
        axes.barh(range(len(timed)), widths, left=starts, label=_STEP_TITLES[step], color=colour)
        starts = [start + width for start, width in zip(starts, widths, strict=True)]
    # A width of 0 leaves the names on one line.
    wrap_width = 18 if is_narrow(figure) else 0
    names = [plot_text(row_name(record)[-_LONGEST_NAME:], wrap_width) for record in timed]
    axes.set_yticks(range(len(timed)), names)
    axes.invert_yaxis()
    axes.set_xlabel("Time for one video, ms (measured)")
    figure.legend(loc="outside upper center", ncols=3 if is_narrow(figure) else 5)


def video_report(records: Sequence[Record]) -> Report:
    timed = _timed(records)
    steps_tables = [_steps_table(members) for members in group(timed, lambda record: record.runtime).values()]
    videos = with_names(records, _video_name)
    videos_table = _videos_table(videos)
    body: list[Block] = [*steps_tables]
    if timed:
        body.append(Plot("stages", "Time by stage", partial(_draw_steps, _timed(videos)[:_MOST_BARS])))
    body.append(videos_table)
    for record in records:
        if record.contact_sheet:
            body.append(Image(record.contact_sheet, f"The frames sampled from {record.video}, with their indices"))
    body += provenance.closing_sections(
        videos, [_METHOD, provenance.counting_method(records), *provenance.flow_method(records)]
    )
    main = steps_tables[0] if steps_tables else videos_table
    return page("What a video costs", timed or records, _findings(records), body, main)
