"""Where a command's results go: its folder, the terminal and its exit status."""

import datetime
import itertools
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Exit

from framecost.cli import options
from framecost.cli.output import print_json, print_table, progress_bar, say, show, warn
from framecost.cli.process import Stopped

if TYPE_CHECKING:
    from framecost.bench.records.case import Case
    from framecost.bench.records.journal import Journal
    from framecost.bench.records.record import Record, Run
    from framecost.bench.runs.pipeline import Study
    from framecost.reports.formats.document import Table
    from framecost.reports.pages.sweep import View

_MOST_ROWS = 100
_MOST_WARNINGS = 12


def describe_run(kind: str, effort: str, command: Sequence[str] = ()) -> "Run":
    """What records say about this command. It leaves out --out, which may be private and would not be free again."""
    from framecost.bench.records.privacy import short_value
    from framecost.bench.records.record import Run

    words, arguments = [], iter(command or ["framecost", *sys.argv[1:]])
    for word in arguments:
        if word in ("--out", "--framecost-out"):
            next(arguments, None)
        elif not word.startswith(("--out=", "--framecost-out=")) and word not in ("--overwrite", "--json"):
            words.append(short_value(word))
    return Run(kind=kind, command=shlex.join(words), date=datetime.date.today().isoformat(), effort=effort)


def new_folder(name: str) -> Path:
    stem = f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    folders = (Path("results", f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())


def _folders_for(name: str, run: "Run") -> Iterator[Path]:
    """The folders under results/ where the same command was stopped, the latest first, and then new ones."""
    from framecost.bench.records.store import UNFINISHED, read_drafts

    for file in sorted(Path("results").glob(f"{name}-*/{UNFINISHED}"), reverse=True):
        if any(draft.run.command == run.command for draft in read_drafts(file.parent).values()):
            yield file.parent
    while True:
        yield new_folder(name)


@dataclass(frozen=True)
class Destination:
    out: options.Out = None
    overwrite: options.Overwrite = False
    format_name: options.Format = None
    as_json: options.Json = False

    @contextmanager
    def journal(self, name: str | None, run: "Run") -> Iterator["Journal"]:
        """Lock --out, or else a folder under results/ that starts with `name`. With neither, nothing is kept."""
        from framecost.bench.records.journal import FolderInUse, Journal, locked

        with ExitStack() as stack:
            folder = self.out
            if folder:
                stack.enter_context(locked(folder))
            elif name:
                for folder in _folders_for(name, run):
                    with suppress(FolderInUse):
                        stack.enter_context(locked(folder))
                        break
            yield Journal(folder, warn)

    def measure(self, study: "Study", journal: "Journal", *, quietly: bool = False) -> dict["Case", "Record"]:
        """Run whatever the journal lacks of a study, and return all of its records."""
        from framecost.bench.records.journal import NotSaved
        from framecost.bench.runs.pipeline import Pipeline, silent
        from framecost.reports.data import cells

        work = study.worklist(journal, overwrite=self.overwrite)
        total = len(work.keys)
        if work.is_sweep or len(work.todo) < total:
            again = "" if work.todo or work.is_sweep else " --overwrite measures again."
            say(f"{cells.cases(total)}, {total - len(work.todo):,} already in {journal.folder}.{again}")
        try:
            with journal.undone_if_refused(), progress_bar() as progress:
                work.clear_the_way()
                if begun := sum(bool(draft.finished_stages) for draft in journal.drafts.values()):
                    say(f"Carrying on with {cells.cases(begun)} begun in {journal.folder}.")
                Pipeline(study, work, silent if quietly else progress).run()
        except Stopped:
            if journal.folder:
                saved = f"{total - len(work.todo):,} of {total:,} cases saved"
                say(f"Interrupted with {saved} in {journal.folder}. The same command carries on.")
            raise
        except NotSaved:
            if not quietly:
                self._print(list(work.saved().values()))
            raise
        return work.saved()

    def deliver(
        self,
        records: Sequence["Record"],
        journal: "Journal",
        view: "View | None" = None,
        printer: Callable[[], None] | None = None,
    ) -> None:
        """Write a measuring command's report and print its results, by `printer` if it has its own way."""
        if journal.folder:
            self.present({"": records}, journal.folder, view, printer, changed=journal.changed)
            journal.keep_drafts([])
        elif printer:
            printer()
        if any(record.has_failed() for record in records):
            raise Exit(1)

    def present(
        self,
        folders: Mapping[str, Sequence["Record"]],
        target: Path,
        view: "View | None",
        printer: Callable[[], None] | None = None,
        *,
        changed: bool = False,
    ) -> None:
        """Write the report, and print its main parts and its problems. `changed` results outdate earlier exports."""
        from framecost.reports.data.joining import join
        from framecost.reports.formats.document import Problems
        from framecost.reports.formats.exports import write_tables
        from framecost.reports.formats.markdown import write_report
        from framecost.reports.pages.kinds import report_of

        records = join(folders)
        main, document = report_of(records, view)
        try:
            report = write_report(document, target)
            tables = write_tables(document, target, self.format_name, refresh=changed)
        finally:
            # Even if the disk is full.
            printer() if printer else self._print(records, main)
        problems = [problem for block in document if isinstance(block, Problems) for problem in block.items]
        for problem in problems[-_MOST_WARNINGS:]:
            warn(problem)
        if len(problems) > _MOST_WARNINGS:
            warn(f"The report lists {len(problems) - _MOST_WARNINGS:,} more problems.")
        say(f"Report: {report}")
        if self.format_name:
            say(f"Every table: {tables}")

    def json_printer(self, value: Any) -> Callable[[], None] | None:
        """A printer of `value`, for a command whose --json is not the list of its records."""
        return (lambda: print_json(value)) if self.as_json else None

    def _print(self, records: Sequence["Record"], main: Sequence["str | Table"] = ()) -> None:
        from framecost.reports.data.joining import join
        from framecost.reports.formats.exports import FORMATS
        from framecost.reports.pages.kinds import report_of

        main = main or report_of(join({"": records}))[0]
        tables = [part for part in main if not isinstance(part, str)]
        if self.as_json:
            print_json([record.model_dump() for record in records])
        elif self.format_name:
            show(FORMATS[self.format_name][1](tables[0]))
        else:
            if findings := [part for part in main if isinstance(part, str)]:
                show("\n".join([*findings, ""]))
            for table in tables:
                print_table(table, most_rows=_MOST_ROWS)
