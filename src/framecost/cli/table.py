"""framecost table"""

from collections.abc import Sequence
from typing import Annotated, Literal

import typer

from framecost.cli import options
from framecost.limits import DEFAULT_TIMEOUT_S

PAPER_SIZE = 224
PAPER_BACKBONES = ["resnet50", "vit-b16"]
MOVEMENT_MODELS = ["shift", "attention-divided", "conv3d", "fusion-early"]


def table(
    models: options.Models = None,
    preset: Annotated[
        Literal["small", "paper", "published", "movement"],
        typer.Option(
            help="paper: ResNet-50 and ViT-B at 8 x 224. published: the architectures of the papers. "
            "movement: what the shift and other data movement cost."
        ),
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
    video: options.Video = None,
    flow: options.Flow = None,
    views: options.Views = None,
    accuracy: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A model's accuracy, shown as supplied.")
    ] = None,
    effort: options.Effort = "normal",
    timeout: options.Timeout = DEFAULT_TIMEOUT_S,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    format_name: options.Format = None,
    as_json: options.Json = False,
) -> None:
    """Measure the comparison table, or with MODELs the efficiency table of a paper."""
    from framecost.bench.store import require_empty, write_records
    from framecost.bench.workers.worker import Limits, start_server
    from framecost.cli.running import describe_run, new_folder

    folder = out or new_folder("table")
    require_empty(folder, overwrite)
    blocks, clips_and_crops = options.inserted(temporal, insert), options.views(views)
    start_server([*(models or []), *options.split(backbone)])
    limits = Limits(timeout)

    from framecost.bench.describing import resolve
    from framecost.bench.journal import locked
    from framecost.bench.planning import Request, plan, with_baselines
    from framecost.bench.recording import make_record
    from framecost.bench.table import measure_table, shift_variants
    from framecost.bench.timing.effort import EFFORTS
    from framecost.cli.output import progress_bar
    from framecost.cli.running import check_video, chosen_baseline, exit_if_failed, present
    from framecost.reports.sweep import View

    paper, published, movement = (preset == name for name in ("paper", "published", "movement"))
    request = Request(
        frames=frames,
        size=size or (PAPER_SIZE if paper and not patches else None),
        patches=patches,
        batch=batch,
        classes=classes,
        backbones=options.split(backbone),
        default_backbones=PAPER_BACKBONES if paper else PAPER_BACKBONES[:1] if movement else [],
        device=device,
        threads=threads,
        options=options.model_options(settings),
        layout=layout,
        video=video,
        flow=flow,
    )
    names = models or (MOVEMENT_MODELS if movement else _preset_models(published, request.backbones))
    cases = plan(resolve([*names, *blocks], request, limits), request)
    if movement:
        cases = [variant for case in cases for variant in shift_variants(case, request.options)]
    check_video(cases)
    baselines = with_baselines(cases, chosen_baseline(baseline, request, limits))
    supplied = options.accuracies(accuracy, [case.model for case in baselines])
    kind = preset if published or movement else "efficiency" if models or views or accuracy else "comparison"
    run = describe_run(kind, effort)
    with locked(folder):
        # Another run may have finished there since the first look.
        require_empty(folder, overwrite)
        with progress_bar() as progress:
            rows = measure_table(baselines, EFFORTS[effort], limits, progress, probe=not (published or movement))
        for case, row in rows.items():
            # A baseline that was added at another input is not the model that the accuracy belongs to.
            named = case in cases or all(case.model != other.model for other in cases)
            row |= {"views": clips_and_crops, "accuracy": supplied.get(case.model) if named else None}
        records = [make_record(case, row, run) for case, row in rows.items()]
        write_records(folder, records)
        present({"": records}, folder, View(), format_name, as_json=as_json)
    exit_if_failed(records)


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
