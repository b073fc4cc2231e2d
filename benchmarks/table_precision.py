"""How fast, narrow and trustworthy the ratios are. Name the checks to run, or none for all.

python benchmarks/table_precision.py table careful copies planted
"""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, chdir
from pathlib import Path

import numpy as np

import framecost
from framecost.bench.planning.cases import Request, cases_for
from framecost.bench.records.statistics import half_width
from framecost.bench.timing.rounds import EFFORTS, Round
from framecost.bench.workers.worker import Limits, Worker
from framecost.models.registry import select

CLOSE = ["lstm", "conv1d", "pool-max", "shift"]
COPIES = 40
# It works in bursts, on more memory than a cache holds.
LOAD = """
import numpy, random, time
block = numpy.ones(8_000_000)
while True:
    for _ in range(random.randrange(1, 40)):
        block *= 1
    time.sleep(random.random() / 5)
"""
PLANTED = """
import time, framecost, torch
class Slowed(torch.nn.Module):
    def __init__(self, share):
        super().__init__()
        self.network, self.share = framecost.create("pool-avg"), share
    def forward(self, clip):
        start = time.perf_counter()
        logits = self.network(clip)
        end = start + (1 + self.share) * (time.perf_counter() - start)
        while time.perf_counter() < end:
            pass
        return logits
def plain(): return Slowed(0)
def slowed(): return Slowed(0.02)
"""


def command(*words):
    """The records of a new run by model, and the seconds that it took."""
    out, start = tempfile.mkdtemp(dir="."), time.perf_counter()
    subprocess.run([sys.executable, "-m", "framecost", *words, "--out", out], check=True, capture_output=True)
    return framecost.load(out).set_index("model"), time.perf_counter() - start


def describe(row):
    whole = f"whole calls {row.whole_call_ratio:.3f} ±{half_width(row.whole_call_interval):.1%}"
    return f"{row.latency_ratio:.4f} ±{half_width(row.ratio_interval):.2%} by {row.ratio_method}; {whole}"


def table():
    """The default table, twice in a row."""
    runs = [command("table") for _ in range(2)]
    for rows, seconds in runs:
        print(
            f"{seconds:.0f} s, pool-avg {rows.latency_ms['pool-avg']:.0f} ms, {rows.noisy.sum()} of {len(rows)} noisy"
        )
        for model in CLOSE:
            print(f"  {model:10} {describe(rows.loc[model])}")
    (first, _), (second, _) = runs
    for model in first.index[first.index != first.baseline]:
        rows = first.loc[model], second.loc[model]
        gap = np.log(rows[1].latency_ratio / rows[0].latency_ratio)
        margin = np.hypot(*(np.log1p(half_width(row.ratio_interval)) for row in rows))
        print(f"{model:22} {np.expm1(gap):+7.2%} apart, {'within' if abs(gap) <= margin else 'BEYOND'} the intervals")
    print(f"Equal peak memory in {(first.peak_memory_mb == second.peak_memory_mb).sum()} of {len(first)} rows")


def careful():
    rows, _ = command("run", "pool-avg", "shift", "--effort", "careful")
    print(f"shift at careful effort: {describe(rows.loc['shift'])}")


def copies():
    """A model against a copy of itself, every other time beside two busy processes."""
    (plain,) = cases_for(select(["pool-avg"]), Request(device="cpu"))
    # Only a case that reads optical flow is changed by this, so it is another case of the same model.
    copy, covered = plain.but(flow="dis"), {"quiet": [], "busy": []}
    for machine in ["quiet", "busy"] * (COPIES // 2):
        with ExitStack() as stack:
            for _ in range(2 * (machine == "busy")):
                stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", LOAD])).kill)
            row = Round({copy: plain}, EFFORTS["normal"], lambda case: Worker(case.threads, Limits())).run()[copy]
        covered[machine].append([low <= 1 <= high for low, high in (row.ratio_interval, row.whole_call_interval)])
        print(f"{machine}: {describe(row)}", flush=True)
    for machine, runs in covered.items():
        best, whole = np.sum(runs, axis=0)
        print(f"{machine}: {best} of {len(runs)} intervals contain 1, and {whole} of those for whole calls")


def planted():
    Path("planted.py").write_text(PLANTED)
    for _ in range(5):
        rows, _ = command(
            "run", "planted.py:slowed", "--baseline", "planted.py:plain", "--frames", "8", "--size", "112"
        )
        print(f"A planted 2%: {describe(rows.loc['planted.py:slowed'])}")


CHECKS = {check.__name__: check for check in (table, careful, copies, planted)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for name in sys.argv[1:] or CHECKS:
            CHECKS[name]()
