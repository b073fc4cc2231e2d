"""framecost list"""

from typing import Annotated

import typer

from framecost.cli import options
from framecost.cli.output import print_json, print_table


def list_models(
    pattern: Annotated[str, typer.Argument(help="A glob, or part of a name.")] = "*", as_json: options.Json = False
) -> None:
    """Show the registered models."""
    from framecost.models.registry import entries, select
    from framecost.reports.data.cells import exact, settings
    from framecost.reports.formats.document import Table

    found = select([name for name in entries() if pattern in name] or [pattern])
    if as_json:
        shown = ("summary", "baseline", "backbone", "frames", "size", "classes", "options")
        print_json([{"model": e.name, **{name: getattr(e, name) for name in shown}} for e in found])
        return
    rows = [
        [
            entry.name,
            f"{entry.frames} × {entry.size}²",
            exact(entry.baseline),
            settings(({"backbone": entry.backbone} if entry.backbone else {}) | entry.options),
            entry.summary + (" Reconstructed from the paper." if entry.reconstructed else ""),
        ]
        for entry in found
    ]
    print_table(Table("models", ["Model", "Input", "Baseline", "Options", "What it does"], rows))
