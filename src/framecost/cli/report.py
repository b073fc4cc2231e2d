"""framecost report"""

import gc
from pathlib import Path
from typing import Annotated

import typer

from framecost.cli import options
from framecost.cli.options import spread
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
    from framecost.bench.records.store import RESULTS, read_records, require_writable
    from framecost.cli.output import warn
    from framecost.reports.pages.sweep import View

    # Records make no cycles, and scanning them again and again would slow a large report.
    gc.set_threshold(100_000)
    homes = [(folder if folder.is_dir() else folder.parent).resolve() for folder in folders]
    names = [f.stem if f.suffix == ".json" else home.name for f, home in zip(folders, homes, strict=True)]
    found = {}
    for number, (folder, name) in enumerate(zip(folders, names, strict=True), 1):
        records = read_records(folder, warn)
        if not records:
            raise InputError(f"{folder} holds no readable record. Measure again with --out.")
        found[name if names.count(name) == 1 else f"{name} {number}"] = records
    view = View(options.split(rows), options.split(columns), metric, budget_ms, budget_mb)
    # A folder's own report is replaced only by the same report.
    in_place = len(folders) == 1 and view.is_default() and folders[0].suffix != ".json"
    target = destination.out or (
        (folders[0] if folders[0].is_dir() else folders[0].parent) if in_place else new_folder("report")
    )
    if (target / RESULTS).exists() and ([target.resolve()] != homes or folders[0].suffix == ".json"):
        raise InputError(f"{target} holds other results, whose report would be lost. Choose another --out.")
    require_writable(target)
    destination.present(found, target, view)
