"""The command `framecost run`: a sweep, on this machine or on a Slurm cluster."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from framecost.commands import default_folders, flags, values
from framecost.commands.destination import (
    Destination,
    WithoutOverwrite,
    checked_annotations,
    describe_run,
)
from framecost.commands.flags import SuiteFlags
from framecost.commands.planning import sweep_of, with_filled_batches
from framecost.commands.process import Stopped
from framecost.commands.terminal import print_json, print_table, progress_bar, say, say_full_messages, warn
from framecost.errors import Failed, InputError

if TYPE_CHECKING:
    from framecost.bench.planning.suite import Suite
    from framecost.bench.records.annotations import Annotations
    from framecost.bench.records.journal import Journal
    from framecost.bench.records.record import Record, Run


# The keys of a suite that this command has as flags, beside those that every measuring command has.
_EXTRA_KEYS = (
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
# Of the messages about Slurm jobs that ended early and cases that failed, only this many are printed.
_MOST_JOB_WARNINGS = 5


def run(
    *,
    suite: Annotated["Suite", SuiteFlags(*_EXTRA_KEYS, several=True, fills_batch=True)],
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
    refuse_if_huge(len(set(suite.models_and_blocks())) * suite.cases_per_model(), exact=False)
    if suite.counts_only and suite.budget_ms:
        raise InputError("--budget-ms needs timings. Leave out --counts-only, or the budget.")
    if export and (suite.executor == "slurm" or suite.counts_only):
        raise InputError("--export keeps the files that are timed here. Leave out --executor and --counts-only.")
    if suite.counts_only or dry_run or suite.executor == "slurm":
        suite.refuse_fill("which --counts-only, --dry-run and --executor slurm do not do")
    if suite.executor == "slurm" and not dry_run:
        if destination.out == Path(os.devnull):
            raise InputError("Jobs on a cluster hand their results back through a folder. Name one with --out.")
        require_slurm()
    run = describe_run("sweep", suite.effort).but(budget_ms=suite.budget_ms, budget_mb=suite.budget_mb)
    if dry_run:
        _list_cases(suite, run, destination.as_json)
    else:
        annotations = values.annotations({}, suite.labels.by_model(accuracy), None)
        folder = destination.out or default_folders.for_sweep(suite)
        _sweep(suite, run, annotations, export, replace(destination, out=folder))


def _list_cases(suite: "Suite", run: "Run", as_json: bool) -> None:
    """Do --dry-run: count each case, and print it with its estimates. Nothing is timed or stored."""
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


def _sweep(
    suite: "Suite", run: "Run", annotations: "Annotations", export: Path | None, destination: Destination
) -> None:
    """Measure the cases that the folder lacks, and report on all of them. `export` is the folder of --export."""
    with destination.journal(None, run) as journal:
        if suite.executor == "slurm":
            records, problems = _sweep_on_cluster(suite, run, journal)
        else:
            plan = sweep_of(suite)
            if suite.fills_batch():
                plan = plan.with_cases(with_filled_batches(plan.baselines, suite, run, journal))

            from framecost.bench.runs.pipeline import blank_record
            from framecost.bench.studies.studies import sweep_study

            if annotations.accuracies:
                annotations = checked_annotations(
                    annotations, [blank_record(case, run).shareable() for case in plan.cases]
                )
            study = sweep_study(plan, suite, run, values.export_folder(export, plan.cases))
            records = list(destination.measure(study, journal).values())
            problems = []

        from framecost.reports.pages.sweep import View

        if records:
            # A report takes its budgets from its records. Reused records may hold those of an earlier command,
            # and the view then overrides them.
            stored_budgets = {(record.run.budget_ms, record.run.budget_mb) for record in records}
            if stored_budgets == {(suite.budget_ms, suite.budget_mb)}:
                view = View()
            else:
                view = View(budget_ms=suite.budget_ms, budget_mb=suite.budget_mb)
            destination.deliver(
                records, journal, suite.labels, view, accuracies=annotations.accuracies, problems=problems
            )
    if problems:
        raise Failed(*problems)


def _sweep_on_cluster(suite: "Suite", run: "Run", journal: "Journal") -> tuple[list["Record"], list[str]]:
    """Submit the sweep and wait for it. Returns its records, and a sentence if some are missing."""
    from framecost.bench.cluster.sweep import ClusterSweep

    sweep = ClusterSweep(suite, sweep_of, run)
    sweep.start(journal, say)
    try:
        with progress_bar() as progress:
            job_messages = sweep.wait(lambda share: progress("Waiting for Slurm", share))
    except Stopped:
        cancel = "; ".join(f"scancel --name {name}" for name in sweep.job_names())
        say(f"The jobs go on, and the same command picks them up. To stop them: {cancel}")
        raise
    for message in job_messages[:_MOST_JOB_WARNINGS]:
        warn(message)
    records = sweep.records()
    missing = sweep.total - len(records)
    if missing:
        return records, [f"{missing:,} of {sweep.total:,} cases are missing. The same command submits them."]
    return records, []
