"""Where a command's results go: its folder, the terminal and its exit status."""

import datetime
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from framecost.bench.records.privacy import short_command, short_value
from framecost.commands import default_folders, flags
from framecost.commands.process import Stopped
from framecost.commands.terminal import (
    last_problems,
    print_json,
    progress_bar,
    say,
    say_full_messages,
    screenful,
    show,
    warn,
)
from framecost.errors import Failed

if TYPE_CHECKING:
    from framecost.bench.planning.labels import Labels
    from framecost.bench.records.annotations import Annotations
    from framecost.bench.records.case import Case
    from framecost.bench.records.journal import Journal
    from framecost.bench.records.record import Record, Run
    from framecost.bench.runs.study import Study
    from framecost.reports.formats.document import Report
    from framecost.reports.pages.sweep import View

# A function that prints a command's records, in place of the summary of their report.
Printer = Callable[[Sequence["Record"]], None]


def describe_run(kind: str, effort: str, command: Sequence[str] = ()) -> "Run":
    """Return what records store about the running command, with its command line in a form that can be shared.

    --out is dropped, because the path may be private, and the folder would be taken if someone repeated the line.
    """
    from framecost.bench.records.record import Run

    words = []
    arguments = iter(command or ["framecost", *sys.argv[1:]])
    for word in arguments:
        if word in ("--out", "--framecost-out"):
            next(arguments, None)  # Skip the folder too.
        elif not word.startswith(("--out=", "--framecost-out=")) and word not in ("--overwrite", "--json"):
            words.append(word)
    return Run(
        kind=kind, command=shlex.join(short_command(words)), date=datetime.date.today().isoformat(), effort=effort
    )


@dataclass(frozen=True)
class Destination:
    """The folder and the form in which a command's results are wanted."""

    out: flags.Out = None
    overwrite: flags.Overwrite = False
    format: flags.Format = None
    figures: flags.Figures = None
    as_json: flags.Json = False

    @contextmanager
    def journal(self, name: str | None, run: "Run") -> Iterator["Journal"]:
        """Lock the command's results folder, and yield its journal.

        The folder is --out, or else a default one whose name starts with `name`. With `--out /dev/null`, or with
        neither --out nor a `name`, the journal has no folder and stays in memory.
        """
        from framecost.bench.records.journal import FolderInUse, Journal, locked

        with ExitStack() as stack:
            folder = self.out
            if folder == Path(os.devnull):
                folder = None
            elif folder:
                stack.enter_context(locked(folder))
            elif name:
                for folder in default_folders.interrupted_then_new(name, run):
                    with suppress(FolderInUse):
                        stack.enter_context(locked(folder))
                        break
            yield Journal(folder, warn)

    def measure(self, study: "Study", journal: "Journal", *, quietly: bool = False) -> dict["Case", "Record"]:
        """Run whatever the journal lacks of a study, and return all of its records."""
        from framecost.bench.records.journal import NotSaved
        from framecost.bench.runs.pipeline import measure, silent
        from framecost.bench.runs.resume import Worklist
        from framecost.reports.data import words

        work = Worklist(study, journal, overwrite=self.overwrite)
        total = len(work.keys)
        reused = total - len(work.todo)
        if journal.folder and (study.is_sweep or reused > 0):
            hint = "" if work.todo or study.is_sweep else " --overwrite measures again."
            say(f"{words.cases(total)}, {reused:,} already in {journal.folder}.{hint}")
        # A case has been begun if the folder has a row or a draft for it that already holds some measurement.
        begun = sum(bool(row and row.scope) for row in map(work.row_to_carry_on, work.todo))
        if begun:
            say(f"Carrying on with {words.cases(begun)} begun in {journal.folder}.")
        try:
            with journal.undone_if_refused(), progress_bar() as progress:
                return measure(work, silent if quietly else progress)
        except Stopped:
            if journal.folder:
                # `work.todo` shrinks as cases finish.
                saved = f"{total - len(work.todo):,} of {total:,} cases saved"
                say(f"Interrupted with {saved} in {journal.folder}. The same command carries on.")
            raise
        except NotSaved:
            # The records could not be written, so the terminal is the only place left for them.
            if not quietly:
                self._print(list(work.saved().values()))
            raise

    def deliver(
        self,
        records: Sequence["Record"],
        journal: "Journal",
        labels: "Labels | Annotations",
        view: "View | None" = None,
        printer: Printer | None = None,
        problems: Sequence[str] = (),
        accuracies: Mapping[str, str | None] | None = None,
    ) -> None:
        """Label a command's records, write their report, and print them, with `printer` if there is one.

        `view` chooses the pivot and budgets of a sweep's report. `accuracies` go with plain `Labels`.
        At the end this raises `Failed` if a case failed, if none ran, or if there are `problems`.
        """
        from framecost.bench.records.annotations import Annotations

        if not isinstance(labels, Annotations):
            # A label for a model without a record would be refused. Records name a model with its path shortened.
            measured = {record.model for record in records}
            usable = {model: label for model, label in labels.of_model.items() if short_value(model) in measured}
            labels = Annotations(usable, accuracies or {})
        records = with_annotations(records, labels, journal)
        self.present({"": records}, journal.folder, view, printer, changed=journal.changed)
        # The command has finished, so no draft is kept.
        journal.keep_drafts()
        any_failed = any(record.has_failed() for record in records)
        none_ran = all(record.status != "ok" for record in records)
        if problems or any_failed or none_ran:
            raise Failed(*problems)

    def present(
        self,
        folders: Mapping[str, Sequence["Record"]],
        target: Path | None,
        view: "View | None",
        printer: Printer | None = None,
        *,
        changed: bool = False,
    ) -> None:
        """Write the report to the folder `target`, if there is one, and print its summary and its problems.

        `folders` has the records of each source, under the source's name. `changed` says that the results have changed,
        so that the tables and figures which were exported to `target` earlier are out of date.
        """
        from framecost.reports.data.joining import join
        from framecost.reports.formats.exports import TABLES, write_report
        from framecost.reports.pages.kinds import report_of

        records = join(folders)
        if printer and not target:
            printer(records)
            say_full_messages(records)
            return
        report = report_of(records, view)
        written = None
        try:
            if target:
                written = write_report(report.document, target, self.figures, self.format, changed=changed)
        finally:
            # The results are printed even if the report could not be written, as when the disk is full.
            if printer:
                printer(records)
            else:
                self._print(records, report)
        for problem in (*last_problems(report), *(written.warnings if written else ())):
            warn(problem)
        say_full_messages(records)
        if written:
            say(f"Report: {written.report}")
            if self.format:
                say(f"Every table: {written.report.parent / TABLES}")

    def json_printer(self, value: Callable[[Sequence["Record"]], Any]) -> Printer | None:
        """With --json, return a printer of `value(records)`, for a command whose JSON is not its list of records."""
        return (lambda records: print_json(value(records))) if self.as_json else None

    def _print(self, records: Sequence["Record"], report: "Report | None" = None) -> None:
        """Print the records as JSON, the main table in --format, or else the report's summary."""
        from framecost.reports.data.joining import join
        from framecost.reports.formats.exports import FORMATS
        from framecost.reports.pages.kinds import report_of

        report = report or report_of(join({"": records}))
        if self.as_json:
            print_json([record.model_dump() for record in records])
        elif self.format:
            _extension, write_table = FORMATS[self.format]
            show(write_table(report.main))
        else:
            show(screenful(report))


# A command's parameter of one of these types stands for the flags that are the fields of `Destination`.
DestinationFlags = Annotated[Destination, flags.Group(Destination)]
WithoutOverwrite = Annotated[Destination, flags.Group(Destination, without=("overwrite",))]


def with_annotations(
    records: Sequence["Record"], annotations: "Annotations", journal: "Journal | None" = None
) -> list["Record"]:
    """Return the records with the user's labels, accuracies and views. With a `journal`, store those in it too."""
    from framecost.reports.data.naming import Axes, with_distinct_names

    # The user may name a row as tables print it, so those names are worked out first.
    names: list[tuple[str, ...]] = [()] * len(records)
    if annotations.has_changes():
        axes = Axes(records)
        names = [(axes.name(record), record.shown_label or "") for record in with_distinct_names(records)]
    changes = list(zip(records, annotations.changes(records, names), strict=True))
    if journal:
        journal.relabel(changes)
    return [record.but(**fields) for record, fields in changes]


def checked_annotations(annotations: "Annotations", rows: list["Record"]) -> "Annotations":
    """Try the annotations on `rows` that are not measured yet, so that a wrong name is refused before any work.

    An accuracy belongs to one trained network. One whose name matches several networks is dropped, with a warning.
    """
    from framecost.bench.records.annotations import SeveralNetworks

    accuracies = {}
    for name, accuracy in annotations.accuracies.items():
        try:
            with_annotations(rows, replace(annotations, accuracies={name: accuracy}))
        except SeveralNetworks as error:
            warn(f"{error} It is left out.")
        else:
            accuracies[name] = accuracy
    annotations = replace(annotations, accuracies=accuracies)
    # The result is not needed: this call raises if a label or a view names no row.
    with_annotations(rows, annotations)
    return annotations
