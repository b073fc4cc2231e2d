"""What real videos cost, step by step: from decoding to the forward pass."""

from collections.abc import Sequence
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

STEPS = {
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
    return (record.video or model_name(record)) + ("" if record.runtime == "torch" else f", {record.runtime}")


def _means(done: Sequence[Record]) -> dict[str, float]:
    """The mean time of each step, over the videos."""
    steps = dict.fromkeys(step for record in done for step in record.stages_ms)
    return {step: fmean(r.stages_ms[step] for r in done if step in r.stages_ms) for step in steps}


def _steps_table(done: Sequence[Record]) -> Table:
    means, first = _means(done), done[0]
    total, views = sum(means.values()), cells.views_per_video(first)
    macs = {"forward": first.macs, "flow": first.flow_macs, "total": (first.macs or 0) + (first.flow_macs or 0)}
    means["total"] = total

    def gmacs(step: str) -> str:
        count = macs.get(step)
        bound = MACS.figure(first).is_lower_bound
        return str(figures.Figure(count and count * views / MACS.unit, digits=MACS.digits, is_lower_bound=bound))

    columns: Columns[str] = {
        "Stage": lambda step: STEPS.get(step, "Total"),
        "Per video (ms)": lambda step: number(means[step]),
        "Share": lambda step: share(means[step] / total),
        "Per view (ms)": lambda step: number(means[step] / views),
        "GMACs per video": gmacs,
    }
    caption = sentences(
        f"{row_name(first)} on {cells.views(first)} views (clips × crops), from {cells.sampler(first)}.",
        "Means over the videos, measured:" if len(done) > 1 else "Measured:",
        f"{provenance.conditions(done, name_videos=False)}.",
        "" if first.output_error is None else f"Output error: {OUTPUT_ERROR(first)}.",
    )
    name = "stages" if first.runtime == "torch" else f"stages-{first.runtime}"
    setting = provenance.setting(done, f"{row_name(first)} on {cells.views(first)} views")
    return table_of(name, list(means), columns, caption, setting=setting)


def _files(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Video": row_name,
        "Frames": lambda r: exact(r.frame_count),
        "Size": lambda r: f"{r.width} × {r.height}" if r.width else MISSING,
        "Codec": lambda r: exact(r.codec),
        "Read by": lambda r: exact(r.decoded_by),
        "Cost (ms)": lambda r: number(r.video_ms) if r.status == "ok" else r.status,
        "Passes (ms)": lambda r: (
            f"{len(r.passes_ms)}: {figures.span((min(r.passes_ms), max(r.passes_ms)))}" if r.passes_ms else MISSING
        ),
        "Videos/s": lambda r: number(r.videos_per_s),
        "× real time": lambda r: number(r.real_time_factor),
        "Dominant stage": lambda r: exact(r.dominant_stage),
    }
    return table_of("videos", records, columns)


def _findings(records: Sequence[Record]) -> list[str]:
    if len(runtimes := group(records, lambda record: record.runtime)) > 1:
        return [f"On {runtime}: {' '.join(_findings(own))}" for runtime, own in runtimes.items()]
    done = _done(records)
    if not done:
        return ["No video gave a result."]
    means = _means(done)
    total, dominant = sum(means.values()), max(means, key=means.__getitem__)
    cost = f"{number(total)} ms"
    found = [f"A video costs {cost}, which is {number(1000 / total)} videos a second."]
    if all(record.duration_s for record in done):
        playing_ms = 1000 * fmean(record.duration_s or 0 for record in done)
        found[0] += f" That is {number(playing_ms / total)} times real time."
    found.append(f"The stage that dominates is {STEPS[dominant].lower()}, with {share(means[dominant] / total)}.")
    return found + ([f"{len(done)} of {len(records)} videos could be read."] if len(records) > 1 else [])


def _plot(done: Sequence[Record]) -> list[Plot]:
    shown = done[:_MOST_BARS]

    def draw(figure: Figure) -> None:
        make_room(figure, 7 + 2 * len(shown), exactly=True)
        axes, left = figure.subplots(), [0.0] * len(shown)
        for step in shown[0].stages_ms:
            widths, shade = [record.stages_ms[step] for record in shown], nth_colour(list(STEPS).index(step))
            axes.barh(range(len(shown)), widths, left=left, label=STEPS[step], color=shade)
            left = [start + width for start, width in zip(left, widths, strict=True)]
        names = [plot_text(row_name(record)[-32:], 18 if is_narrow(figure) else 0) for record in shown]
        axes.set_yticks(range(len(shown)), names)
        axes.invert_yaxis()
        axes.set_xlabel("Time for one video, ms (measured)")
        figure.legend(loc="outside upper center", ncols=3 if is_narrow(figure) else 5)

    return [Plot("stages", "Time by stage", draw)] if shown else []


def video_report(records: Sequence[Record]) -> Report:
    steps = [_steps_table(done) for done in group(_done(records), lambda record: record.runtime).values()]
    videos = with_names(records, _name)
    files = _files(videos)
    sheets: list[Block] = [
        Image(record.contact_sheet, f"The frames sampled from {record.video}, with their indices")
        for record in records
        if record.contact_sheet
    ]
    method = [METHOD, provenance.counting_method(records), *provenance.flow_method(records)]
    body = [*steps, *_plot(_done(videos)), files, *sheets, *provenance.closing_sections(videos, method)]
    return page("What a video costs", _done(records) or records, _findings(records), body, [*steps, files][0])
