"""What a gate found for the GPUs that `--gpu` names. A record's `estimates` are those of the working tree."""

from collections.abc import Sequence
from typing import NamedTuple

from framecost.bench.records.gate import KERNEL_THRESHOLD_PERCENT, Gate, GpuComparison
from framecost.bench.records.measurements import GpuEstimate
from framecost.bench.records.record import Record
from framecost.reports.data.figures import exact, number
from framecost.reports.data.words import listed
from framecost.reports.formats.document import MISSING, Block, Columns, section, table_of


class _Row(NamedTuple):
    """One case on one GPU."""

    case_name: str
    comparison: GpuComparison
    now: GpuEstimate

    def before_and_after(self, field: str) -> str:
        figures = [getattr(estimate, field) for estimate in (self.comparison.base, self.now)]
        if all(figure is None for figure in figures):
            return MISSING
        before, after = map(number if field == "memory_mb" else exact, figures)
        return before if figures[0] == figures[1] else f"{before} → {after}"


def _rows(record: Record, gate: Gate) -> list[_Row]:
    return [_Row(gate.name, comparison, now) for comparison, now in zip(gate.gpus, record.estimates, strict=False)]


def _rise(row: _Row, quantity: str) -> str:
    """Write one rise with the lines that caused it, as in "syncs 0 → 8 at my.py:14"."""
    if quantity == "fits":
        text = "it no longer fits"
        # The lines are those of the memory, which has named them already if it rose past its own threshold.
        quantity_of_lines = None if "gpu_memory" in row.comparison.increases else "gpu_memory"
    elif quantity == "gpu_memory":
        text = f"estimated memory {row.before_and_after('memory_mb')} MB"
        quantity_of_lines = quantity
    else:
        text = f"{quantity} {row.before_and_after(quantity)}"
        quantity_of_lines = quantity
    lines = [grown.part for grown in row.comparison.grown if grown.quantity == quantity_of_lines]
    return f"{text}, from {listed(lines)}" if lines else text


def gpu_sentences(record: Record, gate: Gate) -> list[str]:
    """Say what rose, and what could not be compared. GPUs with the same rises share a sentence."""
    gpus_by_rises: dict[str, list[str]] = {}
    for row in _rows(record, gate):
        if row.comparison.increases:
            rises = "; ".join(_rise(row, quantity) for quantity in row.comparison.increases)
            gpus_by_rises.setdefault(rises, []).append(row.now.gpu)
    return [*(f"On {listed(gpus)}: {rises}." for rises, gpus in gpus_by_rises.items()), *gpu_doubts(gate)]


def gpu_doubts(gate: Gate) -> list[str]:
    doubts = [comparison.doubt for comparison in gate.gpus if comparison.doubt]
    return [f"Not all its figures for a GPU were compared. {doubt}" for doubt in doubts[:1]]


def gpus_section(cases: Sequence[tuple[Record, Gate]]) -> list[Block]:
    """The table of each case on each GPU. Without `--gpu`, there is none."""
    rows = [row for record, gate in cases for row in _rows(record, gate)]
    if not rows:
        return []
    columns: Columns[_Row] = {
        "Case": lambda row: row.case_name,
        "GPU": lambda row: row.now.gpu,
        "Syncs": lambda row: row.before_and_after("syncs"),
        "Kernels": lambda row: row.before_and_after("kernels"),
        "Est. memory (MB)": lambda row: row.before_and_after("memory_mb"),
        "Fits": lambda row: row.before_and_after("fits"),
    }
    caption = (
        "Counted under CUDA's rules, and not measured. A case fails with any more syncs, over "
        f"{KERNEL_THRESHOLD_PERCENT}% more kernels, over {100 * rows[0].comparison.memory_threshold:g}% more memory, "
        "or if it no longer fits."
    )
    return section("On a GPU", table_of("gpus", rows, columns, caption), level=3)
