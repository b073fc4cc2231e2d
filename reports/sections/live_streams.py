"""The table and the findings of live streams, each timed alone, one frame at a time.

A model streams either by carrying a state from frame to frame, or by recomputing a window of the latest frames.
Only a stream's record has `p99_ms`, the 99th percentile of its frames' times.
"""

import math
from collections.abc import Sequence

from framecost.bench.records.record import Record
from framecost.bench.records.streams import keeps_up
from framecost.reports.data.cells import LATENCY, METRICS, columns_of
from framecost.reports.data.figures import exact, fixed, number
from framecost.reports.data.naming import Axes, group, model_name, row_name
from framecost.reports.data.words import distinct, listed, sentences
from framecost.reports.formats.document import MISSING, Columns, Table, table_of
from framecost.reports.sections import provenance

# With fewer frames than this, the 99th percentile is about the time of the slowest frame.
_FRAMES_FOR_P99 = 100
STREAM_METHOD = (
    "In a stream, a call takes one frame, 1280 × 720 or from --video, to an answer: "
    "resizing, transfer, any optical flow, and the model. Decoding is no part of that time. "
    "Macs are for that one step. With --fps, frames arrive on the clock, a model that falls behind skips to the "
    "newest, and p99 runs from a frame's arrival. A frame misses if it is skipped or is answered after the next "
    "arrives, and a model keeps up if at most 1% miss. Look-ahead is derived: a window's answer is about its middle. "
    "A count of streams that includes decoding is of the exported script on the video, or of torch with the "
    "script's decoder. Those skip no frame."
)


def _keeps_up(record: Record) -> bool:
    """Whether the stream missed few enough frames. Without a set frame rate, no frame can be missed."""
    if record.frames_missed is None or record.frames_arrived is None:
        return True
    return keeps_up(record.frames_missed, record.frames_arrived)


def _p99_cell(record: Record) -> str:
    """The 99th percentile, with the number of frames if they are too few to give one."""
    frames = len(record.samples_ms)
    return number(record.p99_ms) + (f" ({frames} frames)" if 0 < frames < _FRAMES_FOR_P99 else "")


def _look_ahead_cell(record: Record) -> str:
    """The later frames that the model must wait for before it answers about a frame, and the time that they take."""
    frames = record.look_ahead_frames
    if frames is None:
        return MISSING
    if record.fps and frames > 0:
        return f"{frames:g} ({fixed(1000 * frames / record.fps, 0)} ms)"
    return f"{frames:g}"


def _method_cell(record: Record) -> str:
    return "carrying state" if record.stream_method == "state" else f"recomputing {record.frames} frames"


def _row_order(record: Record) -> tuple[float, bool, float | None]:
    """A sort key by frame rate, where streams without one come first. Within a rate, those that keep up lead."""
    fps = -math.inf if record.fps is None else record.fps
    return fps, not _keeps_up(record), record.p99_ms


def live_table(records: Sequence[Record]) -> list[Table]:
    """The table of streams, if there are any."""
    rows = sorted((record for record in records if record.p99_ms), key=_row_order)
    if not rows:
        return []
    columns: Columns[Record] = {
        "Model": row_name,
        "Streams by": _method_cell,
        "Median (ms)": LATENCY.with_marks,
        "p99 (ms)": _p99_cell,
        **columns_of("sustainable_fps", "state_bytes"),
        "Look-ahead (frames)": _look_ahead_cell,
        "Order": lambda row: exact(row.order),
    }
    rates = distinct(f"{row.fps:g}" for row in rows if row.fps)
    # A row's `capacity` counts the streams that keep up together, and has a table of its own. It may have been
    # measured with another number of threads, so these columns could contradict it.
    if rates and not all(row.capacity for row in rows):
        columns["Missed"] = lambda row: f"{row.frames_missed} of {row.frames_arrived}" if row.fps else MISSING
        columns["Keeps up"] = lambda row: exact(_keeps_up(row) if row.fps else None)
    caption = sentences(
        "Time for each new frame of one stream alone, without decoding.",
        f"Frames arrive at {rates} a second." if rates else "",
        provenance.mark_notes(rows),
    )
    # A narrow terminal leaves these columns out, in this order.
    spare = ["State (MB)", "Look-ahead (frames)", "Streams by", "Sustainable fps", "Missed", "Order"]
    return [table_of("live", rows, columns, caption, spare=spare)]


def _sustainable_fps(record: Record) -> float:
    """A key for finding the fastest stream. One whose rate is unknown ranks last."""
    return -math.inf if record.sustainable_fps is None else record.sustainable_fps


def stream_findings(records: Sequence[Record], axes: Axes) -> list[str]:
    """Name the streams that keep up at each frame rate, or without a rate the fastest stream."""
    findings = []
    # A record with a `capacity` is covered by the findings on how many streams run together.
    streams = [record for record in records if record.p99_ms and not record.capacity]
    for fps, members in group(streams, lambda record: record.fps).items():
        if fps:
            names = [axes.name(record, "fps") for record in members if _keeps_up(record)]
            which = f": {listed(names)}" if names else ""
            findings.append(
                f"At {fps:g} frames a second, {len(names)} of {len(members)} keep up on decoded frames{which}."
            )
        else:
            best = max(members, key=_sustainable_fps)
            rate = METRICS["sustainable_fps"](best)
            findings.append(f"{row_name(best)} sustains the most frames a second: {rate}, on decoded frames.")
    could_be_causal = [
        model_name(record)
        for record in records
        if record.stream_method == "window" and record.default_options.get("causal") is False
    ]
    if could_be_causal:
        findings.append(
            f"With --set causal=true, {listed(could_be_causal)} would carry state and not recompute a window."
        )
    return findings
