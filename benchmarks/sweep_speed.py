"""The sweep's own costs: overhead for each case, many counts, and large reports."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import framecost
from framecost.bench.records.store import read_records, write_records


def seconds(*words: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "framecost", *words], check=True, capture_output=True)
    return time.perf_counter() - start


def overhead(folder: Path) -> None:
    """A model that costs nothing to build or count, less the time in its samples and warm-ups."""
    (folder / "tiny.py").write_text("import torch\ndef build(): return torch.nn.Conv3d(3, 8, 3, padding=1)\n")

    def unaccounted(cases: int) -> float:
        out, frames = folder / f"tiny-{cases}", ",".join(map(str, range(1, cases + 1)))
        total = seconds("run", f"{folder}/tiny.py:build", "--frames", frames, "--effort", "quick", "--out", str(out))
        rows = framecost.load(out)
        return total - sum(map(sum, rows.samples_ms)) / 1000 - 0.1 * sum(map(len, rows.samples_per_process))

    print(f"overhead: {(unaccounted(24) - unaccounted(8)) / 16:.2f} s a case, the control case included")


def many_counts(folder: Path) -> None:
    models = ["pool-avg", "lstm", "conv1d", "conv3d", "shift", "two-stream", "fusion-early", "attention-[sjd]*"]
    axes = ["--frames", ",".join(map(str, range(2, 22))), "--patches", "16,49,100,196,400"]
    elapsed = seconds("run", *models, *axes, "--counts-only", "--out", str(folder / "counts"))
    print(f"{len(framecost.load(folder / 'counts')):,} counts-only cases: {elapsed:.0f} s")


def large_reports(folder: Path) -> None:
    """On copies of the counted records, with made-up times."""
    counted = read_records(folder / "counts", print)
    for copies in (5, 10, 20):
        records = []
        for index, record in enumerate(counted * copies):
            ms = record.macs / 5e7 * (1 + index % 7 / 10)
            timing = {"latency_ms": ms, "interval_ms": (ms * 0.97, ms * 1.03), "samples_ms": [ms] * 40}
            timing |= {"reference_ms": 10, "reference_ratio": ms / 10, "reference_interval": (ms / 10.3, ms / 9.7)}
            others = {"batch": 1 + index // len(counted), "round": index // 10, "peak_memory_mb": ms}
            records.append(record.model_copy(update=timing | others))
        write_records(folder, records)
        print(f"report of {len(records):,} records: {seconds('report', str(folder)):.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        overhead(Path(scratch))
        many_counts(Path(scratch))
        large_reports(Path(scratch))
