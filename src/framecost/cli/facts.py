"""framecost count and framecost probe: facts about a model that need no clock. Without --out they write nothing."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Exit, Option

from framecost.cli import options
from framecost.cli.axes import Selection
from framecost.cli.options import spread
from framecost.cli.output import complain, print_facts, print_json, print_table, warn
from framecost.cli.presenting import Destination, describe_run

if TYPE_CHECKING:
    from framecost.bench.planning.labels import Labels
    from framecost.bench.records.case import Case
    from framecost.bench.records.record import Record


@spread("selection", without=("threads", "runtime", "optimize", "allocator", "video", "flow"))
def count(
    *,
    models: options.Models = None,
    selection: Selection,
    baseline: options.Baseline = None,
    by: Annotated[Literal["module", "operator"] | None, Option(help="Break the total down.")] = None,
    depth: Annotated[int, Option(min=1, metavar="NUMBER", help="Levels of modules that --by module prints.")] = 3,
    fvcore: Annotated[bool, Option("--fvcore", help="Also run the model under fvcore's trace.")] = False,
    out: options.Keep = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Count parameters, operations and bytes, without timing."""
    destination, run = Destination(out, overwrite, as_json=as_json), describe_run("count", "")
    selection, models, baseline, labels = selection.without_labels(models, baseline)
    with destination.journal(None, run) as journal:
        cases, limits = selection.cases(options.required(selection.names(models)), baseline=baseline), selection.limits

        from framecost.bench.planning.plan import Plan, with_baselines
        from framecost.bench.planning.resolve import resolve_baseline
        from framecost.bench.records.measurements import Counts, Extras, FvcoreCount
        from framecost.bench.runs.stages import count_study
        from framecost.reports.pages.facts import breakdown_tables, count_facts

        def fields(record: "Record") -> dict[str, Any]:
            names = {*Counts.model_fields, *Extras.model_fields, "flops", *(FvcoreCount.model_fields if fvcore else ())}
            return record.model_dump(include=names - {"model_digest"}, exclude_none=True)

        def print_one(record: "Record") -> None:
            print_facts(count_facts(record))
            for table in breakdown_tables(record, depth):
                print_table(table)

        plan = Plan([cases], with_baselines(cases, resolve_baseline(baseline, selection.request(), limits)))
        found = destination.measure(count_study(plan, run, limits, by, fvcore), journal, quietly=True)
        destination.deliver(
            list(found.values()),
            journal,
            labels,
            printer=partial(_print, found, labels, as_json, fields, print_one, not out),
        )
    if any(record.notes for record in found.values()):
        raise Exit(1)


@spread(
    "selection",
    without=("batch", "device", "threads", "dtype", "runtime", "weights", "optimize", "allocator", "video", "flow"),
)
def probe(
    *,
    models: options.Models = None,
    selection: Selection,
    at: Annotated[
        str | None, Option(metavar="LAYER", help="The layer to probe. [default: the last with a time axis]")
    ] = None,
    figures: options.Figures = None,
    out: options.Keep = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Find order sensitivity, causality and the receptive field."""
    destination, run = Destination(out, overwrite, figures=figures, as_json=as_json), describe_run("probe", "")
    selection, models, _, labels = selection.without_labels(models)
    with destination.journal(None, run) as journal:
        cases = selection.but(device="cpu").cases(options.required(selection.names(models)))

        from framecost.bench.planning.plan import Plan
        from framecost.bench.records.measurements import Probed
        from framecost.bench.runs.stages import probe_study
        from framecost.reports.pages.facts import probe_facts

        study = probe_study(Plan.alone(cases), run, selection.limits, at, not selection.has_any("size", "patches"))
        found = destination.measure(study, journal, quietly=True)
        printer = partial(
            _print,
            found,
            labels,
            as_json,
            lambda record: record.model_dump(include=set(Probed.model_fields)),
            lambda record: print_facts(probe_facts(record)),
            not out,
        )
        destination.deliver(list(found.values()), journal, labels, printer=printer)
    if any(record.error for record in found.values()):
        raise Exit(1)


def _print(
    found: Mapping["Case", "Record"],
    labels: "Labels",
    as_json: bool,
    fields: Callable[["Record"], dict[str, Any]],
    print_one: Callable[["Record"], None],
    warn_of_doubts: bool,
    stored: Sequence["Record"],
) -> None:
    # As they were typed: nothing that is printed here is stored.
    records = [
        record.but(**dict(case), baseline_label=labels.of_model.get(record.baseline or ""))
        for case, record in zip(found, stored, strict=True)
    ]
    problems = [f"{r.model}: {problem}" for r in records for problem in filter(None, [r.error, *r.notes])]
    if not as_json:
        for record in (record for record in records if record.status == "ok"):
            print_one(record)
    elif not problems:
        results = [record.case().model_dump() | {"label": record.label} | fields(record) for record in records]
        print_json(results[0] if len(results) == 1 else results)
    # A report lists these among its problems.
    for record in records if warn_of_doubts else ():
        for doubt in record.doubts.values():
            warn(f"{record.model}: {doubt}")
    for problem in problems:
        complain(problem)
