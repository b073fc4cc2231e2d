"""A report as files: each table as Markdown, CSV or LaTeX, and the folder that holds them with report.md."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from framecost.bench.records.files import OwnFiles
from framecost.reports.formats.document import MISSING, Block, Image, Table, unfolded
from framecost.reports.formats.latex import latex_table
from framecost.reports.formats.markdown import markdown_table, pictures, render

# The folder, beside report.md, that holds the exported tables.
TABLES = "tables"
# A cell that is one number, such as +1,234.5, 2e-3 or 12%.
_NUMBER = re.compile(r"[+-]?(\d+|\d{1,3}(,\d{3})+)(\.\d+)?(e[+-]?\d+)?%?")


def _csv_cell(text: str) -> str:
    """Write a cell so that a spreadsheet reads a number as a number, and text as text."""
    if _NUMBER.fullmatch(text):
        return text.replace(",", "").removeprefix("+")
    if text == MISSING:
        return ""
    # A spreadsheet would run a cell that starts with one of these as a formula. An apostrophe marks it as text.
    if text.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{text}"
    return text


def csv_table(table: Table) -> str:
    """The table as CSV. Its `plain` version, with one unrounded figure in each cell, is used if there is one."""
    if table.plain is not None:
        table = table.plain
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in [table.headers, *table.rows]:
        writer.writerow(map(_csv_cell, row))
    return text.getvalue().removesuffix("\n")


# Each value of --format, with the suffix of its files and the function that writes a table in it.
FORMATS: dict[str, tuple[str, Callable[[Table], str]]] = {
    "markdown": ("md", markdown_table),
    "csv": ("csv", csv_table),
    "latex": ("tex", latex_table),
}


class Written(NamedTuple):
    """The path of report.md, and a warning for each of the user's files that had the name of one of ours."""

    report: Path
    warnings: list[str]


def _write_markdown(document: Sequence[Block], own_files: OwnFiles, figures: str | None) -> str:
    """Write report.md and its plots, and remove the pictures that it no longer shows. Return the report's file name."""
    earlier_pictures = set(own_files.matching(r"[^/]+\.(png|jpg|pdf|svg)"))
    # Vector figures from an earlier report are drawn again, so that they never show older results than the PNGs.
    vectors = []
    for suffix in ("pdf", "svg"):
        if suffix == figures or any(name.endswith(suffix) for name in earlier_pictures):
            vectors.append(suffix)
    saved_names = {name: own_files.write(name, data) for name, data in pictures(document, ["png", *vectors]).items()}

    shown = [block for block in document if not isinstance(block, Image) or (own_files.folder / block.file).exists()]
    report_name = own_files.write("report.md", render(shown, vectors, renamed=saved_names).encode())
    images = [block.file for block in shown if isinstance(block, Image)]
    own_files.remove(earlier_pictures - {*saved_names.values(), *images})
    return report_name


def _write_tables(document: Sequence[Block], own_files: OwnFiles, format_name: str | None, *, changed: bool) -> None:
    """Export every table in the named format. If the results have `changed`, also redo each format exported before."""
    tables = {block.name: block for block in unfolded(document) if isinstance(block, Table) and block.rows}
    for name, (suffix, table_as_text) in FORMATS.items():
        outdated = set(own_files.matching(rf"{TABLES}/.+\.{suffix}")) if changed else set()
        if not outdated and name != format_name:
            continue
        written = set()
        for table in tables.values():
            written.add(own_files.write(f"{TABLES}/{table.name}.{suffix}", f"{table_as_text(table)}\n".encode()))
        own_files.remove(outdated - written)


def write_report(
    document: Sequence[Block],
    folder: Path,
    figures: str | None = None,
    format_name: str | None = None,
    *,
    changed: bool = False,
) -> Written:
    """Write a report into the folder, in place of any earlier one.

    `figures` is "pdf" or "svg" to add vector figures, and `format_name` is a key of `FORMATS` to export the tables.
    `changed` says that the results differ from those of the earlier report, so that its exported tables are outdated.
    """
    # OwnFiles replaces or removes only the files that framecost wrote, and that nobody has edited since. If a name is
    # taken by a file of the user's, the new file gets a numbered name, and `kept` gets a warning.
    own_files = OwnFiles(folder)
    report_name = _write_markdown(document, own_files, figures)
    _write_tables(document, own_files, format_name, changed=changed)
    return Written(folder / report_name, own_files.kept)
