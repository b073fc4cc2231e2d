"""The method and the terms of a report. Their text is the manual's, which is packaged beside this file."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from framecost.bench.records.measurements import SLICES
from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.formats.document import Block, Bullets, Folded, Plot, Table

# Each row of the manual's table of terms, with the words that call for it.
TERMS = {
    "Macs": r"\b[Mm]acs?\b|GMAC",
    "Baseline": r"\b[Bb]aseline",
    "Latency": r"\b[Ll]atenc",
    "Interval": r"±|\d \([-+\d.]+(–| to )|% \([-+\d.]+ to ",
    "Order": r"\b[Ss]ee(s|ing)? order|\bOrder\b",
    "Causal": r"\b[Cc]ausal\b",
    "Field": r"\bField\b|[Rr]eceptive field",
    "Data movement": r"\b[Mm]ove(s|d|ment)\b",
    "Ceiling": r"\b[Cc]eiling",
    "View": r"\b[Vv]iews?\b",
    "T and N": r"\b[TN]=|\b(Largest|Against) [TN]\b",
    "Pareto front": r"Pareto",
    "Round": r"\b[Rr]ounds?\b",
    "Elementwise": r"\b[Ee]lementwise",
    "Slow kernel": cells.KERNEL_MARK,
    "p99": r"\bp99\b",
}
_ON_SCREEN = ("Macs", "Baseline", "Interval", "T and N", "Pareto front", "p99")
_MARKS = {
    r"\)\*": "* is timed against the shared layers.",
    cells.KERNEL_MARK: f"{cells.KERNEL_MARK} ran on a slow kernel.",
    "≥": "≥ leaves out some work.",
}


def _text(node: SyntaxTreeNode) -> str:
    return "".join(" " if leaf.type == "softbreak" else leaf.content for leaf in node.walk() if not leaf.children)


@cache
def _manual() -> dict[str, list[SyntaxTreeNode]]:
    """The blocks under each heading."""
    page = files(__package__).joinpath("method.md").read_text(encoding="utf-8")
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
def _meanings() -> dict[str, str]:
    (table,) = (node for node in _manual()["Terms"] if node.type == "table")
    return {_text(term): _text(meaning) for term, meaning in (row.children for row in table.children[1].children)}


def timing(records: Sequence[Record]) -> list[str]:
    """How these records were timed, if any was."""
    timed = [record for record in records if record.latency_ms]
    used = {
        "Latency": timed,
        "Ratios": any(record.latency_ratio for record in timed),
        "A row's time": any(record.levelled_by for record in timed),
        "Slices": any(record.ratio_method == SLICES for record in timed),
        "Data movement": any(record.movement_ms is not None for record in timed),
        "The ceiling": any(record.ceiling_share is not None for record in timed),
        "Memory": any(record.peak_memory_mb for record in timed),
    }
    return summaries(*(heading for heading, is_used in used.items() if is_used)) + flow(records)


def probing(records: Sequence[Record]) -> list[str]:
    return summaries("Order, causality and receptive field") if any(r.order or r.probe_frames for r in records) else []


def flow(records: Sequence[Record]) -> list[str]:
    used = dict.fromkeys(r.flow or "farneback" for r in records if r.flow_ms or "flow" in r.stages_ms)
    return [f"{summaries('Optical flow')[0]} Here it is {' or '.join(used)}."] if used else []


def _words(block: Block) -> str:
    match block:
        case Bullets(items):
            return " ".join(items)
        case Table():
            return " ".join([*block.headers, *(cell for row in block.rows[:50] for cell in row), block.caption])
        case Plot():
            return f"{block.description} {block.caption}"
    return block if isinstance(block, str) else ""


def explained(document: Sequence[Block]) -> list[Block]:
    """The document, with each term explained right after the block that first uses it."""
    owed = dict(TERMS)

    def walk(blocks: Sequence[Block]) -> Iterator[Block]:
        for block in blocks:
            yield replace(block, blocks=list(walk(block.blocks))) if isinstance(block, Folded) else block
            words = _words(block)
            if cells.SLOW_KERNEL in words:
                owed.pop("Slow kernel", None)
            if used := [term for term, pattern in owed.items() if re.search(pattern, words)]:
                yield " ".join(_meanings()[term] for term in used)
                for term in used:
                    del owed[term]

    return list(walk(document))


def key(table: Table, findings: Sequence[str]) -> str:
    """What the terminal says about the terms and the marks that it shows."""
    words = f"{_words(table)} {' '.join(findings)}"
    terms = (_meanings()[term] for term in _ON_SCREEN if re.search(TERMS[term], words))
    marks = (said for mark, said in _MARKS.items() if re.search(mark, words) and f"{said[0]} " not in table.caption)
    return " ".join([*terms, *marks])
