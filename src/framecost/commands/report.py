"""framecost report"""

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

# The records of each source, under its name.
Found = Mapping[str, Sequence["Record"]]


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

        pairs = [split_label(word) for word in self.label or ()]
        if bare := [model for name, model in pairs if name is None]:
            raise InputError(f"`--label {bare[0]}` lacks a name. Write `--label NAME={bare[0]}`.")
        return values.annotations({model: name or "" for name, model in pairs}, self.accuracy, self.views)


def report(
    *,
    folders: Annotated[list[Path], typer.Argument(metavar="DIR", help="Results folders, or pytest-benchmark JSON.")],
    changes: Annotated[Changes, flags.Group(Changes)],
    destination: WithoutOverwrite,
) -> None:
    """Render stored results again: with other labels, or several machines' together."""
    # Records make no cycles, and scanning them again and again would slow a large report.
    gc.set_threshold(100_000)
    labelling = [str(word) for word in folders[1:] if "=" in str(word) and not word.exists()]
    folders = [folder for folder in folders if str(folder) not in labelling]
    annotations = replace(changes, label=labelling + (changes.label or [])).annotations()
    found, view = _read(folders), changes.view()
    if destination.out == Path(os.devnull):
        destination.present(_relabelled(found, annotations), None, view)
        return
    home = _home_of(folders)
    target = destination.out or (home if home and view.is_default() else default_folders.new("report"))
    with _writing(found, annotations, folders, target) as (found, changed):
        destination.present(found, target, view, changed=changed)


def report_from(
    records: Sequence["Record"], folders: Sequence[Path], changes: Changes, destination: Destination
) -> "Report":
    """Make the report of folders, or else of records. It is not printed, and is written only to a named folder."""
    from framecost.reports.data.joining import join
    from framecost.reports.formats.exports import write_report
    from framecost.reports.pages.kinds import report_of

    annotations, view, target = changes.annotations(), changes.view(), destination.out
    found = _read(folders) if folders else {"": records}
    if target is None or target == Path(os.devnull):
        return report_of(join(_relabelled(found, annotations)), view)
    with _writing(found, annotations, folders, target) as (found, changed):
        shown = report_of(join(found), view)
        written = write_report(shown.document, target, destination.figures, destination.format, changed=changed)
    for warning in written.warnings:
        warn(warning)
    return shown


def _read(folders: Sequence[Path]) -> Found:
    from framecost.bench.pytest_run.saved import read_results

    homes = [(folder if folder.is_dir() else folder.parent).resolve() for folder in folders]
    names = [f.stem if f.suffix == ".json" else home.name for f, home in zip(folders, homes, strict=True)]
    found = {}
    for number, (folder, name) in enumerate(zip(folders, names, strict=True), 1):
        records = read_results(folder, warn)
        if not records:
            raise InputError(f"{folder} holds no finished, readable record. Measure again with --out.")
        found[name if names.count(name) == 1 else f"{name} {number}"] = records
    return found


def _is_results_file(source: Path) -> bool:
    from framecost.bench.records.store import RESULTS

    return source.is_dir() or source.name == RESULTS


def _home_of(folders: Sequence[Path]) -> Path | None:
    """The folder whose report this would be. A folder's report belongs to its results.jsonl."""
    if len(folders) != 1 or folders[0].suffix == ".json":
        return None
    home = folders[0] if folders[0].is_dir() else folders[0].parent
    return home if _is_results_file(folders[0]) or not _holds_results(home) else None


@contextmanager
def _writing(
    found: Found, annotations: "Annotations", folders: Sequence[Path], target: Path
) -> Iterator[tuple[Found, bool]]:
    """Lock the target folder. Yields the annotated records, and whether the folder's exports are outdated."""
    from framecost.bench.records.journal import Journal, locked
    from framecost.bench.records.store import require_writable

    home = _home_of(folders)
    in_place = home is not None and target.resolve() == home.resolve()
    require_writable(target)
    # A running command's results can be looked at, and it writes the report again when it ends.
    with nullcontext() if in_place and not annotations.has_changes() else locked(target):
        if _holds_results(target) and not in_place:
            raise InputError(f"{target} holds other results, whose report would be lost. Choose another --out.")
        # In their own folder the results keep the changes, so that the next report has them too.
        keeps = in_place and annotations.has_changes() and _is_results_file(folders[0])
        journal = Journal(target, lambda _: None) if keeps else None
        found = dict.fromkeys(found, journal.records) if journal else found
        yield _relabelled(found, annotations, journal), annotations.has_changes() or not in_place


def _relabelled(found: Found, annotations: "Annotations", journal: "Journal | None" = None) -> Found:
    from framecost.bench.planning.labels import Labels

    if not annotations.has_changes():
        return found
    records = [record for each in found.values() for record in each]
    if annotations.labels:
        Labels.require_distinct({record.model: record.label for record in with_annotations(records, annotations)})
    changed = iter(with_annotations(records, annotations, journal))
    return {name: [next(changed) for _ in each] for name, each in found.items()}


def _holds_results(folder: Path) -> bool:
    from framecost.bench.records.store import RESULTS, UNFINISHED

    return any((folder / name).exists() for name in (RESULTS, UNFINISHED))
