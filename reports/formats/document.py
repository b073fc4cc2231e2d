"""A report, apart from the format that it is written in. All strings are plain text."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = TypeVar("Row")
# A table's columns: each header, with the function that writes a row's cell under it.
Columns = dict[str, Callable[[Row], str]]
# The text of a cell that has no figure.
MISSING = "–"
# A number, a percentage or a range that no lower-case word follows: "12 ±3%" matches, and "3 frames" does not.
_STARTS_WITH_A_FIGURE = re.compile(r"[\d,.%–]+(\s[^a-z]|$)")


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


class Problems(Bullets):
    """What went wrong. The command line repeats these as warnings."""


@dataclass(frozen=True)
class Command:
    """A shell command, which is shown as a block of code."""

    text: str


@dataclass(frozen=True)
class Listing:
    """Python code for the reader to paste."""

    text: str


@dataclass(frozen=True)
class Table:
    """A table of a report. `name` is the stem of the file that it exports to."""

    name: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    # The table for CSV, with one bare figure in each cell. It is needed where `rows` carry intervals and remarks.
    plain: "Table | None" = None
    # What the symbols and remarks in the cells mean.
    notes: str = ""
    # The headers of the columns that a narrow terminal leaves out first. The next to go are the rightmost.
    spare: Sequence[str] = ()
    # The line that the terminal prints in place of the caption. If it is too long, its last clauses are left out.
    setting: str = ""
    # What each row was written from: a record, or a tuple or list that holds some. LaTeX reads their settings.
    sources: Sequence[object] = ()

    def with_columns(self, columns: Sequence[int]) -> "Table":
        """A copy with only the columns at these indices."""
        headers = [self.headers[column] for column in columns]
        return replace(self, headers=headers, rows=[[row[column] for column in columns] for row in self.rows])

    def _filled_cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows if row[column] not in ("", MISSING)]

    def without_empty_columns(self) -> "Table":
        return self.with_columns([column for column in range(len(self.headers)) if self._filled_cells(column)])

    def widths(self, gap: int, *, whole_headers: bool = False) -> list[int]:
        """The characters that each column takes, with the `gap` before the next.

        A header may break between its words, unless `whole_headers` is set. A cell breaks only at its own newlines.
        """
        widths = []
        for header, *cells in zip(self.headers, *self.rows, strict=True):
            header_lines = [header] if whole_headers else header.split()
            cell_lines = "\n".join(cells).split("\n")
            widths.append(max(map(len, header_lines + cell_lines)) + gap)
        return widths

    def is_numeric(self, column: int) -> bool:
        """Whether most of the column's filled cells start with a figure, so that it is aligned to the right."""
        cells = [cell.lstrip("+-≥~") for cell in self._filled_cells(column)]
        numeric_cells = [cell for cell in cells if _STARTS_WITH_A_FIGURE.match(cell)]
        return len(numeric_cells) > len(cells) / 2


@dataclass(frozen=True)
class Plot:
    """A plot that `draw` puts on an empty figure. `name` is the stem of its file, and `description` its alt text."""

    name: str
    description: str
    draw: Callable[["Figure"], None]
    caption: str = ""


@dataclass(frozen=True)
class Image:
    """A picture that is already in the results folder, such as the frames that were sampled from a video."""

    file: str
    description: str


@dataclass(frozen=True)
class Folded:
    """Blocks that stay hidden behind their summary until the reader opens them."""

    summary: str
    blocks: Sequence["Block"]


# A part of a document. A string is a paragraph.
Block = str | Heading | Bullets | Command | Listing | Table | Plot | Image | Folded


@dataclass(frozen=True)
class Report:
    """A document, with the parts of it that a command prints."""

    document: Sequence[Block]
    # The sentences that sum the results up.
    findings: Sequence[str]
    # The table that --format prints.
    main: Table
    # The table that the terminal shows with the findings, if no --format is given.
    screen: Table
    # Estimates for other GPUs must not share a table with measurements, so they are printed apart, before `screen`.
    estimates: Table | None = None
    # The code that the terminal prints under the first finding.
    listing: Listing | None = None


def unfolded(document: Sequence[Block]) -> Iterator[Block]:
    """Yield the document's blocks, with each `Folded` replaced by the blocks inside it."""
    for block in document:
        if isinstance(block, Folded):
            yield from unfolded(block.blocks)
        else:
            yield block


def table_of(
    name: str,
    rows: Sequence[Row],
    columns: Columns[Row],
    caption: str = "",
    *,
    plain: Columns[Row] | None = None,
    notes: str = "",
    spare: Sequence[str] = (),
    setting: str = "",
) -> Table:
    """Make a table by calling each column's function on each row. `plain` has the columns of the table for CSV."""
    cells = [[cell(row) for cell in columns.values()] for row in rows]
    plain_table = table_of(name, rows, plain) if plain else None
    return Table(name, list(columns), cells, caption, plain_table, notes, spare, setting, sources=rows)


def _is_empty(block: Block) -> bool:
    if isinstance(block, Table):
        return not block.rows
    if isinstance(block, Bullets):
        return not block.items
    return block == ""


def section(title: str, *blocks: Block, level: int = 2) -> list[Block]:
    """A heading with its blocks. A section is left out if it has no blocks, or if its first block is empty."""
    if not blocks or _is_empty(blocks[0]):
        return []
    return [Heading(title, level), *blocks]
