"""Live video: which models keep up."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import exact, number
from framecost.reports.data.figures import LATENCY, columns_of
from framecost.reports.data.grouping import Axes
from framecost.reports.formats.document import Table, table_of

_FRAMES_FOR_P99 = 100
METHOD = (
    "In a stream, a call takes one frame, 1280 × 720 or from --video, to an answer: "
    "resizing, transfer, any optical flow, and the model. "
    "Macs are for that one step. With --fps, frames arrive on the clock, a model that falls behind skips to the "
    "newest, and p99 runs from a frame's arrival. A frame misses if it is skipped or is answered after the next "
    "arrives, and a model keeps up if at most 1% miss. Look-ahead is derived: a window's answer is about its middle."
)


def keeps_up(record: Record) -> bool:
    return (record.frames_missed or 0) <= 0.01 * (record.frames_arrived or 0)


def _look_ahead(record: Record) -> str:
    frames = record.look_ahead_frames or 0
    return f"{frames:g} ({1000 * frames / record.fps:.0f} ms)" if record.fps and frames else f"{frames:g}"


def live_table(records: Sequence[Record], axes: Axes) -> list[Table]:
    """The streams' table. Those that keep up come first, ranked by p99 within each frame rate."""
    rows = sorted((r for r in records if r.p99_ms), key=lambda r: (r.fps or 0, not keeps_up(r), r.p99_ms))
    few = [record for record in rows if len(record.samples_ms) < _FRAMES_FOR_P99]
    columns: dict[str, Callable[[Record], str]] = {
        "Model": axes.name,
        "Streams by": lambda r: "carrying state" if r.stream_method == "state" else f"recomputing {r.frames} frames",
        "Median (ms)": LATENCY.with_marks,
        "p99 (ms)": lambda r: number(r.p99_ms) + ("*" if r in few else ""),
        **columns_of("sustainable_fps", "state_bytes"),
        "Look-ahead (frames)": _look_ahead,
        "Order": lambda r: exact(r.order),
    }
    caption = "Time for each new frame."
    if rates := [f"{fps:g}" for fps in dict.fromkeys(record.fps for record in rows if record.fps)]:
        columns["Missed"] = lambda r: f"{r.frames_missed} of {r.frames_arrived}" if r.fps else cells.MISSING
        columns["Keeps up"] = lambda r: exact(keeps_up(r) if r.fps else None)
        caption += f" Frames arrive at {' or '.join(rates)} a second."
    if few:
        caption += f" * is from fewer than {_FRAMES_FOR_P99} frames, and so close to the slowest of them."
    if causal := [
        cells.name(r) for r in rows if r.default_options.get("causal") is False and r.stream_method == "window"
    ]:
        caption += f" With --set causal=true, these carry state: {', '.join(dict.fromkeys(causal))}."
    table = table_of("live", rows, columns, caption + cells.legend(rows, ratios=False))
    spare = ["State (MB)", "Look-ahead (frames)", "Streams by", "Sustainable fps", "Missed", "Order"]
    return [replace(table, spare=spare)] if rows else []
