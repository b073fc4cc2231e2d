"""Turn a command's suite into its cases.

Importing torch takes seconds, and both this process and the server that forks the workers must do it. So each function
starts that server before it imports anything that needs torch, and the two imports overlap.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from framecost.commands.terminal import progress_bar, warn
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.planning.plan import Plan
    from framecost.bench.planning.suite import Suite
    from framecost.bench.records.case import Case
    from framecost.bench.records.journal import Journal
    from framecost.bench.records.record import Run


def start_workers(suite: "Suite") -> None:
    """Start the server that forks the workers, and tell it which models and backbones they will build."""
    from framecost.bench.planning.gpus import gpus_named
    from framecost.bench.workers.worker import start_server

    # Looking up the names of --gpu here refuses a mistyped one without the wait for torch.
    gpus_named(suite.gpu or ())
    start_server([*suite.models_and_blocks(), *suite.values_on("backbone")])


def cases_of(suite: "Suite", default_backbones: Sequence[str] = ()) -> list["Case"]:
    """Return a case for each model on each runtime, for a command that takes one value on every other axis."""
    suite.require_models()
    start_workers(suite)

    from framecost.bench.planning.plan import table_cases

    return table_cases(suite, default_backbones, warn)


def cases_of_one_model(suite: "Suite") -> list["Case"]:
    """Return a case for each runtime. A suite that names several models, as a glob can, is refused."""
    cases = cases_of(suite)
    model_count = len({case.model for case in cases})
    if model_count > 1:
        names = " ".join(suite.models_and_blocks())
        raise InputError(f"This command takes one model, and {names} names {model_count}. Name one.")
    return cases


def sweep_of(suite: "Suite") -> "Plan":
    """Return the plan for every combination of the suite's values. An error names the suite's file, if it has one."""
    start_workers(suite)

    from framecost.bench.planning.plan import sweep_plan

    try:
        plan = sweep_plan(suite, warn)
        check_video(plan.cases)
    except InputError as error:
        raise InputError(f"{suite.file}: {error}" if suite.file else str(error)) from None
    return plan


def with_filled_batches(
    baselines: Mapping["Case", "Case | None"], suite: "Suite", run: "Run", journal: "Journal"
) -> dict["Case", "Case"]:
    """Map each case to the same one at the batch that `--batch fill` stands for."""
    from framecost.bench.studies.batches import filled_cases

    with progress_bar() as progress:
        return filled_cases(baselines, run, suite.limits(), journal, progress)


def check_video(cases: Sequence["Case"]) -> None:
    """Read --video once before any work, so that its errors and warnings are not repeated for every case."""
    if cases[0].video is not None:
        from framecost.bench.video.reading import FrameSampler, sample

        longest_clip = FrameSampler(max(case.frames for case in cases))
        # Only the warnings are wanted, so one pixel of each frame is kept.
        sampled = sample(Path(cases[0].video), longest_clip, lambda picture: picture[:1, :1].copy())
        for warning in sampled.warnings:
            warn(f"{cases[0].video}: {warning}")
