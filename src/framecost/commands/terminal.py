"""Print results to stdout, fitted to the terminal, and progress and warnings to stderr."""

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

# The width at which a whole table is drawn when stdout is not a terminal, so that it is never split.
_UNLIMITED_COLUMNS = 10_000
# When stderr is not a terminal, a stage prints a line of progress at most this often.
_PROGRESS_LINE_INTERVAL_S = 30
# The terminal shows this much of a report. The rest is in report.md.
_MOST_WARNINGS = 12
_MOST_ROWS = 30
_MOST_FINDINGS = 3
# The characters between two columns.
_GAP = 2
# A narrow terminal folds the names in the first column, but not to fewer characters than this.
_NARROWEST_NAMES = 25
# The space in a cell before a remark such as "(slow kernel)", or before an added cost such as "+ flow".
_SPACE_BEFORE_REMARK = re.compile(r" (?=\([a-z]|\+ )")


def _write(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        # Send further output to the null device. Otherwise Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        # A pipe whose reader has exited, as `head` does, must not stop the command, and nor must a broken stderr.
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise


def show(text: str = "") -> None:
    """Print a result, to stdout."""
    _write(text, sys.stdout)


def say(message: str) -> None:
    """Print a message that is not a result, to stderr."""
    _write(message, sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def say_full_messages(records: Iterable["Record"]) -> None:
    """Print the full text of the messages that records store in a shortened form, since they may hold secrets."""
    for message in dict.fromkeys(message for record in records for message in record.full_messages):
        say(f"In full: {message}")


def print_json(value: Any) -> None:
    show(json.dumps(value, indent=2, default=str))


def print_facts(facts: Mapping[str, str]) -> None:
    """Print names and their values in two aligned columns."""
    width = max(map(len, facts))
    for name, value in facts.items():
        show(f"{name:{width}}  {value}")
    show()


def _console(width: int) -> Console:
    """Return a console that prints text as it is, so that brackets or colons in a user's label are not markup."""
    return Console(markup=False, emoji=False, highlight=False, width=width, height=_MOST_ROWS)


def _drawn(table: Table, widths: Sequence[int], console: Console) -> str:
    """Return the table as text. `widths` has the most characters for each column, with its gap."""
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
    widths = table.widths(_GAP)
    # Each part is a list of column numbers.
    parts = [[0]]
    for column in range(1, len(widths)):
        used = sum(widths[earlier] for earlier in parts[-1])
        if len(parts[-1]) > 1 and used + widths[column] > console.width:
            parts.append([0])
        parts[-1].append(column)
    for part in parts:
        show(_drawn(table.with_columns(part), [widths[column] for column in part], console))
    if table.caption:
        show(textwrap.fill(table.caption, console.width) + "\n")


def _narrowed(table: Table, width: int) -> tuple[Table, list[int]]:
    """Fit a table to `width`. Returns the table without the columns that do not fit, and its columns' widths."""

    def is_too_wide(widths: Iterable[int]) -> bool:
        # Each width includes the gap after its column, and the last column needs none.
        return sum(widths) - _GAP > width

    if is_too_wide(table.widths(_GAP)):
        # First save room by putting each remark on a line under its figure.
        rows = [[name, *(_SPACE_BEFORE_REMARK.sub("\n", cell) for cell in cells)] for name, *cells in table.rows]
        table = replace(table, rows=rows)
    needed = table.widths(_GAP)
    # Then fold long names.
    needed[0] = min(needed[0], max(_NARROWEST_NAMES, width // 3))
    # Then drop the columns that the table calls spare, and after those any others from the right, but the first two.
    kept = list(range(len(table.headers)))
    spare = [table.headers.index(header) for header in table.spare if header in table.headers]
    for candidate in dict.fromkeys([*spare, *reversed(kept[2:])]):
        if is_too_wide(needed[column] for column in kept):
            kept.remove(candidate)
    table = table.with_columns(kept)
    widths = [needed[column] for column in kept]
    # Any room that is left goes to the names, and then to each header that it lets stand on one line.
    for column, wanted in enumerate(table.widths(_GAP, whole_headers=True)):
        room = max(0, width + _GAP - sum(widths))
        if column == 0 or wanted - widths[column] <= room:
            widths[column] = min(wanted, widths[column] + room)
    return table, widths


def _setting_line(setting: str, width: int) -> str:
    """Return the line that states a table's setting, with clauses cut from its end until it fits."""
    while len(setting) >= width and ", " in setting:
        setting = setting.rpartition(", ")[0]
    return f"{setting}."


def _table_lines(whole: Table, width: int) -> list[str]:
    """Return the lines of a table's first rows, fitted to `width`, and the line for its setting."""
    table, widths = _narrowed(replace(whole, rows=whole.rows[:_MOST_ROWS]), width)
    more = [f"... and {len(whole.rows) - _MOST_ROWS:,} more in the report"] if len(whole.rows) > _MOST_ROWS else []
    drawn = map(str.rstrip, _drawn(table, widths, _console(width)).splitlines())
    return [*drawn, *more, "", _setting_line(whole.setting, width), ""]


def screenful(report: Report) -> str:
    """Return a report's summary: its table, a line for the setting, and the first findings, at the terminal's width."""
    width = shutil.get_terminal_size().columns
    lines = [line for table in (report.estimates, report.screen) if table for line in _table_lines(table, width)]
    for position, finding in enumerate(report.findings[:_MOST_FINDINGS]):
        lines += textwrap.wrap(finding, width, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
        if position == 0 and report.listing:
            lines += ["", textwrap.indent(report.listing.text, "    "), ""]
    return "\n".join(lines)


def last_problems(report: Report) -> list[str]:
    """Return the last few of the problems that a report lists, and a line that counts any others."""
    lists = (block for block in unfolded(report.document) if isinstance(block, Problems))
    problems = [problem for block in lists for problem in block.items]
    more = len(problems) - _MOST_WARNINGS
    return problems[-_MOST_WARNINGS:] + ([f"The report lists {more:,} more problems."] if more > 0 else [])


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yield a function `advance(stage, share)`, which shows a bar for each stage, filled to `share` from 0 to 1.

    Where stderr is not a terminal, each stage prints a line when it starts, and another now and then.
    """
    # Jupyter and many CI services set FORCE_COLOR, which would send every frame of the bar to their logs.
    console = Console(stderr=True, force_terminal=sys.stderr.isatty())
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, refresh_per_second=1, transient=True, disable=not console.is_terminal
    ) as bar:
        tasks: dict[str, TaskID] = {}
        last_line_at = time.monotonic()

        def advance(stage: str, share: float) -> None:
            nonlocal last_line_at
            # A stage shows as complete only when the next one starts.
            share = min(share, 0.99)
            is_time_for_a_line = time.monotonic() > last_line_at + _PROGRESS_LINE_INTERVAL_S
            if not console.is_terminal and (stage not in tasks or is_time_for_a_line):
                say(f"{stage}... {share:.0%}" if stage in tasks else f"{stage}...")
                last_line_at = time.monotonic()
            if stage not in tasks:
                for earlier in tasks.values():
                    bar.update(earlier, completed=1)
                tasks[stage] = bar.add_task(stage, total=1)
            bar.update(tasks[stage], completed=share)

        yield advance
