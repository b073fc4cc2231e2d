import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT, as_if_quiet, stored_rows, write
from manual import commands

NETS = """
import os, pathlib, time, torch
def plain(): return torch.nn.Conv3d(3, 2, 1)
def wide(width=4):
    with open("jobs", "a") as file:
        print(len(os.sched_getaffinity(0)), os.environ.get("SLURM_JOB_ID"), file=file)
    return torch.nn.Conv3d(3, width, 1)
def stalls(frames):
    while frames == 3 and "SLURM_JOB_ID" in os.environ and pathlib.Path("stall").exists():
        time.sleep(0.1)
    return plain()
"""
SUITE = """
models = ["nets.py:wide"]
baseline = "nets.py:plain"
frames = 2
size = 4
effort = "quick"
executor = "slurm"
[nodes.shared]
constraint = "small"
[nodes.whole]
partition = "second"
exclusive = true
time-limit = "10:00"
"""
STALLING = ["run", "nets.py:stalls", "--frames", "1,2,3", "--size", "4", "--counts-only", "--executor", "slurm"]
STALLING += ["--out", "my results"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("nets.py").write_text(NETS)


def start(*words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "framecost", *words], **pipes)


def finish(process):
    errors = process.communicate(timeout=400)[1]
    assert "Traceback" not in errors
    return process.returncode, errors


def records(folder="my results"):
    return stored_rows(folder)


def stalled(*options):
    """A run whose job has finished two cases, and hangs in the third."""
    Path("stall").touch()
    process, deadline = start(*STALLING, *options), time.monotonic() + 120
    while len(records()) < 2:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return process, subprocess.check_output(["squeue", "--noheader", "--format=%i"], text=True).strip()


def test_two_kinds_of_node_make_two_columns_with_ratios_from_one_job():
    Path("suite.toml").write_text(SUITE)
    assert finish(start("run", "--suite", "suite.toml", "--out", "out"))[0] == 0
    rows = records("out")
    assert sorted((row["node"], row["model"], row["params"]) for row in rows) == [
        (node, *model) for node in ("shared", "whole") for model in [("nets.py:plain", 8), ("nets.py:wide", 16)]
    ]
    assert all(row["latency_ratio"] > 0 and row["machine"]["cpu"] for row in rows)
    assert {(row["node"], row["machine"]["cores"], row["threads"]) for row in rows} == {
        ("shared", 1, 1),
        ("whole", 1, 1),
    }
    assert len({(row["node"], row["round"]) for row in rows}) == len({row["round"] for row in rows}) == 2
    bound = {job: cores for cores, job in map(str.split, Path("jobs").read_text().splitlines()) if job != "None"}
    assert sorted(bound.values()) == ["1", "1"]
    header = next(line for line in Path("out/report.md").read_text().splitlines() if line.startswith("|"))
    assert "shared" in header and "whole" in header
    rows = as_if_quiet("out")
    status, errors = finish(start("run", "--suite", "suite.toml", "--out", "out"))
    assert (status, errors.count("0 submitted"), records("out")) == (0, 2, rows)


def test_a_large_sweep_is_an_array():
    frames = ",".join(map(str, range(1, 301)))
    words = ["run", "nets.py:plain", "--frames", frames, "--size", "2", "--counts-only", "--executor", "slurm"]
    status, errors = finish(start(*words, "--out", "out"))
    job = errors.split("as job ")[1].partition(".")[0]
    tasks = subprocess.check_output(["squeue", "--noheader", "-r", "-t", "all", "-j", job, "-o", "%K"], text=True)
    assert (status, sorted(tasks.split())) == (0, ["0", "1"])
    assert sorted(row["macs"] for row in records("out")) == [frames * 4 * 6 for frames in range(1, 301)]


@pytest.mark.parametrize("how", ["cancelled", "over its time"])
def test_a_stopped_job_loses_no_finished_case(how):
    process, job = stalled(*(["--time-limit", "7"] if how == "over its time" else []))
    if how == "cancelled":
        subprocess.run(["scancel", job], check=True)
    else:
        assert subprocess.check_output(["squeue", "--noheader", "--format=%l"], text=True).strip() == "7:00"
        # The shortest limit is a minute, so its end is brought forward.
        subprocess.run(["scontrol", "update", f"JobId={job}", "EndTime=now+2"], check=True)
    status, errors = finish(process)
    assert status == 1 and "1 of 3 cases are missing" in errors
    assert ("CANCELLED" if how == "cancelled" else "TIME LIMIT") in errors
    before = records()
    Path("stall").unlink()
    status, errors = finish(start(*STALLING))
    assert status == 0 and "1 submitted" in errors
    assert records()[:2] == before and len(records()) == 3


def test_a_new_shell_picks_up_a_job_that_was_also_requeued():
    process, job = stalled()
    process.kill()
    # What pre-emption does to a job. Slurm then holds it back for two minutes, unless told otherwise.
    subprocess.run(["scontrol", "requeue", job], check=True)
    again = start(*STALLING)
    assert "1 queued, 0 submitted" in again.stderr.readline()
    Path("stall").unlink()
    subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], check=True)
    assert finish(again)[0] == 0
    assert sorted(row["frames"] for row in records()) == [1, 2, 3]


def test_a_rejection_is_in_slurms_own_words():
    status, errors = finish(start(*STALLING, "--partition", "nowhere"))
    assert status == 2 and "invalid partition specified: nowhere" in errors


def test_a_node_without_the_device_says_so():
    import torch

    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    status, errors = finish(start(*STALLING, "--device", "cuda"))
    assert status == 1 and "no cuda device" in errors


@pytest.mark.parametrize("words", [words for words in commands() if "slurm" in words], ids=" ".join)
def test_the_manuals_command(words):
    """This cluster has two cores and no GPU."""
    example = (ROOT / "examples/cluster.toml").read_text()
    write({"examples/cluster.toml": example.partition("[nodes.a100]")[0].replace("cpus = 8", "cpus = 2")})
    assert finish(start(*words, "--counts-only", "--out", "out"))[0] == 0
    assert {(row["status"], row["node"], row["frames"]) for row in records("out")} == {
        ("ok", "cpu", t) for t in (8, 16, 32)
    }
    assert {row["machine"]["cores"] for row in records("out")} == {2}
