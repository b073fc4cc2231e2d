"""framecost run --executor slurm"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from framecost.cli.output import complain, progress_bar, say, warn
from framecost.cli.process import Stopped

if TYPE_CHECKING:
    from framecost.bench.planning.plan import Plan
    from framecost.bench.planning.suite import Suite
    from framecost.bench.records.journal import Journal
    from framecost.bench.records.record import Record, Run

Executor = Annotated[Literal["local", "slurm"] | None, Option(help="Where the cases run. [default: local]")]

_MOST_WARNINGS = 5


@dataclass(frozen=True)
class Allocation:
    partition: Annotated[str | None, Option(metavar="NAME", help="Slurm: the partition.")] = None
    gpus: Annotated[
        int | None, Option(metavar="NUMBER", help="Slurm: GPUs for each job. With any, the device is cuda.")
    ] = None
    cpus: Annotated[
        int | None, Option(metavar="NUMBER", help="Slurm: CPUs for each job. [default: the most --threads, or 1]")
    ] = None
    memory: Annotated[str | None, Option(metavar="AMOUNT", help="Slurm: memory for each job, as in 32GB.")] = None
    constraint: Annotated[str | None, Option(metavar="FEATURES", help="Slurm: what a node must have.")] = None
    account: Annotated[str | None, Option(metavar="NAME", help="Slurm: the account to charge.")] = None
    time_limit: Annotated[
        str | None, Option(metavar="TIME", help="Slurm: for each job, in minutes or as 2:00:00. [default: 60]")
    ] = None
    exclusive: Annotated[bool | None, Option("--exclusive", help="Slurm: share no node with another job.")] = None


def sweep_on_cluster(
    suite: "Suite", plan: Callable[["Suite"], "Plan"], run: "Run", journal: "Journal"
) -> tuple[list["Record"], bool]:
    """Submit the sweep and wait for it. Returns its records, and whether they are all there."""
    from framecost.bench.cluster.sweep import ClusterSweep

    sweep = ClusterSweep(suite, plan, run)
    sweep.start(journal, say)
    try:
        with progress_bar() as progress:
            stopped = sweep.wait(lambda share: progress("Waiting for Slurm", share))
    except Stopped:
        cancel = "; ".join(f"scancel --name {name}" for name in sweep.job_names())
        say(f"The jobs go on, and the same command picks them up. To stop them: {cancel}")
        raise
    for message in stopped[:_MOST_WARNINGS]:
        warn(message)
    records = sweep.records()
    if missing := sweep.total - len(records):
        complain(f"{missing:,} of {sweep.total:,} cases are missing. The same command submits them.")
    return records, not missing
