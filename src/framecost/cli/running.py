"""What the measuring commands share."""

import datetime
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import typer

from framecost.bench.records.case import Case
from framecost.bench.records.record import Run
from framecost.bench.workers.worker import CaseFailure, Limits, Worker
from framecost.cli.output import complain, warn
from framecost.errors import InputError


def in_worker(job: Callable[..., dict[str, Any]], case: Case, limits: Limits, *args: Any) -> dict[str, Any]:
    try:
        with Worker(case.threads, limits, case.device) as worker:
            return worker.call(job, case, *args)
    except CaseFailure as failure:
        if failure.bad_input:
            raise InputError(failure.cause) from None
        complain(f"{case.model}: {failure.cause}")
        raise typer.Exit(1) from None


def describe_run(kind: str, effort: str, command: Sequence[str] = ()) -> Run:
    """The command is stored without --out, which may name a private folder and would not be free again."""
    words, arguments = [], iter(command or ["framecost", *sys.argv[1:]])
    for word in arguments:
        if word in ("--out", "--framecost-out"):
            next(arguments, None)
        elif not word.startswith(("--out=", "--framecost-out=")) and word not in ("--overwrite", "--json"):
            words.append(word)
    return Run(kind=kind, command=shlex.join(words), date=datetime.date.today().isoformat(), effort=effort)


def check_video(cases: Sequence[Case]) -> None:
    """Read --video once before any work, so that its errors and warnings come once too."""
    if cases[0].video is not None:
        from framecost.bench.video.reading import FrameSampler, sample

        longest = FrameSampler(max(case.frames for case in cases))
        for warning in sample(Path(cases[0].video), longest, lambda picture: picture[:1, :1].copy()).warnings:
            warn(f"{cases[0].video}: {warning}")


def warn_if_classes_are_ignored(cases: Sequence[Case]) -> None:
    """For a command that was given --classes."""
    if ignoring := ", ".join(dict.fromkeys(case.model for case in cases if case.classes is None)):
        warn(f"--classes does not reach {ignoring}. Give the factory a `classes` argument, or use --set.")


def describe_case(case: Case, own_inputs: list[list[int]] | None = None) -> dict[str, str]:
    details = {"backbone": case.backbone, "classes": case.classes, **case.options}
    shapes = " and ".join(" x ".join(map(str, shape)) for shape in own_inputs or [list(case.clip_shape())])
    axes = "the factory's own" if own_inputs else "B x C x T x H x W"
    return {
        "model": f"{case.model}  ({', '.join(f'{k}={v}' for k, v in details.items() if v is not None)})",
        "input": f"{shapes}  ({axes}, {case.dtype}, {case.device})",
    }
