"""framecost table"""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from framecost.cli import options
from framecost.cli.axes import Selection, check_video
from framecost.cli.options import spread
from framecost.cli.output import warn
from framecost.cli.presenting import Destination, annotated, describe_run
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.records.annotations import Annotations
    from framecost.bench.records.record import Record


@spread("destination")
@spread("selection")
def table(
    *,
    models: options.Models = None,
    preset: Annotated[
        Literal["small", "paper", "modern", "published", "movement"],
        Option(
            help="small: ResNet-18 and ViT-S on 2 clips of 8 x 96. paper: ResNet-50 and ViT-B at 8 x 224. "
            "modern: the approaches that came after the article. "
            "published: the architectures of the papers. movement: what the shift and other data movement cost."
        ),
    ] = "small",
    selection: Selection,
    baseline: options.Baseline = None,
    views: options.Views = None,
    accuracy: options.Accuracy = None,
    counts_only: options.CountsOnly = False,
    export: options.Export = None,
    effort: options.Effort = "normal",
    destination: Destination,
) -> None:
    """Measure the comparison table, or with MODELs a paper's table."""
    if counts_only and export:
        raise InputError("--export keeps the files that are timed. Leave out --counts-only.")
    selection, models, baseline, labels = selection.without_labels(models, baseline)
    said = options.annotations(labels.of_model, labels.by_model(accuracy), labels.by_model(views))
    kind = "efficiency" if models or views or accuracy else "comparison"
    kind = preset if preset in ("modern", "published", "movement") else kind
    run, limits = describe_run(kind, "" if counts_only else effort), selection.limits
    with destination.journal("table", run) as journal:
        selection.start_workers(selection.names(models))

        from framecost.bench.planning import presets
        from framecost.bench.planning.plan import Plan, repeated_baselines, with_baselines
        from framecost.bench.planning.resolve import resolve_baseline
        from framecost.bench.records.measurements import Supplied
        from framecost.bench.runs.pipeline import blank_record
        from framecost.bench.runs.stages import table_study

        if preset == "paper" and not selection.has_any("size", "patches"):
            selection = selection.but(size=str(presets.PAPER_SIZE))
        is_default_input = not selection.has_any("size", "patches", "batch")
        if preset in ("small", "modern") and is_default_input and not models:
            selection = selection.but(size=str(presets.SMALL_SIZE), batch=str(presets.SMALL_BATCH))
        names = selection.names(models or presets.preset_models(preset, selection.backbones, warn))
        cases, request = selection.cases(names, presets.BACKBONES.get(preset, ()), baseline), selection.request()
        cases, optional = presets.shift_study(cases, request.options) if preset == "movement" else (cases, [])
        # Among several runtimes, one that cannot take the request is a row.
        optional += cases if len({case.runtime for case in cases}) > 1 else []
        check_video(cases)
        baselines = with_baselines(cases, resolve_baseline(baseline, request, limits))

        asked = {case.model for case in cases}
        supplied = {case: Supplied(only_a_baseline=case not in cases and case.model in asked) for case in baselines}
        said = _checked(said, [blank_record(case, run).adding(each).shareable() for case, each in supplied.items()])
        for line in repeated_baselines(cases, baselines, labels.of_model):
            warn(line)

        plan, export = Plan([list(baselines)], baselines), options.export_folder(export, cases)
        study = table_study(plan, run, limits, supplied, optional, export, counts_only=counts_only)
        destination.deliver(list(destination.measure(study, journal).values()), journal, said)


def _checked(said: "Annotations", rows: list["Record"]) -> "Annotations":
    """Refuse a wrong name before any work. An accuracy that cannot be true of all its rows is left out."""
    from framecost.bench.records.annotations import SeveralNetworks

    for name, typed in dict(said.accuracies).items():
        try:
            annotated(rows, replace(said, accuracies={name: typed}))
        except SeveralNetworks as error:
            warn(f"{error} It is left out.")
            said = replace(said, accuracies={key: each for key, each in said.accuracies.items() if key != name})
    annotated(rows, said)
    return said
