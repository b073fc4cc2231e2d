"""framecost run"""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from framecost.commands import flags, values
from framecost.commands.destination import (
    Destination,
    WithoutOverwrite,
    checked,
    describe_run,
)
from framecost.commands.flags import SuiteFlags
from framecost.commands.planning import sweep_of
from framecost.commands.process import Stopped
from framecost.commands.terminal import print_json, print_table, progress_bar, say, say_full_messages, warn
from framecost.errors import Failed, InputError

if TYPE_CHECKING:
    from framecost.bench.planning.suite import Suite
    from framecost.bench.records.annotations import Annotations
    from framecost.bench.records.journal import Journal
    from framecost.bench.records.record import Record, Run


_KEYS = (
    "baseline",
    "gpu",
    "effort",
    "max_memory",
    "counts_only",
    "budget_ms",
    "budget_mb",
    "executor",
    *flags.ALLOCATION,
)
_MOST_WARNINGS = 5


def run(
    *,
    suite: Annotated["Suite", SuiteFlags(*_KEYS, several=True)],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cases, with estimates.")] = False,
    accuracy: flags.Accuracy = None,
    export: flags.Export = None,
    destination: WithoutOverwrite,
) -> None:
    """Sweep models over frames, sizes and hardware.

    The same command carries on after an interruption.
    """
    from framecost.bench.cluster.slurm import require_slurm
    from framecost.bench.planning.suite import refuse_if_huge

    suite.require_models()
    refuse_if_huge(len(set(suite.model_names())) * suite.cases_per_model(), exact=False)
    if suite.counts_only and suite.budget_ms:
        raise InputError("--budget-ms needs timings. Leave out --counts-only, or the budget.")
    if export and (suite.executor == "slurm" or suite.counts_only):
        raise InputError("--export keeps the files that are timed here. Leave out --executor and --counts-only.")
    if suite.executor == "slurm" and not dry_run:
        if destination.out == Path(os.devnull):
            raise InputError("Jobs on a cluster hand their results back through a folder. Name one with --out.")
        require_slurm()
    run = describe_run("sweep", suite.effort).but(budget_ms=suite.budget_ms, budget_mb=suite.budget_mb)
    if dry_run:
        _list_cases(suite, run, destination.as_json)
    else:
        said = values.annotations({}, suite.labels.by_model(accuracy), None)
        _sweep(suite, run, said, export, replace(destination, out=destination.out or _default_folder(suite)))


def _default_folder(suite: "Suite") -> Path:
    """A folder that is named after what is measured, so that the same command finds it again."""
    allowances = dict.fromkeys(("time_limit", "memory", "account"), True)
    ignored: Any = allowances | dict.fromkeys(("timeout", "max_memory", "budget_ms", "budget_mb"), True)
    measured = suite.model_dump_json(exclude=ignored | {"nodes": {"__all__": allowances}}, exclude_defaults=True)
    return Path("results", f"run-{hashlib.sha256(measured.encode()).hexdigest()[:8]}")


def _list_cases(suite: "Suite", run: "Run", as_json: bool) -> None:
    plan = sweep_of(suite)

    from framecost.bench.studies.studies import dry_run, sweep_study
    from framecost.reports.pages.dry_run import dry_run_json, dry_run_table

    with progress_bar() as progress:
        rows = dry_run(sweep_study(plan, suite, run), lambda _, share: progress("Counting", share))
    if as_json:
        print_json(dry_run_json(rows))
    else:
        print_table(dry_run_table(rows, suite.labels.of_model))
    say_full_messages(record for record, _ in rows)


def _sweep(suite: "Suite", run: "Run", said: "Annotations", export: Path | None, destination: Destination) -> None:
    with destination.journal(None, run) as journal:
        if suite.executor == "slurm":
            records, problems = _sweep_on_cluster(suite, run, journal)
        else:
            plan = sweep_of(suite)

            from framecost.bench.runs.pipeline import blank_record
            from framecost.bench.studies.studies import sweep_study

            if said.accuracies:
                said = checked(said, [blank_record(case, run).shareable() for case in plan.cases])
            study = sweep_study(plan, suite, run, values.export_folder(export, plan.cases))
            records, problems = list(destination.measure(study, journal).values()), []

        from framecost.reports.pages.sweep import View

        if records:
            # Records that were resumed may hold another budget.
            stored = {(r.run.budget_ms, r.run.budget_mb) for r in records} == {(suite.budget_ms, suite.budget_mb)}
            view = View() if stored else View(budget_ms=suite.budget_ms, budget_mb=suite.budget_mb)
            destination.deliver(records, journal, suite.labels, view, accuracies=said.accuracies, problems=problems)
    if problems:
        raise Failed(*problems)


def _sweep_on_cluster(suite: "Suite", run: "Run", journal: "Journal") -> tuple[list["Record"], list[str]]:
    """Submit the sweep and wait for it. Returns its records, and a sentence if some are missing."""
    from framecost.bench.cluster.sweep import ClusterSweep

    sweep = ClusterSweep(suite, sweep_of, run)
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
        return records, [f"{missing:,} of {sweep.total:,} cases are missing. The same command submits them."]
    return records, []
