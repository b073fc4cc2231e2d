"""A document as GitHub-flavoured Markdown, with its plots."""

import re
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from tabulate import tabulate

from framecost.bench.store import replace_file
from framecost.reports.document import Block, Bullets, Command, Heading, Plot, Table

REPORT = "report.md"
# An underscore inside a word is not markup, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|$~&@]|(?<![^\W_])_|_(?![^\W_])|^#")


def escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def markdown_table(table: Table) -> str:
    body = tabulate(
        [[escape(cell) for cell in row] for row in table.rows],
        [escape(header) for header in table.headers],
        tablefmt="pipe",
        disable_numparse=True,
        colalign=["right" if table.is_numeric(column) else "left" for column in range(len(table.headers))],
    )
    return f"{body}\n\n{escape(table.caption)}".strip()


def _block(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * level} {escape(text)}"
        case Bullets(items):
            return "\n".join(f"- {escape(item)}" for item in items)
        case Command(text):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            return f"{fence}sh\n{text}\n{fence}"
        case Table():
            return markdown_table(block) if block.rows else ""
        case Plot(name, description):
            return f"![{escape(description)}]({name}.png)"
    return escape(block)


def render(document: Sequence[Block]) -> str:
    return "\n\n".join(filter(None, map(_block, document))) + "\n"


def write_report(document: Sequence[Block], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for plot in document:
        if isinstance(plot, Plot):
            figure = Figure(figsize=(8.5, 5), dpi=110, layout="constrained")
            plot.draw(figure)
            figure.savefig(folder / f"{plot.name}.png")
    replace_file(folder / REPORT, render(document).encode())
    return folder / REPORT
