"""framecost table"""

import sys
from typing import Annotated, Literal

import typer

from framecost.cli import options
from framecost.errors import InputError

PAPER_SIZE = 224
PAPER_BACKBONES = ["resnet50", "vit-b16"]


def table(
    models: Annotated[list[str] | None, typer.Argument(help="Names or globs. [default: every approach]")] = None,
    preset: Annotated[Literal["small", "paper"], typer.Option(help="paper: ResNet-50 and ViT-B at 8 x 224.")] = "small",
    frames: options.Frames = None,
    size: options.Size = None,
    patches: options.Patches = None,
    batch: options.Batch = 1,
    classes: options.Classes = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    threads: options.Threads = None,
    settings: options.Settings = None,
    effort: options.Effort = "normal",
    timeout: options.Timeout = options.DEFAULT_TIMEOUT_S,
    out: options.Out = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the results in --out.")] = False,
    as_json: options.Json = False,
) -> None:
    """Measure the comparison table and check its claims."""
    from framecost.bench.store import RESULTS, require_writable, write_records
    from framecost.bench.workers.worker import start_server
    from framecost.cli.running import describe_run, new_folder

    folder = out or new_folder("table")
    require_writable(folder)
    if not overwrite and any((folder / name).exists() for name in (RESULTS, "report.md")):
        raise InputError(f"{folder} already holds results. Choose another --out, or add --overwrite.")
    start_server()

    from framecost.bench.planning import Request, plan
    from framecost.bench.table import measure_table
    from framecost.cli.output import print_json, print_table, progress_bar, warn
    from framecost.models.article import ARTICLE_ROWS
    from framecost.models.registry import select
    from framecost.reports.comparison import comparison, overview
    from framecost.reports.markdown import write_report
    from framecost.reports.provenance import problems

    paper = preset == "paper"
    request = Request(
        frames=frames,
        size=size or (PAPER_SIZE if paper and not patches else None),
        patches=patches,
        batch=batch,
        classes=classes,
        backbones=options.split(backbone),
        default_backbones=PAPER_BACKBONES if paper else [],
        device=device,
        threads=threads,
        options=options.model_options(settings),
    )
    cases = plan(select(models or [*ARTICLE_ROWS, "*"]), request)
    with progress_bar() as progress:
        records = measure_table(cases, describe_run("comparison", effort), timeout, progress)
    write_records(folder, records)
    report = write_report(comparison(records), folder)
    if as_json:
        print_json([record.model_dump() for record in records])
    else:
        for each in overview(records):
            print_table(each)
    for problem in problems(records):
        warn(problem)
    print(f"Report: {report}", file=sys.stderr)
    if any(record.status not in ("ok", "unsupported") for record in records):
        raise typer.Exit(1)
