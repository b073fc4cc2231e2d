"""The frame of every report: its title, its findings, and then the rest with its terms explained."""

from collections.abc import Sequence

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.formats.document import Block, Bullets, Heading, Report, Table
from framecost.reports.sections.method import explained


def failures(records: Sequence[Record]) -> list[str]:
    failed = [record for record in records if record.status != "ok"]
    names = (f"{cells.name(record)} ({record.status})" for record in failed)
    return [f"{len(failed):,} of {cells.cases(len(records))} gave no result: {cells.listed(names)}."] if failed else []


def page(
    title: str, findings: Sequence[str], body: Sequence[Block], main: Table, screen: Table | None = None
) -> Report:
    return Report(explained([Heading(title, 1), Bullets(findings), *body]), findings, main, screen or main)
