"""The article's experiments, printed beside measured, and the reversal task on whole networks."""

import math
from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from framecost.bench.records.measurements import Score
from framecost.bench.records.record import Record
from framecost.reports.data import cells, figures
from framecost.reports.data.cells import LATENCY
from framecost.reports.data.comparing import total_time
from framecost.reports.data.figures import exact, fixed, number
from framecost.reports.data.naming import row_name, users_rows
from framecost.reports.data.words import listed, sentences, within_the_noise
from framecost.reports.formats.document import Columns, Plot, Report, Table, table_of
from framecost.reports.formats.labels import label_lines, label_points
from framecost.reports.formats.plots import COLOURS, colour, is_narrow, log_x, make_room, nth_colour, plot_text
from framecost.reports.pages.tasks import tasks_report
from framecost.reports.sections import provenance
from framecost.reports.sections.page import page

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
_three = partial(fixed, decimals=3)


def _scores(records: Sequence[Record]) -> list[Score]:
    return [record.score for record in records if record.score]


def _task(records: Sequence[Record]) -> str:
    return records[0].run.kind.removeprefix("experiment ")


def _gap(score: Score | None) -> str:
    return str(figures.Figure(score.reversal_gap if score else None, "error"))


def _article_table(scores: Sequence[Score]) -> Table:
    first = scores[0]
    columns: Columns[Score] = {"Name": lambda s: s.name}
    if first.frames_read:
        columns["Frames read"] = lambda s: exact(s.frames_read)
    columns["Accuracy, printed"] = lambda s: _three(s.printed_accuracy)
    columns["Accuracy, measured"] = lambda s: _three(s.accuracy)
    if first.accuracy_range:
        columns["Range over seeds"] = lambda s: figures.span(s.accuracy_range, _three)
    if first.losses:
        columns |= {"Loss, printed": lambda s: _three(s.printed_loss), "Loss, measured": lambda s: _three(s.loss)}
    caption = f"Printed figures are the article's. Seeds: {', '.join(map(str, first.seeds))}."
    if first.reversal_gap is not None:
        columns["Gap"] = _gap
        caption += " The gap is the most that reversing a clip changes an output, relative to the largest output."
    return table_of("scores", scores, columns, caption, setting="On a synthetic task, not real video; chance is 0.5")


def _by_time(records: Sequence[Record]) -> list[Record]:
    return sorted(records, key=lambda record: total_time(record).middle if record.latency_ms else math.inf)


def _network_table(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": row_name,
        "Accuracy": lambda r: _three(r.score.accuracy if r.score else None),
        "Gap": lambda r: _gap(r.score),
        "Latency (ms)": LATENCY.with_marks,
        "GMACs": cells.all_arithmetic,
    }
    setting = provenance.setting(records, "On a synthetic task")
    caption = sentences(f"All measured: {provenance.conditions(records)}.", provenance.mark_notes(records))
    return table_of("scores", _by_time(records), columns, caption, setting=setting)


def _cheapest_seeing(records: Sequence[Record]) -> str:
    seeing = [r for r in _by_time(records) if r.score and r.score.accuracy >= SEES_ORDER and r.interval_ms]
    if not seeing:
        return f"No model reaches {SEES_ORDER}."
    best, *rest = seeing
    close = [row_name(record) for record in rest if total_time(record).low < total_time(best).high]
    tie = within_the_noise(close)
    return f"The cheapest that reaches {SEES_ORDER} is {row_name(best)}, at {number(total_time(best).middle)} ms.{tie}"


def against_the_article(records: Sequence[Record]) -> list[str]:
    gaps = [abs(score.accuracy - score.printed_accuracy) for score in _scores(records) if score.printed_accuracy]
    if not gaps:
        return []
    return [f"Each accuracy {f'is within {_three(max(gaps))} of' if max(gaps) else 'equals'} the article's."]


def _findings(records: Sequence[Record]) -> list[str]:
    scores, is_networks = _scores(records), _task(records) == "networks"
    names = [row_name(r) if is_networks else r.score.name for r in records if r.score]
    solving = [name for name, score in zip(names, scores, strict=True) if score.accuracy >= SEES_ORDER]
    guessing = [name for name, score in zip(names, scores, strict=True) if abs(score.accuracy - 0.5) < 0.05]
    own = [(row_name(record), record.score) for record in users_rows(records) if record.score]
    found = [f"{name} scores {_three(score.accuracy)} at telling a clip's direction." for name, score in own[:1]]
    found += [_cheapest_seeing(records)] if is_networks else []
    found += [f"Reaching {SEES_ORDER}: {listed(solving, 6)}."] if solving else []
    found += [f"Within 0.05 of chance: {listed(guessing, 6)}."] if guessing else []
    return [*found, *against_the_article(records), SYNTHETIC]


def _bars(figure: Figure, axes: Axes, records: Sequence[Record]) -> None:
    scores = _scores(records)
    names = [plot_text(score.name, 20 if is_narrow(figure) else 40) for score in scores]
    axes.barh(names, [score.accuracy for score in scores], 0.55, color=COLOURS["sky"], label="Measured")
    axes.scatter([s.printed_accuracy or 0 for s in scores], names, 90, "black", marker="|", label="Printed", zorder=3)
    axes.set(xlabel="Test accuracy", xlim=(0, 1.05))
    axes.invert_yaxis()
    make_room(figure, 4 + (2.8 if is_narrow(figure) else 2.2) * len(scores), exactly=True)
    figure.legend(loc="outside upper center", ncols=2)


def _against_frames(figure: Figure, axes: Axes, records: Sequence[Record]) -> None:
    scores = _scores(records)
    for score in scores:
        low, high = score.accuracy_range or (0, 0)
        axes.vlines(score.frames_read or 0, low, high, colors=COLOURS["blue"], lw=0.8)
    frames = [score.frames_read or 0 for score in scores]
    axes.plot(frames, [score.accuracy for score in scores], "o", color=COLOURS["blue"], label="Measured")
    axes.plot(frames, [score.printed_accuracy or 0 for score in scores], "x", color="black", label="Printed")
    axes.margins(x=0.3, y=0.1)
    log_x(axes, "Frames read from a video", "Test accuracy, and its range")
    make_room(figure, 22)
    figure.legend(loc="outside upper center", ncols=2)
    label_points(figure, axes, [(x, score.accuracy, score.name) for x, score in zip(frames, scores, strict=True)])


def _losses(figure: Figure, axes: Axes, records: Sequence[Record]) -> None:
    scores = _scores(records)
    for index, score in enumerate(scores):
        axes.plot(score.losses, color=nth_colour(index))
    axes.set(xlabel="Step", ylabel="Training loss (measured)")
    label_lines(figure, axes, [(len(score.losses) - 1, score.losses[-1], score.name) for score in scores])


def _against_latency(figure: Figure, axes: Axes, records: Sequence[Record]) -> None:
    points, colours = [], []
    for record in records:
        if record.score and record.latency_ms and record.interval_ms:
            time = total_time(record)
            axes.hlines(record.score.accuracy, time.low, time.high, colour(record), lw=0.8)
            axes.plot(time.middle, record.score.accuracy, "o", color=colour(record))
            points.append((time.middle, record.score.accuracy, row_name(record)))
            colours.append(colour(record))
    axes.set(ylim=(0.35, 1.15), yticks=[0.5, 0.75, 1], yticklabels=["chance", "0.75", "1"])
    axes.margins(x=0.2)
    log_x(axes, "Latency with any flow, ms (measured)", "Test accuracy")
    axes.grid()
    make_room(figure, 22)
    if points:
        label_points(figure, axes, points, colours)


_PLOTS = {"reversal": _bars, "sampling": _against_frames, "position": _losses, "networks": _against_latency}


def experiment_report(records: Sequence[Record]) -> Report:
    task = _task(records)
    if task == "tasks":
        return tasks_report(records)
    title, description = TASKS[task]
    table = _network_table(records) if task == "networks" else _article_table(_scores(records))
    plot = Plot(task, title, lambda figure: _PLOTS[task](figure, figure.subplots(), records))
    closing = provenance.closing_sections(records, [description, *provenance.timing_method(records)])
    return page(title, records, _findings(records), [table, plot, *closing], table)
