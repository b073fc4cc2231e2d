"""Live streams, each timed alone."""

from collections.abc import Sequence

from framecost.bench.records.record import Record
from framecost.bench.records.streams import keeps_up
from framecost.reports.data.cells import LATENCY, METRICS, columns_of
from framecost.reports.data.figures import exact, fixed, number
from framecost.reports.data.naming import Axes, group, model_name, row_name
from framecost.reports.data.words import distinct, listed, sentences
from framecost.reports.formats.document import MISSING, Columns, Table, table_of
from framecost.reports.sections import provenance

_FRAMES_FOR_P99 = 100
STREAM_METHOD = (
    "In a stream, a call takes one frame, 1280 × 720 or from --video, to an answer: "
    "resizing, transfer, any optical flow, and the model. "
    "Macs are for that one step. With --fps, frames arrive on the clock, a model that falls behind skips to the "
    "newest, and p99 runs from a frame's arrival. A frame misses if it is skipped or is answered after the next "
    "arrives, and a model keeps up if at most 1% miss. Look-ahead is derived: a window's answer is about its middle."
)


def _keeps_up(record: Record) -> bool:
    return keeps_up(record.frames_missed or 0, record.frames_arrived or 0)


def _p99(record: Record) -> str:
    """Of few frames it is about the slowest, so the cell says how few."""
    frames = len(record.samples_ms)
    return number(record.p99_ms) + (f" ({frames} frames)" if 0 < frames < _FRAMES_FOR_P99 else "")


def _look_ahead(record: Record) -> str:
    frames = record.look_ahead_frames or 0
    return f"{frames:g} ({fixed(1000 * frames / record.fps, 0)} ms)" if record.fps and frames else f"{frames:g}"


def live_table(records: Sequence[Record]) -> list[Table]:
    """The streams' table. Those that keep up come first, ranked by p99 within each frame rate."""
    rows = sorted((r for r in records if r.p99_ms), key=lambda r: (r.fps or 0, not _keeps_up(r), r.p99_ms))
    columns: Columns[Record] = {
        "Model": row_name,
        "Streams by": lambda r: "carrying state" if r.stream_method == "state" else f"recomputing {r.frames} frames",
        "Median (ms)": LATENCY.with_marks,
        "p99 (ms)": _p99,
        **columns_of("sustainable_fps", "state_bytes"),
        "Look-ahead (frames)": _look_ahead,
        "Order": lambda r: exact(r.order),
    }
    caption = "Time for each new frame of one stream alone."
    rates = distinct(f"{record.fps:g}" for record in rows if record.fps)
    # Where streams were counted, perhaps on other threads, that count says whether they keep up.
    if rates and not all(record.capacity for record in rows):
        columns["Missed"] = lambda r: f"{r.frames_missed} of {r.frames_arrived}" if r.fps else MISSING
        columns["Keeps up"] = lambda r: exact(_keeps_up(r) if r.fps else None)
    caption += f" Frames arrive at {rates} a second." if rates else ""
    spare = ["State (MB)", "Look-ahead (frames)", "Streams by", "Sustainable fps", "Missed", "Order"]
    return (
        [table_of("live", rows, columns, sentences(caption, provenance.mark_notes(rows)), spare=spare)] if rows else []
    )


def stream_findings(records: Sequence[Record], axes: Axes) -> list[str]:
    found = []
    # Where streams were counted, the choice among them says more.
    alone = (record for record in records if record.p99_ms and not record.capacity)
    for fps, members in group(alone, lambda record: record.fps).items():
        if fps:
            names = [axes.name(record, "fps") for record in members if _keeps_up(record)]
            which = f": {listed(names)}" if names else ""
            found.append(f"At {fps:g} frames a second, {len(names)} of {len(members)} keep up{which}.")
        else:
            best = max(members, key=lambda record: record.sustainable_fps or 0)
            found.append(f"{row_name(best)} sustains the most frames a second: {METRICS['sustainable_fps'](best)}.")
    windowed = (r for r in records if r.default_options.get("causal") is False and r.stream_method == "window")
    if causal := list(map(model_name, windowed)):
        found.append(f"With --set causal=true, {listed(causal)} would carry state and not recompute a window.")
    return found
