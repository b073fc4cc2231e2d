"""Run the real gate on planted slowdowns.

    python benchmarks/gate_error_rates.py runs.jsonl unchanged=50 busy=50 one-layer=20 every-layer=5 find-commit=10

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
    def __init__(self, one_layer={one_layer}, every_layer={every_layer}):
        super().__init__()
        self.net, self.recent = framecost.create("pool-avg"), [0]
        layers = [layer for layer in self.net.modules() if not list(layer.children())]
        if one_layer:
            slowed(layers[{layer}], lambda _: one_layer / (1 + one_layer) * sorted(self.recent)[len(self.recent) // 2])
        for layer in layers if every_layer else ():
            slowed(layer, lambda own: every_layer * own)

    def forward(self, clip):
        start = time.thread_time()
        result = self.net(clip)
        self.recent = [*self.recent[-2:], time.thread_time() - start]
        return result
"""
COMMITS = 12


class Condition(NamedTuple):
    options: tuple[str, ...] = ()
    one_layer: float = 0
    every_layer: float = 0
    # More than one for each core makes a busy machine.
    at_once: int = 1


CONDITIONS = {
    "unchanged": Condition(),
    "busy": Condition(at_once=os.cpu_count() + 1),
    "one-layer": Condition(("--threshold", "2%"), one_layer=0.03),
    "every-layer": Condition(every_layer=0.05),
    "find-commit": Condition(("--find-commit",), one_layer=0.08),
}


def commit(folder, number, condition, layer):
    model = MODEL.format(one_layer=condition.one_layer, every_layer=condition.every_layer, layer=layer)
    (folder / "model.py").write_text(f"{model}# {number}\n")
    for command in ("init -q", "add .", f"-c user.name=gate -c user.email=gate@example.com commit -qm {number}"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)


def one_run(name, frames):
    condition, commits = CONDITIONS[name], COMMITS if name == "find-commit" else 1
    culprit, layer = random.randint(1, commits), random.randrange(40)
    with TemporaryDirectory() as scratch:
        for number in range(commits + 1):
            commit(Path(scratch), number, condition if number >= culprit else Condition(), layer)
        words = f"gate model.py:Net --base HEAD~{commits} --frames {frames} --size 112 --json".split()
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-B", "-m", "framecost", *words, *condition.options], cwd=scratch, stdout=subprocess.PIPE
        )
        seconds = time.perf_counter() - start
    (record,) = json.loads(done.stdout)
    gate, search = record["gate"], record["gate"]["search"]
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


def measure(name, count, frames, file):
    with ThreadPoolExecutor(CONDITIONS[name].at_once) as threads:
        for run in threads.map(lambda _: one_run(name, frames), range(count)):
            with file.open("a") as lines:
                print(json.dumps(run), file=lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("runs", nargs="*", metavar="CONDITION=COUNT", help=", ".join(CONDITIONS))
    parser.add_argument("--frames", type=int, default=3, help="as many as take 30 ms on one core")
    asked = parser.parse_args()
    for name, count in (each.split("=") for each in asked.runs):
        measure(name, int(count), asked.frames, asked.file)
    print(summary(pd.read_json(asked.file, lines=True)).round(3).to_string())
