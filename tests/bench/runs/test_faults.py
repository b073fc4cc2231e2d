"""Sweeps under faults, with real processes."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import stored_rows

MODELS = """
import ctypes, os, pathlib, subprocess, time
import torch

def really_running(x):
    return type(x) is torch.Tensor

class Net(torch.nn.Conv3d):
    def __init__(self, fault):
        super().__init__(3, 2, 1)
        self.fault = fault

    def forward(self, x):
        if really_running(x) and not torch.jit.is_tracing():
            self.fault(x)
        return super().forward(x)

def fine(): return Net(lambda x: None)
def raises(): return Net(lambda x: {}["missing"])
def crashes(): return Net(lambda x: ctypes.string_at(0))
def exits(): return Net(lambda x: os._exit(7))
def hangs(): return Net(lambda x: time.sleep(1000))
def hogs(): return Net(lambda x: torch.ones(10**9))
def declines(): raise NotImplementedError("no such width")

def stalls(frames):
    if frames == 3 and pathlib.Path("stall").exists():
        subprocess.Popen(["sleep", "1000"])
        pathlib.Path("stalled").touch()
        10**10**10  # holds the GIL
    return fine()
"""
TINY = ["--size", "8", "--out", "out"]
COUNTS = ["run", "net.py:stalls", "--frames", "1,2,3", "--counts-only", *TINY]


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(MODELS)


def lines(name="results.jsonl"):
    with open(f"out/{name}") as file:  # noqa: PTH123
        return file.read().splitlines()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def heed_ctrl_c():
    """A shell's background jobs ignore it, and pass that on."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.slow
def test_each_fault_becomes_a_row_and_the_sweep_goes_on(cli):
    names = ["raises", "crashes", "exits", "hangs", "hogs", "declines", "fine"]
    limits = ["--device", "cpu", "--timeout", "5", "--max-memory", "500MB", "--effort", "quick"]
    done = cli("run", *(f"net.py:{name}" for name in names), *limits, *TINY)
    rows = {row["model"].removeprefix("net.py:"): row for row in stored_rows("out")}
    assert done.status == 1
    statuses = ["error", "error", "error", "timeout", "out-of-memory", "unsupported", "ok"]
    assert [rows[name]["status"] for name in names] == statuses
    causes = ["KeyError", "SIGSEGV", "status 7", "--timeout", "--max-memory", "NotImplementedError"]
    assert "'missing'" in done.err and "no such width" in done.err
    assert [cause for name, cause in zip(names, causes, strict=False) if cause not in rows[name]["error"]] == []
    fine = rows["fine"]
    assert fine["macs"] == fine["fvcore_macs"] == 6 * 8 * 64
    assert fine["latency_ms"] <= fine["p90_ms"] <= max(fine["samples_ms"]) * 1.001
    assert fine["frames_per_s"] == pytest.approx(8000 / fine["latency_ms"])
    assert (fine["round"], fine["reference_ms"] > fine["latency_ms"]) == (1, True)
    assert fine["peak_memory_mb"] < 20


def test_a_case_too_large_is_not_started(cli):
    done = cli("run", "pool-avg", "--frames", "4096", "--size", "2048", "--out", "out")
    assert (done.status, stored_rows("out")[0]["status"]) == (1, "out-of-memory")
    assert stored_rows("out")[0]["macs"] > 0


def test_unsupported_is_no_failure(cli):
    done = cli("run", "two-stream", "attention-joint", "--frames", "1,2", "--counts-only", *TINY)
    assert done.status == 0
    assert sorted(row["status"] for row in stored_rows("out")) == ["ok"] + ["unsupported"] * 3


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_a_stopped_sweep_leaves_no_worker_and_carries_on(cli, tmp_path, stop):
    (tmp_path / "stall").touch()
    command = [sys.executable, "-m", "framecost", *COUNTS]
    sweep = psutil.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c, start_new_session=True)
    try:
        wait_for(lambda: (tmp_path / "stalled").exists() and os.path.exists("out/results.jsonl") and len(lines()) == 2)  # noqa: PTH110
        family, before = sweep.children(recursive=True), lines()
        assert "sleep" in [process.name() for process in family]

        (tmp_path / "stall").unlink()
        second = cli(*COUNTS)
        assert (second.status, "Another framecost" in second.err, lines()) == (2, True, before)
    finally:
        # A terminal sends Ctrl-C to the whole group; kill -9 goes to one process.
        (os.killpg if stop == signal.SIGINT else os.kill)(sweep.pid, stop)
    errors = sweep.communicate(timeout=60)[1]
    wait_for(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family))
    assert "Traceback" not in errors
    assert ("2 of 3 cases saved" in errors) == (stop == signal.SIGINT)

    assert cli(*COUNTS).status == 0
    assert lines()[:2] == before
    assert sorted(row["frames"] for row in stored_rows("out")) == [1, 2, 3]


@pytest.mark.slow
def test_a_full_disk_loses_nothing(cli):
    def fill_at_4_kb():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4500, 4500))

    words = ["run", "net.py:fine", "--frames", "1,2,3,4,5", "--counts-only", *TINY]
    full = subprocess.run([sys.executable, "-Bm", "framecost", *words], preexec_fn=fill_at_4_kb, capture_output=True)
    before = lines()
    assert (full.returncode, b"records are safe" in full.stderr, b"Traceback" in full.stderr) == (2, True, False)
    assert 0 < len(stored_rows("out")) < 5
    assert cli(*words).status == 0
    assert (lines()[: len(before)], len(stored_rows("out"))) == (before, 5)


def test_a_torn_last_line_is_set_aside(cli, tmp_path):
    cli(*COUNTS)
    whole = lines()
    (tmp_path / "out/results.jsonl").write_text("\n".join(whole)[:-40])
    done = cli(*COUNTS)
    assert (done.status, "Line 3" in done.err, len(stored_rows("out"))) == (0, True, 3)
    assert lines("replaced.jsonl") == [whole[2][:-40]]


def test_only_records_of_this_code_and_machine_count_as_done(cli, tmp_path, monkeypatch):
    (tmp_path / "width.txt").write_text("2")
    (tmp_path / "helper.py").write_text("KERNEL = 1")
    (tmp_path / "own.py").write_text(
        "import torch\ndef build():\n    from helper import KERNEL\n"
        "    return torch.nn.Conv3d(3, int(open('width.txt').read()), (KERNEL, 1, 1))\n"
    )

    def sweep():
        done = cli("run", "own.py:build", "--counts-only", *TINY)
        (row,) = stored_rows("out")
        return "1 already" in done.err, row["params"]

    assert [sweep(), sweep()] == [(False, 8), (True, 8)]
    (tmp_path / "helper.py").write_text("KERNEL = 2  # longer")
    assert sweep() == (False, 14)
    (tmp_path / "width.txt").write_text("4")
    assert sweep() == (False, 28)
    monkeypatch.setattr("framecost.bench.planning.fingerprint._machine_identity", lambda: "a twin of this machine")
    assert sweep() == (False, 28)
    assert len(lines("replaced.jsonl")) == 3


@pytest.mark.parametrize(("stored_model", "rows"), [(None, 1), ("of another generation", 2)])
def test_a_sweep_replaces_an_outdated_record_unless_another_processor_made_it(cli, stored_model, rows):
    words = ["run", "pool-avg", "--counts-only", *TINY]
    cli(*words)
    (row,) = stored_rows("out")
    assert row["machine"]["cpu_model"].endswith(torch.backends.cpu.get_cpu_capability())
    row |= {"key": "outdated", "machine": row["machine"] | {"cpu_model": stored_model}}
    Path("out/results.jsonl").write_text(json.dumps(row) + "\n")
    cli(*words)
    assert len(stored_rows("out")) == rows


def test_a_file_named_by_a_later_option_value_is_part_of_the_code(cli, tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\ndef build(mode): return torch.nn.Conv3d(3, int(open(mode).read()), 1)"
    )
    (tmp_path / "small").write_text("1")
    for width in (2, 5):
        (tmp_path / "large").write_text(str(width))
        done = cli("run", "own.py:build", "--set", "mode=small,large", "--counts-only", *TINY)
        assert sorted(row["params"] for row in stored_rows("out")) == [4, 4 * width]
    assert "set.mode=large" in done.out


@pytest.mark.slow
def test_resuming_completes_a_comparison_and_keeps_better_records(cli, tmp_path):
    (tmp_path / "own.py").write_text(
        "import os, torch\ndef mine(): return torch.nn.Conv3d(3, 5, 1)\n"
        "def base(): return torch.nn.Conv3d(3, 1 // os.path.exists('mended'), 1)"
    )
    words = ["run", "own.py:mine", "--baseline", "own.py:base", "--effort", "quick", *TINY]
    assert cli(*words, "--counts-only").status == 1
    (tmp_path / "mended").touch()
    assert cli(*words, "--counts-only").status == 0
    assert {row["model"]: row["extra_params"] for row in stored_rows("out")} == {"own.py:mine": 16, "own.py:base": 0}
    cli(*words)
    timed = lines()
    assert ("2 already" in cli(*words, "--counts-only").err, lines()) == (True, timed)
    assert all(row["latency_ratio"] for row in stored_rows("out"))
