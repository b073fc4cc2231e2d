"""framecost table"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from framecost.cli import options
from framecost.errors import InputError
from framecost.limits import DEFAULT_TIMEOUT_S

PAPER_SIZE = 224
PAPER_BACKBONES = ["resnet50", "vit-b16"]


def table(
    models: options.Models = None,
    preset: Annotated[
        Literal["small", "paper", "published"],
        typer.Option(help="paper: ResNet-50 and ViT-B at 8 x 224. published: the architectures of the papers."),
    ] = "small",
    frames: options.Frames = None,
    size: options.Size = None,
    patches: options.Patches = None,
    batch: options.Batch = None,
    classes: options.Classes = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    threads: options.Threads = None,
    settings: options.Settings = None,
    layout: options.Layout = None,
    temporal: options.Temporal = None,
    insert: options.Insert = None,
    baseline: options.Baseline = None,
    views: Annotated[str | None, typer.Option(metavar="CLIPSxCROPS", help="Views of a video at test time.")] = None,
    accuracy: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A model's accuracy, shown as supplied.")
    ] = None,
    effort: options.Effort = "normal",
    timeout: options.Timeout = DEFAULT_TIMEOUT_S,
    out: options.Out = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the results in --out.")] = False,
    format_name: options.Format = None,
    as_json: options.Json = False,
) -> None:
    """Measure the comparison table, or with MODELs the efficiency table of a paper."""
    from framecost.bench.store import require_writable, write_records
    from framecost.bench.workers.worker import Limits, start_server
    from framecost.cli.running import describe_run, new_folder

    folder = out or new_folder("table")
    require_writable(folder)
    _refuse_to_overwrite(folder, overwrite)
    blocks, clips_and_crops = options.inserted(temporal, insert), options.views(views)
    start_server([*(models or []), *options.split(backbone)])
    limits = Limits(timeout)

    from framecost.bench.describing import resolve
    from framecost.bench.journal import locked
    from framecost.bench.planning import Request, plan, with_baselines
    from framecost.bench.recording import make_record
    from framecost.bench.table import measure_table
    from framecost.bench.timing.effort import EFFORTS
    from framecost.cli.output import progress_bar
    from framecost.cli.running import chosen_baseline, exit_if_failed, present
    from framecost.reports.sweep import View

    paper, published = preset == "paper", preset == "published"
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
        layout=layout,
    )
    names = models or _preset_models(published, request.backbones)
    cases = plan(resolve([*names, *blocks], request, limits), request)
    baselines = with_baselines(cases, chosen_baseline(baseline, request, limits))
    supplied = options.accuracies(accuracy, [case.model for case in baselines])
    kind = "published" if published else "efficiency" if models or views or accuracy else "comparison"
    run = describe_run(kind, effort)
    with locked(folder):
        # Another run may have finished there since the first look.
        _refuse_to_overwrite(folder, overwrite)
        with progress_bar() as progress:
            rows = measure_table(baselines, EFFORTS[effort], limits, progress, probe=not published)
        for case, row in rows.items():
            # A baseline that was added at another input is not the model that the accuracy belongs to.
            named = case in cases or all(case.model != other.model for other in cases)
            row |= {"views": clips_and_crops, "accuracy": supplied.get(case.model) if named else None}
        records = [make_record(case, row, run) for case, row in rows.items()]
        write_records(folder, records)
        present({"": records}, folder, View(), format_name, as_json=as_json)
    exit_if_failed(records)


def _refuse_to_overwrite(folder: Path, overwrite: bool) -> None:
    from framecost.bench.store import RESULTS

    if not overwrite and any((folder / name).exists() for name in (RESULTS, "report.md")):
        raise InputError(f"{folder} already holds results. Choose another --out, or add --overwrite.")


def _preset_models(published: bool, backbones: Sequence[str]) -> list[str]:
    from framecost.cli.output import warn
    from framecost.models.article import ARTICLE_ROWS
    from framecost.models.backbones.catalog import family
    from framecost.models.registry import select

    found = [entry for entry in select([*ARTICLE_ROWS, "*"]) if bool(entry.publication) == published]
    for backbone in backbones:
        unfit = [
            e for e in found if family(e.backbone) == family(backbone) != "other" and not e.takes_backbone(backbone)
        ]
        if unfit:
            warn(f"Left out, as they cannot take {backbone}: {', '.join(entry.name for entry in unfit)}.")
            found = [entry for entry in found if entry not in unfit]
    return [entry.name for entry in found]
