"""The page of `framecost experiment tasks`: what each temporal block can learn, beside what it costs.

Each block is trained on each synthetic task with several seeds. `CONTROLS` has a key for each task, and names the
models that must fail it. "Ours" are the blocks that are not the user's own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import median_low, stdev

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.bench.records.tasks import CONTROLS, LONGEST_GAP, SOLVED, control_failures, with_controls_checked
from framecost.reports.data.cells import WITHHELD, columns_of, plain_columns
from framecost.reports.data.comparing import macs_over_baseline
from framecost.reports.data.figures import exact, fixed, percent
from framecost.reports.data.naming import is_users_model, row_name
from framecost.reports.data.words import listed, sentences
from framecost.reports.formats.document import MISSING, Bullets, Columns, Folded, Plot, Report, Table, section, table_of
from framecost.reports.formats.plots import COLOURS, GUIDE_GREY, is_narrow, make_room, plot_text
from framecost.reports.sections import provenance
from framecost.reports.sections.page import page
from framecost.reports.sections.published_accuracy import published_gain, published_section

# Each task has two classes, so guessing scores 0.5.
_CHANCE = 0.5
# This stands for a seed that bridges no gap, so that it sorts before one that bridges a gap of 0.
_NO_GAP = -1
_CAVEAT = "The tasks show ability in a network of two blocks, not accuracy on real video."
_NOT_COMPARABLE = "solves as much, but their costs cannot be compared."
_CONTROLS_FAILED = "In this run every control failed, as it must."
_TASK_DESCRIPTIONS = [
    "Direction: a square moves right, or the same frames play backwards.",
    "Speed: a square moves 1 pixel a frame, or the same frames are reordered so that it moves 3.",
    "Order: a square flashes red and at once green, or the same frames play backwards.",
    "Memory: a square flashes twice, 10 blank frames apart, in the same colour or not. This needs reach, but no sense "
    "of order.",
    "Gap: the most blank frames, from 0 to 10, up to which memory is solved. It is the median of the seeds, with their "
    "range if they differ. A block that is repeated in every layer reaches further in a deeper network.",
    "Controls: pool-avg and attention-space must fail every task and bridge no gap, and conv1d, with its kernel of 3, "
    "must fail memory. A network that never sees both flashes scores 25 to 75% there by luck. If a control scores "
    "more, the task's scores are withheld.",
]
_METHOD = (
    "A clip has 16 noisy frames of 8 × 8 pixels. The tiny ResNet or ViT has two blocks of {width} channels on 2 × 2 "
    "patches, and a linear classifier after its average over the frames. Each task and seed trains a new network with "
    "Adam, on new clips at every step, and tests it on 512 others. Training stops once 128 more are all clearly right, "
    "or early if the output has never responded to what the task varies. Memory is trained on a gap that grows as it "
    "is learnt, and each shorter gap is tested on 128 clips. A task is solved if every seed reaches 90%."
)


def _solved_by_seed(record: Record) -> dict[str, list[bool]]:
    """For each task that has a score, whether each seed solved it."""
    solved = {}
    for task, score in record.tasks.items():
        if score.accuracies:
            solved[task] = [accuracy >= SOLVED for accuracy in score.accuracies]
    return solved


def _solved_tasks(record: Record) -> list[str]:
    """The tasks that the block solved with every seed."""
    return [task for task, seeds in _solved_by_seed(record).items() if all(seeds)]


def _gaps_by_seed(record: Record) -> list[int]:
    """The longest gap that each seed bridges. The list is empty if the gaps were not measured, or are withheld."""
    score = record.tasks.get("memory")
    return [_NO_GAP if gap is None else gap for gap in score.longest_gaps] if score else []


def _gap(record: Record) -> int | None:
    """The median of the seeds' longest gaps, or None if it is unknown."""
    gaps = _gaps_by_seed(record)
    return median_low(gaps) if gaps else None


def _reaches_further(record: Record, other: Record) -> bool:
    """Whether one block is known to bridge a longer gap than another."""
    gap = _gap(record)
    other_gap = _gap(other)
    return gap is not None and other_gap is not None and gap > other_gap


def _gap_text(gap: int) -> str:
    return {_NO_GAP: "none", LONGEST_GAP: f"≥{LONGEST_GAP}"}.get(gap, str(gap))


def _gap_sentence(record: Record) -> str:
    gap = _gap(record)
    if gap is None:
        return ""
    if gap == _NO_GAP:
        return "It bridges no gap."
    if gap == LONGEST_GAP:
        return f"It bridges a gap of {gap} frames, the longest that is tried."
    return f"The longest gap that it bridges is {gap} {'frame' if gap == 1 else 'frames'}."


def _gaps_finding(records: Sequence[Record]) -> str:
    """List the blocks by the longest gap that they bridge."""
    names_by_gap: dict[int, list[str]] = {}
    for record in records:
        gap = _gap(record)
        if gap is not None and gap != _NO_GAP:
            names_by_gap.setdefault(gap, []).append(row_name(record))
    clauses = [f"{_gap_text(gap)} for {listed(names)}" for gap, names in sorted(names_by_gap.items(), reverse=True)]
    return f"The longest gap bridged, in frames, is {'; '.join(clauses)}." if clauses else ""


def _added_macs(record: Record) -> str:
    """The macs that the block adds to its network, in percent."""
    quotient = macs_over_baseline(record)
    if quotient is None:
        return "unknown"
    return "0" if quotient == 1 else percent(quotient - 1)


def _cost_phrase(record: Record) -> str:
    """Say what a block adds to its network, as in "adds 1,024 parameters and 0.5% in macs"."""
    quotient = macs_over_baseline(record)
    if quotient is None:
        macs = "an unknown number of macs"
    elif quotient == 1:
        macs = "no macs"
    else:
        macs = f"{percent(quotient - 1).lstrip('+')} in macs"
    if record.extra_params is None:
        params = "an unknown number of"
    elif record.extra_params == 0:
        params = "no"
    else:
        params = exact(record.extra_params)
    return f"adds {params} parameters and {macs}"


def _has_known_cost(record: Record) -> bool:
    """Whether both the block's network and its baseline could be counted."""
    return record.extra_macs is not None and record.extra_params is not None


def _added_cost(record: Record) -> tuple[int, int]:
    """The macs and the parameters that a block adds, as a key that sorts the cheapest first."""
    assert record.extra_macs is not None and record.extra_params is not None
    return record.extra_macs, record.extra_params


def _costs_no_more(record: Record, other: Record) -> bool:
    """Whether one block adds neither more macs nor more parameters than another."""
    macs, params = _added_cost(record)
    other_macs, other_params = _added_cost(other)
    return macs <= other_macs and params <= other_params


def _outcome(record: Record) -> str:
    """Say which tasks a block solves with every seed, and which with none."""
    name = row_name(record)
    solved = _solved_tasks(record)
    by_seed = _solved_by_seed(record)
    never_solved = [task for task, seeds in by_seed.items() if not any(seeds)]
    if not solved:
        some_seed_succeeded = len(never_solved) < len(by_seed)
        return f"{name} solves no task reliably" if some_seed_succeeded else f"{name} solves no task"
    if never_solved:
        return f"{name} solves {listed(solved)}, but did not learn {listed(never_solved)}"
    return f"{name} solves {listed(solved)}"


def _users_block_finding(block: Record, ours: Sequence[Record]) -> str:
    """Say what a user's block solves and costs, and whether one of ours solves as much at no higher cost."""
    if not _solved_by_seed(block):
        return f"{row_name(block)} has no score. The report gives the cause."
    opening = sentences(f"{_outcome(block)}.", _gap_sentence(block), f"It {_cost_phrase(block)}.")
    solved = set(_solved_tasks(block))
    if not solved:
        return opening
    as_able = [
        record for record in ours if solved <= set(_solved_tasks(record)) and not _reaches_further(block, record)
    ]
    if not as_able:
        return f"{opening} None of ours in this run solves as much."
    for record in as_able:
        if not (_has_known_cost(record) and _has_known_cost(block)):
            return f"{opening} {row_name(record)} {_NOT_COMPARABLE}"
    as_cheap = [record for record in as_able if _costs_no_more(record, block)]
    best = min(as_cheap or as_able, key=_added_cost)
    if best.backbone != block.backbone or macs_over_baseline(block) is None:
        return f"{opening} {row_name(best)} {_NOT_COMPARABLE}"
    ability = "solves more" if len(_solved_tasks(best)) > len(solved) else "solves the same"
    if _reaches_further(best, block):
        ability += ", bridges a longer gap,"
    comparison = f"{ability} and {_cost_phrase(best)}"
    if as_cheap:
        return f"{opening} These tasks show no gain over {row_name(best)}, which {comparison}."
    return f"{opening} None of ours does as much for less of both: {row_name(best)} {comparison}."


def _cheapest_solvers_finding(ours: Sequence[Record]) -> str:
    """Name each block that solves more tasks than every cheaper one, from the most able down.

    A block whose cost is unknown cannot be ranked, and is named last with the tasks that it solves.
    """
    most_solved = 0
    lines = []
    for record in sorted(filter(_has_known_cost, ours), key=_added_cost):
        solved = _solved_tasks(record)
        if len(solved) > most_solved:
            most_solved = len(solved)
            cost = _cost_phrase(record)
            lines.append(f"The cheapest in macs to solve {listed(solved)} is {row_name(record)}, which {cost}.")
    lines.reverse()
    for record in ours:
        if _solved_tasks(record) and not _has_known_cost(record):
            lines.append(f"{_outcome(record)}. Its cost is unknown.")
    return sentences(*lines)


def _training_shortfall(records: Sequence[Record]) -> str:
    """Name the tasks that a block may be able to solve, although training did not get every seed there."""
    clauses = []
    for record in records:
        name = row_name(record)
        for task, seeds in _solved_by_seed(record).items():
            if all(seeds):
                continue
            if any(seeds):
                clauses.append(f"{name} solved {task} in {sum(seeds)} of {len(seeds)} seeds, so it is able")
            # A block `responds` if its output depends on what the task varies.
            elif record.tasks[task].responds:
                clauses.append(f"{name} responds to {task} without solving it, so it may be able")
        gap = _gap(record)
        in_reach = None if gap is None else record.tasks["memory"].gap_in_reach
        # The longest gap is the memory task itself, which has its own clause.
        if gap is not None and in_reach is not None and gap < in_reach < LONGEST_GAP:
            clauses.append(f"{name} responds across a gap of {in_reach}, so it may be able to bridge that")
    if not clauses:
        return ""
    advice = "" if records[0].run.effort == "careful" else " --effort careful trains for longer."
    return f"Training fell short: {'; '.join(clauses)}.{advice}"


def task_findings(records: Sequence[Record]) -> list[str]:
    """The first answer, any reasons to doubt the scores, the other answers, and last what the scores do not show."""
    ours = [record for record in records if not is_users_model(record)]
    answers = [_users_block_finding(record, ours) for record in records if is_users_model(record)]
    if not answers:
        answers = [_cheapest_solvers_finding(ours), _gaps_finding(ours)]
    scores = [score for record in records for score in record.tasks.values()]
    causes_of_withholding = dict.fromkeys(score.withheld for score in scores if score.withheld is not None)
    doubts = sentences(*causes_of_withholding, _training_shortfall(records))
    findings = [answers[0], doubts, *answers[1:], f"{_CAVEAT} {published_gain()}"]
    return [finding for finding in findings if finding]


def _accuracy_cell(task: str, record: Record, *, with_deviation: bool = True) -> str:
    """The mean accuracy over the seeds in percent, with their standard deviation."""
    score = record.tasks.get(task)
    if score is None:
        return MISSING
    if score.accuracy is None:
        return WITHHELD
    if not with_deviation:
        return fixed(100 * score.accuracy)
    return f"{100 * score.accuracy:.0f} ±{100 * stdev(score.accuracies):.0f}"


def _gap_cell(record: Record, *, with_range: bool = True) -> str:
    """The median of the seeds' longest gaps, with their range if they differ."""
    gap = _gap(record)
    if gap is None:
        return WITHHELD if "memory" in record.tasks and record.tasks["memory"].withheld else MISSING
    gaps = _gaps_by_seed(record)
    if not with_range:
        return "none" if gap == _NO_GAP else str(gap)
    spread = "" if min(gaps) == max(gaps) else f" ({_gap_text(min(gaps))} to {_gap_text(max(gaps))})"
    return _gap_text(gap) + spread


def _seeds_cell(task: str, record: Record) -> str:
    """Each seed's accuracy in percent, with its steps of training."""
    score = record.tasks.get(task)
    if score is None or not score.accuracies:
        return MISSING
    runs = zip(score.accuracies, score.steps, strict=False)
    return ", ".join(f"{100 * accuracy:.0f} ({steps})" for accuracy, steps in runs)


def _task_columns(cell: Callable[[str, Record], str]) -> Columns[Record]:
    """A column for the block's name, and one for each task, whose cells `cell` writes."""
    columns: Columns[Record] = {"Block": row_name}
    for task in CONTROLS:
        columns[task.title()] = partial(cell, task)
    return columns


def _scores_table(records: Sequence[Record], caption: str) -> Table:
    columns = _task_columns(_accuracy_cell)
    for_csv = _task_columns(partial(_accuracy_cell, with_deviation=False))
    for_csv |= plain_columns(["extra_params", "extra_macs"])
    if any(map(_gaps_by_seed, records)):
        columns["Gap"] = _gap_cell
        for_csv["Gap"] = partial(_gap_cell, with_range=False)
    columns |= columns_of("extra_params") | {"Extra macs": _added_macs}
    return table_of("tasks", records, columns, caption, plain=for_csv, spare=list(columns_of("extra_params")))


def _draw_seeds(axes: Axes, row: int, record: Record, values: Sequence[float]) -> None:
    colour = COLOURS["vermilion" if is_users_model(record) else "blue"]
    axes.plot(values, [row] * len(values), "o", color=colour, alpha=0.6)


def _draw_gaps(records: Sequence[Record], axes: Axes, label_size: str) -> None:
    """Draw a dot for each seed that bridges a gap."""
    axes.set(title="Gap\n(frames)", xlim=(-1.5, LONGEST_GAP + 1.5), xticks=[0, LONGEST_GAP // 2, LONGEST_GAP])
    axes.tick_params("x", labelsize=label_size)
    axes.grid(axis="y")
    for row, record in enumerate(records):
        _draw_seeds(axes, row, record, [gap for gap in _gaps_by_seed(record) if gap != _NO_GAP])


def _draw_scores(records: Sequence[Record], figure: Figure) -> None:
    """Draw a panel for each task and one for the gap, with a row for each block. A last panel lists the costs."""
    has_gaps = any(map(_gaps_by_seed, records))
    width_ratios = [1] * len(CONTROLS) + ([1.4] if has_gaps else []) + [1.2]
    *task_panels, cost_panel = figure.subplots(1, len(width_ratios), sharey=True, width_ratios=width_ratios)
    label_size = "x-small" if is_narrow(figure) else "medium"
    if has_gaps:
        _draw_gaps(records, task_panels.pop(), label_size)
    for task, axes in zip(CONTROLS, task_panels, strict=True):
        axes.axvline(100 * _CHANCE, color=GUIDE_GREY, ls="--", lw=0.8)
        axes.set(title=task.title(), xlim=(20, 112), xticks=[50, 100])
        axes.tick_params("x", labelsize=label_size)
        axes.grid(axis="y")
        for row, record in enumerate(records):
            accuracies = record.tasks[task].accuracies if task in record.tasks else []
            _draw_seeds(axes, row, record, [100 * accuracy for accuracy in accuracies])
    for row, record in enumerate(records):
        cost_panel.text(0.5, row, _added_macs(record), ha="center", va="center")

    # A space after each colon lets a long name, such as "residual:my.py:Block", wrap there.
    wrap_width = 16 if is_narrow(figure) else 26
    names = [plot_text(row_name(record).replace(":", ": "), wrap_width) for record in records]
    # The panels share their y axis, so these names and limits hold for all of them.
    cost_panel.set(title="Extra\nmacs", yticks=range(len(records)), yticklabels=names, ylim=(len(records) - 0.5, -0.5))
    cost_panel.set_axis_off()
    figure.supxlabel("A dot for each seed. Tasks are in % right; dashes mark chance.", size="medium")
    # The figure's height is given in lines of text. Every row gets room for the tallest name, and at least two lines.
    most_line_breaks = max(name.count("\n") for name in names)
    lines_per_row = max(2, 1.1 + most_line_breaks)
    make_room(figure, 5 + len(records) * lines_per_row, exactly=True)


def tasks_report(records: Sequence[Record]) -> Report:
    # The user's own blocks come first.
    records = sorted(with_controls_checked(records), key=lambda record: not is_users_model(record))
    scores = [score for record in records for score in record.tasks.values()]
    seed_count = len(scores[0].seeds) if scores else "no"
    width = scores[0].width if scores else MISSING
    backbones = " or ".join(sorted({record.backbone for record in records if record.backbone is not None}))
    conditions = provenance.conditions(records, with_hardware=False)
    caption = (
        f"Percent right on the tiny network: the mean and standard deviation of {seed_count} seeds. Chance is 50. "
        "Gap is the most blank frames across which a block remembers. "
        f"Costs are what a block adds to the full-size {backbones} at {conditions}. "
        "Macs are not time, which the table command measures for the same networks."
    )
    # The terminal prints this line in place of the caption.
    setting = (
        f"% right on a tiny network, mean ± SD of {seed_count} seeds; chance 50. Gap in frames. Costs on {backbones}"
    )
    title = "What each temporal block can learn, and what it costs"
    table = _scores_table(records, caption)
    seeds_table = table_of("seeds", records, _task_columns(_seeds_cell), "Percent right, and the steps of training.")
    control_notes = list(control_failures(records).values())
    if not control_notes:
        control_notes = [_CONTROLS_FAILED]
    body = [
        table,
        Plot("tasks", title, partial(_draw_scores, records)),
        *section("The tasks", Bullets(_TASK_DESCRIPTIONS), *control_notes),
        Folded("Each seed", [seeds_table]),
        *published_section(records),
        *provenance.closing_sections(records, [_METHOD.format(width=width)]),
    ]
    report = page(title, records, task_findings(records), body, replace(table, setting=setting))
    # The terminal shows only three findings. The caveat, which comes last, must be one of them.
    *answers, caveat = report.findings
    return replace(report, findings=[*answers[:2], caveat])
