"""framecost list"""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from framecost.cli import options
from framecost.cli.output import print_json, print_table

if TYPE_CHECKING:
    from framecost.models.entry import Entry


def matching(pattern: str) -> list["Entry"]:
    from framecost.models.registry import entries, select

    return select([name for name in entries() if pattern in name] or [pattern])


def described(entry: "Entry") -> dict[str, Any]:
    shown = ("summary", "baseline", "backbone", "frames", "size", "classes", "options")
    return {"model": entry.name, **{name: getattr(entry, name) for name in shown}}


def list_models(
    pattern: Annotated[str, typer.Argument(help="A glob, or part of a name.")] = "*", as_json: options.Json = False
) -> None:
    """Show the registered models."""
    from framecost.reports.data.cells import exact, settings
    from framecost.reports.formats.document import Table

    found = matching(pattern)
    if as_json:
        print_json(list(map(described, found)))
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
