"""A document as GitHub-flavoured Markdown with its plots, or as one HTML fragment with the plots embedded."""

import html
import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import lru_cache
from urllib.parse import quote

import tabulate

from framecost.reports.formats.document import (
    Block,
    Bullets,
    Command,
    Folded,
    Heading,
    Image,
    Listing,
    Plot,
    Table,
    unfolded,
)

# The characters that Markdown or GitHub may read as markup, and a # at the start. An underscore between two letters or
# digits is not markup, and names are full of those, so only the other underscores match.
_MARKUP = re.compile(r"[\\`*\[\]<>|$~&@]|(?<![^\W_])_|_(?![^\W_])|^#")
# Matches up to the sign that would make a line a list item: the 1 of "1. Ours", or the empty text before "- ".
_LIST_MARKER = re.compile(r"^\d+(?=[.)] )|^(?=[-+] )")


@lru_cache(maxsize=4096)
def escape(text: str) -> str:
    """Put the text on one line, with a backslash before each character that could be read as markup."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _escape_line(text: str) -> str:
    """Escape text that starts a line, where a label such as "1. Ours" would start a list."""
    return _LIST_MARKER.sub(r"\g<0>\\", escape(text))


def _paragraphs(*parts: str) -> str:
    """Join the parts that are not empty, with a blank line between them."""
    return "\n\n".join(part for part in parts if part)


def markdown_table(table: Table) -> str:
    """The table, followed by its caption and its notes."""
    alignments = ["right" if table.is_numeric(column) else "left" for column in range(len(table.headers))]
    # tabulate pads a header with two more spaces than its column needs, so the header goes in as the first row.
    rows = [list(map(escape, row)) for row in [table.headers, *table.rows]]
    # Cells are formatted already, and guessing their types would take a fifth of a large report's time.
    text = tabulate.tabulate(rows, tablefmt="pipe", disable_numparse=True, colalign=alignments)
    # For a table without headers, tabulate writes the line of dashes first. It belongs under our first row.
    dashes, header, *lines = text.split("\n")
    body = "\n".join([header, dashes, *lines])
    return _paragraphs(body, _escape_line(table.caption), _escape_line(table.notes))


def _plot(plot: Plot, vectors: Sequence[str], renamed: Mapping[str, str]) -> str:
    """The plot's PNG and its caption, with a link to each of its vector files."""

    def file_name(suffix: str) -> str:
        usual_name = f"{plot.name}.{suffix}"
        return renamed.get(usual_name, usual_name)

    image = f"![{escape(plot.description)}]({file_name('png')})"
    links = [f"[{file_name(suffix)}]({file_name(suffix)})" for suffix in vectors]
    return _paragraphs(image, _escape_line(plot.caption), *links)


def _block(block: Block, vectors: Sequence[str], renamed: Mapping[str, str]) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * level} {escape(text)}"
        case Bullets(items):
            return "\n".join(f"- {_escape_line(item)}" for item in items)
        case Command(text) | Listing(text):
            # The fence must be longer than any run of backticks in the text, or that run would end the block.
            longest_run = max(map(len, re.findall("`+", text)), default=0)
            fence = "`" * max(3, longest_run + 1)
            language = "sh" if isinstance(block, Command) else "python"
            return f"{fence}{language}\n{text}\n{fence}"
        case Table():
            return markdown_table(block) if block.rows else ""
        case Plot():
            return _plot(block, vectors, renamed)
        case Image(file, description):
            return f"![{escape(description)}]({quote(file)})\n\n{escape(description)}."
        case Folded(summary, blocks):
            inside = render(blocks, vectors, renamed)
            return f"<details>\n<summary>{html.escape(summary)}</summary>\n\n{inside}\n</details>"
    return _escape_line(block)


def render(document: Sequence[Block], vectors: Sequence[str] = (), renamed: Mapping[str, str] | None = None) -> str:
    """Write the document as Markdown.

    Each plot is shown as a PNG, with a link to its file in each of the `vectors` formats, "pdf" or "svg".
    `renamed` maps a plot's usual file name to the name that it was saved under, which differs if the usual was taken.
    """
    if renamed is None:
        renamed = {}
    return _paragraphs(*(_block(block, vectors, renamed) for block in document)) + "\n"


def pictures(document: Sequence[Block], suffixes: Sequence[str]) -> dict[str, bytes]:
    """Draw each of the document's plots in each format, and return the files' contents by their names."""
    plots = [block for block in unfolded(document) if isinstance(block, Plot)]
    if not plots:
        return {}
    # matplotlib is slow to import, and some documents, such as the gate's summary, have no plot.
    from framecost.reports.formats.plots import picture

    return {f"{plot.name}.{suffix}": picture(plot, suffix) for plot in plots for suffix in suffixes}


def as_html(document: Sequence[Block]) -> str:
    """The report as HTML that needs no other file, for a notebook. An `Image` is a file on disk, and is left out."""
    from markdown_it import MarkdownIt

    markdown = render([block for block in document if not isinstance(block, Image)])
    page: str = MarkdownIt("commonmark").enable("table").render(markdown)
    for name, data in pictures(document, ["png"]).items():
        page = page.replace(f'<img src="{name}"', f'<img src="data:image/png;base64,{b64encode(data).decode()}"')
    # These classes turn MathJax off. Without them, a notebook would show text between two dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{page}</div>'
