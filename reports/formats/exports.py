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

TABLES = "tables"
_NUMBER = re.compile(r"[+-]?(\d+|\d{1,3}(,\d{3})+)(\.\d+)?(e[+-]?\d+)?%?")


def _csv_cell(text: str) -> str:
    if _NUMBER.fullmatch(text):
        return text.replace(",", "").removeprefix("+")
    # A spreadsheet would run such a cell as a formula.
    return "" if text == MISSING else f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text


def csv_table(table: Table) -> str:
    text = io.StringIO()
    plain = table.plain or table
    rows = [plain.headers, *plain.rows]
    csv.writer(text, lineterminator="\n").writerows(map(_csv_cell, row) for row in rows)
    return text.getvalue().removesuffix("\n")


FORMATS: dict[str, tuple[str, Callable[[Table], str]]] = {
    "markdown": ("md", markdown_table),
    "csv": ("csv", csv_table),
    "latex": ("tex", latex_table),
}


class Written(NamedTuple):
    """The path of report.md, and a warning for each of the user's files that stood in the way."""

    report: Path
    warnings: list[str]


def write_report(
    document: Sequence[Block],
    folder: Path,
    figures: str | None = None,
    format_name: str | None = None,
    *,
    changed: bool = False,
) -> Written:
    """Write a report in place of any earlier one, whose vector figures are drawn again.

    If the results have `changed`, earlier exports are written again, or removed if their table is gone.
    """
    own = OwnFiles(folder)
    earlier = set(own.matching(r"[^/]+\.(png|jpg|pdf|svg)"))
    vectors = [suffix for suffix in ("pdf", "svg") if suffix == figures or any(n.endswith(suffix) for n in earlier)]
    files = {name: own.write(name, data) for name, data in pictures(document, ["png", *vectors]).items()}
    shown = [block for block in document if not isinstance(block, Image) or (folder / block.file).exists()]
    report = own.write("report.md", render(shown, vectors, files).encode())
    own.remove(earlier - {*files.values(), *(block.file for block in shown if isinstance(block, Image))})

    tables = {block.name: block for block in unfolded(document) if isinstance(block, Table) and block.rows}
    for name, (suffix, text_of) in FORMATS.items():
        outdated = set(own.matching(rf"{TABLES}/.+\.{suffix}") if changed else ())
        if outdated or name == format_name:
            new = [own.write(f"{TABLES}/{t.name}.{suffix}", f"{text_of(t)}\n".encode()) for t in tables.values()]
            own.remove(outdated.difference(new))
    return Written(folder / report, own.kept)
