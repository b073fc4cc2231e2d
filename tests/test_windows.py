"""What works on Windows, in processes that lack what it lacks. None of this runs on Windows itself."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import FORMAT_1, ROOT, record, stored_rows, write

NET = """
import os, signal, torch
def build():
    assert not hasattr(signal, "SIGKILL") and not hasattr(os, "setsid")
    print("building")
    return torch.nn.Conv3d(3, 4, 1)
"""
# Each of the 4 × 2 × 8 × 8 outputs sums 3 channels.
MACS = 4 * 2 * 8 * 8 * 3


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Runs Python as on Windows, in an empty folder."""
    (site := tmp_path / "site").mkdir()
    shutil.copy(ROOT / "tests/support/as_on_windows.py", site / "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done

    return run


def test_the_version_and_the_help(python):
    assert python("-m", "framecost", "--version").stdout.startswith("framecost ")
    assert "--frames" in python("-m", "framecost", "table", "--help").stdout


@pytest.mark.parametrize(
    "words",
    [
        "table",
        *(
            pytest.param(words, marks=pytest.mark.slow)
            for words in ("run lstm", "probe lstm", "profile lstm", "gate", "experiment tasks")
        ),
    ],
)
def test_other_commands_say_to_use_wsl(python, words):
    (line,) = python("-m", "framecost", *words.split(), status=2).stderr.splitlines()
    assert "WSL" in line and not Path("results").exists()


@pytest.mark.slow
def test_list_and_report(python):
    assert json.loads(python("-m", "framecost", "list", "conv-lstm", "--json").stdout)[0]["model"] == "conv-lstm"
    shutil.copytree(FORMAT_1 / "comparison", "stored")
    # The second report replaces the first one's files.
    for label in ("First", "Second"):
        python("-m", "framecost", "report", "stored", "--label", f"{label}=pool-max")
        assert label in Path("stored/report.md").read_text()


@pytest.mark.slow
def test_count_runs_a_users_factory_in_spawned_workers(python):
    write({"net.py": NET})
    done = python("-m", "framecost", "count", "net.py:build", "--frames", 2, "--size", 8, "--out", "out", "--json")
    assert json.loads(done.stdout)["macs"] == MACS
    assert [row["macs"] for row in stored_rows("out")] == [MACS]


@pytest.mark.slow
def test_a_worker_that_ends_is_an_error_and_a_closed_one_leaves_no_process(python):
    program = """
import os, subprocess
from framecost.bench.workers.terms import CaseFailure, Limits
from framecost.bench.workers.worker import Worker
with Worker(1, Limits()) as worker:
    print(worker.call(eval, "__import__('subprocess').Popen(['sleep', '60'], stdout=-3, stderr=-3).pid"))
try:
    Worker(1, Limits()).call(os._exit, 7)
except CaseFailure as failure:
    print(failure.status)
"""
    child, status = python("-c", program).stdout.split()
    assert status == "error"
    assert not psutil.pid_exists(int(child)) or psutil.Process(int(child)).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_the_python_calls(python):
    program = """
import framecost, net, pytest, torch
clip = torch.ones(1, 3, 2, 8, 8)
print(framecost.count(module := net.build(), clip).macs, framecost.measure(module, clip).latency_ms)
for call in (framecost.table, framecost.run):
    with pytest.raises(framecost.InputError, match="WSL"):
        call("lstm")
"""
    write({"net.py": NET})
    macs, latency_ms = python("-c", program).stdout.split()[-2:]
    assert int(macs) == MACS and float(latency_ms) > 0


@pytest.mark.slow
def test_the_pytest_fixture(python):
    test = "import net, torch\ndef test_net(benchmark_module): benchmark_module(net.build(), torch.ones(1, 3, 2, 8, 8))"
    write({"net.py": NET, "test_net.py": test})
    python("-m", "pytest", "-p", "framecost.pytest_plugin", "--benchmark", "--framecost-out", "out")
    (row,) = stored_rows("out")
    assert row["macs"] == MACS and row["latency_ms"] > 0 and Path("out/report.md").exists()


@pytest.mark.parametrize("folder", [r"C:\Users\ann lee\secret", r"\\server\ann\secret", "C:/Users/ann/secret"])
def test_no_folder_of_a_windows_path_reaches_a_record(folder):
    path = rf"{folder}\net.py" if "\\" in folder else f"{folder}/net.py"
    stored = record(model=f"{path}:build", error=f"No such file: {path!r}", notes=[f"{path} is empty."]).shareable()
    for text in (stored.model, stored.error, *stored.notes):
        assert "net.py" in text and "ann" not in text and "secret" not in text
