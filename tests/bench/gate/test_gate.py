"""The whole gate, on real repositories. Planted changes are far larger than any noise."""

import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from helpers import ROOT, commit, git, record, write

from framecost.bench.gate.comparison import exit_status
from framecost.bench.gate.renames import predecessors
from framecost.bench.records.gate import Gate
from framecost.reports.formats.markdown import render
from framecost.reports.pages.gate import summary

NETS = """
from torch import nn
def same(): return nn.Conv3d(3, 4, 1)
def wider(): return nn.Sequential(nn.ReLU(), nn.Conv3d(3, {wider}, 1))
def narrower(): return nn.Conv3d(3, {narrower}, 1)
def intended(): return nn.Conv3d(3, {wider}, 1)
def pinned(width={wider}): return nn.Conv3d(3, width, 1)
def breaks(): return nn.Conv3d({channels}, 4, 1)
def {renamed}(): return same()
"""


def suite(*names):
    return f"models = {[f'nets.py:{name}' for name in names]}\nframes = 2\nsize = 4\nset.width = 5"


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.slow
def test_exact_metrics_and_missing_cases(cli, tmp_path_factory, monkeypatch):
    kept = ("same", "wider", "narrower", "intended", "pinned", "breaks")
    commit({"nets.py": NETS.format(wider=4, narrower=4, channels=3, renamed="old"), "gate.toml": suite(*kept, "old")})
    write({"nets.py": NETS.format(wider=5, narrower=3, channels=9, renamed="new"), "gate.toml": suite(*kept, "new")})
    git("add", "nets.py")
    before, elsewhere = snapshot(), tmp_path_factory.mktemp("elsewhere")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(elsewhere / "summary.md"))
    accept = ["--accept", "nets.py:intended", "--accept", "*breaks"]

    done = cli("gate", "--suite", "gate.toml", "--base", "main", "--exact-only", *accept, "--json", "--out", elsewhere)

    gates = {row["model"].removeprefix("nets.py:"): row["gate"] for row in json.loads(done.out)}
    assert {name: (gate["verdict"], gate["accepted"]) for name, gate in gates.items()} == {
        "same": ("unchanged", False),
        "wider": ("larger", False),
        "narrower": ("unchanged", False),
        "intended": ("larger", True),
        "pinned": ("unchanged", False),
        "breaks": ("broke", False),
        "new": ("unchanged", False),
        "old": ("vanished", False),
    }
    assert done.status == 1
    assert snapshot() == before
    # One more channel: 3 weights and a bias, and 3 macs at each of 2 x 4 x 4 positions.
    posted = (elsewhere / "summary.md").read_text()
    rows = {" ".join(line.split()) for line in posted.splitlines()}
    assert {f"| nets.py:wider | layer 1 | {grown} |" for grown in ("16 | +4 | parameters", "384 | +96 | macs")} <= rows
    assert cli("report", elsewhere).status == 0
    assert (elsewhere / "report.md").read_text() == posted.lstrip()
    assert str(Path.cwd()) not in (elsewhere / "results.jsonl").read_text()


@pytest.mark.slow
def test_a_slowdown_and_a_leak_planted_in_our_models_are_caught_under_this_install(cli):
    for folder in ("models", "src"):
        shutil.copytree(ROOT / folder, folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    commit({})
    lstm = Path("models/approaches/lstm.py")
    planted = 'self.kept = bytearray(b"x") * 200_000_000; __import__("time").sleep(0.1); states: Tensor ='
    lstm.write_text(lstm.read_text().replace("states: Tensor =", planted))

    options = ["--base", "HEAD", "--base-python", sys.executable, "--max-time", 1, "--out", "out"]
    done = cli("gate", "lstm", "--frames", 1, "--size", 16, *options)

    assert done.status == 1
    assert "| lstm | slower and larger " in done.out
    assert "resident peak grew" in done.out and "| layer temporal " in done.out
    row = json.loads(Path("out/results.jsonl").read_text())
    assert row["latency_ms"] / row["gate"]["base"]["latency_ms"] == pytest.approx(row["gate"]["time"]["ratio"])


@pytest.mark.parametrize(("model", "status"), [("shfit", 2), ("new.py:build", 0), ("old.py:build", 3)])
@pytest.mark.slow
def test_a_model_that_the_base_lacks_is_no_regression(cli, monkeypatch, model, status):
    commit({"old.py": "import no_such_library"})
    write(dict.fromkeys(("old.py", "new.py"), "import torch\ndef build(): return torch.nn.ReLU()"))
    with TemporaryDirectory() as temporary:
        monkeypatch.setenv("TMPDIR", temporary)
        done = cli("gate", model, "--base", "HEAD", "--exact-only")
        assert list(Path(temporary).glob("pymp-*")) == []
    assert done.status == status


def gated(verdict, accepted=False, **fields):
    about = {"name": "a|b", "increases": [], "revision": "main", "commit": "c" * 40, "base": {}, "base_versions": {}}
    return record(gate=Gate(verdict=verdict, accepted=accepted, **about | fields), backend={"clock": "cpu"})


def test_the_figures_in_a_row_agree():
    time = {"verdict": "up", "ratio": 1.116, "interval": (1.063, 1.172), "threshold": 0.03, "log_ratios": []}
    text = render(summary([gated("slower", time=time, base={"latency_ms": 31.6}).but(latency_ms=32.9)]))
    assert "+12% (6 to 17)" in text and "31.60 → 35.27" in text


@pytest.mark.parametrize(
    ("verdicts", "warning", "failing"),
    [
        (["unchanged", "faster", "new"], 0, 0),
        (["unchanged", "inconclusive"], 0, 3),
        (["slower", "inconclusive"], 1, 1),
        (["unchanged", "vanished"], 1, 1),
        (["broke"], 1, 1),
        (["new", "unsupported"], 3, 3),
        ([], 3, 3),
    ],
)
def test_exit_status(verdicts, warning, failing):
    records = [gated(verdict) for verdict in verdicts]
    assert exit_status(records, fail_if_inconclusive=False) == warning
    assert exit_status(records, fail_if_inconclusive=True) == failing


def test_an_accepted_slowdown_passes_and_says_so():
    records = [gated("slower", accepted=True)]
    assert exit_status(records, fail_if_inconclusive=True) == 0
    assert "slower, accepted" in render(summary(records))


def test_an_inconclusive_case_says_what_it_rules_out():
    finding = {"verdict": "inconclusive", "ratio": 1.01, "interval": (0.95, 1.074), "threshold": 0.03, "log_ratios": []}
    text = render(summary([gated("inconclusive", time=finding, memory=finding)]))
    assert "7.4%" in text and r"a\|b" in text


LAYERS = "from torch import nn\ndef {}(): return nn.Sequential(*[nn.Conv3d(3, 3, 1) for _ in range({})])\n"
OTHER = "from torch import nn\ndef other(): return nn.Conv3d(3, 2, 1)\n"
SMALL = ["--base", "HEAD", "--exact-only", "--frames", 1, "--size", 2, "--json"]


def verdicts(done):
    return done.status, {row["model"]: row["gate"]["verdict"] for row in json.loads(done.out)}


@pytest.mark.slow
def test_a_renamed_or_moved_model_is_compared_and_a_new_one_is_not(cli):
    helper = "def helper(): return 3\n"
    commit({"net.py": LAYERS.format("build", 1), "old.py": LAYERS.format("moved", 1), "other.py": OTHER + helper})
    Path("old.py").unlink()
    fresh = "def fresh():\n    import torch\n    return torch.nn.MaxPool3d(kernel_size=1, stride=1)\n"
    write({"net.py": LAYERS.format("make", 8), "nets/new.py": LAYERS.format("moved", 1), "other.py": OTHER + fresh})
    expected = {"net.py:make": "larger", "nets.new:moved": "unchanged", "other.py:fresh": "new"}
    assert verdicts(cli("gate", *expected, *SMALL)) == (1, expected)
    # It might be any of the three that were removed, under another name and in another file.
    assert cli("gate", "other.py:fresh", *SMALL).status == 3
    assert cli("gate", "other.py:fresh", *SMALL, "--accept", "other.py:fresh").status == 0


@pytest.mark.slow
def test_an_option_that_the_base_lacks_is_new_and_passes(cli):
    commit({"net.py": LAYERS.format("build", 1), "other.py": OTHER})
    write({"net.py": LAYERS.format("build", "depth").replace("build()", "build(depth=1)")})
    done = cli("gate", "net.py:build", "other.py:other", "--set", "depth=2", *SMALL)
    assert verdicts(done) == (0, {"net.py:build": "new", "other.py:other": "unchanged"})


NET = "class Net: ...\n"
BUILD = "def build(): return Net(1)\n"
MAKE = "def make(): return Net(8)\n"


@pytest.mark.parametrize(
    ("files", "model", "removed", "former_name"),
    [
        ({"net.py": NET + BUILD + MAKE}, "net.py:make", [], None),
        ({"net.py": NET + MAKE}, "net.py:make", ["net.py:build"], "net.py:build"),
        ({"net.py": NET + MAKE}, "residual:net:make", ["residual:net.py:build"], "residual:net.py:build"),
        ({"net.py": NET + "class Make(Net): ..."}, "net.py:Make", ["net.py:build"], "net.py:build"),
        ({"net.py": NET + MAKE + "def build(): return make()"}, "net.py:make", ["net.py:build"], "net.py:build"),
        ({"new.py": NET + BUILD}, "new.py:build", ["net.py:Net", "net.py:build"], "net.py:build"),
        ({"net.py": NET, "new.py": MAKE}, "new.py:make", ["net.py:build"], None),
        ({"net.py": MAKE}, "net.py:make", ["net.py:Net", "net.py:build"], None),
        ({"net.onnx": "", "new.onnx": ""}, "new.onnx", [], None),
        ({"nets/net.onnx": ""}, "nets/net.onnx", ["net.onnx"], "net.onnx"),
        ({"new.onnx": ""}, "new.onnx", ["net.onnx"], None),
    ],
)
def test_a_model_replaces_the_removed_one_of_its_name_or_its_file(tmp_path, files, model, removed, former_name):
    base = tmp_path / "base"
    now = tmp_path / "now"
    write({base / "net.py": NET + BUILD, base / "net.onnx": ""})
    write({now / name: text for name, text in files.items()})
    found = predecessors(model, now, now, base)
    assert (found.removed, found.former_name) == (removed, former_name)


@pytest.mark.slow
def test_a_case_that_the_base_cannot_run_is_no_pass_until_it_is_accepted(cli):
    commit({"net.py": "import missing\n" + LAYERS.format("build", 1), "other.py": OTHER})
    write({"net.py": LAYERS.format("build", 8)})
    asked = ["gate", "net.py:build", "other.py:other", *SMALL]
    assert (cli(*asked).status, cli(*asked, "--accept", "net.py:build").status) == (3, 0)


def test_a_key_that_the_gate_cannot_apply_is_refused(cli):
    commit({"other.py": OTHER, "s.toml": 'models = ["other.py:other"]\nbudget-ms = 1\nbaseline = "lstm"'})
    done = cli("gate", "--suite", "s.toml", "--base", "HEAD")
    assert done.status == 2 and "cannot apply budget-ms, baseline" in done.err
