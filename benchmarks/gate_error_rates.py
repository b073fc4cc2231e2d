"""Run the real gate on planted slowdowns, beside pytest-benchmark's --benchmark-compare-fail.

    python benchmarks/gate_error_rates.py runs.jsonl --minutes 60

Each run is appended to the file, and the summary covers all that it holds.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

# Twenty equal blocks take about 30 ms on one core, so each further block is 5% more work.
MODEL = """
import torch
from torch import nn

def build():
    blocks = [nn.Sequential(nn.Conv2d(128, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU()) for _ in range({blocks})]
    return nn.Sequential(*blocks), torch.randn(8, 128, 8, 8)
"""
TEST = """
import torch
from model import build

def test_model(benchmark_module):
    torch.set_num_threads(1)
    benchmark_module(*build())
"""
HOG = "import numpy\na = numpy.ones(4_000_000)\nwhile True: a = a * 1.0"
CONDITIONS = [("quiet", 0), ("quiet", 5), ("busy", 0), ("busy", 10)]


def plant(folder, percent):
    (folder / "model.py").write_text(MODEL.format(blocks=20 + percent // 5))


def python(folder, *words):
    return subprocess.run([sys.executable, "-B", "-m", *words], cwd=folder, capture_output=True, text=True)


def pytest(folder, *options):
    return python(folder, "pytest", "-p", "framecost.pytest_plugin", "--benchmark", "--framecost-out=out", *options)


@contextmanager
def load(name):
    hogs = [subprocess.Popen([sys.executable, "-c", HOG]) for _ in range(os.cpu_count() if name == "busy" else 0)]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()


def prepare(folder):
    plant(folder, 0)
    (folder / "test_model.py").write_text(TEST)
    for command in ("init -q", "add .", "-c user.name=gate -c user.email=gate@example.com commit -qm base"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    pytest(folder, "--benchmark-save=base").check_returncode()


def one_run(folder, machine, percent):
    plant(folder, percent)
    with load(machine):
        start = time.perf_counter()
        done = python(folder, "framecost", "gate", "model.py:build", "--base", "HEAD", "--json")
        seconds = time.perf_counter() - start
        compared = pytest(folder, "--benchmark-compare=0001", "--benchmark-compare-fail=median:3%")
    (record,) = json.loads(done.stdout)
    return {
        "machine": machine,
        "planted": percent,
        # The extra block also adds macs. Only the verdict on time counts here.
        "verdict": record["gate"]["time"]["verdict"],
        "memory": record["gate"]["memory"]["verdict"],
        "ratio": record["gate"]["time"]["ratio"],
        "log_ratios": record["gate"]["time"]["log_ratios"],
        "base_ms": record["gate"]["base"]["latency_ms"],
        "seconds": seconds,
        "compare_fail": "Performance has regressed" in compared.stdout + compared.stderr,
    }


def summary(runs):
    return runs.groupby(["machine", "planted"]).agg(
        runs=("verdict", "size"),
        slower=("verdict", lambda verdicts: (verdicts == "up").sum()),
        inconclusive=("verdict", lambda verdicts: (verdicts == "inconclusive").sum()),
        more_memory=("memory", lambda verdicts: (verdicts == "up").sum()),
        compare_fail=("compare_fail", "sum"),
        estimate=("ratio", "median"),
        base_ms=("base_ms", "median"),
        pairs=("log_ratios", lambda logs: logs.map(lambda batches: sum(map(len, batches))).median()),
        median_s=("seconds", "median"),
        within_30_s=("seconds", lambda seconds: (seconds <= 30).sum()),
        total_s=("seconds", "sum"),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--only", choices=["quiet", "busy"])
    asked = parser.parse_args()
    deadline = time.monotonic() + 60 * asked.minutes
    with TemporaryDirectory() as scratch:
        if asked.minutes:
            prepare(Path(scratch))
        for condition in itertools.cycle(each for each in CONDITIONS if asked.only in (None, each[0])):
            if time.monotonic() > deadline:
                break
            line = json.dumps(one_run(Path(scratch), *condition))
            with asked.file.open("a") as file:
                print(line, file=file)
    print(summary(pd.read_json(asked.file, lines=True)).round(3).to_string())
