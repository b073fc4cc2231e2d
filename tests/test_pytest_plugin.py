"""The plugin in a user's project, under a pytest of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import stored_rows, write

ON = 'pytest_plugins = ["framecost.pytest_plugin"]\n'
OWN_OPTION = 'def pytest_addoption(parser): parser.addoption("--benchmark", action="store_true")\n'
LIGHT = "import sys\ndef test_light(): assert 'torch' not in sys.modules\n"
BENCHMARKS = """
import pytest

@pytest.mark.parametrize("frames", [2, 4, 8])
def test_net(benchmark_module, frames):
    import torch
    net = torch.nn.Conv3d(3, 5, 1)
    assert not benchmark_module(net, torch.ones(1, 3, frames, 4, 4)).requires_grad
    assert net.training
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)


def run_pytest(*options):
    done = subprocess.run([sys.executable, "-m", "pytest", *options], capture_output=True, text=True)
    return done.stdout + done.stderr


def test_installing_framecost_adds_nothing_to_pytest():
    write({"conftest.py": OWN_OPTION, "test_a.py": "import sys\ndef test(): assert 'framecost' not in sys.modules"})
    assert "1 passed" in run_pytest("--benchmark")


@pytest.mark.parametrize("conftest", [ON, ON + OWN_OPTION])
def test_plain_pytest_skips_the_benchmarks_without_importing_torch(conftest):
    write({"conftest.py": conftest, "test_a.py": BENCHMARKS + LIGHT})
    assert "1 passed, 3 skipped" in run_pytest()


@pytest.mark.slow
def test_benchmarks_run_alone_and_their_json_makes_the_same_report(cli):
    write({"conftest.py": ON, "test_a.py": BENCHMARKS + LIGHT})
    options = ["-n", "2", "-k", "not 8", "--benchmark-max-time=0.01", "--benchmark-json=b.json", "--benchmark-save=s"]
    assert "2 passed, 2 deselected" in run_pytest("--benchmark", "--framecost-out", "out", *options)
    first, _ = json.loads(Path("b.json").read_text())["benchmarks"]
    expected = {"params": 3 * 5 + 5, "macs": 2 * 4 * 4 * 3 * 5, "bytes_moved": 0, "shape": [1, 3, 2, 4, 4]}
    assert {key: first["extra_info"][key] for key in expected} == expected
    # At the least: the weights, the clip and the output, in float32. The convolution may also copy the last two.
    least_bytes = 4 * (20 + 3 * 32 + 5 * 32)
    assert least_bytes <= 1e6 * first["extra_info"]["peak_memory_mb"] < 4 * least_bytes
    for number, source in enumerate(["b.json", *Path(".benchmarks").rglob("*.json")]):
        rows = json.loads(cli("report", source, "--out", f"again{number}", "--json").out)
        assert rows[0]["latency_ms"] == pytest.approx(1000 * first["stats"]["median"])
        assert Path(f"again{number}/report.md").read_text() == Path("out/report.md").read_text()
    assert cli("report", "b.json", "out", "--out", "joined").status == 0


@pytest.mark.parametrize("text", ["", "[]", '{"benchmarks": [{"extra_info": {}}]}'])
def test_other_json_is_refused(cli, text):
    write({"b.json": text})
    done = cli("report", "b.json")
    assert done.status == 2 and "b.json" in done.err


@pytest.mark.slow
def test_the_report_marks_a_benchmark_whose_test_then_failed():
    write({"conftest.py": ON, "test_a.py": BENCHMARKS + "    assert frames == 2\n"})
    assert "1 failed, 1 passed" in run_pytest(
        "--benchmark", "-k", "not 8", "--benchmark-max-time=0.01", "--framecost-out=out"
    )
    assert [row["notes"] for row in stored_rows("out")] == [[], ["Its test did not pass."]]
