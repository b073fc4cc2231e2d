"""The frame of every report: its title, its findings and its terms. Terms and method are quoted from the manual."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from framecost.bench.records.record import Record
from framecost.reports.data import cells
from framecost.reports.data.naming import group, model_name, varies
from framecost.reports.data.words import cases, due, listed, sentences
from framecost.reports.formats.document import Block, Bullets, Folded, Heading, Report, Table

_BESIDE_A_BASELINE = {"Added time", "Extra GMACs", "Overhead"}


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


def _key(records: Sequence[Record], more: Sequence[str], *, ratios: bool = True, caption: str = "") -> str:
    """Explain the records' main terms, and the marks that `caption` does not. `ratios` adds those about baselines."""
    has_lengths = any(varies(members, "frames") for members in group(records, model_name).values())
    terms = {
        "Macs": any(record.macs is not None for record in records),
        "Baseline": ratios and any(record.baseline for record in records),
        "Interval": any(record.interval_ms or record.evaluation for record in records),
        "T and N": has_lengths or any(record.tokens for record in records),
        "Pareto front": sum(bool(record.evaluation) or record.accuracy is not None for record in records) > 1,
        "p99": any(record.p99_ms for record in records),
    }
    marks = {
        f"{cells.SHARED_MARK} is timed against the shared layers.": ratios and any(map(cells.clock, records)),
        f"{cells.KERNEL_MARK} ran on a slow kernel.": any(map(cells.kernel, records)),
        "≥ leaves out some work.": any(record.uncounted for record in records),
    }
    meanings = (_meanings()[term] for term, is_used in terms.items() if is_used or term in more)
    return sentences(*meanings, *(note for note in due(marks) if f"{note[0]} " not in caption))


def _other_terms(records: Sequence[Record]) -> list[Block]:
    """Define the other figures that the records hold."""
    fields = {
        "Latency": ["latency_ms"],
        "Order": ["order"],
        "Causal": ["order", "receptive_field"],
        "Field": ["receptive_field"],
        "Data movement": ["bytes_moved", "movement_ms", "profile"],
        "Ceiling": ["ceiling_gmacs_per_s"],
        "View": ["views", "accuracy"],
        "Round": ["round"],
        "Elementwise": ["elementwise_ops", "profile"],
    }
    used = due({term: any(getattr(r, name) for r in records for name in names) for term, names in fields.items()})
    return [Folded("Other terms", [Bullets([_meanings()[term] for term in used])])] if used else []


def failures(records: Sequence[Record]) -> list[str]:
    failed = [record for record in records if record.status != "ok"]
    names = (f"{model_name(record)} ({record.status})" for record in failed)
    return [f"{len(failed):,} of {cases(len(records))} gave no result: {listed(names)}."] if failed else []


def page(
    title: str,
    records: Sequence[Record],
    findings: Sequence[str],
    body: Sequence[Block],
    main: Table,
    screen: Table | None = None,
    terms: Sequence[str] = (),
) -> Report:
    """Put a report together. `terms` are those that the page uses whatever its records hold."""
    document = [Heading(title, 1), Bullets(findings), _key(records, terms), *_other_terms(records), *body]
    screen = screen or main
    key = _key(records, terms, ratios=not _BESIDE_A_BASELINE.isdisjoint(screen.headers), caption=screen.caption)
    return Report(document, findings, main, replace(screen, caption=sentences(screen.caption, key)))
