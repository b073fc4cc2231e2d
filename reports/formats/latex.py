"""A table as LaTeX."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from pylatexenc.latexencode import RULE_REGEX, UnicodeToLatexConversionRule, UnicodeToLatexEncoder

from framecost.bench.records.record import Record
from framecost.reports.formats.document import MISSING, Table

# A table of more characters than this would shrink below 7 points in one of a paper's two columns.
_COLUMN_CHARACTERS = 62
# How to write each part of a row's setting, and the other headers under which it may stand.
_SETTING: dict[str, tuple[Callable[[Record], str], *tuple[str, ...]]] = {
    "Backbone": (lambda r: r.backbone or MISSING,),
    "Frames": (lambda r: str(r.frames), "input", "largest t", "over"),
    "Size": (lambda r: str(r.own_inputs or "{} × {}".format(*r.sides())), "input", "patches", "over"),
    "Channels": (lambda r: str(r.channels or 3), "input"),
    "Batch": (lambda r: str(r.batch),),
}
_LATEX_RULES = [
    # A hyphen before a number is a minus sign, and two hyphens must not become a dash.
    (r"(?<![^ (])-(?=\d)|−", "$-$"),
    (r"-(?=-)", "-{}"),
    # After a line break these would be read as its arguments.
    (r"[\[\]*]", r"{\g<0>}"),
    # pylatexenc leaves these two, which LaTeX's default font prints as other signs.
    (r"\|", r"\\textbar{}"),
    (r"`", r"\\`{}"),
    # These are the forms that people expect when they edit a table.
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


def _latex(text: str) -> str:
    return str(_TO_LATEX.unicode_to_latex(" ".join(text.split())))


def _latex_header(header: str, cells: Sequence[str], alignment: str) -> str:
    """A header, on two lines if it would otherwise widen its column."""
    spaces = [match.start() for match in re.finditer(" ", header)]
    if not spaces or len(header) <= max(map(len, cells), default=0):
        return _latex(header)
    middle = min(spaces, key=lambda space: abs(2 * space - len(header)))
    return rf"\shortstack[{alignment}]{{{_latex(header[:middle])}\\{_latex(header[middle:])}}}"


def _records_in(source: object) -> list[Record]:
    if isinstance(source, tuple | list):
        return [record for part in source for record in _records_in(part)]
    return [source] if isinstance(source, Record) else []


def _with_what_differs(table: Table) -> Table:
    """Add a column for each part of the setting that differs between the rows, unless one shows it already."""
    rows, headers = list(map(_records_in, table.sources)), {header.lower() for header in table.headers}
    for header, (text_of, *shown_by) in reversed(_SETTING.items()):
        cells = [" or ".join(dict.fromkeys(map(text_of, row))) for row in rows]
        if len(set(cells)) > 1 and headers.isdisjoint([header.lower(), *shown_by]):
            with_cell = [[name, cell, *others] for (name, *others), cell in zip(table.rows, cells, strict=True)]
            table = replace(table, headers=[table.headers[0], header, *table.headers[1:]], rows=with_cell)
    return table


def latex_table(table: Table) -> str:
    table = _with_what_differs(table)
    # table* spans both columns of a paper, and is a plain table where there is one.
    environment = "table*" if sum(table.widths(gap=2)) > _COLUMN_CHARACTERS else "table"
    alignments = ["r" if table.is_numeric(column) else "l" for column in range(len(table.headers))]
    columns = zip(alignments, table.headers, *table.rows, strict=True)
    header = [_latex_header(text, cells, alignment) for alignment, text, *cells in columns]
    caption = [rf"\caption{{{_latex(table.caption)}}}", rf"\label{{tab:{table.name}}}", r"\smallskip"]
    return "\n".join(
        [
            r"% \usepackage{booktabs,graphicx}",
            rf"\begin{{{environment}}}",
            r"\centering\small\setlength{\tabcolsep}{4pt}",
            *(caption if table.caption else []),
            r"\providecommand{\resizebox}[3]{#3}% without graphicx, a wide table is not shrunk to fit",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join(alignments)}}}",
            r"\toprule",
            " & ".join(header) + r" \\",
            r"\midrule",
            *(" & ".join(map(_latex, row)) + r" \\" for row in table.rows),
            r"\bottomrule",
            r"\end{tabular}}",
            *([rf"\par\smallskip\footnotesize {_latex(table.notes)}"] if table.notes else []),
            rf"\end{{{environment}}}",
        ]
    )
