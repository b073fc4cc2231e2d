"""framecost run --executor slurm"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

if TYPE_CHECKING:
    from framecost.bench.cluster.sweep import Plan
    from framecost.bench.journal import Journal
    from framecost.bench.records import Record, Run
    from framecost.bench.suite import Suite

Executor = Annotated[Literal["local", "slurm"] | None, Option(help="Where the cases run. [default: local]")]
Partition = Annotated[str | None, Option(help="Slurm: the partition.")]
Gpus = Annotated[int | None, Option(help="Slurm: GPUs for each job. With any, the device is cuda.")]
Cpus = Annotated[int | None, Option(help="Slurm: CPUs for each job. [default: the most --threads, or 1]")]
Memory = Annotated[str | None, Option(metavar="AMOUNT", help="Slurm: memory for each job, as in 32GB.")]
Constraint = Annotated[str | None, Option(help="Slurm: features that a node must have.")]
Account = Annotated[str | None, Option(help="Slurm: the account to charge.")]
TimeLimit = Annotated[str | None, Option(help="Slurm: for each job, in minutes or as 2:00:00. [default: 60]")]
Exclusive = Annotated[bool, Option("--exclusive", help="Slurm: share no node with another job.")]
_MOST_WARNINGS = 5


def sweep_on_cluster(
    suite: "Suite", plan: Callable[["Suite"], "Plan"], run: "Run", folder: Path, journal: "Journal"
) -> tuple[list["Record"], bool]:
    """The records, and whether they are all there."""
    from framecost.bench.cluster.sweep import ClusterSweep
    from framecost.cli.output import progress_bar, warn

    sweep = ClusterSweep(suite, plan, run)
    sweep.start(folder, journal, lambda message: print(message, file=sys.stderr), warn)
    try:
        with progress_bar() as progress:
            stopped = sweep.wait(lambda share: progress("Waiting for Slurm", share))
    except KeyboardInterrupt:
        cancel = "; ".join(f"scancel --name {name}" for name in sweep.job_names())
        print(f"The jobs go on, and the same command picks them up. To stop them: {cancel}", file=sys.stderr)
        raise
    for message in stopped[:_MOST_WARNINGS]:
        warn(message)
    records = sweep.records()
    if missing := sweep.total - len(records):
        print(
            f"error: {missing:,} of {sweep.total:,} cases are missing. The same command submits them.", file=sys.stderr
        )
    return records, not missing
