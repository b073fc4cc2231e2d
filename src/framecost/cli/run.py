"""framecost run"""

import hashlib
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from framecost.cli import cluster, options
from framecost.cli.axes import Axes, SuiteFile
from framecost.cli.options import spread
from framecost.cli.presenting import Destination, exit_if_failed
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.cluster.sweep import Plan
    from framecost.bench.planning.suite import Suite
    from framecost.bench.records.case import Case
    from framecost.bench.records.journal import Journal
    from framecost.bench.records.record import Record, Run


@spread("destination", without=("overwrite",))
@spread("allocation")
@spread("axes")
def run(
    *,
    models: options.Models = None,
    suite_file: SuiteFile = None,
    axes: Axes,
    baseline: options.Baseline = None,
    effort: Annotated[
        Literal["quick", "normal", "careful"] | None, typer.Option(help=options.HELP["effort"] + " [default: normal]")
    ] = None,
    max_memory: Annotated[
        str | None, typer.Option(metavar="AMOUNT", help="For one case, as in 4GB. [default: 80% of what is free]")
    ] = None,
    counts_only: Annotated[bool, typer.Option("--counts-only", help="Skip timing and fvcore's trace.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cases, with estimates.")] = False,
    budget_ms: options.BudgetMs = None,
    budget_mb: options.BudgetMb = None,
    executor: cluster.Executor = None,
    allocation: cluster.Allocation,
    destination: Destination,
) -> None:
    """Sweep models over frames, sizes and hardware.

    The same command carries on after an interruption.
    """
    from framecost.bench.cluster.slurm import require_slurm
    from framecost.bench.planning.suite import block_references, make_suite, refuse_if_huge
    from framecost.bench.records.store import require_writable
    from framecost.bench.workers.worker import start_server

    given = axes.given() | {"models": models, "baseline": baseline, "effort": effort, "executor": executor}
    given |= {"counts_only": counts_only or None, "max_memory": max_memory}
    node = asdict(allocation)
    suite = make_suite(suite_file, given | node | {"budget_ms": budget_ms, "budget_mb": budget_mb})
    if suite.executor == "local" and (asked := [name for name, value in node.items() if value is not None]):
        raise InputError(f"--{asked[0].replace('_', '-')} is for a cluster. Add --executor slurm.")
    names = options.required([*(suite.models or []), *block_references(suite.temporal, suite.insert)])
    refuse_if_huge(len(set(names)) * suite.cases_per_model(), exact=False)
    if suite.counts_only and (suite.budget_ms or suite.budget_mb):
        raise InputError("A budget needs timings. Leave out --counts-only, or the budget.")
    folder = destination.out or _default_folder(suite)
    if not dry_run:
        require_writable(folder)
    if suite.executor == "slurm" and not dry_run:
        require_slurm()
    start_server([*names, *(suite.backbone or [])])

    plan = partial(_plan, names, suite_file)
    if dry_run:
        _list_cases([case for group in plan(suite)[0] for case in group], suite, destination.as_json)
    else:
        _sweep(suite, plan, folder, destination)


def _default_folder(suite: "Suite") -> Path:
    """Named after what is measured, so that the same command finds it again."""
    allowances = dict.fromkeys(("time_limit", "memory", "account"), True)
    ignored: Any = allowances | dict.fromkeys(("timeout", "max_memory", "budget_ms", "budget_mb"), True)
    measured = suite.model_dump_json(exclude=ignored | {"nodes": {"__all__": allowances}}, exclude_defaults=True)
    return Path("results", f"run-{hashlib.sha256(measured.encode()).hexdigest()[:8]}")


def _plan(names: list[str], suite_file: Path | None, suite: "Suite") -> "Plan":
    from framecost.bench.planning.cases import expand, first_request, named_variants, with_sweep_baselines
    from framecost.bench.planning.resolve import resolve, resolve_baseline
    from framecost.cli.running import check_video, warn_if_classes_are_ignored

    try:
        request, limits = first_request(suite), suite.limits()
        groups = expand(resolve(names, request, limits, named_variants(suite)), suite)
        cases = [case for group in groups for case in group]
        check_video(cases)
        if suite.classes:
            warn_if_classes_are_ignored(cases)
        return with_sweep_baselines(groups, resolve_baseline(suite.baseline, request, limits))
    except InputError as error:
        raise InputError(f"{suite_file}: {error}" if suite_file else str(error)) from None


def _list_cases(cases: list["Case"], suite: "Suite", as_json: bool) -> None:
    from framecost.bench.runs.dry_run import estimate
    from framecost.bench.timing.rounds import EFFORTS
    from framecost.cli.output import print_json, print_table, progress_bar
    from framecost.reports.pages.dry_run import dry_run_table

    with progress_bar() as progress:
        effort = None if suite.counts_only else EFFORTS[suite.effort]
        rows = estimate(cases, effort, suite.limits(), lambda share: progress("Counting", share))
    if as_json:
        print_json(rows)
    else:
        print_table(dry_run_table(rows))


def _sweep(suite: "Suite", plan: Callable[["Suite"], "Plan"], folder: Path, destination: Destination) -> None:
    from framecost.bench.records.journal import Journal, locked
    from framecost.cli.output import warn
    from framecost.cli.running import describe_run
    from framecost.reports.pages.sweep import View

    budgets = {"budget_ms": suite.budget_ms, "budget_mb": suite.budget_mb}
    run = describe_run("sweep", suite.effort).model_copy(update=budgets)
    measure = cluster.sweep_on_cluster if suite.executor == "slurm" else _sweep_here
    with locked(folder):
        records, complete = measure(suite, plan, run, folder, Journal(folder, warn))
        if records:
            # Records that were resumed may hold another budget.
            stored = {(r.run.budget_ms, r.run.budget_mb) for r in records} == {(suite.budget_ms, suite.budget_mb)}
            view = View() if stored else View(budget_ms=suite.budget_ms, budget_mb=suite.budget_mb)
            destination.present({"": records}, folder, view)
    if not complete:
        raise typer.Exit(1)
    exit_if_failed(records)


def _sweep_here(
    suite: "Suite", plan: Callable[["Suite"], "Plan"], run: "Run", folder: Path, journal: "Journal"
) -> tuple[list["Record"], bool]:
    from framecost.bench.runs.pipeline import Sweep
    from framecost.bench.runs.resume import Worklist
    from framecost.cli.output import progress_bar, say, warn
    from framecost.reports.data import cells

    groups, baselines = plan(suite)
    work, total = Worklist(baselines, journal.records, suite.manner()), len(baselines)
    work.set_aside_outdated(journal, warn)
    say(f"{cells.cases(total)}, {total - len(work.todo):,} already in {folder}.")
    try:
        with progress_bar() as progress:
            progress("Measuring", 0)
            Sweep(work, journal, run, suite.limits()).measure(groups, lambda share: progress("Measuring", share))
    except KeyboardInterrupt:
        saved = total - len(work.todo)
        say(f"Interrupted with {saved:,} of {total:,} cases saved. The same command carries on.")
        raise
    return work.saved(journal), True
