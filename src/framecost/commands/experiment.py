"""The command `framecost experiment`: what each approach can learn from synthetic clips."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from framecost.axes import SWEPT
from framecost.commands.destination import Destination, DestinationFlags, describe_run
from framecost.commands.flags import SuiteFlags
from framecost.commands.planning import cases_of, start_workers
from framecost.commands.terminal import say, warn
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.planning.suite import Suite
    from framecost.bench.records.record import Record

# The default side of a frame in pixels, and the sides that are allowed, when `reversal` is given whole networks.
NETWORK_SIZE = 48
_ALLOWED_SIDES = range(8, 513)
# The default number of channels in the small backbone that `tasks` trains.
TASK_WIDTH = 32
# The keys of a suite that this command has no flags for.
_FIXED_BY_THE_TASK = ("size", "patches", "batch", "classes", "weights", "video", "flow")
_ONLY_FOR_INFERENCE = ("dtype", "runtime", "optimize", "allocator", "cudnn")


def experiment(
    *,
    name: Annotated[
        Literal["tasks", "reversal", "sampling", "position"],
        Argument(help="The trained tasks, or one of the article's experiments."),
    ],
    seed: Annotated[int, Option(min=0, max=2**31, metavar="NUMBER", help="The same seed gives the same scores.")] = 0,
    size: Annotated[
        str | None,
        Option(metavar="NUMBER", help=f"For reversal: a frame's side, or HEIGHTxWIDTH. [default: {NETWORK_SIZE}]"),
    ] = None,
    width: Annotated[
        int | None,
        Option(min=8, max=128, metavar="NUMBER", help=f"For tasks: the backbone's channels. [default: {TASK_WIDTH}]"),
    ] = None,
    suite: Annotated["Suite", SuiteFlags("effort", without=(*_FIXED_BY_THE_TASK, *_ONLY_FOR_INFERENCE))],
    destination: DestinationFlags,
) -> None:
    """Show what each approach can see, on synthetic clips.

    `tasks` trains your temporal block beside ours, and shows what each learns and costs.
    `reversal` also takes whole networks as MODELs.
    """
    if name == "tasks":
        given = [axis for axis in SWEPT if suite.has_any(axis) or (axis == "size" and size)]
        if given:
            raise InputError(f"The tasks fix their own clips and backbone, and run on the CPU. Leave out --{given[0]}.")
        _run_tasks(suite, seed, width or TASK_WIDTH, destination)
    elif width:
        raise InputError("--width is for `framecost experiment tasks`. Leave it out.")
    else:
        _run_article_experiment(name, suite, seed, size, destination)


def _run_tasks(suite: "Suite", seed: int, width: int, destination: Destination) -> None:
    """Train our temporal blocks, and any that the user names, on each synthetic task."""
    if suite.has_any("set", "layout") and not suite.models_and_blocks():
        raise InputError("--set and --layout are for the blocks that you name. Add a MODEL, or --temporal.")
    if width % 8:
        next_multiple = width + 8 - width % 8
        raise InputError(f"A shift and attention divide the channels into eighths. Use --width {next_multiple}.")
    run = describe_run("experiment tasks", suite.effort)
    with destination.journal("tasks", run) as journal:
        start_workers(suite)

        from framecost.bench.experiments.tasks import tasks_study
        from framecost.bench.records.tasks import control_failures, with_controls_checked

        measured = list(destination.measure(tasks_study(suite, seed, width, run, warn), journal).values())
        # Each task has a control: a model that cannot solve it, unless the task is flawed. If the control did solve
        # it, the task's scores are withheld, and rows without them replace the stored ones.
        records = with_controls_checked(measured)
        if records != measured:
            journal.retire(measured)
            journal.add(records)
        destination.deliver(journal.records, journal, suite.labels, problems=list(control_failures(records).values()))


def _run_article_experiment(name: str, suite: "Suite", seed: int, size: str | None, destination: Destination) -> None:
    """Run `reversal`, `sampling` or `position` at its fixed settings, or `reversal` on the networks that are named."""
    names = suite.models_and_blocks()
    if names and name != "reversal":
        raise InputError(f"The {name} experiment takes no MODEL. Use `framecost experiment reversal MODEL...`.")
    if not names and (size or suite.has_any(*SWEPT, "layout", "set")):
        raise InputError("The article's experiments have fixed settings. Name a MODEL, or give only --seed.")
    run = describe_run("experiment networks", suite.effort) if names else describe_run(f"experiment {name}", "")
    with destination.journal(name, run) as journal:
        cases = cases_of(suite.but(size=size or NETWORK_SIZE, batch=1)) if names else []
        if any(side not in _ALLOWED_SIDES for case in cases for side in case.sides()):
            raise InputError(
                f"--size {size} does not suit the task. Use sides from {_ALLOWED_SIDES[0]} to {_ALLOWED_SIDES[-1]}."
            )

        from framecost.bench.experiments.running import article_records, networks_study

        if cases:
            records = list(destination.measure(networks_study(cases, seed, run, suite.limits()), journal).values())
        elif journal.records and not destination.overwrite:
            raise journal.refusal(overwritable=True)
        else:
            # The experiments with fixed settings have no cases or stages, and save once, at the end.
            say("Running...")
            records = article_records(name, seed, run)
            journal.retire(journal.records)
            journal.add(records)
        destination.deliver(
            records, journal, suite.labels, printer=destination.json_printer(lambda rows: list(map(_json_row, rows)))
        )


def _json_row(record: "Record") -> dict[str, object]:
    """Return what --json prints for a record. A figure that the record lacks is None."""
    from framecost.bench.records.measurements import Score

    scores = {name: getattr(record.score, name, None) for name in Score.model_fields if name != "losses"}
    others = record.model_dump(include={"label", "latency_ms", "interval_ms", "flow_ms", "macs", "error"})
    return scores | {"name": record.score.name if record.score else record.model} | others
