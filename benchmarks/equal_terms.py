"""Is a user's block timed on equal terms with ours?

An empty block must add nothing within its interval. Our shift and adapter, rewritten in examples/blocks.py, must add
what their registered rows add, within one point. The exit status is 1 if either fails.

python benchmarks/equal_terms.py [EFFORT]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import framecost

BLOCKS = Path(__file__).resolve().parents[1] / "examples/blocks.py"
MOST_POINTS_APART = 1
# For each of our blocks: its place in the backbone, and the class that rewrites it.
REWRITTEN = {"shift": ("residual", "Shift"), "adapter": ("blocks", "Adapter")}


def compare(ours: str, effort: str) -> bool:
    """Time one of our blocks beside its rewrite and an empty block, and say whether both hold."""
    place, name = REWRITTEN[ours]
    models = [f"Rewritten={place}:{BLOCKS}:{name}", f"Empty={place}:torch.nn:Identity"]
    with TemporaryDirectory() as folder:
        rows = framecost.table(ours, *models, effort=effort, out=folder)
    registered = rows[rows.model == ours].iloc[0]
    rewritten = rows[rows.label == "Rewritten"].iloc[0]
    empty = rows[rows.label == "Empty"].iloc[0]
    for label, row in ((ours, registered), (f"{ours}, rewritten", rewritten), (f"empty, in {place}", empty)):
        low, high = row.ratio_interval
        print(f"{label:20} {row.latency_ratio - 1:+.1%} ({low - 1:+.1%} to {high - 1:+.1%})")
    points_apart = 100 * abs(rewritten.latency_ratio - registered.latency_ratio)
    print(f"The rewrite is {points_apart:.2f} points off. The empty block's copies take {empty.layout_ms:.2f} ms.\n")
    low, high = empty.ratio_interval
    return bool(points_apart <= MOST_POINTS_APART and low <= 1 <= high)


def main() -> None:
    effort = sys.argv[1] if len(sys.argv) > 1 else "careful"
    held = [compare(ours, effort) for ours in REWRITTEN]
    sys.exit(0 if all(held) else 1)


if __name__ == "__main__":
    main()
