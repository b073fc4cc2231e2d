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

Printer = Callable[[Sequence["Record"]], None]


def describe_run(kind: str, effort: str, command: Sequence[str] = ()) -> "Run":
    """What records say about this command. It leaves out --out, which may be private and would not be free again."""
    from framecost.bench.records.record import Run

    words, arguments = [], iter(command or ["framecost", *sys.argv[1:]])
    for word in arguments:
        if word in ("--out", "--framecost-out"):
            next(arguments, None)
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
        """Lock --out, or else a folder under results/ that starts with `name`. With neither, nothing is kept.

        Nor is it with `--out /dev/null`.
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
        if journal.folder and (study.is_sweep or len(work.todo) < total):
            again = "" if work.todo or study.is_sweep else " --overwrite measures again."
            say(f"{words.cases(total)}, {total - len(work.todo):,} already in {journal.folder}.{again}")
        if begun := sum(bool(row and row.scope) for row in map(work.row_to_carry_on, work.todo)):
            say(f"Carrying on with {words.cases(begun)} begun in {journal.folder}.")
        try:
            with journal.undone_if_refused(), progress_bar() as progress:
                return measure(work, silent if quietly else progress)
        except Stopped:
            if journal.folder:
                saved = f"{total - len(work.todo):,} of {total:,} cases saved"
                say(f"Interrupted with {saved} in {journal.folder}. The same command carries on.")
            raise
        except NotSaved:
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

        It then raises `Failed` if a case failed, if none ran, or if there are `problems`.
        """
        from framecost.bench.records.annotations import Annotations

        if not isinstance(labels, Annotations):
            measured = {record.model for record in records}
            known = {model: label for model, label in labels.of_model.items() if short_value(model) in measured}
            labels = Annotations(known, accuracies or {})
        records = with_annotations(records, labels, journal)
        self.present({"": records}, journal.folder, view, printer, changed=journal.changed)
        journal.keep_drafts()
        if (
            problems
            or any(record.has_failed() for record in records)
            or all(record.status != "ok" for record in records)
        ):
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
        """Write the report, and print its main parts and its problems. `changed` results outdate earlier exports."""
        from framecost.reports.data.joining import join
        from framecost.reports.formats.exports import TABLES, write_report
        from framecost.reports.pages.kinds import report_of

        records = join(folders)
        if printer and not target:
            printer(records)
            return say_full_messages(records)
        report = report_of(records, view)
        try:
            written = target and write_report(report.document, target, self.figures, self.format, changed=changed)
        finally:
            # Even if the disk is full.
            printer(records) if printer else self._print(records, report)
        for problem in (*last_problems(report), *(written.warnings if written else ())):
            warn(problem)
        say_full_messages(records)
        if written:
            say(
                f"Report: {written.report}"
                + (f"\nEvery table: {written.report.parent / TABLES}" if self.format else "")
            )
        return None

    def json_printer(self, value: Callable[[Sequence["Record"]], Any]) -> Printer | None:
        """A printer for a command whose --json is not the list of its records."""
        return (lambda records: print_json(value(records))) if self.as_json else None

    def _print(self, records: Sequence["Record"], report: "Report | None" = None) -> None:
        from framecost.reports.data.joining import join
        from framecost.reports.formats.exports import FORMATS
        from framecost.reports.pages.kinds import report_of

        report = report or report_of(join({"": records}))
        if self.as_json:
            print_json([record.model_dump() for record in records])
        elif self.format:
            show(FORMATS[self.format][1](report.main))
        else:
            show(screenful(report))


DestinationFlags = Annotated[Destination, flags.Group(Destination)]
WithoutOverwrite = Annotated[Destination, flags.Group(Destination, without=("overwrite",))]


def with_annotations(
    records: Sequence["Record"], annotations: "Annotations", journal: "Journal | None" = None
) -> list["Record"]:
    """The records with what the user says about them. A journal that holds them keeps that too."""
    from framecost.reports.data.naming import Axes, with_distinct_names

    names: list[tuple[str, ...]] = [()] * len(records)
    if annotations.has_changes():
        axes = Axes(records)
        names = [(axes.name(record), record.shown_label or "") for record in with_distinct_names(records)]
    changes = list(zip(records, annotations.changes(records, names), strict=True))
    if journal:
        journal.relabel(changes)
    return [record.but(**fields) for record, fields in changes]


def checked_annotations(annotations: "Annotations", rows: list["Record"]) -> "Annotations":
    """Refuse a wrong name before any work. An accuracy that cannot be true of all its rows is left out."""
    from framecost.bench.records.annotations import SeveralNetworks

    for name, typed in dict(annotations.accuracies).items():
        try:
            with_annotations(rows, replace(annotations, accuracies={name: typed}))
        except SeveralNetworks as error:
            warn(f"{error} It is left out.")
            annotations = replace(
                annotations, accuracies={key: each for key, each in annotations.accuracies.items() if key != name}
            )
    with_annotations(rows, annotations)
    return annotations
