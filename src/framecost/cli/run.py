"""framecost run"""

import hashlib
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from framecost.cli import cluster, options
from framecost.cli.axes import Axes, SuiteFile, check_video
from framecost.cli.options import spread
from framecost.cli.output import print_json, print_table, progress_bar, warn
from framecost.cli.presenting import Destination, describe_run
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.planning.labels import Labels
    from framecost.bench.planning.plan import Plan
    from framecost.bench.planning.suite import Suite
    from framecost.bench.records.record import Run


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
        Literal["quick", "normal", "careful"] | None, typer.Option(help=options.EFFORT_HELP + " [default: normal]")
    ] = None,
    max_memory: Annotated[
        str | None, typer.Option(metavar="AMOUNT", help="For one case, as in 4GB. [default: 80% of what is free]")
    ] = None,
    counts_only: options.CountsOnly = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cases, with estimates.")] = False,
    budget_ms: options.BudgetMs = None,
    budget_mb: options.BudgetMb = None,
    export: options.Export = None,
    executor: cluster.Executor = None,
    allocation: cluster.Allocation,
    destination: Destination,
) -> None:
    """Sweep models over frames, sizes and hardware.

    The same command carries on after an interruption.
    """
    from framecost.bench.cluster.slurm import require_slurm
    from framecost.bench.planning.labels import Labels
    from framecost.bench.planning.suite import make_suite, refuse_if_huge

    given = axes.given | {"models": models, "baseline": baseline, "effort": effort, "executor": executor}
    given |= {"counts_only": counts_only or None, "max_memory": max_memory}
    node, labels = asdict(allocation), Labels()
    suite = make_suite(suite_file, given | node | {"budget_ms": budget_ms, "budget_mb": budget_mb}).without_labels(
        labels
    )
    if suite.executor == "local" and (asked := [name for name, value in node.items() if value is not None]):
        raise InputError(f"--{asked[0].replace('_', '-')} is for a cluster. Add --executor slurm.")
    names = options.required(suite.model_names(), suite_file)
    refuse_if_huge(len(set(names)) * suite.cases_per_model(), exact=False)
    if suite.counts_only and (suite.budget_ms or suite.budget_mb):
        raise InputError("A budget needs timings. Leave out --counts-only, or the budget.")
    if export and (suite.executor == "slurm" or suite.counts_only):
        raise InputError("--export keeps the files that are timed here. Leave out --executor and --counts-only.")
    if suite.executor == "slurm" and not dry_run:
        if destination.out == Path(os.devnull):
            raise InputError("Jobs on a cluster hand their results back through a folder. Name one with --out.")
        require_slurm()
    run = describe_run("sweep", suite.effort).but(budget_ms=suite.budget_ms, budget_mb=suite.budget_mb)
    plan = partial(planned, names, suite_file)
    if dry_run:
        _list_cases(plan(suite), suite, run, labels, destination.as_json)
    else:
        _sweep(plan, suite, run, labels, export, replace(destination, out=destination.out or _default_folder(suite)))


def _default_folder(suite: "Suite") -> Path:
    """A folder that is named after what is measured, so that the same command finds it again."""
    allowances = dict.fromkeys(("time_limit", "memory", "account"), True)
    ignored: Any = allowances | dict.fromkeys(("timeout", "max_memory", "budget_ms", "budget_mb"), True)
    measured = suite.model_dump_json(exclude=ignored | {"nodes": {"__all__": allowances}}, exclude_defaults=True)
    return Path("results", f"run-{hashlib.sha256(measured.encode()).hexdigest()[:8]}")


def planned(names: list[str], suite_file: Path | None, suite: "Suite") -> "Plan":
    from framecost.bench.workers.worker import start_server

    # Before this process imports torch, so that the two imports overlap.
    start_server([*names, *(suite.along("backbone"))])

    from framecost.bench.planning.cases import unreached
    from framecost.bench.planning.expansion import expand, first_request, named_variants
    from framecost.bench.planning.plan import sweep_plan
    from framecost.bench.planning.resolve import resolve, resolve_baseline

    try:
        request, limits = first_request(suite), suite.limits()
        groups = expand(resolve(names, request, limits, named_variants(suite)), suite)
        cases = [case for group in groups for case in group]
        check_video(cases)
        for sentence in unreached(cases, replace(request, backbones=suite.along("backbone"))):
            warn(sentence)
        return sweep_plan(groups, resolve_baseline(suite.baseline, request, limits))
    except InputError as error:
        raise InputError(f"{suite_file}: {error}" if suite_file else str(error)) from None


def _list_cases(plan: "Plan", suite: "Suite", run: "Run", labels: "Labels", as_json: bool) -> None:
    from framecost.bench.runs.dry_run import dry_run
    from framecost.bench.runs.stages import sweep_study
    from framecost.reports.pages.dry_run import dry_run_json, dry_run_table

    with progress_bar() as progress:
        rows = dry_run(sweep_study(plan, suite, run), lambda _, share: progress("Counting", share))
    if as_json:
        print_json(dry_run_json(rows))
    else:
        print_table(dry_run_table(rows, labels.of_model))


def _sweep(
    plan: Callable[["Suite"], "Plan"],
    suite: "Suite",
    run: "Run",
    labels: "Labels",
    export: Path | None,
    destination: Destination,
) -> None:
    with destination.journal(None, run) as journal:
        if suite.executor == "slurm":
            records, complete = cluster.sweep_on_cluster(suite, plan, run, journal)
        else:
            whole = plan(suite)

            from framecost.bench.runs.stages import sweep_study

            study = sweep_study(whole, suite, run, options.export_folder(export, whole.cases))
            records, complete = list(destination.measure(study, journal).values()), True

        from framecost.reports.pages.sweep import View

        if records:
            # Records that were resumed may hold another budget.
            stored = {(r.run.budget_ms, r.run.budget_mb) for r in records} == {(suite.budget_ms, suite.budget_mb)}
            view = View() if stored else View(budget_ms=suite.budget_ms, budget_mb=suite.budget_mb)
            destination.deliver(records, journal, labels, view)
    if not complete:
        raise typer.Exit(1)
