"""A document as GitHub-flavoured Markdown, with its plots."""

import re
import warnings
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote

from framecost.bench.records.store import replace_file
from framecost.reports.formats.document import Block, Bullets, Command, Heading, Image, Plot, Table

REPORT = "report.md"
# An underscore inside a word is not markup, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|$~&@]|(?<![^\W_])_|_(?![^\W_])|^#")


@lru_cache(maxsize=4096)
def escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def markdown_table(table: Table) -> str:
    # Not tabulate, whose type detection alone took a fifth of a large report's time.
    columns = []
    for index, column in enumerate(zip(table.headers, *table.rows, strict=True)):
        header, *texts = map(escape, column)
        width = max(3, len(header), *map(len, texts))
        pad, rule = (str.rjust, ":".rjust(width, "-")) if table.is_numeric(index) else (str.ljust, "-" * width)
        columns.append([pad(header, width), rule, *(pad(text, width) for text in texts)])
    body = "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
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
        case Image(file, description):
            return f"![{escape(description)}]({quote(file)})\n\n{escape(description)}."
    return escape(block)


def render(document: Sequence[Block]) -> str:
    return "\n\n".join(filter(None, map(_block, document))) + "\n"


def write_report(document: Sequence[Block], folder: Path) -> Path:
    # Slow to import, and a gate's summary has no plot.
    from matplotlib.figure import Figure

    folder.mkdir(parents=True, exist_ok=True)
    for plot in document:
        if isinstance(plot, Plot):
            figure = Figure(figsize=(8.5, 5), dpi=110, layout="constrained")
            plot.draw(figure)
            # A name in a script that the font lacks is drawn as boxes, and the tables have it whole.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing")
                figure.savefig(folder / f"{plot.name}.png")
    shown = [block for block in document if not isinstance(block, Image) or (folder / block.file).exists()]
    replace_file(folder / REPORT, render(shown).encode())
    return folder / REPORT
