"""The last commit, installed into new environments outside the checkout."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, git, stored_rows
from manual import INSTALL_COMMAND

SMALL = "--frames 2 --size 32 --effort quick"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    yield
    # With torch, an environment is several gigabytes.
    os.chdir(ROOT)
    shutil.rmtree(tmp_path)


def shell(line, status=0):
    done = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=3000)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout[-3000:] + done.stderr
    return done


def test_the_readmes_command_gives_the_whole_table_and_an_error_names_the_extra():
    git("clone", ROOT, ".")
    done = shell(INSTALL_COMMAND)
    (folder,) = Path("results").iterdir()
    rows = stored_rows(folder)
    assert len([row for row in rows if row["article_row"]]) == 8
    assert all(row["latency_ms"] and row["order"] and row["macs"] == row["fvcore_macs"] for row in rows)
    assert not any(row["notes"] or "torchvision" in row["machine"]["versions"] for row in rows)
    assert "Temporal shift: shift" in done.stdout

    from_the_zoo = f".venv/bin/framecost table torchvision:r3d_18 {SMALL} --out zoo"
    advice = re.search("Run: (.*)", shell(from_the_zoo, status=2).stderr)[1]
    shell(f".venv/bin/{advice} && {from_the_zoo}")
    assert stored_rows("zoo")[0]["status"] == "ok"


def test_a_git_url_with_the_extras():
    url = ROOT.as_uri().replace("file://", "file://localhost")
    shell(f'python3 -m venv env && env/bin/pip install "framecost[zoo,pytest,slurm] @ git+{url}"')
    shell(f"env/bin/framecost table shift timm:resnet18 {SMALL} --out out")
    assert [row["status"] for row in stored_rows("out")] == ["ok"] * 3
    shell('env/bin/python -c "import framecost.pytest_plugin, pytest_benchmark, submitit"')
