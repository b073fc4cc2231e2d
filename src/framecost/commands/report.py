"""The command `framecost report`: render stored results again, without measuring."""

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from framecost.commands import default_folders, flags, values
from framecost.commands.destination import (
    Destination,
    WithoutOverwrite,
    with_annotations,
)
from framecost.commands.terminal import warn
from framecost.errors import InputError

if TYPE_CHECKING:
    from framecost.bench.records.annotations import Annotations
    from framecost.bench.records.journal import Journal
    from framecost.bench.records.record import Record
    from framecost.reports.formats.document import Report
    from framecost.reports.pages.sweep import View

# The records of each source, under the name of that source. A source is a results folder or a file of results.
RecordsBySource = Mapping[str, Sequence["Record"]]


@dataclass(frozen=True)
class Changes:
    """How a report is to differ from the one that its results would get."""

    rows: Annotated[str | None, typer.Option(metavar="AXES", help="Axes down the side. [default: model]")] = None
    columns: Annotated[str | None, typer.Option(metavar="AXES", help="Axes across the top. [default: machine]")] = None
    metric: Annotated[
        str | None, typer.Option(metavar="FIELD", help="The field in the cells. [default: latency_ms]")
    ] = None
    label: Annotated[list[str] | None, typer.Option(metavar="NAME=MODEL", help="Label a model's rows.")] = None
    accuracy: flags.Accuracy = None
    views: flags.Views = None
    budget_ms: flags.BudgetMs = None
    budget_mb: flags.BudgetMb = None

    def view(self) -> "View":
        from framecost.reports.pages.sweep import View

        return View(values.split(self.rows), values.split(self.columns), self.metric, self.budget_ms, self.budget_mb)

    def annotations(self) -> "Annotations":
        from framecost.bench.planning.labels import split_label

        labels = {}
        for name, model in map(split_label, self.label or ()):
            if name is None:
                raise InputError(f"`--label {model}` lacks a name. Write `--label NAME={model}`.")
            labels[model] = name
        return values.annotations(labels, self.accuracy, self.views)


def report(
    *,
    folders: Annotated[list[Path], typer.Argument(metavar="DIR", help="Results folders, or pytest-benchmark JSON.")],
    changes: Annotated[Changes, flags.Group(Changes)],
    destination: WithoutOverwrite,
) -> None:
    """Render stored results again: with other labels, or several machines' together."""
    # Records have no reference cycles, so the garbage collector would only waste time in scanning them. Run it rarely.
    gc.set_threshold(100_000)
    # An argument of the form NAME=MODEL that is not a path is a label, as it is in the other commands.
    labelling = [str(word) for word in folders[1:] if "=" in str(word) and not word.exists()]
    folders = [folder for folder in folders if str(folder) not in labelling]
    annotations = replace(changes, label=labelling + (changes.label or [])).annotations()
    by_source = _read(folders)
    view = changes.view()
    if destination.out == Path(os.devnull):
        destination.present(_relabelled(by_source, annotations), None, view)
        return
    own_folder = _own_folder(folders)
    if destination.out:
        target = destination.out
    elif own_folder and view.is_default():
        target = own_folder
    else:
        target = default_folders.new("report")
    with _writing_to(by_source, annotations, folders, target) as (by_source, changed):
        destination.present(by_source, target, view, changed=changed)


def report_from(
    records: Sequence["Record"], folders: Sequence[Path], changes: Changes, destination: Destination
) -> "Report":
    """Make the report of `folders`, or else of `records`, for a Python caller. Only `out` has it written to disk."""
    from framecost.reports.data.joining import join
    from framecost.reports.formats.exports import write_report
    from framecost.reports.pages.kinds import report_of

    annotations = changes.annotations()
    view = changes.view()
    target = destination.out
    by_source = _read(folders) if folders else {"": records}
    if target is None or target == Path(os.devnull):
        return report_of(join(_relabelled(by_source, annotations)), view)
    with _writing_to(by_source, annotations, folders, target) as (by_source, changed):
        shown = report_of(join(by_source), view)
        written = write_report(shown.document, target, destination.figures, destination.format, changed=changed)
    for warning in written.warnings:
        warn(warning)
    return shown


def _read(folders: Sequence[Path]) -> RecordsBySource:
    """Read each source. Sources with the same name are told apart by their position among the arguments."""
    from framecost.bench.pytest_run.saved import read_results

    names = [_name_of_source(folder) for folder in folders]
    by_source = {}
    for number, (folder, name) in enumerate(zip(folders, names, strict=True), 1):
        records = read_results(folder, warn)
        if not records:
            raise InputError(f"{folder} holds no finished, readable record. Measure again with --out.")
        by_source[name if names.count(name) == 1 else f"{name} {number}"] = records
    return by_source


def _name_of_source(source: Path) -> str:
    """Name a JSON file after itself, and any other source after its folder."""
    if source.suffix == ".json":
        return source.stem
    folder = source if source.is_dir() else source.parent
    return folder.resolve().name


def _is_results_file(source: Path) -> bool:
    """Whether the source is a results.jsonl, or a folder, which stands for the one in it."""
    from framecost.bench.records.store import RESULTS

    return source.is_dir() or source.name == RESULTS


def _own_folder(folders: Sequence[Path]) -> Path | None:
    """Return the folder in which a single source keeps its report, or None if there is no such folder.

    The report in a folder is that of its results.jsonl, so another file in such a folder has no claim to it.
    """
    if len(folders) != 1 or folders[0].suffix == ".json":
        return None
    own_folder = folders[0] if folders[0].is_dir() else folders[0].parent
    return own_folder if _is_results_file(folders[0]) or not _holds_results(own_folder) else None


@contextmanager
def _writing_to(
    by_source: RecordsBySource, annotations: "Annotations", folders: Sequence[Path], target: Path
) -> Iterator[tuple[RecordsBySource, bool]]:
    """Lock the target folder. Yields the annotated records, and whether the folder's exports are outdated."""
    from framecost.bench.records.journal import Journal, locked
    from framecost.bench.records.store import require_writable

    own_folder = _own_folder(folders)
    in_place = own_folder is not None and target.resolve() == own_folder.resolve()
    require_writable(target)
    # Only rendering a folder's own report takes no lock, so that the results of a running command can be looked at.
    # That command writes the report again when it ends.
    with nullcontext() if in_place and not annotations.has_changes() else locked(target):
        if _holds_results(target) and not in_place:
            raise InputError(f"{target} holds other results, whose report would be lost. Choose another --out.")
        # When the report goes to the results' own folder, the annotations are stored, so that the next report has them.
        journal = None
        if in_place and annotations.has_changes() and _is_results_file(folders[0]):
            # Reading the source has already printed any warnings about its lines.
            journal = Journal(target, lambda _warning: None)
            by_source = dict.fromkeys(by_source, journal.records)
        exports_are_outdated = annotations.has_changes() or not in_place
        yield _relabelled(by_source, annotations, journal), exports_are_outdated


def _relabelled(
    by_source: RecordsBySource, annotations: "Annotations", journal: "Journal | None" = None
) -> RecordsBySource:
    """Apply the annotations to the records of all sources together, and return the records by source again."""
    from framecost.bench.planning.labels import Labels

    if not annotations.has_changes():
        return by_source
    records = [record for source in by_source.values() for record in source]
    if annotations.labels:
        Labels.require_distinct({record.model: record.label for record in with_annotations(records, annotations)})
    changed = iter(with_annotations(records, annotations, journal))
    return {name: [next(changed) for _ in source] for name, source in by_source.items()}


def _holds_results(folder: Path) -> bool:
    from framecost.bench.records.store import RESULTS, UNFINISHED

    return any((folder / name).exists() for name in (RESULTS, UNFINISHED))
