"""What the measuring commands share."""

import datetime
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from framecost.bench.case import Case
from framecost.bench.records import Record, Run
from framecost.bench.workers.worker import CaseFailure, Worker
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.planning import Request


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


def chosen_baseline(name: str | None, request: "Request", timeout_s: float) -> str | None:
    from framecost.bench.describing import resolve

    if name is None:
        return None
    found = resolve([name], request, timeout_s)
    if len(found) > 1:
        raise InputError(f"--baseline {name} matches {len(found)} models. Name one.")
    return found[0].name


def describe_case(case: Case, own_inputs: list[list[int]] | None = None) -> dict[str, str]:
    details = {"backbone": case.backbone, "classes": case.classes, **case.options}
    shapes = " and ".join(" x ".join(map(str, shape)) for shape in own_inputs or [list(case.clip_shape())])
    axes = "the factory's own" if own_inputs else "B x C x T x H x W"
    return {
        "model": f"{case.model}  ({', '.join(f'{k}={v}' for k, v in details.items() if v is not None)})",
        "input": f"{shapes}  ({axes}, {case.dtype}, {case.device})",
    }


def present(records: Sequence[Record], folder: Path, *, as_json: bool = False) -> None:
    """Write the report, and print its main tables and its problems."""
    from framecost.cli.output import print_json, print_table, warn
    from framecost.reports.kinds import report_of
    from framecost.reports.markdown import write_report
    from framecost.reports.provenance import problems

    tables, document = report_of(records)
    report = write_report(document, folder)
    if as_json:
        print_json([record.model_dump() for record in records])
    else:
        for table in tables:
            print_table(table)
    for problem in problems(records):
        warn(problem)
    print(f"Report: {report}", file=sys.stderr)
