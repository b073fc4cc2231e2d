"""framecost table"""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from framecost.commands import flags, values
from framecost.commands.destination import (
    DestinationFlags,
    checked,
    describe_run,
)
from framecost.commands.flags import SuiteFlags
from framecost.commands.planning import cases_of, check_video, start_workers
from framecost.commands.terminal import warn
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.planning.suite import Suite


def table(
    *,
    preset: Annotated[
        Literal["small", "paper", "modern", "published", "movement"],
        Option(
            help="small: ResNet-18 and ViT-S on 2 clips of 8 x 96. paper: ResNet-50 and ViT-B at 8 x 224. "
            "modern: the approaches that came after the article. "
            "published: the architectures of the papers. movement: what the shift and other data movement cost."
        ),
    ] = "small",
    suite: Annotated["Suite", SuiteFlags("new_tokens", "baseline", "gpu", "counts_only", "effort")],
    views: flags.Views = None,
    accuracy: flags.Accuracy = None,
    export: flags.Export = None,
    destination: DestinationFlags,
) -> None:
    """Measure the comparison table, or with MODELs a paper's table."""
    if suite.counts_only and export:
        raise InputError("--export keeps the files that are timed. Leave out --counts-only.")
    labels = suite.labels
    said = values.annotations(labels.of_model, labels.by_model(accuracy), labels.by_model(views))
    kind = "efficiency" if suite.models or views or accuracy else "comparison"
    kind = preset if preset in ("modern", "published", "movement") else kind
    run = describe_run(kind, "" if suite.counts_only else suite.effort)
    with destination.journal("table", run) as journal:
        start_workers(suite)

        from framecost.bench.planning import presets
        from framecost.bench.planning.plan import Plan, baselines_of, repeated_baselines
        from framecost.bench.records.measurements import Supplied
        from framecost.bench.runs.pipeline import blank_record
        from framecost.bench.studies.studies import table_study

        cases = cases_of(presets.with_preset(suite, preset, warn), presets.BACKBONES.get(preset, ()))
        cases, optional = presets.shift_study(cases, suite.set) if preset == "movement" else (cases, [])
        # Among several runtimes, one that cannot take the request is a row.
        optional += cases if len({case.runtime for case in cases}) > 1 else []
        check_video(cases)
        baselines = baselines_of(cases, suite)

        asked = {case.model for case in cases}
        supplied = {case: Supplied(only_a_baseline=case not in cases and case.model in asked) for case in baselines}
        said = checked(said, [blank_record(case, run).adding(each).shareable() for case, each in supplied.items()])
        for line in repeated_baselines(cases, baselines, labels.of_model):
            warn(line)

        plan, export = Plan([list(baselines)], baselines), values.export_folder(export, cases)
        study = table_study(plan, suite, run, supplied, optional, export)
        destination.deliver(list(destination.measure(study, journal).values()), journal, said)
