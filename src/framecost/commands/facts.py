"""The commands `framecost list`, `count` and `probe`, which time nothing. Without --out they write nothing."""

import fnmatch
import shutil
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from framecost.bench.records.secrets import hide_secrets_in_options, secrets_in_environment
from framecost.commands import flags
from framecost.commands.destination import (
    Destination,
    describe_run,
)
from framecost.commands.flags import SuiteFlags
from framecost.commands.planning import cases_of
from framecost.commands.terminal import print_facts, print_json, print_table, show, warn

if TYPE_CHECKING:
    from framecost.bench.planning.suite import Suite
    from framecost.bench.records.case import Case
    from framecost.bench.records.journal import Journal
    from framecost.bench.records.record import Record
    from framecost.models.entry import Entry

# These keys of a suite matter only for timing, so `count` and `probe` have no flags for them.
_ONLY_FOR_TIMING = ("threads", "runtime", "optimize", "allocator", "cudnn", "video", "flow")


def entries_matching(pattern: str) -> list["Entry"]:
    """Return the registered entries whose names contain `pattern`, or else those that match it as a glob."""
    from framecost.models.registry import entries, select

    names = [name for name in entries() if pattern in name] or fnmatch.filter(entries(), pattern)
    return select(names or [pattern])


def entry_as_json(entry: "Entry") -> dict[str, Any]:
    """Return what `framecost list --json` prints for an entry."""
    shown = ("summary", "baseline", "backbone", "frames", "size", "frame_width", "classes", "options")
    return {"model": entry.name, **{name: getattr(entry, name) for name in shown}}


def list_models(
    pattern: Annotated[str, Argument(help="A glob, or part of a name.")] = "*", as_json: flags.Json = False
) -> None:
    """Show the registered models."""
    from framecost.reports.data.figures import exact
    from framecost.reports.data.words import settings
    from framecost.reports.formats.document import Table

    entries = entries_matching(pattern)
    if as_json:
        print_json(list(map(entry_as_json, entries)))
        return
    rows = [
        [
            entry.name,
            f"{entry.frames} × {entry.size}" + (f" × {entry.frame_width}" if entry.frame_width else "²"),
            exact(entry.baseline),
            settings(({"backbone": entry.backbone} if entry.backbone else {}) | entry.options),
            entry.summary + (" Reconstructed from the paper." if entry.reconstructed else ""),
        ]
        for entry in entries
    ]
    print_table(Table("models", ["Model", "Input", "Baseline", "Options", "What it does"], rows))


def count(
    *,
    suite: Annotated[
        "Suite", SuiteFlags("mode", "optimizer", "new_tokens", "baseline", "gpu", without=_ONLY_FOR_TIMING)
    ],
    by: Annotated[Literal["module", "operator"] | None, Option(help="Break the total down.")] = None,
    depth: Annotated[int, Option(min=1, metavar="NUMBER", help="Levels of modules that --by module prints.")] = 3,
    fvcore: Annotated[bool, Option("--fvcore", help="Also run the model under fvcore's trace.")] = False,
    out: flags.Keep = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Count parameters, operations and bytes, without timing."""
    destination = Destination(out, overwrite, as_json=as_json)
    run = describe_run("count", "")
    with destination.journal(None, run) as journal:
        cases = cases_of(suite)

        from framecost.bench.planning.plan import Plan, baselines_of
        from framecost.bench.records.measurements import Counts, Extras, FvcoreCount
        from framecost.bench.studies.studies import count_study
        from framecost.reports.pages.facts import breakdown_tables, count_facts
        from framecost.reports.sections.estimates import estimate_findings, estimate_tables

        def json_fields(record: "Record") -> dict[str, Any]:
            names = {*Counts.model_fields, *Extras.model_fields, "flops", "estimates"}
            if fvcore:
                names.update(FvcoreCount.model_fields)
            return record.model_dump(include=names - {"model_digest"})

        def print_one(record: "Record") -> None:
            print_facts(count_facts(record))
            for table in [*breakdown_tables(record, depth), *estimate_tables(record)]:
                print_table(table)
            for finding in estimate_findings([record]):
                show(textwrap.fill(finding, shutil.get_terminal_size().columns) + "\n")

        study = count_study(Plan([cases], baselines_of(cases, suite)), suite, run, by, fvcore)
        # Only the estimates take long enough to need a progress bar.
        measured = destination.measure(study, journal, quietly=not suite.gpu)
        _deliver(measured, journal, suite, destination, json_fields, print_one)


def probe(
    *,
    suite: Annotated["Suite", SuiteFlags(without=(*_ONLY_FOR_TIMING, "batch", "device", "dtype", "weights"))],
    at: Annotated[
        str | None, Option(metavar="LAYER", help="The layer to probe. [default: the last with a time axis]")
    ] = None,
    figures: flags.Figures = None,
    out: flags.Keep = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Find order sensitivity, causality and the receptive field."""
    destination = Destination(out, overwrite, figures=figures, as_json=as_json)
    run = describe_run("probe", "")
    with destination.journal(None, run) as journal:
        cases = cases_of(suite.but(device="cpu"))

        from framecost.bench.planning.plan import Plan
        from framecost.bench.records.measurements import Probed
        from framecost.bench.studies.studies import probe_study
        from framecost.reports.pages.facts import probe_facts

        # The probe may use smaller frames to save time, unless the user has chosen a size.
        may_shrink = not suite.has_any("size", "patches")
        study = probe_study(Plan.alone(cases), run, suite.limits(), at, may_shrink)
        _deliver(
            destination.measure(study, journal, quietly=True),
            journal,
            suite,
            destination,
            lambda record: record.model_dump(include=set(Probed.model_fields)),
            lambda record: print_facts(probe_facts(record)),
        )


def _deliver(
    measured: Mapping["Case", "Record"],
    journal: "Journal",
    suite: "Suite",
    destination: Destination,
    json_fields: Callable[["Record"], dict[str, Any]],
    print_one: Callable[["Record"], None],
) -> None:
    """Print each record with `print_one`, or with --json its `json_fields`. An error or a note fails the command."""
    problems = []
    for case, record in measured.items():
        problems += [f"{case.model}: {text}" for text in [record.error, *record.notes] if text]

    def printer(stored: Sequence["Record"]) -> None:
        # A record has its paths shortened, so the settings are taken from its case, which has them as they were
        # typed. Secrets are still hidden, because output ends up in logs.
        records = [
            record.but(
                **hide_secrets_in_options(dict(case), secrets_in_environment()),
                baseline_label=suite.labels.of_model.get(record.baseline or ""),
            )
            for case, record in zip(measured, stored, strict=True)
        ]
        if not destination.as_json:
            for record in records:
                if record.status == "ok":
                    print_one(record)
        elif not problems:
            results = [record.case().model_dump() | {"label": record.label} | json_fields(record) for record in records]
            print_json(results[0] if len(results) == 1 else results)
        # With --out there is a report, whose problems are printed and include the doubts.
        if not destination.out:
            for record in records:
                for doubt in record.doubts.values():
                    warn(f"{record.model}: {doubt}")

    destination.deliver(list(measured.values()), journal, suite.labels, printer=printer, problems=problems)
