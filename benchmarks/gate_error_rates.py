"""Run the real gate on planted slowdowns.

    python benchmarks/gate_error_rates.py runs.jsonl unchanged=50 busy=50 one-layer=20 every-layer=5 find-commit=10
    python benchmarks/gate_error_rates.py runs.jsonl pytest-slower=10 pytest-busy=20

The last two conditions run `pytest --benchmark --framecost-base`. With --tests, one run of pytest compares several
tests, which share its start and its error rate, and each counts as a run.
Each run is appended to the file, and the summary covers all that it holds.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pandas as pd

# A ResNet-18 of about 30 ms. A slowed layer runs the same operators, so neither counts nor shapes give it away.
MODEL = """
import time, torch, framecost

def slowed(layer, seconds):
    plain = layer.forward
    def forward(x):
        start = time.thread_time()
        result = plain(x)
        now = time.thread_time()
        end = now + seconds(now - start)
        while type(x) is torch.Tensor and time.thread_time() < end:
            pass
        return result
    layer.forward = forward

class Net(torch.nn.Module):
    def __init__(self, one_layer={one_layer}, every_layer={every_layer}, layer={layer}):
        super().__init__()
        self.net, self.recent = framecost.create("pool-avg"), [0]
        layers = [layer for layer in self.net.modules() if not list(layer.children())]
        if one_layer:
            slowed(layers[layer], lambda _: one_layer / (1 + one_layer) * sorted(self.recent)[len(self.recent) // 2])
        for layer in layers if every_layer else ():
            slowed(layer, lambda own: every_layer * own)

    def forward(self, clip):
        start = time.thread_time()
        result = self.net(clip)
        self.recent = [*self.recent[-2:], time.thread_time() - start]
        return result
"""
TESTS = """
import pytest, torch
from model import Net

@pytest.mark.parametrize("layer", {layers})
def test_net(benchmark_module, layer):
    benchmark_module(Net(layer=layer), torch.randn(1, 3, {frames}, 112, 112))
"""
COMMITS = 12
# A slowdown is planted in one of the model's first layers.
LAYERS = 40


class Condition(NamedTuple):
    options: tuple[str, ...] = ()
    one_layer: float = 0
    every_layer: float = 0
    # More than one for each core makes a busy machine.
    at_once: int = 1
    under_pytest: bool = False


CONDITIONS = {
    "unchanged": Condition(),
    "busy": Condition(at_once=os.cpu_count() + 1),
    "one-layer": Condition(("--threshold", "2%"), one_layer=0.03),
    "every-layer": Condition(every_layer=0.05),
    "find-commit": Condition(("--find-commit",), one_layer=0.08),
    "pytest-slower": Condition(one_layer=0.06, under_pytest=True),
    "pytest-busy": Condition(at_once=os.cpu_count() + 1, under_pytest=True),
}


def commit(folder, number, condition, layer):
    model = MODEL.format(one_layer=condition.one_layer, every_layer=condition.every_layer, layer=layer)
    (folder / "model.py").write_text(f"{model}# {number}\n")
    for command in ("init -q", "add .", f"-c user.name=gate -c user.email=gate@example.com commit -qm {number}"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)


def run_gate(folder, base, frames, options):
    words = f"framecost gate model.py:Net --base {base} --frames {frames} --size 112 --json".split()
    done = subprocess.run([sys.executable, "-B", "-m", *words, *options], cwd=folder, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def run_pytest(folder, base):
    words = f"pytest -p framecost.pytest_plugin --benchmark --framecost-base {base} --framecost-out out".split()
    # pytest-benchmark's own times play no part in the verdict.
    words.append("--benchmark-max-time=0.01")
    done = subprocess.run([sys.executable, "-B", "-m", *words], cwd=folder, stdout=subprocess.PIPE, text=True)
    records = list(map(json.loads, (folder / "out/gate/results.jsonl").read_text().splitlines()))
    regressions = sum(record["gate"]["verdict"] in ("slower", "larger") for record in records)
    assert done.stdout.count("\nFAILED ") == regressions, done.stdout
    return records


def one_run(name, frames, tests):
    """Plant the condition's change in a new repository, and return a row for each case that is compared."""
    condition, commits = CONDITIONS[name], COMMITS if name == "find-commit" else 1
    culprit, layer = random.randint(1, commits), random.randrange(LAYERS)
    with TemporaryDirectory() as scratch:
        folder, base = Path(scratch), f"HEAD~{commits}"
        if condition.under_pytest:
            layers = random.choices(range(LAYERS), k=tests)
            (folder / "test_net.py").write_text(TESTS.format(layers=layers, frames=frames))
        for number in range(commits + 1):
            commit(folder, number, condition if number >= culprit else Condition(), layer)
        start = time.perf_counter()
        if condition.under_pytest:
            records = run_pytest(folder, base)
        else:
            records = run_gate(folder, base, frames, condition.options)
        seconds = time.perf_counter() - start
    return [row_of(name, record, culprit, seconds / len(records)) for record in records]


def row_of(name, record, culprit, seconds):
    gate, search = record["gate"], record["gate"].get("search")
    named = search and [
        (each["kind"], [search["commits"][step["commit"]]["subject"] for step in each["steps"]])
        for each in search["conclusions"]
    ]
    return {
        "condition": name,
        "verdict": gate["verdict"],
        "pinned": named == [("found", [str(culprit)])],
        "ratio": gate["time"]["ratio"],
        "pairs": len(record["samples_per_process"]),
        "base_ms": gate["base"]["latency_ms"],
        "seconds": seconds,
        "gate": gate,
    }


def summary(runs):
    def counted(verdict):
        return "verdict", lambda verdicts: (verdicts == verdict).sum()

    return runs.groupby("condition").agg(
        runs=("verdict", "size"),
        **{verdict: counted(verdict) for verdict in ("slower", "larger", "inconclusive")},
        pinned=("pinned", "sum"),
        estimate=("ratio", "median"),
        base_ms=("base_ms", "median"),
        pairs=("pairs", "median"),
        median_s=("seconds", "median"),
        longest_s=("seconds", "max"),
    )


def measure(name, count, frames, tests, file):
    at_a_time = tests if CONDITIONS[name].under_pytest else 1
    sizes = [min(at_a_time, count - done) for done in range(0, count, at_a_time)]
    with ThreadPoolExecutor(CONDITIONS[name].at_once) as threads:
        for runs in threads.map(lambda size: one_run(name, frames, size), sizes):
            with file.open("a") as lines:
                lines.writelines(f"{json.dumps(run)}\n" for run in runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("runs", nargs="*", metavar="CONDITION=COUNT", help=", ".join(CONDITIONS))
    parser.add_argument("--frames", type=int, default=3, help="as many as take 30 ms on one core")
    parser.add_argument("--tests", type=int, default=1, help="the tests in each run of pytest")
    asked = parser.parse_args()
    for name, count in (each.split("=") for each in asked.runs):
        measure(name, int(count), asked.frames, asked.tests, asked.file)
    print(summary(pd.read_json(asked.file, lines=True)).round(3).to_string())
