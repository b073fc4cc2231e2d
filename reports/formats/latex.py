"""A table as LaTeX."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pylatexenc.latexencode import RULE_REGEX, UnicodeToLatexConversionRule, UnicodeToLatexEncoder

from framecost.bench.records.record import Record
from framecost.reports.formats.document import MISSING, Table

# A table that is wider than this many characters would shrink below 7 points in one of a paper's two columns.
_COLUMN_CHARACTERS = 62


class _Setting(NamedTuple):
    """A setting that gets a column of its own if the rows of a table differ in it."""

    header: str
    text: Callable[[Record], str]
    # The other headers, in lower case, of columns that already show this setting.
    also_shown_by: tuple[str, ...] = ()


def _size_text(record: Record) -> str:
    """The height and width of a frame, or the shapes of the tensors that a factory brings as its own input."""
    if record.own_inputs:
        return str(record.own_inputs)
    height, width = record.sides()
    return f"{height} × {width}"


_SETTINGS = [
    _Setting("Backbone", lambda record: record.backbone or MISSING),
    # "Over" is the column that states the range of frames or sizes over which an exponent was fitted.
    _Setting("Frames", lambda record: str(record.frames), ("input", "largest t", "over")),
    _Setting("Size", _size_text, ("input", "patches", "over")),
    # Without --channels, a clip has the three of RGB.
    _Setting("Channels", lambda record: "3" if record.channels is None else str(record.channels), ("input",)),
    _Setting("Batch", lambda record: str(record.batch)),
]
# Regular expressions with their replacements, which are tried before pylatexenc's own rules.
_LATEX_RULES = [
    # A hyphen before a number is a minus sign, and two hyphens must not become a dash.
    (r"(?<![^ (])-(?=\d)|−", "$-$"),
    (r"-(?=-)", "-{}"),
    # After the \\ that ends a row, a bracket or a star would be read as an argument of that command.
    (r"[\[\]*]", r"{\g<0>}"),
    # pylatexenc leaves the bar and the backtick as they are, but LaTeX's default font prints them as other signs.
    (r"\|", r"\\textbar{}"),
    (r"`", r"\\`{}"),
    # pylatexenc has commands for these three too, but these are the forms that people expect when they edit a table.
    (r"×", r"$\\times$"),
    (r"±", r"$\\pm$"),
    (r"–", "--"),
    # pylatexenc's commands for Cyrillic need a package, while XeLaTeX and LuaLaTeX read the letters as they are.
    (r"[\u0400-\u04ff]", r"\g<0>"),
]
_TO_LATEX = UnicodeToLatexEncoder(
    conversion_rules=[
        UnicodeToLatexConversionRule(RULE_REGEX, [(re.compile(pattern), latex) for pattern, latex in _LATEX_RULES]),
        "defaults",
    ],
    unknown_char_warning=False,
)


def _escape(text: str) -> str:
    """Put the text on one line, and write it so that LaTeX prints it as it is."""
    return str(_TO_LATEX.unicode_to_latex(" ".join(text.split())))


def _header_cell(header: str, cells: Sequence[str], alignment: str) -> str:
    """Write a header. If it is wider than its column's cells, it breaks at the space nearest to its middle."""
    spaces = [match.start() for match in re.finditer(" ", header)]
    if not spaces or len(header) <= max(map(len, cells), default=0):
        return _escape(header)
    middle = min(spaces, key=lambda space: abs(space - len(header) / 2))
    return rf"\shortstack[{alignment}]{{{_escape(header[:middle])}\\{_escape(header[middle:])}}}"


def _records_in(source: object) -> list[Record]:
    """Find the records that a row was written from. Its source is a record, or nested tuples and lists with some."""
    if isinstance(source, tuple | list):
        return [record for part in source for record in _records_in(part)]
    return [source] if isinstance(source, Record) else []


def _with_setting_columns(table: Table) -> Table:
    """Add a column for each setting that differs between the rows, unless a column shows it already.

    In a paper the table stands without its report, so nothing else would say that its rows had different settings.
    """
    records_by_row = [_records_in(source) for source in table.sources]
    existing_headers = {header.lower() for header in table.headers}
    # Each new column goes right after the first. So going through the settings backwards leaves them in order.
    for setting in reversed(_SETTINGS):
        cells = [" or ".join(dict.fromkeys(map(setting.text, records))) for records in records_by_row]
        is_shown = not existing_headers.isdisjoint([setting.header.lower(), *setting.also_shown_by])
        if len(set(cells)) > 1 and not is_shown:
            headers = [table.headers[0], setting.header, *table.headers[1:]]
            rows = [[row[0], cell, *row[1:]] for row, cell in zip(table.rows, cells, strict=True)]
            table = replace(table, headers=headers, rows=rows)
    return table


def _tabular_rows(table: Table, alignments: Sequence[str]) -> list[str]:
    """The lines inside the tabular environment: the header and the rows, with booktabs' rules."""
    headers = []
    for alignment, header, *cells in zip(alignments, table.headers, *table.rows, strict=True):
        headers.append(_header_cell(header, cells, alignment))
    rows = [" & ".join(map(_escape, row)) + r" \\" for row in table.rows]
    return [r"\toprule", " & ".join(headers) + r" \\", r"\midrule", *rows, r"\bottomrule"]


def latex_table(table: Table) -> str:
    """The table as a float for a paper. If it is wider than the text, it is shrunk to fit."""
    table = _with_setting_columns(table)
    # table* spans both columns of a two-column paper. In a one-column paper it is an ordinary table.
    environment = "table*" if sum(table.widths(gap=2)) > _COLUMN_CHARACTERS else "table"
    alignments = ["r" if table.is_numeric(column) else "l" for column in range(len(table.headers))]
    lines = [
        r"% \usepackage{booktabs,graphicx}",
        rf"\begin{{{environment}}}",
        r"\centering\small\setlength{\tabcolsep}{4pt}",
    ]
    if table.caption:
        lines += [rf"\caption{{{_escape(table.caption)}}}", rf"\label{{tab:{table.name}}}", r"\smallskip"]
    lines += [
        r"\providecommand{\resizebox}[3]{#3}% without graphicx, a wide table is not shrunk to fit",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{''.join(alignments)}}}",
        *_tabular_rows(table, alignments),
        r"\end{tabular}}",
    ]
    if table.notes:
        lines.append(rf"\par\smallskip\footnotesize {_escape(table.notes)}")
    lines.append(rf"\end{{{environment}}}")
    return "\n".join(lines)
