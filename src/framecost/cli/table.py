"""framecost table"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from framecost.cli import options
from framecost.cli.options import spread
from framecost.cli.presenting import Destination
from framecost.cli.selection import Selection
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.records.case import Case

_PAPER_SIZE = "224"
_BACKBONES = {"paper": ["resnet50", "vit-b16"], "movement": ["resnet50"]}
_MOVEMENT_MODELS = ["shift", "attention-divided", "conv3d", "fusion-early"]


@spread("destination")
@spread("selection")
def table(
    *,
    models: options.Models = None,
    preset: Annotated[
        Literal["small", "paper", "published", "movement"],
        Option(
            help="small: ResNet-18 and ViT-S at 8 x 112. paper: ResNet-50 and ViT-B at 8 x 224. "
            "published: the architectures of the papers. movement: what the shift and other data movement cost."
        ),
    ] = "small",
    selection: Selection,
    baseline: options.Baseline = None,
    views: Annotated[
        list[str] | None,
        Option(
            metavar="[MODEL=]CLIPSxCROPS", help="Views of a video at test time, as in 10x3: for all models, or for one."
        ),
    ] = None,
    accuracy: Annotated[
        list[str] | None,
        Option(metavar="MODEL=VALUE", help="A model's accuracy, shown as supplied. Repeat it for each."),
    ] = None,
    effort: options.Effort = "normal",
    destination: Destination,
) -> None:
    """Measure the comparison table, or with MODELs a paper's table."""
    if preset == "movement" and (selection.optimize or "").strip() in ("tuned", "compile"):
        raise InputError("Tuning and compiling replace the shifts that this preset compares. Leave out --optimize.")
    folder, limits = destination.free_folder("table"), selection.limits
    *_, usual_views = [None, *(options.views(text) for text in views or [] if "=" not in text)]
    cases = _cases(preset, models, selection)

    from framecost.bench.planning.cases import with_baselines
    from framecost.bench.planning.presets import shift_study
    from framecost.bench.planning.resolve import resolve_baseline
    from framecost.bench.records.journal import locked
    from framecost.bench.records.store import require_empty
    from framecost.bench.runs.recording import make_record
    from framecost.bench.runs.table import measure_table
    from framecost.bench.timing.rounds import EFFORTS
    from framecost.cli.output import progress_bar
    from framecost.cli.running import check_video, describe_run

    request, is_study = selection.request(), preset in ("published", "movement")
    cases, optional = shift_study(cases, request.options) if preset == "movement" else (cases, [])
    check_video(cases)
    baselines = with_baselines(cases, resolve_baseline(baseline, request, limits))
    names = [case.model for case in baselines]
    supplied = options.by_model("--accuracy", accuracy, names, options.accuracy)
    own_views = options.by_model("--views", [text for text in views or [] if "=" in text], names, options.views)
    run = describe_run(preset if is_study else "efficiency" if models or views or accuracy else "comparison", effort)

    with locked(folder):
        # Another run may have finished there since the first look.
        require_empty(folder, destination.overwrite)
        with progress_bar() as progress:
            rows = measure_table(baselines, EFFORTS[effort], limits, progress, probe=not is_study, optional=optional)
        for case, row in rows.items():
            # A baseline that was added at another input is not the model that the accuracy belongs to.
            named = case in cases or all(case.model != other.model for other in cases)
            row |= {
                "views": own_views.get(case.model, usual_views),
                "accuracy": supplied.get(case.model) if named else None,
            }
        destination.deliver([make_record(case, row, run) for case, row in rows.items()], folder)


def _cases(preset: str, models: Sequence[str] | None, selection: Selection) -> list["Case"]:
    selection.start_workers(selection.names(models))
    if preset == "paper" and not (selection.size or selection.patches):
        selection = replace(selection, size=_PAPER_SIZE)
    if not models:
        backbones = options.split(selection.backbone)
        models = _MOVEMENT_MODELS if preset == "movement" else _preset_models(preset == "published", backbones)
    return selection.cases(selection.names(models), _BACKBONES.get(preset, ()))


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
