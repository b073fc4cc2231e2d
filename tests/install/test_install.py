"""The last commit, installed into new environments outside the checkout."""

import os
import re
import shutil
import subprocess
from importlib.metadata import distribution
from pathlib import Path

import pytest
from helpers import ROOT, git, stored_rows
from manual import INSTALL_COMMAND
from packaging.requirements import Requirement

LARGE = ("av", "matplotlib", "opencv-python-headless", "pandas", "scipy")
SMALL = "--frames 2 --size 32 --effort quick"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PIP_COMPILE", "0")
    yield
    os.chdir(ROOT)
    shutil.rmtree(tmp_path)


def shell(line, status=0):
    done = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=3000)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout[-3000:] + done.stderr
    return done


def required_by(*names):
    """The installed distributions that these need, themselves included."""
    found, wanted = {}, [Requirement(name) for name in names]
    while wanted:
        requirement = wanted.pop()
        if str(requirement) not in found:
            found[str(requirement)] = installed = distribution(requirement.name)
            needs = map(Requirement, installed.requires or ())
            extras = [{"extra": extra} for extra in ("", *requirement.extras)]
            wanted += [need for need in needs if not need.marker or any(map(need.marker.evaluate, extras))]
    return {installed.name: installed for installed in found.values()}.values()


def environment_with(folder, *names):
    """A new environment for a user who has these libraries already. Installing torch would take minutes, so their
    files are linked from here. pip still resolves every dependency, and fetches the rest."""
    shell(f"python3 -m venv {folder}")
    (packages,) = Path(folder).glob("lib/*/site-packages")
    for installed in (each for each in required_by(*names) if each.name != "setuptools"):
        for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(installed.locate_file(top))


def test_the_readmes_command_gives_the_whole_table_and_an_error_names_the_extra():
    git("clone", ROOT, ".")
    environment_with(".venv", "torch", *LARGE)
    done = shell(INSTALL_COMMAND)
    (folder,) = Path("results").iterdir()
    rows = stored_rows(folder)
    assert len([row for row in rows if row["article_row"]]) == 8
    assert all(row["latency_ms"] and row["order"] and row["macs"] == row["fvcore_macs"] for row in rows)
    assert not any(row["notes"] or "torchvision" in row["machine"]["versions"] for row in rows)
    screen = done.stdout[done.stdout.index("\nModel ") :]
    assert all(f"\n{row['model']} " in screen for row in rows) and screen.count("\n- ") == 3
    assert "formulas checked" in (folder / "report.md").read_text()

    shell('.venv/bin/pip install ".[pytest]"')
    timed = shell('.venv/bin/pytest --benchmark -k "(lstm or shift) and not conv and T4 and N16" --framecost-out timed')
    rows = {row["model"]: row for row in stored_rows("timed")}
    assert "2 passed" in timed.stdout and all(row["latency_ms"] > 0 for row in rows.values())
    # Four gates and a narrower classifier at each of 4 steps, in place of one classifier.
    assert (rows["shift"]["extra_macs"], rows["lstm"]["extra_macs"]) == (0, 4 * (4 * 256 * 768 + 256 * 400) - 512 * 400)

    from_the_zoo = f".venv/bin/framecost table torchvision:r3d_18 {SMALL} --out zoo"
    advice = re.search("Run: (.*)", shell(from_the_zoo, status=2).stderr)[1]
    shell(f"{advice} && {from_the_zoo}")
    assert stored_rows("zoo")[0]["status"] == "ok"


def test_a_git_url_with_the_extras():
    environment_with("env", "torchvision", "transformers", *LARGE)
    url = ROOT.as_uri().replace("file://", "file://localhost")
    shell(f'env/bin/pip install "framecost[zoo,pytest,slurm] @ git+{url}"')
    shell(f"env/bin/framecost table shift timm:resnet18 {SMALL} --out out")
    assert [row["status"] for row in stored_rows("out")] == ["ok"] * 3
    shell('env/bin/python -c "import framecost.pytest_plugin, pytest_benchmark, submitit"')
