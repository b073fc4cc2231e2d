"""Results to stdout; progress and warnings to stderr."""

import json
import os
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TextIO

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table as RichTable

from framecost.reports.formats.document import Problems, Report, Table, unfolded

if TYPE_CHECKING:
    from framecost.bench.records.record import Record

_UNLIMITED_COLUMNS = 10_000
_QUIET_S = 30
_MOST_WARNINGS = 12
_MOST_ROWS, _MOST_FINDINGS = 30, 3
_GAP, _NAME_ROOM = 2, 25
_REMARK = re.compile(r" (?=\([a-z]|\+ )")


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


def say_full_messages(records: Iterable["Record"]) -> None:
    """Show the parts of the records' messages that are not stored."""
    for message in dict.fromkeys(message for record in records for message in record.full_messages):
        say(f"In full: {message}")


def print_json(value: Any) -> None:
    show(json.dumps(value, indent=2, default=str))


def print_facts(facts: Mapping[str, str]) -> None:
    width = max(map(len, facts))
    for name, value in facts.items():
        show(f"{name:{width}}  {value}")
    show()


def _console(width: int) -> Console:
    return Console(markup=False, emoji=False, highlight=False, width=width, height=_MOST_ROWS)


def _drawn(table: Table, widths: Sequence[int], console: Console) -> str:
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for column, (header, width) in enumerate(zip(table.headers, widths, strict=True)):
        justify: Any = "right" if table.is_numeric(column) else "left"
        grid.add_column(header, justify=justify, overflow="fold", max_width=width - _GAP)
    for row in table.rows:
        grid.add_row(*row)
    with console.capture() as drawn:
        console.print(grid)
    return drawn.get()


def print_table(table: Table) -> None:
    """Print a whole table. One that is too wide for the terminal comes in parts, each with the first column."""
    console = _console(shutil.get_terminal_size().columns if sys.stdout.isatty() else _UNLIMITED_COLUMNS)
    widths, parts = table.widths(_GAP), [[0]]
    for column in range(1, len(widths)):
        if len(parts[-1]) > 1 and sum(widths[c] for c in parts[-1]) + widths[column] > console.width:
            parts.append([0])
        parts[-1].append(column)
    for part in parts:
        show(_drawn(table.with_columns(part), [widths[column] for column in part], console))
    if table.caption:
        show(textwrap.fill(table.caption, console.width) + "\n")


def _narrowed(table: Table, width: int) -> tuple[Table, list[int]]:
    """The table without the columns that do not fit, and its columns' widths. A long name is folded before that."""
    if sum(table.widths(_GAP)) - _GAP > width:
        # A remark in words, or what is added to a figure, goes under it.
        table = replace(table, rows=[[name, *(_REMARK.sub("\n", cell) for cell in row)] for name, *row in table.rows])
    needs, kept = table.widths(_GAP), list(range(len(table.headers)))
    name = needs[0]
    needs[0] = min(name, max(_NAME_ROOM, width // 3))
    spare = [table.headers.index(header) for header in table.spare if header in table.headers]
    for column in dict.fromkeys([*spare, *reversed(kept[2:])]):
        if sum(needs[each] for each in kept) - _GAP > width:
            kept.remove(column)
    table, widths = table.with_columns(kept), [needs[column] for column in kept]
    # What is left goes to the names, and then to the headers.
    for column, wanted in enumerate(table.widths(_GAP, whole_headers=True)):
        left = max(0, width + _GAP - sum(widths))
        if column == 0 or wanted - widths[column] <= left:
            widths[column] = min(wanted, widths[column] + left)
    return table, widths


def _one_line(setting: str, width: int) -> str:
    """The setting without its last clauses, as far as they do not fit."""
    while len(setting) >= width and ", " in setting:
        setting = setting.rpartition(", ")[0]
    return f"{setting}."


def _table_lines(whole: Table, width: int) -> list[str]:
    table, widths = _narrowed(replace(whole, rows=whole.rows[:_MOST_ROWS]), width)
    more = [f"... and {len(whole.rows) - _MOST_ROWS:,} more in the report"] if len(whole.rows) > _MOST_ROWS else []
    drawn = map(str.rstrip, _drawn(table, widths, _console(width)).splitlines())
    return [*drawn, *more, "", _one_line(whole.setting, width), ""]


def screenful(report: Report) -> str:
    """The table, a line for its setting, and the first findings, within the terminal's width."""
    width = shutil.get_terminal_size().columns
    lines = [line for table in (report.estimates, report.screen) if table for line in _table_lines(table, width)]
    for finding in report.findings[:_MOST_FINDINGS]:
        lines += textwrap.wrap(finding, width, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
    return "\n".join(lines)


def last_problems(report: Report) -> list[str]:
    lists = (block for block in unfolded(report.document) if isinstance(block, Problems))
    problems = [problem for block in lists for problem in block.items]
    more = len(problems) - _MOST_WARNINGS
    return problems[-_MOST_WARNINGS:] + ([f"The report lists {more:,} more problems."] if more > 0 else [])


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Show a bar for each stage. Where stderr is not a terminal, a stage prints a line, and another now and then."""
    # Jupyter and many CI services set FORCE_COLOR, which would send every frame of the bar to their logs.
    console = Console(stderr=True, force_terminal=sys.stderr.isatty())
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, refresh_per_second=1, transient=True, disable=not console.is_terminal
    ) as bar:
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
