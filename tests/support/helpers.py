import json
import subprocess
from importlib.util import cache_from_source
from pathlib import Path

import pytest
from torch import nn

from framecost.bench.planning.cases import Request, cases_for
from framecost.bench.records.record import Machine, Record, Run
from framecost.models.registry import lookup, select

ROOT = Path(__file__).resolve().parents[2]
FORMAT_1 = ROOT / "tests/data/format-1"


class Apply(nn.Module):
    """A function as a module. Extra modules are passed to it after the inputs."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *args, **kwargs):
        return self.function(*args, *self.parts, **kwargs)


MACHINE = Machine(cpu="Test CPU", cores=2, memory_gb=8, system="Linux x86_64", versions={"torch": "2.9.0"})


def record(model="pool-avg", kind="comparison", **fields):
    run = Run(kind=kind, command="framecost table", date="2026-01-01", effort="quick")
    return Record(**{"model": model, "frames": 8, "size": 112, "machine": MACHINE, "run": run} | fields)


def case_of(name, **request):
    return cases_for(select([name]), Request(device="cpu", **request))[0]


def slow_if_published(names):
    """Without those that a library builds, or that differ from a smaller one only in width and depth."""
    own = [name for name in names if not lookup(name).needs and name not in ("videomamba-s", "videomamba-m")]
    return [pytest.param(name, marks=[pytest.mark.slow] if lookup(name).publication else []) for name in own]


def stored_rows(folder):
    """Read without framecost."""
    file = Path(folder, "results.jsonl")
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def as_if_quiet(folder):
    """Clear the rows' `busy` marks, and return the rows. Other tests cause them, and a busy row is measured again."""
    file = Path(folder, "results.jsonl")
    file.write_text(file.read_text().replace('"busy":true', '"busy":false'))
    return stored_rows(folder)


def git(*words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "protocol.file.allow=always"]
    return subprocess.run(["git", *identity, *map(str, words)], check=True, capture_output=True, text=True).stdout


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
        # Python takes a file of the same size and the same second for unchanged.
        Path(cache_from_source(name)).unlink(missing_ok=True)


def commit(files):
    """In the current folder, which becomes a repository."""
    write(files)
    git("init", "-b", "main")
    git("add", "--all")
    git("commit", "-m", "base")
