"""The page of `framecost experiment tasks`: what each temporal block can learn, beside what it costs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import le
from statistics import stdev

from matplotlib.figure import Figure

from framecost.bench.records.record import Record
from framecost.bench.records.tasks import CONTROLS, control_failures, with_controls_checked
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

_SOLVED, _CHANCE = 0.9, 0.5
_ABILITY = "The tasks show ability in a network of two blocks, not accuracy on real video."
_CONTROLS_FAILED = "In this run every control failed, as it must."
_TASKS = [
    "Direction: a square moves right, or the same frames play backwards.",
    "Speed: a square moves 1 pixel a frame, or the same frames are reordered so that it moves 3.",
    "Order: a square flashes red and at once green, or the same frames play backwards.",
    "Memory: a square flashes twice, 10 blank frames apart, in the same colour or not. This needs reach, but no sense "
    "of order. A block in every residual branch reaches further in a deeper network, and may bridge the gap there.",
    "Controls: pool-avg must fail every task, and conv1d, with its kernel of 3, must fail memory. A network that never "
    "sees both flashes scores 25 to 75% there by luck. If a control scores more, the task's scores are withheld.",
]
_METHOD = (
    "A clip has 16 noisy frames of 8 × 8 pixels. The tiny backbone has two residual blocks of {width} channels on "
    "2 × 2 maps. Each task and seed trains a new network with Adam, on new clips at every step, and tests it on 512 "
    "others. Training stops once 128 more are all clearly right, or after a third of its steps if the output has never "
    "responded to what the task varies. A task is solved if every seed reaches 90%."
)


def _passes(record: Record) -> dict[str, list[bool]]:
    """Say whether each seed solved each task that has a score."""
    scores = record.tasks.items()
    return {task: [each >= _SOLVED for each in score.accuracies] for task, score in scores if score.accuracies}


def _solved(record: Record) -> list[str]:
    return [task for task, seeds in _passes(record).items() if all(seeds)]


def _added_macs(record: Record) -> str:
    quotient = macs_over_baseline(record)
    return "unknown" if quotient is None else "0" if quotient == 1 else percent(quotient - 1)


def _cost(record: Record) -> str:
    macs = {"unknown": "an unknown number of", "0": "no"}.get(share := _added_macs(record), f"{share.lstrip('+')} in")
    return f"adds {exact(record.extra_params or 'no')} parameters and {macs} macs"


def _price(record: Record) -> tuple[int, int]:
    return record.extra_macs or 0, record.extra_params or 0


def _outcome(record: Record) -> str:
    solved, never = _solved(record), [task for task, seeds in _passes(record).items() if not any(seeds)]
    if not solved:
        return f"{row_name(record)} solves no task{' reliably' if len(never) < len(_passes(record)) else ''}"
    but = f", but did not learn {listed(never)}" if never else ""
    return f"{row_name(record)} solves {listed(solved)}{but}"


def _verdict(block: Record, ours: Sequence[Record]) -> str:
    """Say what a user's block buys, and whether one of ours buys as much for less."""
    if not _passes(block):
        return f"{row_name(block)} has no score. The report gives the cause."
    start = f"{_outcome(block)}. It {_cost(block)}."
    rivals = [record for record in ours if set(_solved(block)) <= set(_solved(record))]
    if not _solved(block):
        return start
    if not rivals:
        return f"{start} None of ours in this run solves as much."
    no_dearer = [record for record in rivals if all(map(le, _price(record), _price(block)))]
    best = min(no_dearer or rivals, key=_price)
    if best.backbone != block.backbone or macs_over_baseline(block) is None:
        return f"{start} {row_name(best)} solves as much, but their costs cannot be compared."
    rival = f"solves {'more' if len(_solved(best)) > len(_solved(block)) else 'the same'} and {_cost(best)}"
    if no_dearer:
        return f"{start} These tasks show no gain over {row_name(best)}, which {rival}."
    return f"{start} None of ours does as much for less of both: {row_name(best)} {rival}."


def _best_buys(ours: Sequence[Record]) -> list[str]:
    """Name each block that solves more tasks than every one with fewer macs, from the most able down."""
    front: list[Record] = []
    for record in sorted(ours, key=_price):
        if len(_solved(record)) > (len(_solved(front[0])) if front else 0):
            front.insert(0, record)
    buys = (f"The cheapest in macs to solve {listed(_solved(r))} is {row_name(r)}, which {_cost(r)}." for r in front)
    return [sentences(*buys)]


def _unreliable(records: Sequence[Record]) -> list[str]:
    """Tell a failure to train from inability."""
    found = [
        f"{row_name(record)} solved {task} in {sum(seeds)} of {len(seeds)} seeds, so it is able"
        if any(seeds)
        else f"{row_name(record)} responds to {task} without solving it, so it may be able"
        for record in records
        for task, seeds in _passes(record).items()
        if not all(seeds) and (any(seeds) or record.tasks[task].responds)
    ]
    advice = " --effort careful trains for longer." if records[0].run.effort != "careful" else ""
    return [f"Training fell short: {'; '.join(found)}.{advice}"] if found else []


def task_findings(records: Sequence[Record]) -> list[str]:
    """List the answers, then any reasons for doubt as one finding, and last how far the answers carry."""
    ours = [record for record in records if not is_users_model(record)]
    answers = [_verdict(record, ours) for record in records if is_users_model(record)] or _best_buys(ours)
    withheld = dict.fromkeys(score.withheld or "" for record in records for score in record.tasks.values())
    doubts = sentences(*withheld, *_unreliable(records))
    return list(filter(None, [*answers[:1], doubts, *answers[1:], f"{_ABILITY} {published_gain()}"]))


def _mean(task: str, record: Record, *, spread: bool = True) -> str:
    score = record.tasks.get(task)
    if score is None or score.accuracy is None:
        return WITHHELD if score else MISSING
    return f"{100 * score.accuracy:.0f} ±{100 * stdev(score.accuracies):.0f}" if spread else fixed(100 * score.accuracy)


def _each_seed(task: str, record: Record) -> str:
    score = record.tasks.get(task)
    runs = zip(score.accuracies, score.steps, strict=False) if score else ()
    return ", ".join(f"{100 * accuracy:.0f} ({steps})" for accuracy, steps in runs) or MISSING


def _table(records: Sequence[Record], caption: str) -> Table:
    columns: Columns[Record] = {"Block": row_name, **{task.title(): partial(_mean, task) for task in CONTROLS}}
    columns |= columns_of("extra_params") | {"Extra macs": _added_macs}
    bare: Columns[Record] = {"Block": row_name, **{t.title(): partial(_mean, t, spread=False) for t in CONTROLS}}
    return table_of("tasks", records, columns, caption, plain=bare | plain_columns(["extra_params", "extra_macs"]))


def _draw(records: Sequence[Record], figure: Figure) -> None:
    *panels, cost = figure.subplots(1, len(CONTROLS) + 1, sharey=True, width_ratios=[1] * len(CONTROLS) + [1.2])
    names = [plot_text(row_name(record).replace(":", ": "), 16 if is_narrow(figure) else 26) for record in records]
    for task, axes in zip(CONTROLS, panels, strict=True):
        axes.axvline(100 * _CHANCE, color=GUIDE_GREY, ls="--", lw=0.8)
        axes.set(title=task.title(), xlim=(20, 112), xticks=[50, 100])
        axes.tick_params("x", labelsize="x-small" if is_narrow(figure) else "medium")
        axes.grid(axis="y")
        for row, record in enumerate(records):
            seeds = [100 * each for each in record.tasks[task].accuracies] if task in record.tasks else []
            axes.plot(
                seeds,
                [row] * len(seeds),
                "o",
                color=COLOURS["vermilion" if is_users_model(record) else "blue"],
                alpha=0.6,
            )
    for row, record in enumerate(records):
        cost.text(0.5, row, _added_macs(record), ha="center", va="center")
    cost.set(title="Extra\nmacs", yticks=range(len(records)), yticklabels=names, ylim=(len(records) - 0.5, -0.5))
    cost.set_axis_off()
    figure.supxlabel("Test accuracy of each seed, %. Dashes mark chance.", size="medium")
    make_room(figure, 5 + len(records) * max(2, *(1.1 + name.count("\n") for name in names)), exactly=True)


def tasks_report(records: Sequence[Record]) -> Report:
    records = sorted(with_controls_checked(records), key=lambda record: not is_users_model(record))
    scores = [score for record in records for score in record.tasks.values()]
    seeds, width = (len(scores[0].seeds), scores[0].width) if scores else ("no", MISSING)
    backbones = " or ".join(sorted({record.backbone or "" for record in records}))
    setting = f"% right on a tiny network, mean ± SD of {seeds} seeds; chance 50. Costs on {backbones}"
    caption = (
        f"Percent right on the tiny network: the mean and standard deviation of {seeds} seeds. Chance is 50. Costs are "
        f"what a block adds to the full-size {backbones} at {provenance.conditions(records, here=False)}. Macs are not "
        f"time, which the table command measures for the same networks."
    )
    table, title = _table(records, caption), "What each temporal block can learn, and what it costs"
    each: Columns[Record] = {"Block": row_name, **{task.title(): partial(_each_seed, task) for task in CONTROLS}}
    body = [
        table,
        Plot("tasks", title, partial(_draw, records)),
        *section("The tasks", Bullets(_TASKS), *(control_failures(records).values() or [_CONTROLS_FAILED])),
        Folded("Each seed", [table_of("seeds", records, each, "Percent right, and the steps of training.")]),
        *published_section(records),
        *provenance.closing_sections(records, [_METHOD.format(width=width)]),
    ]
    report = page(title, records, task_findings(records), body, replace(table, setting=setting))
    # The terminal shows three, and the last says what the scores are no evidence of.
    return replace(report, findings=[*report.findings[:-1][:2], report.findings[-1]])
