"""A document as GitHub-flavoured Markdown with its plots, or as HTML that holds them."""

import html
import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import lru_cache
from urllib.parse import quote

import tabulate

from framecost.reports.formats.document import Block, Bullets, Command, Folded, Heading, Image, Plot, Table, unfolded

# An underscore inside a word is not markup, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|$~&@]|(?<![^\W_])_|_(?![^\W_])|^#")
_LIST_MARKER = re.compile(r"^\d+(?=[.)] )|^(?=[-+] )")


@lru_cache(maxsize=4096)
def escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _line(text: str) -> str:
    """Escape text that starts a line, where a label such as "1. Ours" would start a list."""
    return _LIST_MARKER.sub(r"\g<0>\\", escape(text))


def markdown_table(table: Table) -> str:
    alignments = ["right" if table.is_numeric(column) else "left" for column in range(len(table.headers))]
    # tabulate pads a header with two more spaces than its column needs, so the header goes in as the first row.
    rows = [list(map(escape, row)) for row in [table.headers, *table.rows]]
    # Cells are formatted already, and guessing their types would take a fifth of a large report's time.
    text = tabulate.tabulate(rows, tablefmt="pipe", disable_numparse=True, colalign=alignments)
    rule, header, *lines = text.split("\n")
    body = "\n".join([header, rule, *lines])
    return "\n\n".join(filter(None, [body, _line(table.caption), _line(table.notes)]))


def _block(block: Block, vectors: Sequence[str], renamed: Mapping[str, str]) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * level} {escape(text)}"
        case Bullets(items):
            return "\n".join(f"- {_line(item)}" for item in items)
        case Command(text):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            return f"{fence}sh\n{text}\n{fence}"
        case Table():
            return markdown_table(block) if block.rows else ""
        case Plot(name, description, caption=caption):
            png, *others = (renamed.get(file := f"{name}.{suffix}", file) for suffix in ("png", *vectors))
            links = (f"[{file}]({file})" for file in others)
            return "\n\n".join(filter(None, [f"![{escape(description)}]({png})", _line(caption), *links]))
        case Image(file, description):
            return f"![{escape(description)}]({quote(file)})\n\n{escape(description)}."
        case Folded(summary, blocks):
            inside = render(blocks, vectors, renamed)
            return f"<details>\n<summary>{html.escape(summary)}</summary>\n\n{inside}\n</details>"
    return _line(block)


def render(document: Sequence[Block], vectors: Sequence[str] = (), renamed: Mapping[str, str] | None = None) -> str:
    """The Markdown. Each plot is shown as a PNG, with a link to its file in each of the `vectors` formats."""
    return "\n\n".join(filter(None, (_block(block, vectors, renamed or {}) for block in document))) + "\n"


def pictures(document: Sequence[Block], suffixes: Sequence[str]) -> dict[str, bytes]:
    plots = [block for block in unfolded(document) if isinstance(block, Plot)]
    if not plots:
        return {}
    # Slow to import, and a gate's summary has no plot.
    from framecost.reports.formats.plots import picture

    return {f"{plot.name}.{suffix}": picture(plot, suffix) for plot in plots for suffix in suffixes}


def as_html(document: Sequence[Block]) -> str:
    """The report as HTML that needs no other file."""
    from markdown_it import MarkdownIt

    page: str = MarkdownIt("commonmark").enable("table").render(render([b for b in document if type(b) is not Image]))
    for name, data in pictures(document, ["png"]).items():
        page = page.replace(f'<img src="{name}"', f'<img src="data:image/png;base64,{b64encode(data).decode()}"')
    # Or a notebook would take a pair of dollar signs in the user's text for mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{page}</div>'
