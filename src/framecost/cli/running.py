"""What the measuring commands share."""

import datetime
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from framecost.bench.case import Case
from framecost.bench.records import Run
from framecost.bench.workers.worker import CaseFailure, Worker
from framecost.errors import InputError


def in_worker(job: Callable[..., dict[str, Any]], case: Case, timeout_s: float, *args: Any) -> dict[str, Any]:
    try:
        with Worker(threads=case.threads, timeout_s=timeout_s) as worker:
            return worker.call(job, case, *args)
    except CaseFailure as failure:
        if failure.bad_input:
            raise InputError(failure.cause) from None
        print(f"error: {case.model}: {failure.cause}", file=sys.stderr)
        raise typer.Exit(1) from None


def describe_run(kind: str, effort: str) -> Run:
    """The command is stored without --out, which may name a private folder and would not be free again."""
    words, arguments = ["framecost"], iter(sys.argv[1:])
    for word in arguments:
        if word == "--out":
            next(arguments)
        elif not word.startswith("--out=") and word not in ("--overwrite", "--json"):
            words.append(word)
    return Run(kind=kind, command=shlex.join(words), date=datetime.date.today().isoformat(), effort=effort)


def new_folder(command: str) -> Path:
    return Path("results", f"{command}-{datetime.datetime.now():%Y%m%d-%H%M%S}")


def describe_case(case: Case) -> dict[str, str]:
    details = {"backbone": case.backbone, "classes": case.classes, **case.options}
    return {
        "model": f"{case.model}  ({', '.join(f'{k}={v}' for k, v in details.items() if v is not None)})",
        "input": f"{' x '.join(map(str, case.clip_shape()))}  (B x C x T x H x W, {case.dtype}, {case.device})",
    }
