"""The article's experiments, printed beside measured, and the reversal task on whole networks."""

import math
from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from framecost.bench.records.measurements import Score
from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import exact, number
from framecost.reports.data.families import colour
from framecost.reports.data.figures import LATENCY
from framecost.reports.formats.document import Plot, Report, Table, table_of
from framecost.reports.formats.plots import (
    COLOURS,
    is_narrow,
    label_lines,
    label_points,
    log_axis,
    make_room,
    plain,
    style,
)
from framecost.reports.sections import method, provenance
from framecost.reports.sections.page import failures, page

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
        "Latency (ms)": LATENCY.with_marks,
        "GMACs": figures.all_arithmetic,
    }
    caption = f"All measured: {provenance.conditions(records)}.{cells.legend(rows, ratios=False)}"
    return table_of("scores", rows, columns, caption)


def _cheapest_seeing(records: Sequence[Record]) -> str:
    rows = sorted(records, key=_total_ms)
    seeing = [(r, r.interval_ms) for r in rows if r.score and r.score.accuracy >= SEES_ORDER and r.interval_ms]
    if not seeing:
        return f"No model reaches {SEES_ORDER}."
    (best, (_, high)), *rest = seeing
    close = [cells.label(record) for record, (low, _) in rest if record.with_flow(low) < best.with_flow(high)]
    tie = f" Within the noise of that: {cells.listed(close)}." if close else ""
    takes = f"{number(_total_ms(best))} ms"
    return f"The cheapest that reaches {SEES_ORDER} is {cells.label(best)}, at {takes}.{tie}"


def _findings(records: Sequence[Record]) -> list[str]:
    scores, is_networks = _scores(records), _task(records) == "networks"
    names = [cells.label(r) if is_networks else r.score.name for r in records if r.score]
    solving = [name for name, score in zip(names, scores, strict=True) if score.accuracy >= SEES_ORDER]
    guessing = [name for name, score in zip(names, scores, strict=True) if abs(score.accuracy - 0.5) < 0.05]
    found = [_cheapest_seeing(records)] if is_networks else []
    found += [f"Reaching {SEES_ORDER}: {cells.listed(solving, 6)}."] if solving else []
    found += [f"Within 0.05 of chance: {cells.listed(guessing, 6)}."] if guessing else []
    if gaps := [abs(score.accuracy - score.printed_accuracy) for score in scores if score.printed_accuracy]:
        found.append(f"Each accuracy {f'is within {max(gaps):.3f} of' if max(gaps) else 'equals'} the article's.")
    return [*failures(records), *found, SYNTHETIC]


def _bars(figure: Figure, axes: Axes, records: Sequence[Record]) -> None:
    scores = _scores(records)
    names = [plain(score.name, 20 if is_narrow(figure) else 40) for score in scores]
    axes.barh(names, [score.accuracy for score in scores], 0.55, color=COLOURS["sky"], label="Measured")
    axes.scatter([s.printed_accuracy or 0 for s in scores], names, 90, "black", marker="|", label="Printed", zorder=3)
    axes.set(xlabel="Test accuracy", xlim=(0, 1.05))
    axes.invert_yaxis()
    make_room(figure, 4 + 2.2 * len(scores), exactly=True)
    figure.legend(loc="outside upper center", ncols=2)


def _against_frames(figure: Figure, axes: Axes, records: Sequence[Record]) -> None:
    scores = _scores(records)
    for score in scores:
        low, high = score.accuracy_range or (0, 0)
        axes.vlines(score.frames_read or 0, low, high, colors=COLOURS["blue"], lw=0.8)
    frames = [score.frames_read or 0 for score in scores]
    axes.plot(frames, [score.accuracy for score in scores], "o", color=COLOURS["blue"], label="Measured")
    axes.plot(frames, [score.printed_accuracy or 0 for score in scores], "x", color="black", label="Printed")
    axes.set(xscale="log", xlabel="Frames read from a video", ylabel="Test accuracy, and its range")
    axes.margins(x=0.3, y=0.1)
    log_axis(axes.xaxis, *axes.get_xlim())
    make_room(figure, 22)
    figure.legend(loc="outside upper center", ncols=2)
    label_points(figure, axes, [(x, score.accuracy, score.name) for x, score in zip(frames, scores, strict=True)])


def _losses(figure: Figure, axes: Axes, records: Sequence[Record]) -> None:
    scores = _scores(records)
    for index, score in enumerate(scores):
        axes.plot(score.losses, color=style(index)["color"])
    axes.set(xlabel="Step", ylabel="Training loss (measured)")
    label_lines(figure, axes, [(len(score.losses) - 1, score.losses[-1], score.name) for score in scores])


def _against_latency(figure: Figure, axes: Axes, records: Sequence[Record]) -> None:
    points, colours = [], []
    for record in records:
        if record.score and record.latency_ms and record.interval_ms:
            low, high = map(record.with_flow, record.interval_ms)
            axes.hlines(record.score.accuracy, low, high, colour(record), lw=0.8)
            axes.plot(_total_ms(record), record.score.accuracy, "o", color=colour(record))
            points.append((_total_ms(record), record.score.accuracy, cells.label(record)))
            colours.append(colour(record))
    axes.set(xscale="log", xlabel="Latency with any flow, ms (measured)", ylabel="Test accuracy", ylim=(0.35, 1.15))
    axes.set_yticks([0.5, 0.75, 1], ["chance", "0.75", "1"])
    axes.margins(x=0.2)
    axes.grid()
    log_axis(axes.xaxis, *axes.get_xlim())
    make_room(figure, 22)
    if points:
        label_points(figure, axes, points, colours)


_PLOTS = {"reversal": _bars, "sampling": _against_frames, "position": _losses, "networks": _against_latency}


def experiment_report(records: Sequence[Record]) -> Report:
    task = _task(records)
    title, description = TASKS[task]
    table = _network_table(records) if task == "networks" else _article_table(_scores(records))
    plot = Plot(task, title, lambda figure: _PLOTS[task](figure, figure.subplots(), records))
    closing = provenance.closing(records, [description, *method.timing(records)])
    return page(title, _findings(records), [table, plot, *closing], table)
