"""Results to stdout; progress and warnings to stderr."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table as RichTable

from framecost.reports.formats.document import Table

_UNLIMITED_COLUMNS = 10_000
_QUIET_S = 30


def _write(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        # A reader that has left, as `head` does, changes neither the files nor the exit status.
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise


def show(text: str = "") -> None:
    _write(text, sys.stdout)


def say(message: str) -> None:
    _write(message, sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def complain(message: str) -> None:
    say(f"error: {message}")


def print_json(value: Any) -> None:
    show(json.dumps(value, indent=2, default=str))


def print_facts(facts: Mapping[str, str]) -> None:
    width = max(map(len, facts))
    for name, value in facts.items():
        show(f"{name:{width}}  {value}")
    show()


def print_table(table: Table, most_rows: int | None = None) -> None:
    """Print a table. One that is too wide for the terminal comes in parts, each with the first column."""
    if most_rows and len(table.rows) > most_rows:
        note = f"The first {most_rows} of {len(table.rows):,} rows; the report has all. {table.caption}"
        table = replace(table, rows=table.rows[:most_rows], caption=note)
    console = Console(
        markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _UNLIMITED_COLUMNS
    )
    widths = [
        max(map(len, [*header.split(), *column])) + 2
        for header, *column in zip(table.headers, *table.rows, strict=True)
    ]
    parts = [[0]]
    for column in range(1, len(widths)):
        if len(parts[-1]) > 1 and sum(widths[c] for c in parts[-1]) + widths[column] > console.width:
            parts.append([0])
        parts[-1].append(column)
    for part in parts:
        grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
        for column in part:
            justify: Any = "right" if table.is_numeric(column) else "left"
            grid.add_column(table.headers[column], justify=justify, overflow="fold", max_width=widths[column] - 2)
        for row in table.rows:
            grid.add_row(*(row[column] for column in part))
        with console.capture() as drawn:
            console.print(grid)
        show(drawn.get())
    if table.caption:
        with console.capture() as drawn:
            console.print(table.caption)
        show(drawn.get())


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Show a bar for each stage. Where stderr is not a terminal, a stage prints a line, and another now and then."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, refresh_per_second=1, disable=not console.is_terminal) as bar:
        tasks: dict[str, TaskID] = {}
        last_line = time.monotonic()

        def advance(stage: str, share: float) -> None:
            nonlocal last_line
            if not console.is_terminal and (stage not in tasks or time.monotonic() > last_line + _QUIET_S):
                say(f"{stage}... {min(share, 0.99):.0%}" if stage in tasks else f"{stage}...")
                last_line = time.monotonic()
            if stage not in tasks:
                for earlier in tasks.values():
                    bar.update(earlier, completed=1)
                tasks[stage] = bar.add_task(stage, total=1)
            bar.update(tasks[stage], completed=min(share, 0.99))

        yield advance
