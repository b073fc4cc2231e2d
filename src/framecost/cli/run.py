"""framecost run"""

import hashlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from framecost.cli import axes, options
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.case import Case
    from framecost.bench.suite import Suite
    from framecost.bench.workers.worker import Limits


def run(
    models: options.Models = None,
    suite_file: axes.SuiteFile = None,
    frames: axes.Frames = None,
    size: axes.Size = None,
    patches: axes.Patches = None,
    batch: axes.Batch = None,
    classes: axes.Classes = None,
    backbone: axes.Backbone = None,
    device: axes.Device = None,
    threads: axes.Threads = None,
    dtype: axes.Dtype = None,
    optimize: axes.Optimize = None,
    mode: axes.Mode = None,
    fps: axes.Fps = None,
    settings: axes.Settings = None,
    video: options.Video = None,
    flow: options.Flow = None,
    layout: options.Layout = None,
    temporal: options.Temporal = None,
    insert: options.Insert = None,
    baseline: options.Baseline = None,
    effort: Annotated[
        Literal["quick", "normal", "careful"] | None, typer.Option(help="How long to keep sampling. [default: normal]")
    ] = None,
    timeout: Annotated[float | None, options.TIMEOUT] = None,
    max_memory: Annotated[
        str | None, typer.Option(metavar="AMOUNT", help="For one case, as in 4GB. [default: 80% of what is free]")
    ] = None,
    counts_only: Annotated[bool, typer.Option("--counts-only", help="Skip timing and fvcore's trace.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cases, with estimates.")] = False,
    budget_ms: options.BudgetMs = None,
    budget_mb: options.BudgetMb = None,
    out: options.Out = None,
    format_name: options.Format = None,
    as_json: options.Json = False,
) -> None:
    """Sweep models over frames, sizes and hardware. The same command carries on after an interruption."""
    from framecost.bench.store import require_writable
    from framecost.bench.suite import block_references, make_suite, refuse_if_huge
    from framecost.bench.workers.worker import Limits, start_server

    grid = {"frames": frames, "size": size, "patches": patches, "batch": batch, "classes": classes}
    grid |= {"backbone": backbone, "device": device, "threads": threads, "dtype": dtype}
    grid |= {"optimize": optimize, "mode": mode, "fps": fps}
    given: dict[str, Any] = {"models": models, "set": options.option_axes(settings), "counts_only": counts_only or None}
    given |= {"layout": layout, "temporal": temporal, "insert": insert, "baseline": baseline, "effort": effort}
    given |= {"video": video, "flow": flow}
    given |= {"timeout": timeout, "max_memory": max_memory, "budget_ms": budget_ms, "budget_mb": budget_mb}
    suite = make_suite(suite_file, grid | given)
    names = options.required([*(suite.models or []), *block_references(suite.temporal, suite.insert)])
    refuse_if_huge(len(set(names)) * suite.cases_per_model(), exact=False)
    if suite.counts_only and (suite.budget_ms or suite.budget_mb):
        raise InputError("A budget needs timings. Leave out --counts-only, or the budget.")
    folder = out or _default_folder(suite)
    if not dry_run:
        require_writable(folder)
    start_server([*names, *(suite.backbone or [])])

    limits = Limits(suite.timeout or Limits.timeout_s, suite.max_memory)
    groups, baselines = _plan(names, suite, limits, suite_file)
    if dry_run:
        _list_cases([case for group in groups for case in group], suite, limits, as_json)
    else:
        _sweep(groups, baselines, suite, limits, folder, format_name, as_json)


def _default_folder(suite: "Suite") -> Path:
    """Named after what is measured, so that the same command finds it again."""
    measured = suite.model_dump_json(exclude={"timeout", "max_memory", "budget_ms", "budget_mb"})
    return Path("results", f"run-{hashlib.sha256(measured.encode()).hexdigest()[:8]}")


def _plan(
    names: list[str], suite: "Suite", limits: "Limits", suite_file: Path | None
) -> tuple[list[list["Case"]], dict["Case", "Case | None"]]:
    from framecost.bench.describing import resolve
    from framecost.bench.grid import expand, first_request, named_variants, with_sweep_baselines
    from framecost.cli.running import check_video, chosen_baseline

    try:
        request = first_request(suite)
        groups = expand(resolve(names, request, limits, named_variants(suite)), suite)
        check_video([case for group in groups for case in group])
        return with_sweep_baselines(groups, chosen_baseline(suite.baseline, request, limits))
    except InputError as error:
        raise InputError(f"{suite_file}: {error}" if suite_file else str(error)) from None


def _list_cases(cases: list["Case"], suite: "Suite", limits: "Limits", as_json: bool) -> None:
    from framecost.bench.estimates import estimate
    from framecost.bench.timing.effort import EFFORTS
    from framecost.cli.output import print_json, print_table, progress_bar
    from framecost.reports.dry_run import dry_run_table

    with progress_bar() as progress:
        effort = None if suite.counts_only else EFFORTS[suite.effort]
        rows = estimate(cases, effort, limits, lambda share: progress("Counting", share))
    if as_json:
        print_json(rows)
    else:
        print_table(dry_run_table(rows))


def _sweep(
    groups: list[list["Case"]],
    baselines: dict["Case", "Case | None"],
    suite: "Suite",
    limits: "Limits",
    folder: Path,
    format_name: str | None,
    as_json: bool,
) -> None:
    from framecost.bench.journal import Journal, locked
    from framecost.bench.sweep import Sweep
    from framecost.cli.output import progress_bar, warn
    from framecost.cli.running import describe_run, exit_if_failed, present
    from framecost.reports.sweep import View

    budgets = {"budget_ms": suite.budget_ms, "budget_mb": suite.budget_mb}
    run = describe_run("sweep", suite.effort).model_copy(update=budgets)
    with locked(folder):
        sweep = Sweep(baselines, Journal(folder, warn), run, limits, counts_only=suite.counts_only)
        sweep.set_aside_outdated(warn)
        total = len(baselines)
        print(f"{total:,} cases, {total - len(sweep.todo):,} already in {folder}.", file=sys.stderr)
        try:
            with progress_bar() as progress:
                progress("Measuring", 0)
                sweep.measure(groups, lambda share: progress("Measuring", share))
        except KeyboardInterrupt:
            saved = total - len(sweep.todo)
            print(f"Interrupted with {saved:,} of {total:,} cases saved. The same command carries on.", file=sys.stderr)
            raise
        view = View(budget_ms=suite.budget_ms, budget_mb=suite.budget_mb)
        present({"": sweep.records()}, folder, view, format_name, as_json=as_json)
    exit_if_failed(sweep.records())
