"""What the measuring commands share."""

import datetime
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from framecost.bench.case import Case
from framecost.bench.records import Record, Run
from framecost.bench.workers.worker import CaseFailure, Limits, Worker
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.planning import Request
    from framecost.reports.sweep import View

_MOST_ROWS = 100
_MOST_WARNINGS = 12


def in_worker(job: Callable[..., dict[str, Any]], case: Case, limits: Limits, *args: Any) -> dict[str, Any]:
    try:
        with Worker(case.threads, limits, case.device) as worker:
            return worker.call(job, case, *args)
    except CaseFailure as failure:
        if failure.bad_input:
            raise InputError(failure.cause) from None
        print(f"error: {case.model}: {failure.cause}", file=sys.stderr)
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


def new_folder(command: str) -> Path:
    return Path("results", f"{command}-{datetime.datetime.now():%Y%m%d-%H%M%S}")


def chosen_baseline(name: str | None, request: "Request", limits: Limits) -> str | None:
    from framecost.bench.describing import resolve

    if name is None:
        return None
    found = resolve([name], request, limits)
    if len(found) > 1:
        raise InputError(f"--baseline {name} matches {len(found)} models. Name one.")
    return found[0].name


def only_case(names: Sequence[str], request: "Request", limits: Limits) -> Case:
    from framecost.bench.describing import resolve
    from framecost.bench.planning import plan

    cases = plan(resolve(names, request, limits), request)
    if len(cases) > 1:
        raise InputError(f"This command takes one model, and {' '.join(names)} names {len(cases)}. Name one.")
    return cases[0]


def check_video(cases: Sequence[Case]) -> None:
    """Read --video once before any work, so that its errors and warnings come once too."""
    if cases[0].video is not None:
        from framecost.bench.video.reading import Sampler, sample
        from framecost.cli.output import warn

        longest = Sampler(max(case.frames for case in cases))
        for warning in sample(Path(cases[0].video), longest, lambda picture: picture[:1, :1].copy()).warnings:
            warn(f"{cases[0].video}: {warning}")


def describe_case(case: Case, own_inputs: list[list[int]] | None = None) -> dict[str, str]:
    details = {"backbone": case.backbone, "classes": case.classes, **case.options}
    shapes = " and ".join(" x ".join(map(str, shape)) for shape in own_inputs or [list(case.clip_shape())])
    axes = "the factory's own" if own_inputs else "B x C x T x H x W"
    return {
        "model": f"{case.model}  ({', '.join(f'{k}={v}' for k, v in details.items() if v is not None)})",
        "input": f"{shapes}  ({axes}, {case.dtype}, {case.device})",
    }


def present(
    folders: Mapping[str, Sequence[Record]],
    target: Path,
    view: "View",
    format_name: str | None,
    *,
    as_json: bool,
    quiet: bool = False,
) -> None:
    """Write the report, and print its main tables and its problems. With `quiet`, only its problems."""
    from framecost.cli.output import print_json, print_table, warn
    from framecost.reports.axes import Axes
    from framecost.reports.exports import FORMATS, write_tables
    from framecost.reports.joining import join
    from framecost.reports.kinds import report_of
    from framecost.reports.markdown import write_report
    from framecost.reports.provenance import problems

    records = join(folders)
    tables, document = report_of(records, view)
    report = write_report(document, target)
    if quiet:
        pass
    elif as_json:
        print_json([record.model_dump() for record in records])
    elif format_name:
        print(FORMATS[format_name][1](tables[0]))
    else:
        for table in tables:
            print_table(table, most_rows=_MOST_ROWS)
    trouble = problems(records, (lambda r: r.video or "") if records[0].run.kind == "video" else Axes(records).name)
    for problem in trouble[-_MOST_WARNINGS:]:
        warn(problem)
    if len(trouble) > _MOST_WARNINGS:
        warn(f"The report lists {len(trouble) - _MOST_WARNINGS:,} more problems.")
    print(f"Report: {report}", file=sys.stderr)
    if format_name:
        print(f"Every table: {write_tables(document, target, format_name)}", file=sys.stderr)


def exit_if_failed(records: Sequence[Record]) -> None:
    if any(record.status not in ("ok", "unsupported") for record in records):
        raise typer.Exit(1)
