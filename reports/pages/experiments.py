"""The article's experiments, printed beside measured, and the reversal task on whole networks."""

import math
from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from framecost.bench.records.measurements import Score
from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.cells import exact, number
from framecost.reports.formats.document import Block, Heading, Plot, Table, table_of
from framecost.reports.formats.plots import log_axis, plain, style
from framecost.reports.sections import provenance

SYNTHETIC = "The task is synthetic, and is no evidence of accuracy on real data sets. Chance is 0.5."
SEES_ORDER = 0.9
_READOUT = "Only a linear readout is fitted, by ridge regression, and it is tested on new clips."
_FEATURES = "A frozen network of eight random 5 × 5 filters gives each frame's features."
TASKS = {
    "reversal": (
        "Which models tell a clip from its reversal",
        "A noisy square grows over 12 frames, and the other class is the same clip backwards: 200 pairs to fit and "
        f"200 to test. {_FEATURES} The convolutions end in a ReLU and the recurrent state is an untrained LSTM's, "
        f"where the article has neither the ReLU nor the gates. {_READOUT}",
    ),
    "sampling": (
        "Which samplers catch a brief event",
        f"In 96 frames of noise, a square grows or shrinks for 8: 300 videos to fit and 300 to test, for each of five "
        f"seeds. {_FEATURES} A random convolution compares neighbouring samples within a clip or a 2-frame snippet. "
        f"Clips have 8 frames, at stride 1, or 12 for the strided one. {_READOUT}",
    ),
    "position": (
        "Whether attention needs a position embedding",
        f"The clips are those of the reversal task. {_FEATURES} One transformer block over the frames is trained with "
        "300 full-batch steps of Adam. A loss of ln 2 = 0.693 is a coin toss.",
    ),
    "networks": (
        "The cheapest network that sees order",
        f"A noisy square grows, and the other class is the same clip backwards: 100 pairs to fit and 100 to test. Each "
        f"network is frozen, with all its weights drawn afresh. {_READOUT} A score of 0.5 with no gap means that it "
        "cannot see order. A low score with a gap means that it can, and would need training to use that.",
    ),
}


def _scores(records: Sequence[Record]) -> list[Score]:
    return [record.score for record in records if record.score]


def _task(records: Sequence[Record]) -> str:
    return records[0].run.kind.removeprefix("experiment ")


def _three(value: float | None) -> str:
    return cells.MISSING if value is None else f"{value:.3f}"


def _gap(score: Score | None) -> str:
    return cells.MISSING if score is None or score.reversal_gap is None else f"{score.reversal_gap:.2g}"


def _article_table(scores: Sequence[Score]) -> Table:
    first = scores[0]
    columns: dict[str, Callable[[Score], str]] = {"Name": lambda s: s.name}
    if first.frames_read:
        columns["Frames read"] = lambda s: exact(s.frames_read)
    columns["Accuracy, printed"] = lambda s: _three(s.printed_accuracy)
    columns["Accuracy, measured"] = lambda s: _three(s.accuracy)
    if first.accuracy_range:
        columns["Range over seeds"] = lambda s: "–".join(map(_three, s.accuracy_range or ()))
    if first.losses:
        columns |= {"Loss, printed": lambda s: _three(s.printed_loss), "Loss, measured": lambda s: _three(s.loss)}
    caption = f"Printed figures are the article's. Seeds: {', '.join(map(str, first.seeds))}."
    if first.reversal_gap is not None:
        columns["Gap"] = _gap
        caption += " The gap is the most that reversing a clip changes an output, relative to the largest output."
    return table_of("scores", scores, columns, caption)


def _total_ms(record: Record) -> float:
    return record.with_flow(record.latency_ms) if record.latency_ms else math.inf


def _network_table(records: Sequence[Record]) -> Table:
    rows = sorted(records, key=_total_ms)
    columns: dict[str, Callable[[Record], str]] = {
        "Model": cells.label,
        "Accuracy": lambda r: _three(r.score.accuracy if r.score else None),
        "Gap": lambda r: _gap(r.score),
        "Latency (ms)": cells.latency_with_margin,
        "GMACs": cells.gmacs,
    }
    seeing = [r for r in rows if r.score and r.score.accuracy >= SEES_ORDER and r.interval_ms]
    caption = f"No model reaches {SEES_ORDER}."
    if seeing:
        best, *rest = seeing
        caption = f"The cheapest that reaches {SEES_ORDER} is {cells.label(best)}, at {number(_total_ms(best))} ms."
        close = [
            r
            for r in rest
            if r.interval_ms
            and best.interval_ms
            and r.with_flow(r.interval_ms[0]) < best.with_flow(best.interval_ms[1])
        ]
        caption += f" Within the noise of that: {', '.join(map(cells.label, close))}." if close else ""
    return table_of(
        "scores",
        rows,
        columns,
        f"{caption} All measured: {provenance.conditions(records)}.{cells.legend(rows, ratios=False)}",
    )


def overview(records: Sequence[Record]) -> list[str | Table]:
    return [SYNTHETIC, _network_table(records) if _task(records) == "networks" else _article_table(_scores(records))]


def _bars(axes: Axes, records: Sequence[Record]) -> None:
    scores = _scores(records)
    names = [score.name for score in scores]
    axes.barh(names, [score.accuracy for score in scores], 0.55, label="Measured")
    axes.scatter([s.printed_accuracy or 0 for s in scores], names, 90, "black", marker="|", label="Printed", zorder=3)
    axes.set(xlabel="Test accuracy", xlim=(0, 1.05))
    axes.invert_yaxis()


def _against_frames(axes: Axes, records: Sequence[Record]) -> None:
    for index, score in enumerate(_scores(records)):
        frames, (low, high), look = score.frames_read or 0, score.accuracy_range or (0, 0), style(index)
        spread = [[max(0, score.accuracy - low)], [max(0, high - score.accuracy)]]
        axes.errorbar(frames, score.accuracy, spread, capsize=3, ls="none", label=score.name, **look)
        axes.plot(frames * 1.06, score.printed_accuracy or 0, ls="none", fillstyle="none", **look)
    axes.plot([], [], "o", color="grey", fillstyle="none", label="Printed, to the right")
    axes.set(xscale="log", xlabel="Frames read from a video", ylabel="Test accuracy, with its range over the seeds")
    log_axis(axes.xaxis, *axes.get_xlim())


def _losses(axes: Axes, records: Sequence[Record]) -> None:
    for score in _scores(records):
        axes.plot(score.losses, label=score.name)
    axes.axhline(math.log(2), color="black", lw=0.8, ls=":", label="ln 2")
    axes.set(xlabel="Step", ylabel="Training loss (measured)")


def _against_latency(axes: Axes, records: Sequence[Record]) -> None:
    for index, record in enumerate(sorted(records, key=_total_ms)):
        if record.score and record.latency_ms and record.interval_ms:
            spread = [[record.latency_ms - record.interval_ms[0]], [record.interval_ms[1] - record.latency_ms]]
            look = style(index) | {"ls": "none", "capsize": 2, "label": plain(cells.label(record))}
            axes.errorbar(_total_ms(record), record.score.accuracy, xerr=spread, **look)  # type: ignore[arg-type]
    axes.axhline(0.5, color="black", lw=0.8, ls=":", label="Chance")
    axes.set(xscale="log", xlabel="Latency with any flow, ms (measured)", ylabel="Test accuracy", ylim=(0.4, 1.05))
    log_axis(axes.xaxis, *axes.get_xlim())


_PLOTS = {"reversal": _bars, "sampling": _against_frames, "position": _losses, "networks": _against_latency}


def experiment_report(records: Sequence[Record]) -> list[Block]:
    task = _task(records)
    title, method = TASKS[task]

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        _PLOTS[task](axes, records)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside right upper", frameon=False, fontsize=9)

    timing = [*provenance.timing_method(records), *provenance.flow_method(records)] if task == "networks" else []
    closing = provenance.closing(records, [method, *timing])
    return [Heading(title, 1), *overview(records), Plot(task, title, draw), *closing]
