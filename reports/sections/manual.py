"""What reports quote from the manual's page on method: the meaning of terms, and each section's first paragraph."""

from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

# docs/ lies beside reports/ in a clone and in the wheel. A symbolic link would not do, as git on Windows makes none.
_PAGE = Path(__file__).resolve().parents[2] / "docs" / "method.md"


def _text(node: SyntaxTreeNode) -> str:
    return "".join(" " if leaf.type == "softbreak" else leaf.content for leaf in node.walk() if not leaf.children)


@cache
def _manual() -> dict[str, list[SyntaxTreeNode]]:
    """The blocks under each heading."""
    page = _PAGE.read_text(encoding="utf-8")
    sections: dict[str, list[SyntaxTreeNode]] = {}
    for node in SyntaxTreeNode(MarkdownIt("commonmark").enable("table").parse(page)).children:
        if node.type == "heading":
            blocks = sections.setdefault(_text(node), [])
        else:
            blocks.append(node)
    return sections


def summaries(*headings: str) -> list[str]:
    """The first paragraph under each of these headings."""
    return [_text(_manual()[heading][0]) for heading in headings]


@cache
def meanings() -> dict[str, str]:
    (table,) = (node for node in _manual()["Terms"] if node.type == "table")
    return {_text(term): _text(meaning) for term, meaning in (row.children for row in table.children[1].children)}
