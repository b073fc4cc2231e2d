"""The command `framecost table`: several models at one setting, each compared with its baseline."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from framecost.commands import flags, values
from framecost.commands.destination import (
    DestinationFlags,
    checked_annotations,
    describe_run,
)
from framecost.commands.flags import SuiteFlags
from framecost.commands.planning import cases_of, check_video, start_workers, with_filled_batches
from framecost.commands.terminal import warn
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.planning.suite import Suite
    from framecost.bench.records.case import Case


def table(
    *,
    preset: Annotated[
        Literal["small", "paper", "modern", "published", "movement"] | None,
        Option(
            show_default="paper on a GPU, and small elsewhere",
            help="small: ResNet-18 and ViT-S on 2 clips of 8 x 96. paper: ResNet-50 and ViT-B at 8 x 224. "
            "modern: the approaches that came after the article. "
            "published: the architectures of the papers. movement: what the shift and other data movement cost.",
        ),
    ] = None,
    suite: Annotated["Suite", SuiteFlags("new_tokens", "baseline", "gpu", "counts_only", "effort", fills_batch=True)],
    views: flags.Views = None,
    accuracy: flags.Accuracy = None,
    export: flags.Export = None,
    destination: DestinationFlags,
) -> None:
    """Measure the comparison table, or with MODELs a paper's table."""
    if suite.counts_only and export:
        raise InputError("--export keeps the files that are timed. Leave out --counts-only.")
    if suite.counts_only:
        suite.refuse_fill("and --counts-only times nothing")
    labels = suite.labels
    annotations = values.annotations(labels.of_model, labels.by_model(accuracy), labels.by_model(views))
    run = describe_run(_kind_of_report(preset, suite, views, accuracy), "" if suite.counts_only else suite.effort)
    with destination.journal("table", run) as journal:
        start_workers(suite)

        from framecost.bench.planning import presets
        from framecost.bench.planning.plan import Plan, baselines_of, repeated_baselines
        from framecost.bench.records.measurements import Supplied
        from framecost.bench.runs.pipeline import blank_record
        from framecost.bench.studies.studies import table_study

        backbones = presets.backbones_of(preset or "default", suite)
        with_preset = presets.with_preset(suite, preset or "default", warn)
        cases = cases_of(with_preset, backbones)
        if with_preset.fills_batch():
            filled = with_filled_batches(baselines_of(cases, suite), suite, run, journal)
            cases = [filled[case] for case in cases]
        # An optional case that turns out to be unsupported becomes a row that says so, and does not end the command.
        optional: list[Case] = []
        if preset == "movement":
            cases, optional = presets.shift_variants(cases, suite.set)
        if len({case.runtime for case in cases}) > 1:
            # When runtimes are compared, one of them may be unable to run a model that the others can.
            optional += cases
        check_video(cases)
        # This maps each case to its baseline. Its keys also include the baselines that the user did not name.
        baselines = baselines_of(cases, suite)

        # A named model may appear a second time, at another input, as some other model's baseline. That row is marked.
        named_models = {case.model for case in cases}
        supplied = {
            case: Supplied(only_a_baseline=case not in cases and case.model in named_models) for case in baselines
        }
        blank_rows = [blank_record(case, run).adding(fields).shareable() for case, fields in supplied.items()]
        annotations = checked_annotations(annotations, blank_rows)
        for warning in repeated_baselines(cases, baselines, labels.of_model):
            warn(warning)

        # All the cases form one round, so they are timed in alternation.
        plan = Plan([list(baselines)], baselines)
        study = table_study(plan, suite, run, supplied, optional, values.export_folder(export, cases))
        records = list(destination.measure(study, journal).values())
        destination.deliver(records, journal, annotations)


def _kind_of_report(preset: str | None, suite: "Suite", views: list[str] | None, accuracy: list[str] | None) -> str:
    """Return the kind that the records store, which picks their page. "efficiency" is a table for a paper."""
    if preset in ("modern", "published", "movement"):
        return preset
    return "efficiency" if suite.models or views or accuracy else "comparison"
