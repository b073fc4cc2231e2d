"""From records to a results folder, the terminal and an exit status."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from framecost.cli import options

if TYPE_CHECKING:
    from framecost.bench.records.record import Record
    from framecost.reports.pages.sweep import View

_MOST_ROWS = 100
_MOST_WARNINGS = 12


def new_folder(command: str) -> Path:
    return Path("results", f"{command}-{datetime.datetime.now():%Y%m%d-%H%M%S}")


@dataclass(frozen=True)
class Destination:
    out: options.Out = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the results in --out.")] = False
    format_name: options.Format = None
    as_json: options.Json = False

    def free_folder(self, command: str) -> Path:
        from framecost.bench.records.store import require_empty

        folder = self.out or new_folder(command)
        require_empty(folder, self.overwrite)
        return folder

    def deliver(self, records: Sequence["Record"], folder: Path, json_value: Any = None) -> None:
        from framecost.bench.records.store import write_records
        from framecost.reports.pages.sweep import View

        write_records(folder, records)
        self.present({"": records}, folder, View(), json_value)
        exit_if_failed(records)

    def present(
        self, folders: Mapping[str, Sequence["Record"]], target: Path, view: "View", json_value: Any = None
    ) -> None:
        """Write the report, and print its main parts and its problems. --json prints `json_value`, or the records."""
        from framecost.cli.output import print_json, print_table, say, warn
        from framecost.reports.data.joining import join
        from framecost.reports.formats.document import Problems, Table
        from framecost.reports.formats.exports import FORMATS, write_tables
        from framecost.reports.formats.markdown import write_report
        from framecost.reports.pages.kinds import report_of

        records = join(folders)
        main, document = report_of(records, view)
        report = write_report(document, target)
        tables = [part for part in main if isinstance(part, Table)]
        if self.as_json:
            print_json(json_value or [record.model_dump() for record in records])
        elif self.format_name:
            print(FORMATS[self.format_name][1](tables[0]))
        else:
            if findings := [part for part in main if isinstance(part, str)]:
                print(*findings, "", sep="\n")
            for table in tables:
                print_table(table, most_rows=_MOST_ROWS)
        problems = [problem for block in document if isinstance(block, Problems) for problem in block.items]
        for problem in problems[-_MOST_WARNINGS:]:
            warn(problem)
        if len(problems) > _MOST_WARNINGS:
            warn(f"The report lists {len(problems) - _MOST_WARNINGS:,} more problems.")
        say(f"Report: {report}")
        if self.format_name:
            say(f"Every table: {write_tables(document, target, self.format_name)}")


def exit_if_failed(records: Sequence["Record"]) -> None:
    if any(record.status not in ("ok", "unsupported") for record in records):
        raise Exit(1)
