"""A count, by module or by operator."""

from collections.abc import Mapping

from framecost.reports.data.cells import exact
from framecost.reports.formats.document import Table


def breakdown_table(parts: Mapping[str, Mapping[str, int]], by: str, macs: int, depth: int) -> Table:
    if by == "module":
        first, caption = "params", "A module's figures include its children's. --depth shows more levels."
        names = [name for name, part in parts.items() if name.count(".") < depth and any(part.values())]
    else:
        first, caption = "calls", ""
        names = sorted(parts, key=lambda name: (-parts[name]["macs"], -parts[name]["bytes_moved"]))
    rows = [
        [
            name or "(all)",
            exact(parts[name][first]),
            exact(parts[name]["macs"]),
            f"{parts[name]['macs'] / (macs or 1):.1%}",
            exact(parts[name]["bytes_moved"]),
        ]
        for name in names
    ]
    return Table(f"by-{by}", [by.title(), first.title(), "Macs", "Share of macs", "Bytes moved"], rows, caption)
