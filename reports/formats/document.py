"""A report, apart from the format that it is written in. All strings are plain text."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = TypeVar("Row")
MISSING = "–"
_STARTS_WITH_A_FIGURE = re.compile(r"[\d,.%–]+( [^a-z]|$)")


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

    def is_numeric(self, column: int) -> bool:
        cells = [row[column].lstrip("+-≥") for row in self.rows if row[column] not in ("", MISSING)]
        return 2 * sum(bool(_STARTS_WITH_A_FIGURE.match(cell)) for cell in cells) > len(cells)


@dataclass(frozen=True)
class Plot:
    name: str
    description: str
    draw: Callable[["Figure"], None]


@dataclass(frozen=True)
class Image:
    """A picture that a measurement left beside its results."""

    file: str
    description: str


Block = str | Heading | Bullets | Command | Table | Plot | Image


def table_of(name: str, rows: Sequence[Row], columns: Mapping[str, Callable[[Row], str]], caption: str = "") -> Table:
    return Table(name, list(columns), [[cell(row) for cell in columns.values()] for row in rows], caption)
