"""`pytest --benchmark --framecost-base REV` in a user's repository."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import commit, stored_rows, write
from manual import PYTEST_BASE_COMMAND

from framecost.bench.gate.pytest_comparison import PytestSettings

SETTINGS = """
[tool.pytest.ini_options]
[tool.framecost.gate]
models = ["other.py:build"]
frames = [4, 8]
accept = ["other.py:build", "*intended"]
exact-only = true
gpu = "h100"
"""
CONFTEST = """
import pytest, torch
pytest_plugins = ["framecost.pytest_plugin"]

def pytest_addoption(parser):
    parser.addoption("--log")

@pytest.fixture
def clip(request):
    with open(request.config.getoption("--log"), "a", buffering=1) as log:
        print("up", file=log)
        yield torch.ones(1, 3, 2, 4, 4)
        print("down", file=log)
"""
NETS = """
from torch import nn
def build(extra): return nn.Conv3d(3, {width} + extra, 1)
"""
TESTS = """
import pytest, torch
from nets import build

class TestNet:
    @pytest.mark.parametrize("extra", [1], ids=["a=1, b"])
    def test_wider(self, benchmark_module, clip, extra):
        benchmark_module(build(extra), clip)

def test_patched(benchmark_module, clip, monkeypatch):
    monkeypatch.setattr(torch.nn.Conv3d, "forward", lambda self, clip: clip * clip.max(){read_back})
    benchmark_module(torch.nn.Conv3d(3, 4, 1), clip)

def test_repaired(benchmark_module):
    benchmark_module(torch.nn.Embedding(2, 2), torch.tensor([{index}]))

def test_{name}(benchmark_module, clip):
    benchmark_module(build(0), clip)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)


def version(width, index, name, read_back):
    return {
        "sub/pyproject.toml": SETTINGS,
        "sub/src/nets.py": NETS.format(width=width),
        "sub/tests/conftest.py": CONFTEST,
        "sub/tests/test_a.py": TESTS.format(index=index, name=name, read_back=read_back),
    }


@pytest.mark.slow
def test_each_test_is_compared_with_itself_at_the_base(tmp_path, monkeypatch):
    commit(version(width=4, index="missing", name="old", read_back=""))
    write(version(width=5, index=1, name="new", read_back=".item()"))
    # This finds the working tree's package, as an editable install would.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "sub/src"), prepend=os.pathsep)
    options = ["--benchmark-max-time=0.001", "--junitxml=junit.xml", f"--log={tmp_path / 'log'}"]
    options += ["--framecost-out", tmp_path / "out", "--framecost-accept", "*patched", tmp_path / "sub/tests"]

    done = subprocess.run([sys.executable, "-m", *PYTEST_BASE_COMMAND.split(), *options], capture_output=True)

    assert done.returncode == 1, done.stdout + done.stderr
    rows = {row["model"].rpartition("::")[2]: row for row in stored_rows("out/gate")}
    assert {name: (row["gate"]["verdict"], row["gate"]["accepted"]) for name, row in rows.items()} == {
        "test_wider[a=1, b]": ("larger", False),
        "test_patched": ("larger", True),
        "test_repaired": ("new", False),
        "test_new": ("new", False),
    }
    # Each output channel takes 3 macs at each of 2 x 4 x 4 positions, and none while the test's patch holds.
    macs = {name: (row["gate"]["base"].get("macs"), row["macs"]) for name, row in rows.items()}
    assert macs["test_wider[a=1, b]"] == (5 * 96, 6 * 96) and macs["test_patched"] == (0, 0)
    (on_gpu,) = rows["test_patched"]["gate"]["gpus"]
    assert [(line["part"], line["quantity"], line["now"]) for line in on_gpu["grown"]] == [
        ("sub/tests/test_a.py:11", "syncs", 1)
    ]
    cases = ElementTree.parse("junit.xml").iter("testcase")
    failures = {case.get("name"): failure.text for case in cases for failure in case.iter("failure")}
    assert failures.keys() == {"test_wider[a=1, b]", "test_repaired"}
    assert "+96" in failures["test_wider[a=1, b]"] and "NameError" in failures["test_repaired"]
    log = Path("log").read_text().split()
    assert log.count("up") == log.count("down") > 3


def test_the_projects_settings_apply_without_its_models():
    write({"pyproject.toml": f'{SETTINGS}threshold = "5%"\nbase = "v1"\nfind-commit = true'})
    files = PytestSettings({"base": "main"}, Path.cwd(), Path.cwd(), ["a.py::test_intended"], accept=["b[1, 2]"])
    settings, _ = files.read()
    assert (settings.base, settings.threshold, settings.frames, settings.find_commit) == ("main", 5, None, False)
    assert settings.accept == ["*intended", "b[1, 2]"]


@pytest.mark.parametrize(
    ("committed", "options", "named"),
    [
        ({}, "--benchmark --framecost-base=main", "git init"),
        ({"a": ""}, "--benchmark --framecost-base=mian", "mian"),
        ({"a": ""}, "--benchmark --framecost-base=", "empty"),
        ({"a": ""}, "--framecost-base=main", "--benchmark"),
        ({"a": ""}, "--benchmark --framecost-accept=x", "--framecost-base"),
        ({"pyproject.toml": f"{SETTINGS}threshold = 0.1"}, "--benchmark --framecost-base=main", "threshold"),
    ],
)
def test_what_cannot_be_compared_is_a_usage_error(committed, options, named, capsys, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    if committed:
        commit(committed)
    plugins = "-p pytest_benchmark.plugin -p framecost.pytest_plugin -p no:faulthandler --assert=plain -s"
    assert pytest.main(f"{plugins} {options}".split()) == pytest.ExitCode.USAGE_ERROR
    error = capsys.readouterr().err
    assert named in error and "--base" not in error
