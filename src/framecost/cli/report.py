"""framecost report"""

import gc
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from framecost.cli import options
from framecost.cli.options import spread
from framecost.cli.output import warn
from framecost.cli.presenting import Destination, annotated, new_folder
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.records.annotations import Annotations
    from framecost.bench.records.journal import Journal
    from framecost.bench.records.record import Record
    from framecost.reports.formats.document import Report


@spread("destination", without=("overwrite",))
def report(
    *,
    folders: Annotated[list[Path], typer.Argument(metavar="DIR", help="Results folders, or pytest-benchmark JSON.")],
    rows: Annotated[str | None, typer.Option(metavar="AXES", help="Axes down the side. [default: model]")] = None,
    columns: Annotated[str | None, typer.Option(metavar="AXES", help="Axes across the top. [default: machine]")] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="FIELD", help="The field in the cells. [default: latency_ms]")
    ] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="NAME=MODEL", help="Label a model's rows.")] = None,
    accuracy: options.Accuracy = None,
    views: options.Views = None,
    budget_ms: options.BudgetMs = None,
    budget_mb: options.BudgetMb = None,
    destination: Destination,
) -> None:
    """Render stored results again: with other labels, or several machines' together."""
    from framecost.bench.records.journal import Journal, locked
    from framecost.bench.records.store import RESULTS, read_records, require_writable
    from framecost.reports.pages.sweep import View

    # Records make no cycles, and scanning them again and again would slow a large report.
    gc.set_threshold(100_000)
    labelling = [str(word) for word in folders[1:] if "=" in str(word) and not word.exists()]
    folders = [folder for folder in folders if str(folder) not in labelling]
    said = annotations_for(labelling + (label or []), accuracy, views)
    homes = [(folder if folder.is_dir() else folder.parent).resolve() for folder in folders]
    names = [f.stem if f.suffix == ".json" else home.name for f, home in zip(folders, homes, strict=True)]
    found = {}
    for number, (folder, name) in enumerate(zip(folders, names, strict=True), 1):
        records = read_records(folder, warn)
        if not records:
            raise InputError(f"{folder} holds no finished, readable record. Measure again with --out.")
        found[name if names.count(name) == 1 else f"{name} {number}"] = records
    view = View(options.split(rows), options.split(columns), metric, budget_ms, budget_mb)
    source = folders[0]
    home = source if source.is_dir() else source.parent
    # A folder's report belongs to its results.jsonl, and is replaced unasked only by the same report.
    is_homes_own = len(folders) == 1 and source.suffix != ".json"
    is_homes_own &= source.is_dir() or source.name == RESULTS or not _holds_results(home)
    target = destination.out or (home if is_homes_own and view.is_default() else new_folder("report"))
    in_place = is_homes_own and target.resolve() == home.resolve()
    require_writable(target)
    # A running command's results can be looked at, and it writes the report again when it ends.
    with nullcontext() if in_place and not said.says_anything() else locked(target):
        if _holds_results(target) and not in_place:
            raise InputError(f"{target} holds other results, whose report would be lost. Choose another --out.")
        if said.says_anything():
            # In their own folder the results keep the changes, so that the next report has them too.
            journal = (
                Journal(target, lambda _: None) if in_place and (source.is_dir() or source.name == RESULTS) else None
            )
            found = {names[0]: journal.records} if journal else found
            changed = iter(relabelled([record for each in found.values() for record in each], said, journal))
            found = {name: [next(changed) for _ in each] for name, each in found.items()}
        destination.present(found, target, view, changed=said.says_anything() or not in_place)


def report_from(records: Sequence["Record"], words: list[str]) -> "Report":
    """The report of records that are at hand, with this command's options. It is written only if they name --out."""
    from framecost.bench.records.journal import locked
    from framecost.reports.data.joining import join
    from framecost.reports.formats.exports import write_tables
    from framecost.reports.formats.markdown import write_report
    from framecost.reports.pages.kinds import report_of
    from framecost.reports.pages.sweep import View

    alone = typer.Typer(add_completion=False)
    alone.command()(report)
    try:
        given = typer.main.get_command(alone).make_context("report", ["DIR", *words]).params
    except typer.BadParameter as error:
        raise InputError(error.format_message()) from None
    said = annotations_for(list(given["label"] or ()), list(given["accuracy"] or ()), list(given["views"] or ()))
    axes = options.split(given["rows"]), options.split(given["columns"])
    view = View(*axes, given["metric"], given["budget_ms"], given["budget_mb"])
    shown = report_of(join({"": relabelled(records, said)}), view)
    if given["out"]:
        with locked(target := Path(given["out"])):
            if _holds_results(target):
                raise InputError(f"{target} holds results, whose report would be lost. Choose another out.")
            write_report(shown.document, target, given["figures"])
            write_tables(shown.document, target, given["format_name"], refresh=True)
    elif given["figures"] or given["format_name"]:
        raise InputError("figures and format write files. Give out=FOLDER too.")
    return shown


def annotations_for(labels: list[str], accuracies: list[str] | None, views: list[str] | None) -> "Annotations":
    from framecost.bench.planning.labels import split_label

    pairs = [split_label(word) for word in labels]
    if bare := [model for name, model in pairs if name is None]:
        raise InputError(f"--label {bare[0]} lacks a name. Write --label NAME={bare[0]}.")
    return options.annotations({model: name or "" for name, model in pairs}, accuracies, views)


def relabelled(records: Sequence["Record"], said: "Annotations", journal: "Journal | None" = None) -> list["Record"]:
    from framecost.bench.planning.labels import Labels

    if said.labels:
        Labels.require_distinct({record.model: record.label for record in annotated(records, said)})
    return annotated(records, said, journal)


def _holds_results(folder: Path) -> bool:
    from framecost.bench.records.store import RESULTS, UNFINISHED

    return any((folder / name).exists() for name in (RESULTS, UNFINISHED))
