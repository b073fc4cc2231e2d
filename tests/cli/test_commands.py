"""The commands, end to end, with real workers."""

import getpass
import json
import socket
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import torch
from helpers import ROOT
from scipy import stats

import framecost

SMALL = ["--frames", "4", "--size", "32", "--effort", "quick"]
WITHOUT_TORCH = """
import sys

class NoTorch:
    def find_spec(self, name, *rest):
        if name == "torch":
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, NoTorch())
from framecost.cli import main
main()
"""


def test_table_measures_every_cell_and_renders_again_without_torch(cli, tmp_path):
    done = cli("table", "two-stream", *SMALL, "--out", tmp_path / "out")
    assert done.status == 0, done.err
    assert "two-stream" in done.out

    rows = framecost.load(tmp_path / "out").set_index("model")
    flow, baseline = rows.loc["two-stream"], rows.loc["pool-avg"]
    resnet18_trunk, head, stem_channel = 11_176_512, 513 * 400, 64 * 7 * 7
    assert baseline.params == resnet18_trunk + head
    assert flow.extra_params == resnet18_trunk + head + 3 * stem_channel
    assert flow.macs == flow.fvcore_macs
    assert flow.flow_ms > 0
    assert flow.movement_ms > 0
    logs = [
        np.log(np.median(each))
        for each in np.split(np.array(baseline.samples_ms), np.cumsum(baseline.samples_per_process)[:-1])
    ]
    around = stats.t.interval(0.95, len(logs) - 1, np.log(np.median(baseline.samples_ms)), stats.sem(logs))
    assert baseline.interval_ms == pytest.approx(np.exp(around), rel=1e-3)
    # A ratio of turns lies within what the fastest and the slowest calls allow.
    own, theirs = flow.samples_ms, baseline.samples_ms
    assert min(own) / max(theirs) < flow.latency_ratio < max(own) / min(theirs)
    assert len(flow.samples_per_process) >= 3
    for row in (flow, baseline):
        weights_mb = 4 * row.params / 1e6
        assert weights_mb < row.peak_memory_mb < weights_mb + 60
    assert (baseline.order, baseline.receptive_field, flow.receptive_field) == ("invariant", 1, 2)
    assert {claim["verdict"] for claim in baseline.claims} == {"exact"}

    stored = (tmp_path / "out/results.jsonl").read_text()
    for private in (str(tmp_path), f'"{socket.gethostname()}"', f"/{getpass.getuser()}"):
        assert private not in stored

    report = tmp_path / "out/report.md"
    written = report.read_text()
    assert "framecost table two-stream --frames 4 --size 32 --effort quick\n" in written
    report.unlink()
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, "report", tmp_path / "out"], check=True)
    assert report.read_text() == written
    assert (tmp_path / "out/latency-against-macs.png").stat().st_size > 10_000

    again = cli("table", "pool-avg", "--out", tmp_path / "out")
    assert (again.status, "--overwrite" in again.err) == (2, True)
    assert (tmp_path / "out/results.jsonl").read_text() == stored


@pytest.mark.parametrize(
    ("words", "given"),
    [("", (2, 96)), ("--preset modern", (2, 96)), ("shift", (1, 112)), ("--batch 1", (1, 112)), ("--size 32", (1, 32))],
)
def test_only_a_presets_own_input_has_two_clips(cli, monkeypatch, words, given):
    monkeypatch.setattr("framecost.bench.planning.presets.preset_models", lambda *_: ["shift"])
    rows = json.loads(cli("table", *words.split(), "--counts-only", "--json").out)
    assert [(row["batch"], row["size"]) for row in rows] == [given] * 2


def test_a_time_agrees_with_its_ratio_though_the_baselines_row_is_of_another_round(cli, monkeypatch):
    monkeypatch.setattr("framecost.bench.runs.stages._LARGEST_TABLE_ROUND", 2)
    rows = json.loads(cli("table", "pool-max", "fusion-late", *SMALL, "--json", "--out", "out").out)
    assert len({row["round"] for row in rows}) == 2
    shown = dict(
        line.split(",")
        for line in cli("report", "out", "--metric=latency_ms", "--columns=threads", "--format=csv").out.split()
    )
    for row in rows:
        assert float(shown[row["model"]]) / float(shown["pool-avg"]) == pytest.approx(row["latency_ratio"], rel=1e-4)


def test_a_table_in_another_dtype_says_so_and_keeps_its_macs(cli, tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef build(): return torch.nn.Conv3d(3, 5, 1)\n")
    done = cli("table", "net.py:build", *SMALL, "--dtype", "bfloat16", "--optimize", "tuned", "--out", "out")
    (row,) = framecost.load("out").itertuples()
    assert (row.macs, row.fvcore_macs, row.notes) == (4 * 32 * 32 * 15, row.macs, [])
    assert "bfloat16, optimize tuned" in done.out


def test_version(cli):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert cli("--version").out == f"framecost {project['version']}\n"


def test_count(cli):
    counted = json.loads(cli("count", "conv1d", "--set", "kernel=5", "--frames", "6", "--fvcore", "--json").out)
    assert (counted["extra_params"], counted["extra_macs"]) == (5 * 512**2, 6 * 5 * 512**2)
    assert counted["flops"] == 2 * counted["macs"] == 2 * counted["fvcore_macs"]


def test_probe(cli):
    seen = json.loads(cli("probe", "conv1d-symmetric", "--json").out)
    assert (seen["order"], seen["receptive_field"], seen["causal"]) == ("reversal-blind", 3, False)


def test_list(cli):
    listed = json.loads(cli("list", "fusion-*", "--json").out)
    assert [entry["model"] for entry in listed] == ["fusion-early", "fusion-late", "fusion-slow"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("table lsmt", "Did you mean lstm"),
        ("table attention-joint --size 100", "--size 96"),
        ("table best.ckpt", "--weights loads a checkpoint"),
        ("table --patches 50", "49 or 64"),
        ("table --patches 49 --size 112", "one of them"),
        ("table --device gpu", "cpu"),
        ("table --set kernal=3", "Did you mean kernel"),
        ("table --frames 4,8", "`framecost run` takes several"),
        ("table --preset movement --optimize tuned", "Leave out --optimize"),
        ("table --set kernel", "NAME=VALUE"),
        ("table --out a-file/below", "Choose another --out"),
        ("count two-stream --frames 1", "--frames 2"),
        ("report nowhere", "a measurement wrote"),
        pytest.param(
            "table --device cuda", "no cuda device", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="GPU")
        ),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, tmp_path, words, message):
    (tmp_path / "a-file").touch()
    done = cli(*words.split())
    assert (done.status, done.out) == (2, "")
    assert message in done.err.splitlines()[-1]
    assert "Timing" not in done.err
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("shift --dtype fp16", "--dtype"),
        ("shift --frames 0", "--frames"),
        ("net.py:build", "--set width=VALUE"),
    ],
)
def test_a_mistake_reads_the_same_in_every_command(cli, tmp_path, words, message):
    (tmp_path / "net.py").write_text("def build(width): pass\n")
    table = cli("table", *words.split())
    run = cli("run", *words.split())
    assert table.status == run.status == 2
    assert table.err.splitlines()[-1] == run.err.splitlines()[-1]
    assert message in table.err.splitlines()[-1]


def test_classes_that_reach_only_some_models_are_warned_of(cli, tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef build(): return torch.nn.Conv3d(3, 5, 1)\n")
    assert (
        "--classes does not reach net.py:build." in cli("count", "net.py:build", "fusion-early", "--classes", "7").err
    )


def test_help_imports_nothing_heavy():
    script = "import sys, framecost.cli; print(*{'torch', 'numpy', 'pandas', 'pydantic'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout == b"\n"
