"""From a command's suite to its cases. The workers' server starts first, so that it imports torch while we do."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from framecost.commands.terminal import warn
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.planning.plan import Plan
    from framecost.bench.planning.suite import Suite
    from framecost.bench.records.case import Case


def start_workers(suite: "Suite") -> None:
    from framecost.bench.planning.gpus import gpus_named
    from framecost.bench.workers.worker import start_server

    # A mistyped name is refused before any import of torch.
    gpus_named(suite.gpu or ())
    start_server([*suite.model_names(), *suite.along("backbone")])


def cases_of(suite: "Suite", default_backbones: Sequence[str] = ()) -> list["Case"]:
    """A case for each model on each runtime, for a command that takes one value on each axis."""
    suite.require_models()
    start_workers(suite)

    from framecost.bench.planning.plan import table_cases

    return table_cases(suite, default_backbones, warn)


def cases_of_one_model(suite: "Suite") -> list["Case"]:
    cases = cases_of(suite)
    if (models := len({case.model for case in cases})) > 1:
        raise InputError(f"This command takes one model, and {' '.join(suite.model_names())} names {models}. Name one.")
    return cases


def sweep_of(suite: "Suite") -> "Plan":
    """The plan for every combination of the suite's values."""
    start_workers(suite)

    from framecost.bench.planning.plan import sweep_plan

    try:
        plan = sweep_plan(suite, warn)
        check_video(plan.cases)
    except InputError as error:
        raise InputError(f"{suite.file}: {error}" if suite.file else str(error)) from None
    return plan


def check_video(cases: Sequence["Case"]) -> None:
    """Read --video once before any work, so that its errors and warnings come once too."""
    if cases[0].video is not None:
        from framecost.bench.video.reading import FrameSampler, sample

        longest = FrameSampler(max(case.frames for case in cases))
        for warning in sample(Path(cases[0].video), longest, lambda picture: picture[:1, :1].copy()).warnings:
            warn(f"{cases[0].video}: {warning}")
