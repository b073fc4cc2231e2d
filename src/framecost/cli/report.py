"""framecost report"""

import gc
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from framecost.cli import options
from framecost.cli.options import spread
from framecost.cli.output import warn
from framecost.cli.presenting import Destination, new_folder
from framecost.errors import InputError


@spread("destination", without=("overwrite",))
def report(
    *,
    folders: Annotated[list[Path], typer.Argument(metavar="DIR", help="Results folders, or pytest-benchmark JSON.")],
    rows: Annotated[str | None, typer.Option(metavar="AXES", help="Axes down the side. [default: model]")] = None,
    columns: Annotated[str | None, typer.Option(metavar="AXES", help="Axes across the top. [default: machine]")] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="FIELD", help="The field in the cells. [default: latency_ms]")
    ] = None,
    budget_ms: options.BudgetMs = None,
    budget_mb: options.BudgetMb = None,
    destination: Destination,
) -> None:
    """Render stored results again, or several machines' together."""
    from framecost.bench.records.journal import locked
    from framecost.bench.records.store import RESULTS, read_records, require_writable
    from framecost.reports.pages.sweep import View

    # Records make no cycles, and scanning them again and again would slow a large report.
    gc.set_threshold(100_000)
    homes = [(folder if folder.is_dir() else folder.parent).resolve() for folder in folders]
    names = [f.stem if f.suffix == ".json" else home.name for f, home in zip(folders, homes, strict=True)]
    found = {}
    for number, (folder, name) in enumerate(zip(folders, names, strict=True), 1):
        records = read_records(folder, warn)
        if not records:
            raise InputError(f"{folder} holds no finished, readable record. Measure again with --out.")
        found[name if names.count(name) == 1 else f"{name} {number}"] = records
    view = View(options.split(rows), options.split(columns), metric, budget_ms, budget_mb)
    source = folders[0]
    home = source if source.is_dir() else source.parent
    # A folder's report belongs to its results.jsonl, and is replaced unasked only by the same report.
    is_homes_own = len(folders) == 1 and source.suffix != ".json"
    is_homes_own &= source.is_dir() or source.name == RESULTS or not _holds_results(home)
    target = destination.out or (home if is_homes_own and view.is_default() else new_folder("report"))
    in_place = is_homes_own and target.resolve() == home.resolve()
    require_writable(target)
    # A running command's results can be looked at, and it writes the report again when it ends.
    with nullcontext() if in_place else locked(target):
        if _holds_results(target) and not in_place:
            raise InputError(f"{target} holds other results, whose report would be lost. Choose another --out.")
        destination.present(found, target, view, changed=not in_place)


def _holds_results(folder: Path) -> bool:
    from framecost.bench.records.store import RESULTS, UNFINISHED

    return any((folder / name).exists() for name in (RESULTS, UNFINISHED))
