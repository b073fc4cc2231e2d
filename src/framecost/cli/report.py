"""framecost report"""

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
    from framecost.cli.output import warn
    from framecost.cli.running import present

    records = read_records(folder, warn)
    if not records:
        raise InputError(f"{folder} holds no readable record. Measure again with --out.")
    target = out or (folder if folder.is_dir() else folder.parent)
    require_writable(target)
    present(records, target)
