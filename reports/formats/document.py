"""A report, apart from the format that it is written in. All strings are plain text."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = TypeVar("Row")
# Each header, with the function that writes a row's cell under it.
Columns = dict[str, Callable[[Row], str]]
MISSING = "–"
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
    text: str


@dataclass(frozen=True)
class Table:
    """A table of a report. `name` is the stem of the file that it exports to."""

    name: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    # One bare figure in each cell, for CSV, where these rows carry intervals and marks.
    plain: "Table | None" = None
    # What the symbols and remarks in its cells mean.
    notes: str = ""
    # The headers of the columns that a narrow terminal leaves out first. After those it cuts from the right.
    spare: Sequence[str] = ()
    # The one line that the terminal prints in place of the caption. Its clauses are cut from the end to fit.
    setting: str = ""
    # What each row was written from: a record, or a tuple that holds some.
    sources: Sequence[object] = ()

    def with_columns(self, columns: Sequence[int]) -> "Table":
        headers = [self.headers[column] for column in columns]
        return replace(self, headers=headers, rows=[[row[column] for column in columns] for row in self.rows])

    def without_empty_columns(self) -> "Table":
        columns = range(len(self.headers))
        return self.with_columns([c for c in columns if any(row[c] not in ("", MISSING) for row in self.rows)])

    def widths(self, gap: int, *, whole_headers: bool = False) -> list[int]:
        """The characters that each column takes, with the gap before the next. A header may break between its words."""
        return [
            max(map(len, [*([header] if whole_headers else header.split()), *"\n".join(column).split("\n")])) + gap
            for header, *column in zip(self.headers, *self.rows, strict=True)
        ]

    def is_numeric(self, column: int) -> bool:
        cells = [row[column].lstrip("+-≥~") for row in self.rows if row[column] not in ("", MISSING)]
        return 2 * sum(bool(_STARTS_WITH_A_FIGURE.match(cell)) for cell in cells) > len(cells)


@dataclass(frozen=True)
class Plot:
    name: str
    description: str
    draw: Callable[["Figure"], None]
    caption: str = ""


@dataclass(frozen=True)
class Image:
    """A picture that a measurement left beside its results."""

    file: str
    description: str


@dataclass(frozen=True)
class Folded:
    """Blocks that stay hidden behind their summary until the reader opens them."""

    summary: str
    blocks: Sequence["Block"]


Block = str | Heading | Bullets | Command | Table | Plot | Image | Folded


@dataclass(frozen=True)
class Report:
    """A document, with the parts of it that are printed: `main` by --format, and else `screen` with the findings."""

    document: Sequence[Block]
    findings: Sequence[str]
    main: Table
    screen: Table
    # Printed before `screen`, as they must not share a table with measurements.
    estimates: Table | None = None


def unfolded(document: Sequence[Block]) -> Iterator[Block]:
    for block in document:
        yield from unfolded(block.blocks) if isinstance(block, Folded) else [block]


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
    cells = [[cell(row) for cell in columns.values()] for row in rows]
    bare = table_of(name, rows, plain) if plain else None
    return Table(name, list(columns), cells, caption, bare, notes, spare, setting, rows)


def section(title: str, *blocks: Block, level: int = 2) -> list[Block]:
    """A heading with its blocks. A section is left out if it has no blocks, or if its first is empty."""
    first = blocks[0] if blocks else ""
    content = first.rows if isinstance(first, Table) else first.items if isinstance(first, Bullets) else first
    return [Heading(title, level), *blocks] if content else []
