"""The pages of `framecost experiment`.

The article's three experiments show its printed accuracies beside measured ones. The "networks" experiment gives the
first of those tasks, telling a clip from its reversal, to whole networks.
"""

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

_SYNTHETIC_CAVEAT = "The task is synthetic, and is no evidence of accuracy on real data sets. Chance is 0.5."
# A model with at least this accuracy has solved its task.
_SOLVED = 0.9
# Each task has two classes, so guessing scores 0.5. An accuracy within the margin of that counts as guessing.
_CHANCE = 0.5
_CHANCE_MARGIN = 0.05
# The most models that a finding lists by name.
_MOST_NAMES = 6
_READOUT = "Only a linear readout is fitted, by ridge regression, and it is tested on new clips."
_FEATURES = "A frozen network of eight random 5 × 5 filters gives each frame's features."
# The title and the description of each experiment.
_EXPERIMENTS = {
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
_three_decimals = partial(fixed, decimals=3)


def _scores(records: Sequence[Record]) -> list[Score]:
    return [record.score for record in records if record.score]


def _experiment_name(records: Sequence[Record]) -> str:
    return records[0].run.kind.removeprefix("experiment ")


def _reversal_gap(score: Score | None) -> str:
    """The most that reversing a clip changes an output, relative to the largest output."""
    return str(figures.Figure(score.reversal_gap if score else None, "error"))


def _article_table(scores: Sequence[Score]) -> Table:
    """The printed and the measured results of one of the article's experiments, with the columns that it has."""
    first = scores[0]
    columns: Columns[Score] = {"Name": lambda score: score.name}
    if first.frames_read:
        columns["Frames read"] = lambda score: exact(score.frames_read)
    columns["Accuracy, printed"] = lambda score: _three_decimals(score.printed_accuracy)
    columns["Accuracy, measured"] = lambda score: _three_decimals(score.accuracy)
    if first.accuracy_range:
        columns["Range over seeds"] = lambda score: figures.span(score.accuracy_range, _three_decimals)
    if first.losses:
        columns["Loss, printed"] = lambda score: _three_decimals(score.printed_loss)
        columns["Loss, measured"] = lambda score: _three_decimals(score.loss)
    caption = f"Printed figures are the article's. Seeds: {', '.join(map(str, first.seeds))}."
    if first.reversal_gap is not None:
        columns["Gap"] = _reversal_gap
        caption += " The gap is the most that reversing a clip changes an output, relative to the largest output."
    return table_of("scores", scores, columns, caption, setting="On a synthetic task, not real video; chance is 0.5")


def _fastest_first(records: Sequence[Record]) -> list[Record]:
    return sorted(records, key=lambda record: total_time(record).middle if record.latency_ms else math.inf)


def _networks_table(records: Sequence[Record]) -> Table:
    columns: Columns[Record] = {
        "Model": row_name,
        "Accuracy": lambda record: _three_decimals(record.score.accuracy if record.score else None),
        "Gap": lambda record: _reversal_gap(record.score),
        "Latency (ms)": LATENCY.with_marks,
        "GMACs": cells.all_arithmetic,
    }
    setting = provenance.setting(records, "On a synthetic task")
    caption = sentences(f"All measured: {provenance.conditions(records)}.", provenance.mark_notes(records))
    return table_of("scores", _fastest_first(records), columns, caption, setting=setting)


def _fastest_solver_finding(records: Sequence[Record]) -> str:
    """Name the fastest network that solves the task, and any whose time cannot be told from its own."""
    timed = [record for record in _fastest_first(records) if record.interval_ms]
    solvers = [record for record in timed if record.score and record.score.accuracy >= _SOLVED]
    if not solvers:
        return f"No model reaches {_SOLVED}."
    comparable = list(filter(cells.can_be_explained, solvers))
    if not comparable:
        return f"{_SOLVED} is reached by {listed(map(row_name, solvers))}."
    fastest, *others = comparable
    time = total_time(fastest)
    tied = [row_name(record) for record in others if total_time(record).low < time.high]
    finding = f"The cheapest that reaches {_SOLVED} is {row_name(fastest)}, at {number(time.middle)} ms."
    left_out = [row_name(record) for record in solvers if not cells.can_be_explained(record)]
    exception = f"That leaves out {listed(left_out)}, whose time cannot be compared." if left_out else ""
    return sentences(finding + within_the_noise(tied), exception)


def against_the_article(records: Sequence[Record]) -> list[str]:
    """Say how far the measured accuracies are, at most, from those that the article prints."""
    differences = [abs(score.accuracy - score.printed_accuracy) for score in _scores(records) if score.printed_accuracy]
    if not differences:
        return []
    largest = max(differences)
    if largest == 0:
        return ["Each accuracy equals the article's."]
    return [f"Each accuracy is within {_three_decimals(largest)} of the article's."]


def _findings(records: Sequence[Record]) -> list[str]:
    is_networks = _experiment_name(records) == "networks"
    solving = []
    guessing = []
    for record in records:
        if record.score is None:
            continue
        name = row_name(record) if is_networks else record.score.name
        if record.score.accuracy >= _SOLVED:
            solving.append(name)
        if abs(record.score.accuracy - _CHANCE) < _CHANCE_MARGIN:
            guessing.append(name)

    findings = []
    # The first of the user's own models that has a score opens the report.
    for record in users_rows(records):
        if record.score:
            accuracy = _three_decimals(record.score.accuracy)
            findings.append(f"{row_name(record)} scores {accuracy} at telling a clip's direction.")
            break
    if is_networks:
        findings.append(_fastest_solver_finding(records))
    if solving:
        findings.append(f"Reaching {_SOLVED}: {listed(solving, _MOST_NAMES)}.")
    if guessing:
        findings.append(f"Within {_CHANCE_MARGIN} of chance: {listed(guessing, _MOST_NAMES)}.")
    return [*findings, *against_the_article(records), _SYNTHETIC_CAVEAT]


def _printed_accuracies(scores: Sequence[Score]) -> list[float]:
    """The article's accuracies, to plot. A missing one is NaN, which matplotlib does not draw."""
    return [math.nan if score.printed_accuracy is None else score.printed_accuracy for score in scores]


def _draw_accuracy_bars(figure: Figure, axes: Axes, records: Sequence[Record]) -> None:
    scores = _scores(records)
    label_width = 20 if is_narrow(figure) else 40
    names = [plot_text(score.name, label_width) for score in scores]
    axes.barh(names, [score.accuracy for score in scores], height=0.55, color=COLOURS["sky"], label="Measured")
    axes.scatter(_printed_accuracies(scores), names, s=90, c="black", marker="|", label="Printed", zorder=3)
    axes.set(xlabel="Test accuracy", xlim=(0, 1.05))
    axes.invert_yaxis()
    # The figure's height is given in lines of text.
    lines_per_bar = 2.8 if is_narrow(figure) else 2.2
    make_room(figure, 4 + lines_per_bar * len(scores), exactly=True)
    figure.legend(loc="outside upper center", ncols=2)


def _draw_accuracy_against_frames(figure: Figure, axes: Axes, records: Sequence[Record]) -> None:
    """Plot each sampler's accuracy, with its range over the seeds, against the frames that it reads."""
    scores = _scores(records)
    points = []
    for score in scores:
        # The sampling experiment sets both for every sampler.
        assert score.frames_read is not None and score.accuracy_range is not None
        low, high = score.accuracy_range
        axes.vlines(score.frames_read, low, high, colors=COLOURS["blue"], lw=0.8)
        points.append((score.frames_read, score.accuracy, score.name))
    frames = [frames_read for frames_read, _, _ in points]
    axes.plot(frames, [score.accuracy for score in scores], "o", color=COLOURS["blue"], label="Measured")
    axes.plot(frames, _printed_accuracies(scores), "x", color="black", label="Printed")
    axes.margins(x=0.3, y=0.1)
    log_x(axes, "Frames read from a video", "Test accuracy, and its range")
    make_room(figure, 22)
    figure.legend(loc="outside upper center", ncols=2)
    label_points(figure, axes, points)


def _draw_training_losses(figure: Figure, axes: Axes, records: Sequence[Record]) -> None:
    scores = _scores(records)
    for index, score in enumerate(scores):
        axes.plot(score.losses, color=nth_colour(index))
    axes.set(xlabel="Step", ylabel="Training loss (measured)")
    line_ends = [(len(score.losses) - 1, score.losses[-1], score.name) for score in scores]
    label_lines(figure, axes, line_ends)


def _draw_accuracy_against_latency(figure: Figure, axes: Axes, records: Sequence[Record]) -> None:
    points = []
    colours = []
    for record in records:
        if record.score and record.latency_ms and record.interval_ms:
            time = total_time(record)
            axes.hlines(record.score.accuracy, time.low, time.high, colour(record), lw=0.8)
            axes.plot(time.middle, record.score.accuracy, "o", color=colour(record))
            points.append((time.middle, record.score.accuracy, row_name(record)))
            colours.append(colour(record))
    axes.set(ylim=(0.35, 1.15), yticks=[_CHANCE, 0.75, 1], yticklabels=["chance", "0.75", "1"])
    axes.margins(x=0.2)
    log_x(axes, "Latency with any flow, ms (measured)", "Test accuracy")
    axes.grid()
    make_room(figure, 22)
    if points:
        label_points(figure, axes, points, colours)


_PLOTS = {
    "reversal": _draw_accuracy_bars,
    "sampling": _draw_accuracy_against_frames,
    "position": _draw_training_losses,
    "networks": _draw_accuracy_against_latency,
}


def experiment_report(records: Sequence[Record]) -> Report:
    experiment = _experiment_name(records)
    if experiment == "tasks":
        return tasks_report(records)
    title, description = _EXPERIMENTS[experiment]
    table = _networks_table(records) if experiment == "networks" else _article_table(_scores(records))
    plot = Plot(experiment, title, lambda figure: _PLOTS[experiment](figure, figure.subplots(), records))
    closing = provenance.closing_sections(records, [description, *provenance.timing_method(records)])
    return page(title, records, _findings(records), [table, plot, *closing], table)
