"""A document as GitHub-flavoured Markdown, with its plots."""

import re
import warnings
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from unittest.mock import patch
from urllib.parse import quote

import tabulate

from framecost.bench.records.store import REPORT, replace_file
from framecost.reports.formats.document import Block, Bullets, Command, Heading, Image, Plot, Table

# An underscore inside a word is not markup, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|$~&@]|(?<![^\W_])_|_(?![^\W_])|^#")
_PICTURE = re.compile(r"^!\[.*\]\(([\w-]+\.(?:png|jpg))\)$", re.MULTILINE)


@lru_cache(maxsize=4096)
def escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def markdown_table(table: Table) -> str:
    alignments = ["right" if table.is_numeric(column) else "left" for column in range(len(table.headers))]
    rows = [list(map(escape, row)) for row in table.rows]
    # Cells are formatted already, and guessing their types would take a fifth of a large report's time.
    with patch.object(tabulate, "MIN_PADDING", 0):
        body = tabulate.tabulate(
            rows, list(map(escape, table.headers)), "pipe", disable_numparse=True, colalign=alignments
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
        case Image(file, description):
            return f"![{escape(description)}]({quote(file)})\n\n{escape(description)}."
    return escape(block)


def render(document: Sequence[Block]) -> str:
    return "\n\n".join(filter(None, map(_block, document))) + "\n"


def write_report(document: Sequence[Block], folder: Path) -> Path:
    """Write report.md and its plots, in place of any earlier ones."""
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
    text, report = render(shown), folder / REPORT
    earlier = report.read_text(encoding="utf-8", errors="replace") if report.exists() else ""
    replace_file(report, text.encode())
    # The pictures of a report of ours go with it.
    for name in set(_PICTURE.findall(earlier)) - set(_PICTURE.findall(text)) if "\n## Repeat it\n" in earlier else ():
        (folder / name).unlink(missing_ok=True)
    return report
