"""Every command in the manual and in examples/, with real workers. Only its effort and its input are lowered."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import ROOT, write
from manual import COMMANDS, PYTEST_COMMAND, REFERENCE_COMMAND, VALIDATE_COMMAND, blocks, commands

from framecost.bench.planning import presets
from framecost.bench.timing.effort import EFFORTS, Effort
from framecost.models import registry

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]


def run(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


def lowered(words):
    taken = {name for parameter in COMMANDS[words[0]].params for name in parameter.opts}
    small = {"--size": "32"}
    if "--patches" in words or "published" in words or words[0] in ("count", "probe", "experiment"):
        small = {}
    if (
        words[0] == "run"
        and "--fps" not in words
        and any("," in word or word.endswith("scaling.toml") for word in words)
    ):
        small |= {"--frames": "4,8"}
    brief = {"--effort": "quick", "--max-time": "1"}
    added = {option: value for option, value in (small | brief).items() if option in taken}
    words = [added.get(before, word) for before, word in zip(["", *words], words, strict=False)]
    return [*words, *(word for pair in added.items() if pair[0] not in words for word in pair)]


def lower_published_inputs(monkeypatch):
    for name, entry in registry.entries().items():
        if entry.needs or name in ("videomamba-s", "videomamba-m"):
            # These take only their own size, or take long to build.
            monkeypatch.delitem(registry._entries, name)
        elif entry.publication:
            # The networks from before ResNet pool a smaller clip away.
            size = 112 if name.startswith(("karpathy", "lrcn", "cnn-m")) else 32
            monkeypatch.setitem(registry._entries, name, replace(entry, size=size, frames=min(entry.frames, 16)))


def has_a_test_of_its_own(words):
    """tests/install runs the default table, tests/slurm has a cluster, tests/bench/experiments runs each experiment,
    and tests/models counts hub models."""
    return (
        words == ["table"]
        or "slurm" in words
        or any(word.startswith("hf:") for word in words)
        or (words[0] == "experiment" and words[1:] in (["reversal"], ["sampling"], ["position"]))
        or words[:2] == ["experiment", "tasks"]
    )


@pytest.mark.parametrize("words", [words for words in commands() if not has_a_test_of_its_own(words)], ids=" ".join)
def test_command(cli, monkeypatch, tmp_path, words):
    monkeypatch.setitem(EFFORTS, "quick", Effort(2, 0, 0.1, 0.1))
    monkeypatch.setattr("framecost.bench.gate.pairs._SECONDS_PER_SIDE", 0.05)
    if "published" in words:
        lower_published_inputs(monkeypatch)
    if "modern" in words:
        # Each approach's claims have a test of their own.
        monkeypatch.setattr(presets, "preset_models", lambda *_: ["non-local", "attention-linear"])
    if "movement" in words:
        monkeypatch.setitem(presets._SHIFT_OPTIONS, "fraction", (0.25,))
    monkeypatch.chdir(tmp_path / "project")
    done = cli(*lowered(words))
    assert done.status == 0 and "Traceback" not in done.err, done.out + done.err
    assert done.out.strip()
    if words[0] not in ("list", "count", "probe", "gate") and "--dry-run" not in words:
        (report,) = [line.removeprefix("Report: ") for line in done.err.splitlines() if line.startswith("Report: ")]
        assert "## Repeat it" in Path(report).read_text(encoding="utf-8")


def test_pytest_benchmark():
    conftest, test = blocks(ROOT / "docs/gate.md", "python")
    write({"conftest.py": conftest, "test_speed.py": test})
    done = run("-m", *PYTEST_COMMAND.split())
    assert "1 passed" in done.stdout
    assert "my_net" in next(Path("results").glob("*/report.md")).read_text(encoding="utf-8")


def test_measuring_a_reference_run_writes_its_folder_and_the_front_page(monkeypatch):
    # That run is for the CPU.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    shutil.copytree(ROOT / "benchmarks", "benchmarks")
    shutil.copytree(ROOT / "reports/reference/suites", "reports/reference/suites")
    run(*REFERENCE_COMMAND.split()[1:], "reversal")
    (report,) = Path("reports/reference").glob("*/reversal/report.md")
    assert f"]({report.relative_to('reports/reference')})" in Path("reports/reference/README.md").read_text()


def test_validating_the_cpu(monkeypatch):
    # The suite runs the tests of devices itself, so a few will do here.
    monkeypatch.setenv("PYTEST_ADDOPTS", "--ignore tests/bench/host/test_devices.py")
    done = run(str(ROOT / VALIDATE_COMMAND.split()[1]), "--quick")
    assert sum(line.startswith("passed ") for line in done.stdout.splitlines()) >= 6
