"""framecost report"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from framecost.cli import options
from framecost.errors import InputError


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that holds results.jsonl.")],
    out: options.Out = None,
) -> None:
    """Render stored results again. Needs no torch."""
    from framecost.bench.store import read_records, require_writable
    from framecost.cli.output import print_table, warn
    from framecost.reports.comparison import comparison, overview
    from framecost.reports.markdown import write_report

    records = read_records(folder, warn)
    if not records:
        raise InputError(f"{folder} holds no readable record. Measure again with --out.")
    target = out or (folder if folder.is_dir() else folder.parent)
    require_writable(target)
    for table in overview(records):
        print_table(table)
    print(f"Report: {write_report(comparison(records), target)}", file=sys.stderr)
