"""A new user's project, with the files that the manual's commands name."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, commit
from manual import blocks
from videos import make_video


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy("examples/my_net.py", "my.py")
    shutil.copy("examples/slow_net.py", ".")
    Path("clips").mkdir()
    for file in ("clip.mp4", "clips/a.mp4", "clips/b.mkv"):
        make_video(file)
    for folder in ("videos/left", "videos/right"):
        shutil.copytree("clips", folder)
    Path("test.csv").write_text("left/a.mp4,0\nright/b.mkv,1\n")
    torch.save(runpy.run_path("my.py")["build"]().state_dict(), "trained.pt")
    for machine in ("laptop", "server"):
        shutil.copytree(ROOT / "tests/data/format-1/sweep", machine)
    Path("../old-env").symlink_to(sys.prefix)
    (settings,) = blocks(ROOT / "docs/gate.md", "toml")
    commit({"pyproject.toml": settings, ".gitignore": "results/\n__pycache__/\n"})
    commit({"NOTES": "A second commit, so that HEAD^ exists."})
    subprocess.run(["git", "update-ref", "refs/remotes/origin/main", "HEAD"], check=True)
