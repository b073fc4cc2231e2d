"""A table as LaTeX."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace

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
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)


def _greek(name: str) -> str:
    spelt = name.upper().replace("LAMBDA", "LAMDA")
    return unicodedata.lookup(f"GREEK {'SMALL' if name.islower() else 'CAPITAL'} LETTER {spelt}")


_LATEX = {
    **{_greek(name): f"$\\{name}$" for name in _GREEK.split()},
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a line break these would be read as its arguments.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "`": r"\`{}",
    "×": r"$\times$",
    "±": r"$\pm$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "≈": r"$\approx$",
    "−": "$-$",
    "–": "--",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "²": r"\textsuperscript{2}",
    "⁶": r"\textsuperscript{6}",
    "⁹": r"\textsuperscript{9}",
    "′": "$'$",
}


def _latex(text: str) -> str:
    signed = re.sub(r"(?<![^ (])-(?=\d)", "−", " ".join(text.split()))
    unligated = re.sub("-(?=-)", "-\0", signed)
    return unligated.translate(str.maketrans(_LATEX | {"\0": "{}"}))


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
