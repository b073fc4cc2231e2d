"""framecost table"""

from dataclasses import replace
from typing import Annotated, Literal

from typer import Option

from framecost.cli import options
from framecost.cli.options import spread
from framecost.cli.output import warn
from framecost.cli.presenting import Destination, describe_run
from framecost.cli.selection import Selection, check_video


@spread("destination")
@spread("selection")
def table(
    *,
    models: options.Models = None,
    preset: Annotated[
        Literal["small", "paper", "modern", "published", "movement"],
        Option(
            help="small: ResNet-18 and ViT-S at 8 x 112. paper: ResNet-50 and ViT-B at 8 x 224. "
            "modern: the approaches that came after the article. "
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
    export: options.Export = None,
    effort: options.Effort = "normal",
    destination: Destination,
) -> None:
    """Measure the comparison table, or with MODELs a paper's table."""
    *_, usual_views = [None, *(options.views(text) for text in views or [] if "=" not in text)]
    kind = "efficiency" if models or views or accuracy else "comparison"
    run, limits = (
        describe_run(preset if preset in ("modern", "published", "movement") else kind, effort),
        selection.limits,
    )
    with destination.journal("table", run) as journal:
        selection.start_workers(selection.names(models))

        from framecost.bench.planning import presets
        from framecost.bench.planning.cases import Plan, with_baselines
        from framecost.bench.planning.resolve import resolve_baseline
        from framecost.bench.records.measurements import Supplied
        from framecost.bench.runs.stages import table_study

        if preset == "paper" and not (selection.size or selection.patches):
            selection = replace(selection, size=str(presets.PAPER_SIZE))
        names = selection.names(models or presets.preset_models(preset, options.split(selection.backbone), warn))
        cases, request = selection.cases(names, presets.BACKBONES.get(preset, ()), baseline), selection.request()
        cases, optional = presets.shift_study(cases, request.options) if preset == "movement" else (cases, [])
        # Among several runtimes, one that cannot take the request is a row.
        optional += cases if len({case.runtime for case in cases}) > 1 else []
        check_video(cases)
        baselines = with_baselines(cases, resolve_baseline(baseline, request, limits))

        names = [case.model for case in baselines]
        accuracies = options.by_model("--accuracy", accuracy, names, options.accuracy)
        own_views = options.by_model("--views", [text for text in views or [] if "=" in text], names, options.views)
        supplied = {}
        for case in baselines:
            # A baseline that was added at another input is not the model that the accuracy belongs to.
            named = case in cases or all(case.model != other.model for other in cases)
            own_accuracy = accuracies.get(case.model) if named else None
            supplied[case] = Supplied(views=own_views.get(case.model, usual_views), accuracy=own_accuracy)

        study = table_study(
            Plan([list(baselines)], baselines), run, limits, supplied, optional, options.export_folder(export, cases)
        )
        destination.deliver(list(destination.measure(study, journal).values()), journal)
